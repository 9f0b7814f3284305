"""Runs checks on ranks that have PyTorch's default group on tntcomm."""

import os
import tempfile

import tntcomm as tnt
from tntcomm import testing


def run_checks(checks, ranks, timeout=120):
    """They share a job, as each job spends seconds on the import. Each is given a Gloo group."""

    def on_rank(folder):
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        import torch
        import torch.distributed as dist

        torch.set_num_threads(1)
        assert tnt.torch
        dist.init_process_group(
            "tntcomm", f"file://{folder}/store", rank=tnt.get_rank(), world_size=ranks
        )
        gloo = dist.new_group(backend="gloo")
        for check in checks:
            check(gloo)
        dist.destroy_process_group()

    assert checks
    with tempfile.TemporaryDirectory() as folder:
        testing.run(lambda: on_rank(folder), ranks, timeout=timeout)


def checks_in(names):
    return [check for name, check in names.items() if name.startswith("check_")]

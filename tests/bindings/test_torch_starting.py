"""`init_process_group("tntcomm")` under each launcher."""

import importlib.metadata
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import virtual_hosts
from jobs import ROOT, TNTCOMM, examples_in, needs, needs_mpi, require_mpich, write_script

from tntcomm._launch.launcher import find_launcher

pytestmark = needs("torch")
RUN = (*TNTCOMM, "run", "-n", "2")
TORCHRUN = (sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2")
ALONE = (*TORCHRUN, "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1")
EXAMPLE = ROOT / "examples/torch_ddp.py"
FIRST_EXAMPLE, MPIEXEC_EXAMPLE, *OWN_CALLS = examples_in(ROOT / "docs/pytorch.md")


def run(*command, timeout=90, **variables):
    job = subprocess.run(
        command,
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"} | variables,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=timeout,
    )
    assert job.returncode == 0, job.stdout + job.stderr
    return job.stdout


def losses(output):
    return [float(line.split()[-1]) for line in output.splitlines()]


def test_the_example_trains_alike_on_one_rank_and_under_torchrun():
    alone, together = losses(run(*RUN[:-1], "1", EXAMPLE)), losses(run(*ALONE, EXAMPLE))
    assert together == pytest.approx(alone, abs=2e-4)
    assert together[-1] < together[0] / 5


def test_the_manuals_first_example_twice_under_tntcomm_run(tmp_path):
    keep_store = "kept = dist.distributed_c10d._get_default_store()\ndist.destroy"
    source = 2 * FIRST_EXAMPLE.replace("dist.destroy", keep_store)
    source += "print(tntcomm.allreduce(1), end='')"
    assert run(*RUN, write_script(tmp_path, source)) == "22"


@needs_mpi
def test_the_manuals_example_for_mpiexec(tmp_path):
    source = MPIEXEC_EXAMPLE + "print(dist.get_world_size(), end='')"
    launcher, script = find_launcher(), write_script(tmp_path, source)
    command = launcher.command(2, [sys.executable, script.as_posix()], {})
    assert run(*command, PATH=launcher.environment()["PATH"]) == "22"


def test_the_manuals_examples_of_tntcomms_own_calls(tmp_path):
    script = write_script(tmp_path, "".join(OWN_CALLS) + "print(end='done')")
    # Inductor is slow while its cache is empty.
    assert run(*RUN, script, timeout=300) == 2 * "done"


@pytest.mark.parametrize(
    ("example", "arguments"),
    [
        pytest.param("trainer", [], marks=needs("transformers")),
        pytest.param("lightning", ["{}"], marks=needs("lightning")),
    ],
)
def test_a_trainer_gives_the_loss_of_one_process(example, arguments):
    script = ROOT / f"examples/torch_{example}.py"
    alone, together = (
        run(*RUN[:-1], ranks, script, *(each.format(ranks) for each in arguments)).splitlines()[-1]
        for ranks in "12"
    )
    assert together.startswith("tntcomm: loss")
    assert losses(together) == pytest.approx(losses(alone), abs=2e-4)


@needs("lightning")
def test_fabric_starts_the_ranks_and_averages_integers(tmp_path):
    source = """
    import torch, tntcomm.torch
    from lightning.fabric import Fabric, strategies

    strategy = strategies.DDPStrategy(process_group_backend="tntcomm")
    (fabric := Fabric(accelerator="cpu", devices=2, strategy=strategy)).launch()
    fabric.print(fabric.all_reduce(torch.tensor([3, -3]) * fabric.global_rank).tolist())
    """
    assert run(sys.executable, write_script(tmp_path, source)) == "[1, -1]\n"


def test_ddp_goes_on_after_two_losses_and_ends_as_one_process_does():
    script = ROOT / "examples/torch_surviving.py"
    alone = run(*RUN[:-1], "1", script)
    left = run(*RUN[:-1], "4", "--survive", script, "--kill", "0", "2")
    assert left.startswith("ranks (1, 3) end")
    assert losses(left) == pytest.approx(losses(alone), abs=1e-8)


def test_spawned_processes_shrink_their_groups(tmp_path):
    source = """
    import os, sys
    import pytest, torch, torch.distributed as dist
    import tntcomm as tnt, tntcomm.torch

    def gathered(group=None):
        ranks = torch.zeros(dist.get_world_size(group), dtype=torch.int64)
        dist.all_gather_single(ranks, torch.tensor([tnt.get_rank()]), group)
        return ranks.tolist()

    def main(rank):
        dist.init_process_group("tntcomm", f"file://{sys.argv[1]}", rank=rank, world_size=4)
        group = dist.new_group([1, 2, 3])
        if rank in (1, 2):  # the rank that is left out is alive, and takes no part
            group = dist.shrink_group([2], group)
            assert gathered(group) == dist.get_process_group_ranks(group) == [1, 2]
        dist.barrier()
        if rank == 1:
            os._exit(0)
        with pytest.raises(tnt.PeerLostError):
            dist.barrier()
        dist.shrink_group([1])
        assert (gathered(), dist.get_process_group_ranks(None)) == ([0, 2, 3], [0, 1, 2])
        last = dist.new_group([1, 2])
        assert rank == 0 or gathered(last) == [2, 3]
        dist.destroy_process_group()
        print(end="done")

    torch.multiprocessing.start_processes(main, nprocs=4, start_method="fork")
    """
    assert run(sys.executable, write_script(tmp_path, source), tmp_path / "store") == 3 * "done"


def test_spawned_processes_start_again_in_other_ways(tmp_path):
    """Forking spares the imports. The launcher's one task stands for a host's first process."""
    source = """
    import datetime, sys
    import pytest, torch, torch.distributed as dist
    import tntcomm as tnt, tntcomm.torch

    def start(name, rank, size, backend="tntcomm", **options):
        store = dist.FileStore(f"{sys.argv[1]}/{name}")
        dist.init_process_group(backend, rank=rank, world_size=size, store=store, **options)

    def check(rank, size, group=None):
        dist.all_reduce(x := torch.ones(1), group=group, async_op=True).get_future().wait()
        assert (x, tnt.get_rank(), tnt.allreduce(1)) == (size, rank, size)
        dist.destroy_process_group()

    def main(rank):
        for place in [(rank, 3), (2 - rank, 3), (rank, 3)]:
            start("reused", *place)
            check(*place)
        if rank:
            start("smaller", rank - 1, 2)
            check(rank - 1, 2)
        for name, own in [("gloo", rank), ("gloo again", 2 - rank)]:
            start(name, own, 3, "gloo")
            with pytest.raises(tnt.LaunchError, match="on every rank"):
                dist.new_group([own], backend="tntcomm", use_local_synchronization=True)
            check(own, 3, dist.new_group(backend="tntcomm"))
        tnt.finalize()
        tnt.init(rank=0, size=1, store=f"{sys.argv[1]}/{rank}")
        with pytest.raises(tnt.LaunchError, match="already rank 0 of 1"):
            start("conflicting", rank, 3)
        tnt.finalize()
        with pytest.raises(tnt.CommTimeoutError, match="rank 1 did not arrive"):
            start(f"lonely {rank}", 0, 2, timeout=datetime.timedelta(seconds=0.2))
        print(end="done")

    torch.multiprocessing.start_processes(main, nprocs=3, start_method="fork")
    """
    script = write_script(tmp_path, source)
    assert run(*RUN[:-1], "1", script, tmp_path) == 3 * "done"


def test_a_killed_rank_fails_its_peers_future(tmp_path):
    source = """
    import os, sys
    import pytest, torch, torch.distributed as dist
    import tntcomm.torch

    def main(rank):
        dist.init_process_group("tntcomm", f"file://{sys.argv[1]}", rank=rank, world_size=2)
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
        if rank:
            os._exit(0)
        with pytest.raises(RuntimeError, match="PeerLostError.*rank 1"):
            model(torch.ones(2)).sum().backward()
        print("noticed")

    if __name__ == "__main__":
        torch.multiprocessing.spawn(main, nprocs=2)
    """
    assert run(sys.executable, write_script(tmp_path, source), tmp_path / "store") == "noticed\n"


def test_the_entry_point_spares_the_import(tmp_path):
    if not importlib.metadata.entry_points(group="torch.distributed.backends", name="tntcomm"):
        pytest.skip("tntcomm is not installed as a package")
    source = re.sub("import tntcomm.torch.*", "", FIRST_EXAMPLE)
    assert "tntcomm" not in source.replace('"tntcomm"', "")
    assert run(*RUN, write_script(tmp_path, source + "print(end='done')")) == 2 * "done"


@pytest.mark.exhaustive
@pytest.mark.skipif(not virtual_hosts.are_possible(), reason="needs root and iproute2")
def test_two_hosts_start_twice_from_pytorchs_store(tmp_path):
    require_mpich()
    source = f"""
    import sys, torch, torch.distributed as dist, tntcomm.torch

    def main(local_rank):
        rank = 2 * int(sys.argv[1]) + local_rank
        for store in ("first", "second"):
            address = "file://{tmp_path}/" + store
            dist.init_process_group("tntcomm", address, rank=rank, world_size=4)
            model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(500, 500))
            model(torch.full([500], float(rank))).sum().backward()
            print(model.module.weight.grad.unique().item(), tntcomm.get_local_size(), end=";")
            dist.destroy_process_group()

    if __name__ == "__main__":
        torch.multiprocessing.spawn(main, nprocs=2)
    """
    script = write_script(tmp_path, source)
    with virtual_hosts.two_hosts() as hosts, ThreadPoolExecutor(2) as pool:
        commands = [hosts.on(host, sys.executable, script, str(host)) for host in range(2)]
        assert list(pool.map(lambda command: run(*command), commands)) == ["1.5 2;" * 4] * 2

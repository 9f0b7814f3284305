"""Jobs under a real torchrun."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import virtual_hosts
from faults import WHOLE_LINES
from jobs import needs, require_mpich, write_script

from tntcomm._launch.launcher import find_launcher

pytestmark = needs("torch")
TORCHRUN = (sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2")
ALONE = (*TORCHRUN, "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1")
START = f"""
    {WHOLE_LINES}
    import os
    import numpy as np
    import tntcomm as tnt
"""
REPORT = """
    total = tnt.allreduce(np.ones(500_000)).min()
    assert tnt.get_rank() == int(os.environ["RANK"])
    print("sum", total, tnt.get_local_size(), "mpi4py.MPI" in sys.modules)
"""


def run(*command, **variables):
    job = subprocess.run(
        command,
        env=os.environ | variables,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=180,
    )
    print(job.stdout, job.stderr)
    return job


def test_one_host_with_restarts_and_data_loaders(tmp_path):
    source = """
    import torch

    class Places(torch.utils.data.Dataset):
        def __getitem__(self, index):
            tnt.init()
            try:
                tnt.barrier()
            except tnt.CommError:
                return [tnt.get_rank(), tnt.get_size()]

    def ask_worker(method):
        loader = torch.utils.data.DataLoader(
            Places(), None, sampler=[0], num_workers=1, multiprocessing_context=method
        )
        assert list(loader) == [[int(os.environ["RANK"]), 2]]

    if __name__ == "__main__":
        attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
        if attempt:
            ask_worker("fork")
            ask_worker("spawn")
        assert tnt.allreduce(attempt) == 2 * attempt
        if not attempt:
            assert tnt.get_rank() == 0
            tnt.barrier()
        ask_worker("fork")
        torch.distributed.init_process_group("gloo")
        torch.distributed.destroy_process_group()
        tnt.finalize()
        print("attempt", attempt, tnt.allreduce(1), "mpi4py.MPI" in sys.modules)
    """
    script = write_script(tmp_path, START + source)
    job = run(*ALONE, "--max-restarts=1", script, GLOO_SOCKET_IFNAME="lo")
    assert (job.returncode, job.stdout) == (0, "attempt 1 2 False\n" * 2)


def test_the_innermost_launcher_wins(tmp_path):
    require_mpich()
    script, launcher = write_script(tmp_path, START + REPORT), find_launcher()
    job = run(*launcher.command(2, [*ALONE, str(script)], {}))
    assert (job.returncode, job.stdout) == (0, "sum 2.0 2 False\n" * 4)
    script = write_script(tmp_path, f"{START}    print(tnt.allreduce(1))")
    inner = launcher.command(3, [sys.executable, str(script)], {})
    job = run(*ALONE, "--nproc-per-node=1", "--no-python", *inner)
    assert (job.returncode, job.stdout) == (0, "3\n" * 3)


def test_an_agent_that_shares_no_store_is_an_error(tmp_path):
    script = write_script(tmp_path, START + REPORT)
    job = run(*ALONE, script, TORCH_DISABLE_SHARE_RDZV_TCP_STORE="1")
    assert (job.stdout, "LaunchError: this process was started by torchrun" in job.stderr) == (
        "",
        True,
    )


@pytest.mark.exhaustive
@pytest.mark.skipif(not virtual_hosts.are_possible(), reason="needs root and iproute2")
@pytest.mark.parametrize("is_inside_mpiexec", [False, True])
def test_two_hosts_with_a_restart(tmp_path, is_inside_mpiexec):
    require_mpich()
    failing = f"""
    tnt.barrier()
    if tnt.get_rank() == 3 and not os.path.exists({str(tmp_path / "failed")!r}):
        open({str(tmp_path / "failed")!r}, "w").close()
        raise OSError("the disk is full")
    """
    script = write_script(tmp_path, START + failing + REPORT)
    meeting = "--rdzv-backend=c10d", f"--rdzv-endpoint={virtual_hosts.ADDRESSES[0]}:29400"
    # A namespace's name leads nowhere, so each agent is told its address.
    with_address = 'set -- "$@" --local-addr=10.77.0.${0##*-} --rdzv-conf=is_host=$((2 - ${0##*-}))'
    agent = tmp_path / "agent"
    agent.write_text(f'#!/bin/sh\nsh -c \'{with_address}; exec "$@" {script}\' $(hostname) "$@"')
    agent.chmod(0o700)
    words = agent, *TORCHRUN, "--nnodes=2", "--max-restarts=2", "--rdzv-id=test", *meeting
    with virtual_hosts.two_hosts() as hosts, ThreadPoolExecutor(2) as pool:
        commands = [hosts.on(host, *words) for host in range(2)]
        if is_inside_mpiexec:
            commands = [hosts.command((1, 1), *words)]
        jobs = list(pool.map(lambda command: run(*command), commands))
    assert [job.returncode for job in jobs] == [0] * len(jobs)
    assert "".join(job.stdout for job in jobs).count("sum 4.0 2 True\n") == 4

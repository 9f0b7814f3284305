"""Two hosts on one machine: network namespaces joined by a link of a set speed.

It needs root, iproute2, and MPICH or Open MPI. No traffic leaves the two namespaces.
"""

import contextlib
import os
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

LINK = "wire"
ADDRESSES = ("10.77.0.1", "10.77.0.2")

# Stands in for ssh. A host's namespace and its name both end as its address does.
_ENTER = """#!/bin/sh
host={prefix}-${{1##*.}}
shift
exec ip netns exec "$host" unshare --uts sh -c "hostname $host; $*"
"""


def are_possible() -> bool:
    return os.geteuid() == 0 and all(map(shutil.which, ("ip", "tc", "unshare")))


def sent_bytes() -> int:
    """Over the link, from the calling process's host."""
    lines = Path("/proc/self/net/dev").read_text().splitlines()
    return next(int(line.partition(":")[2].split()[8]) for line in lines if f"{LINK}:" in line)


def _run(line: str) -> str:
    return subprocess.run(line.split(), check=True, capture_output=True, text=True).stdout


class Hosts(NamedTuple):
    names: tuple[str, ...]
    folder: Path

    def on(self, host: int, *command: str | Path) -> list[str]:
        """Return the words that run a command on a host, with MPI set up for the link."""
        variables = [
            "HYDRA_LAUNCHER=rsh",
            f"HYDRA_LAUNCHER_EXEC={self.folder / 'enter'}",
            f"HYDRA_IFACE={LINK}",
            "UCX_TLS=tcp,self",  # or the data would go round the link, through shared memory
            f"UCX_NET_DEVICES={LINK}",
            f"PRTE_MCA_plm_ssh_agent={self.folder / 'enter'}",
        ]
        words = shlex.join(["exec", "env", *variables, *map(str, command)])
        return [str(self.folder / "enter"), ADDRESSES[host], words]

    def command(self, ranks: Sequence[int], *program: str | Path) -> list[str]:
        """Return `tntcomm run` with so many ranks on each host."""
        hostfile = self.folder / "hostfile"
        hostfile.write_text("".join(f"{a}:{n}\n" for a, n in zip(ADDRESSES, ranks, strict=True)))
        run = (sys.executable, "-P", "-m", "tntcomm", "run", "-n", str(sum(ranks)))
        return self.on(0, *run, "--hostfile", hostfile, *program)

    def processes(self, host: int) -> list[int]:
        return list(map(int, _run(f"ip netns pids {self.names[host]}").split()))

    def end_processes(self) -> None:
        for process in self.processes(0) + self.processes(1):
            with contextlib.suppress(ProcessLookupError):
                os.kill(process, signal.SIGKILL)

    def cut(self) -> None:
        """Lose every packet from now on, with no word to either host."""
        for name in self.names:
            _run(f"tc -n {name} qdisc replace dev {LINK} root pfifo limit 0")


@contextlib.contextmanager
def two_hosts(rate: str = "1gbit") -> Iterator[Hosts]:
    prefix = f"tntcomm-{os.getpid()}"
    names = tuple(f"{prefix}-{address.rpartition('.')[2]}" for address in ADDRESSES)
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        (folder / "enter").write_text(_ENTER.format(prefix=prefix))
        (folder / "enter").chmod(0o700)
        for name in names:
            _run(f"ip netns add {name}")
            stack.callback(_run, f"ip netns delete {name}")
        _run(f"ip -n {names[0]} link add {LINK} type veth peer name {LINK} netns {names[1]}")
        for name, address in zip(names, ADDRESSES, strict=True):
            _run(f"ip -n {name} address add {address}/24 dev {LINK}")
            _run(f"ip -n {name} link set lo up")
            _run(f"ip -n {name} link set {LINK} up")
            _run(f"tc -n {name} qdisc add dev {LINK} root tbf rate {rate} burst 128kb latency 50ms")
        while not all("state UP" in _run(f"ip -n {name} link show {LINK}") for name in names):
            time.sleep(0.05)
        hosts = Hosts(names, folder)
        stack.callback(hosts.end_processes)
        yield hosts

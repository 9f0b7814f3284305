"""These tests run on a stand-in in host memory, or with TEST_GPU=1 on a real GPU."""

import fcntl
import hashlib
import importlib.util
import os
import subprocess
from pathlib import Path

import pytest
from gpu_jobs import IS_REAL, nvidia_headers
from jobs import ROOT

STAND_IN = Path(__file__).with_name("stand_in")
CODES = ROOT / "tntcomm" / "_native" / "codes.h"


def _is_installed():
    return importlib.util.find_spec("nvidia") is not None


collect_ignore_glob = [] if IS_REAL or _is_installed() else ["test_*.py"]


def _build_stand_in(folder):
    includes = [STAND_IN, ROOT / "cuda", ROOT / "tntcomm" / "_native", *nvidia_headers()]
    # A misaligned access, which a GPU would refuse, traps here too.
    flags = ["-fsanitize=alignment", "-fsanitize-undefined-trap-on-error", "-ffp-contract=off"]
    flags += ["-std=c++17", "-O1", "-fwrapv", "-fno-strict-aliasing"]
    flags += ["-fPIC", "-shared", "-pthread"]
    builds = [
        subprocess.Popen(
            [
                *("c++", *flags, *(f"-I{path}" for path in includes), STAND_IN / source),
                *(f"-Wl,-soname,{name}", "-o", folder / name),
            ]
        )
        for source, name in (("driver.cc", "libcuda.so.1"), ("nccl.cc", "libnccl.so.2"))
    ]
    assert [build.wait(300) for build in builds] == [0, 0]


@pytest.fixture(scope="session")
def gpu_folder(request):
    """Holds the compiled kernels and stand-in from run to run, while their sources are the same."""
    sources = sorted([*ROOT.glob("cuda/*"), CODES, *STAND_IN.glob("*.[ch]*"), Path(__file__)])
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()[:16]
    folder = request.config.cache.mkdir(f"gpu-{digest}")
    with (folder / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # pytest's other processes share the folder
        if not IS_REAL and not (folder / "built").exists():
            _build_stand_in(folder)
            (folder / "built").touch()
    return folder


@pytest.fixture(autouse=True)
def _gpu_environment(gpu_folder, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(gpu_folder))
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("NCCL_IB_DISABLE", "1")
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    monkeypatch.delenv("NCCL_HOSTID", raising=False)
    if not IS_REAL:
        monkeypatch.setenv("STAND_IN_FOLDER", str(gpu_folder))
        monkeypatch.setenv("PYTHONPATH", str(STAND_IN), prepend=os.pathsep)
        monkeypatch.syspath_prepend(STAND_IN)

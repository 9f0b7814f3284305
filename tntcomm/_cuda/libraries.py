"""Finds NVIDIA's libraries, in a wheel or on the system."""

import functools
import hashlib
import logging
import os
import socket
from pathlib import Path

from tntcomm._cuda import nccl
from tntcomm._errors import CUDA_EXTRA


def find(name: str) -> str:
    """Load the library, such as "nccl", and return its path; or raise OSError."""
    try:
        from cuda.pathfinder import load_nvidia_dynamic_lib

        return str(load_nvidia_dynamic_lib(name).abs_path)
    except (ImportError, RuntimeError) as error:
        raise OSError(str(error).partition("\n")[0]) from error


@functools.cache
def load_nccl() -> None:
    try:
        nccl.bind(find("nccl"))
    except OSError as error:
        logging.getLogger("tntcomm").warning(
            "tntcomm: NCCL cannot be loaded (%s), so values travel between GPUs through host "
            "memory, which is slower; %s",
            error,
            CUDA_EXTRA,
        )


def identity_for_nccl(bus: bytes) -> int:
    """NCCL tells GPUs apart by their host and PCI address, and lets NCCL_HOSTID name the host."""
    boot = Path("/proc/sys/kernel/random/boot_id")
    host = os.environ.get("NCCL_HOSTID") or (
        socket.gethostname() + (boot.read_text() if boot.exists() else "")
    )
    return int.from_bytes(hashlib.sha256(os.fsencode(host) + b"\0" + bus).digest()[:8])

"""What `tntcomm doctor` looks at. It runs most of these in processes of their own."""

import importlib.util
import os
import platform
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

import tntcomm as tnt
from tntcomm import _settings
from tntcomm._arrays import gpu
from tntcomm._bootstrap import cgroups
from tntcomm._bootstrap.startup import INSTALL_HINT as INSTALL_HINT
from tntcomm._errors import CUDA_EXTRA
from tntcomm._launch.launcher import shortage_of_dev_shm
from tntcomm._native.codes import SIMD

OK, NOTE, PROBLEM = "ok", "note", "PROBLEM"
_PTRACE_SCOPE = Path("/proc/sys/kernel/yama/ptrace_scope")
_EXTRA = f"To mend it, {CUDA_EXTRA}."


class Finding(NamedTuple):
    state: str
    topic: str
    text: str
    remedy: str = ""


def _forget_settings() -> None:
    """A wrong one has been reported already, and a trace would overwrite the user's."""
    for name in _settings.variables_in_environment():
        del os.environ[name]


def simd() -> Iterator[Finding]:
    if SIMD == "portable" and platform.machine() == "x86_64":
        remedy = "Reductions are slower. A virtual machine may have to be told to show its CPU."
        yield Finding(NOTE, "SIMD", "this processor shows no AVX2 with F16C", remedy)
    else:
        yield Finding(OK, "SIMD", SIMD)


def single_copies() -> Iterator[Finding]:
    scope = _PTRACE_SCOPE.read_text().strip() if _PTRACE_SCOPE.exists() else "0"
    if scope != "0":
        yield Finding(
            NOTE,
            "single copies",
            f"Yama's ptrace_scope is {scope}, so ranks may be unable to read each other's memory",
            "Large messages are then copied twice. Use arrays from tntcomm.empty, or have root run "
            "`sysctl kernel.yama.ptrace_scope=0`.",
        )


def mpi_library() -> Iterator[Finding]:
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        reason = str(error).partition("\n")[0]
        state = PROBLEM if "MPI4PY_LIBMPI" in os.environ else NOTE
        yield Finding(state, "MPI library", f"{reason}, so jobs stay on one host", INSTALL_HINT)
        return
    vendor, version = MPI.get_vendor()
    yield Finding(OK, "MPI library", f"{vendor} {'.'.join(map(str, version))}")
    if vendor == "Open MPI":
        text = "one host only: across hosts, only its own launcher and srun can start Open MPI"
        yield Finding(NOTE, "torchrun", text, "The same holds for init(store=).")
    else:
        yield Finding(OK, "torchrun", "this and init(store=) can start that library across hosts")
    if shortage := shortage_of_dev_shm(vendor, max(cgroups.usable_cores(), 2)):
        yield Finding(PROBLEM, "MPI memory", *shortage)
    if MPI.Is_initialized() and MPI.Query_thread() < MPI.THREAD_MULTIPLE:
        yield Finding(
            NOTE,
            "thread level",
            "below MPI_THREAD_MULTIPLE, so requests between hosts advance only in tntcomm calls",
            "Unset MPI4PY_RC_THREAD_LEVEL, or load a build of MPI that supports threads.",
        )
    elif MPI.Is_initialized():
        yield Finding(OK, "thread level", "MPI_THREAD_MULTIPLE")


def _nccl() -> Finding:
    from tntcomm._cuda import libraries, nccl

    try:
        version = nccl.bind(libraries.find("nccl"))
    except OSError as error:
        return Finding(PROBLEM, "NCCL", f"{error}, so data goes through host memory", _EXTRA)
    return Finding(OK, "NCCL", f"{version // 10000}.{version // 100 % 100}.{version % 100}")


def gpus() -> Iterator[Finding]:
    _forget_settings()
    if importlib.util.find_spec("cupy") is None:
        remedy = f"For arrays on a GPU, {CUDA_EXTRA}." if shutil.which("nvidia-smi") else ""
        yield Finding(
            NOTE, "GPU", "CuPy is not installed, so neither GPUs nor NCCL are used", remedy
        )
        return
    try:
        gpu.current()
    except tnt.CommError as error:
        remedy = "If there is one, check `nvidia-smi` and CUDA_VISIBLE_DEVICES."
        yield Finding(NOTE, "GPU", str(error), remedy)
    else:
        yield _kernels()
    yield _nccl()


def _kernels() -> Finding:
    x = np.arange(5.0)
    try:
        results = tnt.allreduce([gpu.upload(x), gpu.upload(2 * x)])
    except tnt.CommError as error:
        return Finding(PROBLEM, "GPU", str(error), _EXTRA)
    if not np.array_equal(results[1].get(), 2 * x):
        return Finding(PROBLEM, "GPU", "a kernel's result is wrong", "Report this as a bug.")
    return Finding(OK, "GPU", f"{gpu.count()} visible; the kernels compile and run")


def tensorflow_ops() -> Iterator[Finding]:
    _forget_settings()
    import tensorflow as tf

    import tntcomm.tf

    if tf.function(tntcomm.tf.allreduce)(tf.constant(2.0)) != 2:
        raise RuntimeError("an op's result is wrong")
    yield Finding(OK, "TensorFlow", f"{tf.__version__}; the ops load and run")
    try:
        tf.function(tntcomm.tf.allreduce, jit_compile=True)(tf.constant(2.0))
    except (RuntimeError, ValueError, tf.errors.OpError):
        yield Finding(NOTE, "TensorFlow", "the ops cannot run under XLA", "Pass jit_compile=False.")


def on_two_ranks() -> list[Finding]:
    rank, ramp = tnt.get_rank(), np.arange(300_000, dtype=np.float32)
    shares_memory = tnt.Group()._communicator.shares_memory
    for algorithm in ("auto", "ring", "tree"):
        x = ramp + rank
        for result, expected in [
            (tnt.TensorAllreducer(x, algorithm=algorithm).start(x).wait(), 2 * ramp + 1),
            (tnt.broadcast(x, 1, algorithm=algorithm), ramp + 1),
            (tnt.allgather(x[: rank + 1], algorithm=algorithm), np.array([0, 1, 2])),
        ]:
            np.testing.assert_array_equal(result, expected, f"algorithm {algorithm}")
    memory = Finding(OK, "shared memory", "the ranks of this host map it together")
    if not shares_memory:
        memory = Finding(
            PROBLEM,
            "shared memory",
            "the ranks cannot map it together, and use slower MPI messages",
            "Allow memfd_create and /proc, or mount a writable /dev/shm with 4 MiB for each group.",
        )
    return [memory, Finding(OK, "self-test", "2 ranks reduce, broadcast and gather correctly")]

"""Checks what tntcomm assumes of NVIDIA's libraries against the real ones. None needs a GPU."""

import ctypes
import os
import subprocess
import sys

import pytest
from gpu_jobs import IS_REAL, nvidia_headers
from jobs import ROOT

from tntcomm import CommError
from tntcomm._cuda import compiler, driver, libraries

NATIVE = ROOT / "tntcomm" / "_native"


def compile_declarations(ours):
    includes = [ours, ROOT / "tests" / "gpu" / "stand_in", *nvidia_headers()]
    source = ROOT / "tests" / "native" / "declarations.cc"
    command = ["c++", "-std=c++17", "-fsyntax-only", *(f"-I{path}" for path in includes), source]
    return subprocess.run(command, capture_output=True, text=True, timeout=120)


def test_our_declarations_match_cuda_h_and_nccl_h():
    result = compile_declarations(NATIVE)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize(
    ("right", "wrong"),
    [
        ("size_t count, int type, int peer", "int count, int type, int peer"),
        ("TNT_ncclMax, TNT_ncclMin", "TNT_ncclMin, TNT_ncclMax"),
        ("int blocking, cgaClusterSize", "int cgaClusterSize, blocking"),
        ("EventDestroy, _v2", "EventDestroy, "),
    ],
)
def test_a_wrong_declaration_is_noticed(tmp_path, right, wrong):
    for name in ("cuda_api.h", "nccl_api.h"):
        (tmp_path / name).write_text((NATIVE / name).read_text().replace(right, wrong))
    assert "static" in compile_declarations(tmp_path).stderr


def test_the_real_nccl_loads():
    from tntcomm._cuda import nccl

    path, version = libraries.find("nccl"), ctypes.c_int()
    ctypes.CDLL(path).ncclGetVersion(ctypes.byref(version))
    assert nccl.bind(path) == version.value >= 22700


@pytest.mark.slow
@pytest.mark.parametrize("architecture", [pytest.param(80, marks=pytest.mark.exhaustive), 90])
def test_the_kernels_compile(architecture):
    image = compiler.compile_kernels(architecture)
    assert image.startswith(b"\x7fELF")
    for kernel in (b"move_leaves", b"fold_operands", b"spoil_results"):
        assert b".text.tnt_" + kernel in image


def test_an_unknown_architecture_is_explained():
    with pytest.raises(CommError, match=r"cannot compile the kernels for sm_11: .*architecture"):
        compiler.compile_kernels(11)


def test_compiled_kernels_are_cached_and_a_damaged_cache_is_replaced(tmp_path, monkeypatch):
    compiled = []
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(compiler, "compile_kernels", lambda sm: compiled.append(sm) or b"%d" % sm)
    assert [compiler.cached_kernels(sm) for sm in (80, 80, 90)] == [b"80", b"80", b"90"]
    assert compiled == [80, 90]

    (cached,) = tmp_path.glob("tntcomm/sm_80*")
    cached.write_bytes(cached.read_bytes()[:-1])
    assert [compiler.cached_kernels(80), compiler.cached_kernels(80)] == [b"80", b"80"]
    assert compiled == [80, 90, 80]

    monkeypatch.setenv("XDG_CACHE_HOME", str(cached))  # not a folder
    assert compiler.cached_kernels(80) == b"80"


def with_real_cupy(source):
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    command = [sys.executable, "-P", "-c", source]
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120)


@pytest.mark.skipif(IS_REAL, reason="the other tests call them")
def test_the_real_cupy_has_what_its_stand_in_offers():
    listed = """
        empty asarray copyto moveaxis from_dlpack ndarray.view ndarray.get ndarray.strides
        ndarray.device ndarray.data ndarray.__dlpack__ cuda.MemoryPointer.device_id
        cuda.MemoryPointer.ptr cuda.MemoryPointer.__add__
        cuda.Device.use cuda.Device.__enter__ cuda.get_current_stream
        cuda.Stream.synchronize cuda.runtime.getDevice cuda.runtime.getDeviceCount
        cuda.Stream.record cuda.Stream.wait_event cuda.Stream.__eq__ cuda.using_allocator
        cuda.alloc_pinned_memory cuda.PinnedMemoryPointer.ptr get_default_memory_pool
        cuda.Stream.begin_capture cuda.Stream.end_capture
        cuda.nccl.get_unique_id cuda.nccl.groupStart cuda.nccl.groupEnd cuda.nccl.NCCL_FLOAT32
        cuda.nccl.NCCL_SUM cuda.nccl.NcclCommunicator.allReduce
    """
    names = listed.split()
    job = with_real_cupy(
        "import operator, cupy, cupy.cuda.nccl\n"
        f"print(hasattr(cupy, 'is_stand_in'), len(operator.attrgetter(*{names})(cupy)))"
    )
    assert job.stdout == f"False {len(names)}\n", job.stderr


def test_the_real_cupy_without_a_gpu_costs_nothing_until_one_is_asked_for(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    job = with_real_cupy(
        "import cupy, tntcomm as tnt\n"
        "tnt.init()\n"
        "print(tnt.allreduce(1))\n"
        "tnt.barrier(algorithm='nccl')"
    )
    assert job.stdout == "1\n"
    assert "CommError: this rank has no GPU, or no NVIDIA driver" in job.stderr


def test_a_missing_driver_is_explained():
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        with pytest.raises(
            CommError, match=r"need NVIDIA's driver, which cannot be loaded: libcuda"
        ):
            driver.has_current_gpu()
    else:
        pytest.skip("this machine has a driver")

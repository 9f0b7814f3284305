"""Compiles the kernels with NVRTC, and keeps the result on disk.

CuPy's compiler would do, but it always flushes float32 subnormals to zero, and the host does not.
"""

import contextlib
import ctypes
import functools
import hashlib
import os
import tempfile
from pathlib import Path

from tntcomm._cuda import libraries
from tntcomm._errors import CUDA_EXTRA, CommError

_SOURCES = Path(__file__).with_name("kernels")
_CODES = Path(__file__).parents[1] / "_native" / "codes.h"
_PROGRAM = b'#include "move.cu"\n#include "reduce.cu"\n#include "spoil.cu"\n'
# A fused multiply-add would round otherwise than the host's kernels.
_OPTIONS = (b"--std=c++17", b"--fmad=false")
# A cached file is this line, the SHA-256 of the rest, and the machine code.
_FORMAT = b"tntcomm kernels 1\n"


@functools.cache
def _nvrtc() -> ctypes.CDLL:
    try:
        library = ctypes.CDLL(libraries.find("nvrtc"))
    except OSError as error:
        raise CommError(
            f"values on a GPU need NVRTC, which cannot be loaded ({error}); {CUDA_EXTRA}"
        ) from error
    library.nvrtcGetErrorString.restype = ctypes.c_char_p
    return library


def _sources() -> dict[bytes, bytes]:
    paths = [_CODES, *sorted(_SOURCES.glob("*.[ch]*"))]
    return {path.name.encode(): path.read_bytes() for path in paths}


def _strings(*texts: bytes) -> "ctypes.Array[ctypes.c_char_p]":
    return (ctypes.c_char_p * len(texts))(*texts)


def _fetch(program: ctypes.c_void_p, what: str) -> bytes:
    size = ctypes.c_size_t()
    getattr(_nvrtc(), f"nvrtcGet{what}Size")(program, ctypes.byref(size))
    buffer = ctypes.create_string_buffer(size.value)
    getattr(_nvrtc(), f"nvrtcGet{what}")(program, buffer)
    return buffer.raw


def compile_kernels(architecture: int) -> bytes:
    """Return machine code for, say, sm_80."""
    nvrtc, sources, program = _nvrtc(), _sources(), ctypes.c_void_p()
    options = _strings(*_OPTIONS, b"--gpu-architecture=sm_%d" % architecture)
    texts, names = _strings(*sources.values()), _strings(*sources)
    try:
        error = nvrtc.nvrtcCreateProgram(
            ctypes.byref(program), _PROGRAM, b"tntcomm.cu", len(sources), texts, names
        ) or nvrtc.nvrtcCompileProgram(program, len(options), options)
        if error:
            log = _fetch(program, "ProgramLog").rstrip(b"\0\n") or nvrtc.nvrtcGetErrorString(error)
            raise CommError(
                f"NVRTC cannot compile the kernels for sm_{architecture}: "
                + log.decode(errors="replace")
            )
        return _fetch(program, "CUBIN")
    finally:
        nvrtc.nvrtcDestroyProgram(ctypes.byref(program))


def _cache_file(architecture: int) -> Path:
    major, minor = ctypes.c_int(), ctypes.c_int()
    _nvrtc().nvrtcVersion(ctypes.byref(major), ctypes.byref(minor))
    key = repr((_FORMAT, _PROGRAM, _OPTIONS, _sources(), major.value, minor.value)).encode()
    folder = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(folder, "tntcomm", f"sm_{architecture}-{hashlib.sha256(key).hexdigest()[:32]}")


def _sealed(image: bytes) -> bytes:
    return _FORMAT + hashlib.sha256(image).digest() + image


def _store(path: Path, contents: bytes) -> None:
    """Many ranks may do this at once."""
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        written = Path(folder, path.name)
        written.write_bytes(contents)
        written.replace(path)


def cached_kernels(architecture: int) -> bytes:
    # A RuntimeError says that the user has no home.
    with contextlib.suppress(OSError, RuntimeError):
        contents = _cache_file(architecture).read_bytes()
        image = contents[len(_sealed(b"")) :]
        if contents == _sealed(image):
            return image
    image = compile_kernels(architecture)
    with contextlib.suppress(OSError, RuntimeError):
        _store(_cache_file(architecture), _sealed(image))
    return image

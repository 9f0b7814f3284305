"""Plays XLA's part for the handlers in bindings/jax, as JAX itself cannot use the stand-in."""

import ctypes
import functools
from ctypes import POINTER, c_char_p, c_int, c_int64, c_size_t, c_void_p
from pathlib import Path

import numpy as np
from gpu_jobs import to_gpu

import tntcomm as tnt
from tntcomm._api.ffi import table
from tntcomm._api.ffi.sites import ON_ANY_GPU, Traced
from tntcomm._arrays import gpu
from tntcomm._arrays.kinds import REGISTERED
from tntcomm._names import Call

FAILED_PRECONDITION, UNIMPLEMENTED = 9, 12
_HEAD = {"size": c_size_t, "extension": c_void_p}
# Places among the functions of XLA_FFI_Api.
_ERROR_CREATE, _STREAM_GET, _DEVICE_ORDINAL_GET = 0, 4, 17


def _struct(**fields):
    return type("Struct", (ctypes.Structure,), {"_fields_": list(fields.items())})


_Version = _struct(**_HEAD, major=c_int, minor=c_int)
_Api = _struct(**_HEAD, version=_Version, internal=c_void_p, functions=c_void_p * 18)
_Buffer = _struct(**_HEAD, dtype=c_int, data=c_void_p, ndim=c_int64, shape=POINTER(c_int64))
_Buffers = _struct(**_HEAD, count=c_int64, types=c_void_p, buffers=POINTER(POINTER(_Buffer)))
_Attributes = _struct(**_HEAD, count=c_int64, types=c_void_p, names=c_void_p, values=c_void_p)
_Scalar = _struct(dtype=c_int, value=POINTER(c_int64))
_Text = _struct(text=c_char_p, length=c_size_t)
_Frame = _struct(
    **_HEAD,
    api=POINTER(_Api),
    context=c_void_p,
    stage=c_int,
    operands=_Buffers,
    results=_Buffers,
    attributes=_Attributes,
)
_Metadata = _struct(size=c_size_t, version=_Version, traits=ctypes.c_uint32)
_Extension = _struct(size=c_size_t, type=c_int, next=c_void_p, metadata=POINTER(_Metadata))
_ErrorArguments = _struct(**_HEAD, message=c_char_p, code=c_int)
_StreamArguments = _struct(**_HEAD, context=POINTER(c_int64), stream=c_void_p)
_OrdinalArguments = _struct(**_HEAD, context=POINTER(c_int64), ordinal=ctypes.c_int32)


class XlaError(Exception):
    """Its arguments are the text and the code."""


_errors = []


def _new_error(text, code):
    _errors.append(XlaError(text, code))
    return len(_errors)


def _create_error(arguments):
    return _new_error(arguments[0].message.decode(), arguments[0].code)


def _get_stream(arguments):
    if not arguments[0].context:
        return _new_error("there is no stream", UNIMPLEMENTED)
    arguments[0].stream = arguments[0].context[0]
    return None


def _get_ordinal(arguments):
    arguments[0].ordinal = arguments[0].context[1]


@functools.cache
def _connect():
    """Return the handlers' library, XLA's side of the interface, and what must outlive that."""
    (path,) = Path(tnt.__file__).with_name("jax").glob("_ops_library*.so")
    library, api, callbacks = ctypes.CDLL(path), _Api(), []
    assert library.tnt_use_table(c_void_p(table.ADDRESS))
    for place, arguments, function in [
        (_ERROR_CREATE, _ErrorArguments, _create_error),
        (_STREAM_GET, _StreamArguments, _get_stream),
        (_DEVICE_ORDINAL_GET, _OrdinalArguments, _get_ordinal),
    ]:
        callbacks.append(ctypes.CFUNCTYPE(c_void_p, POINTER(arguments))(function))
        api.functions[place] = ctypes.cast(callbacks[-1], c_void_p)
    return library, api, callbacks


def _call(handler, frame):
    library, api, _ = _connect()
    frame.api = ctypes.pointer(api)
    if getattr(library, handler)(ctypes.byref(frame)):
        raise _errors.pop()


def traits_of(handler):
    metadata = _Metadata(traits=0xFFFF)
    extension = _Extension(type=1, metadata=ctypes.pointer(metadata))
    _call(handler, _Frame(extension=ctypes.addressof(extension)))
    return metadata.traits


def _buffers(arrays):
    """The first is the token."""
    buffers = [_Buffer()]
    for array in arrays:
        data = array.data.ptr if gpu.is_cupy(array) else array.ctypes.data
        shape = (c_int64 * len(array.shape))(*array.shape)
        buffers.append(_Buffer(data=data, ndim=len(shape), shape=shape))
    pointers = (POINTER(_Buffer) * len(buffers))(*map(ctypes.pointer, buffers))
    return _Buffers(count=len(buffers), buffers=pointers)


def _stand_in(leaf):
    return np.empty((0,) * len(leaf.shape), leaf.dtype)


class Compiled:
    """One call on a list of leaves like `x`, as tntcomm.jax traces and lowers it."""

    def __init__(self, collective, x, group=None, dest=None, source=None, **options):
        self.is_message = collective == "sendrecv"
        call = Call("broadcast" if self.is_message else collective, group, **options)
        # A peer that receives without a value then makes CuPy's arrays, and needs no JAX.
        (kind,) = (each for each in REGISTERED.values() if each.title == "CuPy")
        trace = functools.partial(Traced, kind, call, x, _stand_in, ON_ANY_GPU)
        self.sites = [None, trace()] if not self.is_message else []
        for sends, peer in [(True, dest), (False, source)] if self.is_message else ():
            self.sites.append(None if peer is None else trace((sends, peer, 0)))

    def __call__(self, operands, results, ordinal=None, platform="cuda", has_stream=True):
        """Run on CuPy's current stream, and return the results."""
        numbers = [c_int64(site.site if site else -1) for site in self.sites]
        attributes = [_Text(b"", 0), *(_Scalar(value=ctypes.pointer(each)) for each in numbers)]
        values = (c_void_p * 3)(*map(ctypes.addressof, attributes))
        context = (c_int64 * 2)(
            gpu.current_stream(gpu.current()).ptr, gpu.current() if ordinal is None else ordinal
        )
        frame = _Frame(
            context=ctypes.addressof(context) if has_stream else None,
            operands=_buffers(operands),
            results=_buffers(results),
            attributes=_Attributes(count=3, values=ctypes.addressof(values)),
        )
        name = "tnt_sendrecv" if self.is_message else "tnt_collective"
        _call(name + "_cuda" * (platform == "cuda"), frame)
        return results


def zeros_like(arrays):
    return [to_gpu(np.zeros(array.shape, array.dtype)) for array in arrays]

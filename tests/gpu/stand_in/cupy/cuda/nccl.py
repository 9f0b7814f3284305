"""A stand-in for `cupy.cuda.nccl`, which the benchmark takes for its peer."""

import ctypes
import struct

from . import nccl_library as _library

NCCL_SUM, NCCL_FLOAT32 = 0, 7
_IN_PROGRESS = 7
_communicators = []


class _Id(ctypes.Structure):
    _fields_ = (("internal", ctypes.c_char * 128),)


def get_unique_id():
    made = _Id()
    _library.ncclGetUniqueId(ctypes.byref(made))
    return bytes(made)


class NcclCommunicator:
    def __init__(self, ndev, commId, rank):
        self._comm, given = ctypes.c_void_p(), _Id.from_buffer_copy(commId)
        config = struct.pack("NIIi", 0, 0xCAFEBEEF, 0, 0)
        _library.ncclCommInitRankConfig(ctypes.byref(self._comm), ndev, given, rank, config)
        self._block()
        _communicators.append(self)

    def _block(self):
        state = ctypes.c_int(_IN_PROGRESS)
        while state.value == _IN_PROGRESS:
            _library.ncclCommGetAsyncError(self._comm, ctypes.byref(state))
        assert state.value == 0

    def allReduce(self, sendbuf, recvbuf, count, datatype, op, stream):
        operands = map(ctypes.c_size_t, (sendbuf, recvbuf, count))
        _library.ncclAllReduce(*operands, datatype, op, self._comm, ctypes.c_size_t(stream))


def groupStart():
    _library.ncclGroupStart()


def groupEnd():
    _library.ncclGroupEnd()
    for communicator in _communicators:
        communicator._block()

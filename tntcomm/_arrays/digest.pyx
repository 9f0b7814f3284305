"""Sums up an array's bits, whatever its strides and byte order, and without its padding."""

cimport numpy as cnp
from libc.string cimport memcpy, memset

from tntcomm._arrays.leaf cimport plain_type
from tntcomm._native cimport *

import numpy as np

cnp.import_array()

cdef enum:
    LANES = 8  # independent sums, which the processor works on at once
    SHORTEST_WITHOUT_GIL = 64 * 1024

_X87_MANTISSA_BITS, _X87_BYTES = 63, 10


def bits(array):
    for name in array.dtype.names or ():
        yield from bits(array[name])
    if array.dtype.names or not array.nbytes:
        return
    native = array.dtype if array.dtype.isnative else array.dtype.newbyteorder("=")
    raw = np.ascontiguousarray(array, native).reshape(-1).view(np.uint8)
    if array.dtype.char in "gG" and np.finfo(np.longdouble).nmant == _X87_MANTISSA_BITS:
        raw = raw.reshape(-1, np.longdouble().itemsize)[:, :_X87_BYTES].copy()
    yield raw


cdef uint64_t _mix_bytes(uint64_t signature, const char *data, size_t length) noexcept nogil:
    cdef uint64_t sums[LANES]
    cdef uint64_t words[LANES]
    cdef size_t row, lane, whole_rows = length // sizeof(words)
    memset(sums, 0, sizeof(sums))
    for row in range(whole_rows):
        for lane in range(<size_t>LANES):
            memcpy(words, data + (row * LANES + lane) * sizeof(uint64_t), sizeof(uint64_t))
            sums[lane] = tnt_mix(sums[lane], words[0])
    memset(words, 0, sizeof(words))
    memcpy(words, data + whole_rows * sizeof(words), length % sizeof(words))
    return tnt_mix_words(tnt_mix_words(signature, sums, LANES), words, LANES)


cdef uint64_t _mix_array(uint64_t signature, cnp.ndarray array) noexcept:
    cdef const char *data = cnp.PyArray_BYTES(array)
    cdef size_t length = cnp.PyArray_NBYTES(array)
    if length < SHORTEST_WITHOUT_GIL:
        return _mix_bytes(signature, data, length) if length else signature
    with nogil:
        return _mix_bytes(signature, data, length)


cdef int64_t digest(object array) except? -1:
    """It tells accidents apart, as a form's signature does, and is no defence against intent."""
    cdef uint64_t signature = 0
    if plain_type(array) != TNT_OPAQUE:
        return _mix_array(0, array)
    for raw in bits(array):
        signature = _mix_array(signature, raw)
    return signature

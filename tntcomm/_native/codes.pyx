"""Gives Python the C library's names. In a list of codes.h, a name's position is its code."""

from tntcomm._native cimport *

cdef extern from "codes.h":
    """
    static const char *const TYPE_LIST[] = {TNT_TYPES(TNT_NAME)};
    static const char *const OP_LIST[] = {TNT_OPS(TNT_NAME)};
    static const char *const COLLECTIVE_LIST[] = {TNT_COLLECTIVES(TNT_NAME)};
    """
    const char **TYPE_LIST
    const char **OP_LIST
    const char **COLLECTIVE_LIST

SIMD = tnt_best_kernels.name.decode()
TYPE_NAMES = tuple([TYPE_LIST[code].decode() for code in range(<int>TNT_OPAQUE)])
OPS = tuple([OP_LIST[code].decode() for code in range(<int>TNT_OP_COUNT)])
TRAITS = {
    COLLECTIVE_LIST[code].decode(): tnt_traits(<tnt_collective><int>code)[0]
    for code in range(<int>TNT_COLLECTIVE_COUNT)
}
NONE_TAG, ARRAY_TAG, FLATTENED, NO_AXIS = TNT_NONE_TAG, TNT_ARRAY_TAG, TNT_FLATTENED, TNT_NO_AXIS

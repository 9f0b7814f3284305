"""Checks a collective's arguments other than its values, and puts them in the engine's terms."""

from tntcomm._core cimport AUTO
from tntcomm._native cimport TNT_ALLGATHER, TNT_ALLREDUCE, TNT_BARRIER, TNT_BROADCAST, TNT_SUM

import operator

from tntcomm._names import ALGORITHMS, COLLECTIVES, COMPRESSIONS, OPS, Call, one_of

cdef dict OP_CODES = {name: code for code, name in enumerate(OPS)}
cdef dict ALGORITHM_CODES = {name: code for code, name in enumerate(ALGORITHMS)}
cdef dict COMPRESSION_CODES = {name: code for code, name in enumerate(COMPRESSIONS)}


cdef int _code(str argument, object name, dict codes) except -1:
    cdef bint is_text = name is None or isinstance(name, str)
    code = codes.get(name) if is_text else None
    if code is None:
        error = ValueError if is_text else TypeError
        raise error(f"{argument} must be {one_of(tuple(codes))}, not {name!r}")
    return code


cdef int _integer(str argument, object given) except? -1:
    try:
        return given if type(given) is int else operator.index(given)
    except TypeError:
        raise TypeError(f"{argument} must be an integer, not {given!r}") from None
    except OverflowError:
        raise ValueError(f"{argument} {given} is out of range") from None


cdef Options _options(tnt_collective collective, object algorithm) except *:
    cdef int code = AUTO if algorithm is "auto" else _code("algorithm", algorithm, ALGORITHM_CODES)
    return Options(collective, algorithm=code, op=0, compression=0, root=0, axis=0, flatten=False)


cdef Options allreduce_options(object op, object algorithm, object compression) except *:
    cdef Options options = _options(TNT_ALLREDUCE, algorithm)
    options.op = TNT_SUM if op is "sum" else _code("op", op, OP_CODES)
    if compression is not None:
        options.compression = _code("compression", compression, COMPRESSION_CODES)
    return options


cdef Options broadcast_options(object root, object algorithm) except *:
    cdef Options options = _options(TNT_BROADCAST, algorithm)
    options.root = _integer("root", root)
    return options


cdef Options allgather_options(object axis, object algorithm) except *:
    cdef Options options = _options(TNT_ALLGATHER, algorithm)
    options.flatten = axis is None
    options.axis = 0 if options.flatten else _integer("axis", axis)
    return options


cdef Options barrier_options(object algorithm) except *:
    return _options(TNT_BARRIER, algorithm)


cdef Options options_of(object call) except *:
    if call.collective == "allreduce":
        return allreduce_options(call.op, call.algorithm, call.compression)
    if call.collective == "broadcast":
        return broadcast_options(call.root, call.algorithm)
    if call.collective == "allgather":
        return allgather_options(call.axis, call.algorithm)
    return barrier_options(call.algorithm)


cdef object as_call(const Options *options, object group):
    return Call(
        COLLECTIVES[options.collective], group, ALGORITHMS[options.algorithm], OPS[options.op],
        COMPRESSIONS[options.compression], options.root, None if options.flatten else options.axis,
    )


def check(call):
    """Raise now what the call's arguments would raise later."""
    options_of(call)

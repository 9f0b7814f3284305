"""Checks a collective's arguments other than its values, and puts them in the engine's terms."""

from cpython.unicode cimport PyUnicode_AsUTF8AndSize

from tntcomm._engine.router cimport AUTO
from tntcomm._native cimport TNT_ALLGATHER, TNT_BROADCAST, TNT_REDUCE, TNT_SUM, tnt_reduces

import operator

from tntcomm._names import (
    ALGORITHMS, CALLS, COLLECTIVES, COMPRESSIONS, DERIVED, OPS, SERVED_BY, Call, one_of,
)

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


cdef int _algorithm(tnt_collective collective, object algorithm) except -1:
    cdef int code = _code("algorithm", algorithm, ALGORITHM_CODES)
    name = COLLECTIVES[collective]
    if name not in SERVED_BY[algorithm]:
        others = one_of([other for other in ALGORITHMS if name in SERVED_BY[other]])
        raise ValueError(f"algorithm {algorithm!r} has no {name}; use {others}")
    return code


cdef Options plain_options(tnt_collective collective, object algorithm="auto") except *:
    return Options(
        collective, code=collective,
        algorithm=AUTO if algorithm is "auto" else _algorithm(collective, algorithm), op=0,
        compression=0, root=0, axis=0, flatten=False, splits=NULL, name=<PyObject *>None,
    )


cdef Options reducing_options(
    tnt_collective collective, object op, object algorithm="auto", object compression=None
) except *:
    cdef Options options = plain_options(collective, algorithm)
    options.op = TNT_SUM if op is "sum" else _code("op", op, OP_CODES)
    if compression is not None:
        options.compression = _code("compression", compression, COMPRESSION_CODES)
    return options


cdef Options rooted_options(
    tnt_collective collective, object root, object algorithm="auto"
) except *:
    cdef Options options = plain_options(collective, algorithm)
    options.root = _integer("root", root)
    return options


cdef Options reduce_options(object op, object root) except *:
    cdef Options options = reducing_options(TNT_REDUCE, op)
    options.root = _integer("root", root)
    return options


cdef Options allgather_options(object axis, object algorithm) except *:
    cdef Options options = plain_options(TNT_ALLGATHER, algorithm)
    options.flatten = axis is None
    options.axis = 0 if options.flatten else _integer("axis", axis)
    return options


cdef const char *encode_name(object name, Py_ssize_t *length) except NULL:
    """The bytes last as long as `name` does."""
    if not isinstance(name, str):
        raise TypeError(f"name must be a str or None, not {name!r}")
    try:
        return PyUnicode_AsUTF8AndSize(name, length)
    except UnicodeEncodeError:
        raise ValueError(f"name must be valid Unicode, not {name!r}") from None


cdef Options options_of(object call) except *:
    """For the collectives that have ops, and those derived from them. Keep `call` alive."""
    cdef tnt_collective collective = COLLECTIVES.index(
        DERIVED.get(call.collective, call.collective)
    )
    cdef Options options
    if tnt_reduces(collective):
        options = reducing_options(collective, call.op, call.algorithm, call.compression)
    elif collective == TNT_BROADCAST:
        options = rooted_options(collective, call.root, call.algorithm)
    elif collective == TNT_ALLGATHER:
        options = allgather_options(call.axis, call.algorithm)
    else:
        options = plain_options(collective, call.algorithm)
    name = call.name
    options.code, options.name = CALLS.index(call.collective), <PyObject *>name
    return options


cdef object as_call(const Options *options, object group):
    return Call(
        COLLECTIVES[options.collective], group, ALGORITHMS[options.algorithm], OPS[options.op],
        COMPRESSIONS[options.compression], options.root, None if options.flatten else options.axis,
        <object>options.name,
    )


def check(call):
    """Raise now what the call's arguments would raise later."""
    options_of(call)

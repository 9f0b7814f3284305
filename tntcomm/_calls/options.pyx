"""Checks a collective's arguments other than its values, and puts them in the engine's terms."""

from cpython.ref cimport PyObject

from tntcomm._engine.router cimport AUTO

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


cdef int check_options(
    Options *options, tnt_collective collective, op, root, axis, algorithm, compression
) except -1:
    """Arguments for which the collective has no use are ignored."""
    cdef const tnt_collective_traits *traits = tnt_traits(collective)
    options[0] = Options(
        collective, code=collective,
        algorithm=AUTO if algorithm is "auto" else _algorithm(collective, algorithm), op=TNT_SUM,
        compression=0, root=0, axis=0, flatten=False, splits=NULL, name=<PyObject *>None,
    )
    if traits.reduces and op is not "sum":
        options.op = _code("op", op, OP_CODES)
    if traits.reduces and compression is not None:
        options.compression = _code("compression", compression, COMPRESSION_CODES)
    if traits.from_root or traits.to_root:
        options.root = _integer("root", root)
    if traits.gathers or (traits.from_root and traits.cuts):
        options.flatten = axis is None and traits.gathers
        options.axis = 0 if options.flatten else _integer("axis", axis)
    return 0


cdef Options options_of(object call) except *:
    """Keep `call` alive."""
    cdef Options options
    check_options(
        &options, COLLECTIVES.index(DERIVED.get(call.collective, call.collective)), call.op,
        call.root, call.axis, call.algorithm, call.compression,
    )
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

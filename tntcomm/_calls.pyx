"""Checks a collective's arguments and turns them into a request."""

cimport cython
cimport numpy as cnp
from libc.stdint cimport uint64_t
from libc.stdlib cimport malloc

from tntcomm._arrays.fusion cimport (
    adopt_gathered, assemble_result, fuse_for_allgather, fuse_for_broadcast, fuse_for_reduction,
)
from tntcomm._arrays.leaf cimport Leaf, adopt
from tntcomm._arrays.nest cimport (
    FOR_ALLGATHER, FOR_BROADCAST, FOR_BROADCAST_ROOT, FOR_FLAT_ALLGATHER, FOR_REDUCTION, as_bytes,
    flatten,
)
from tntcomm._core cimport AUTO
from tntcomm._native cimport (
    TNT_ALLGATHER, TNT_ALLREDUCE, TNT_BARRIER, TNT_BROADCAST, TNT_MISMATCH, TNT_NEEDS_FORM,
    TNT_SUM, TNT_UNEVEN, tnt_begin_description, tnt_extent, tnt_form, tnt_op, tnt_write_bytes,
)
from tntcomm._operation cimport WRONG_ROOM, Notice

import operator

import numpy as np

from tntcomm import _messages
from tntcomm._arrays import literals
from tntcomm._arrays.description import materialise, read, texts
from tntcomm._errors import MismatchError
from tntcomm._names import ALGORITHMS, COLLECTIVES, OPS, one_of

cdef dict OP_CODES = {name: code for code, name in enumerate(OPS)}
cdef dict ALGORITHM_CODES = {name: code for code, name in enumerate(ALGORITHMS)}
cdef cnp.dtype BYTE = np.dtype(np.uint8)
cdef int LONGEST_REASON = 1000


cdef int _code(str argument, object name, dict codes) except -1:
    cdef bint is_text = isinstance(name, str)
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
    return Options(collective, op=0, algorithm=code, root=0, axis=0, flatten=False)


cdef Options allreduce_options(object op, object algorithm, object compression) except *:
    cdef Options options = _options(TNT_ALLREDUCE, algorithm)
    options.op = TNT_SUM if op is "sum" else _code("op", op, OP_CODES)
    if compression is not None:
        raise ValueError(f"compression must be None, not {compression!r}")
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


cdef Nest flatten_for(const Options *options, object value, bint is_root):
    if options.collective == TNT_BROADCAST:
        return flatten(value, "x", FOR_BROADCAST_ROOT if is_root else FOR_BROADCAST, 0)
    if options.collective == TNT_ALLGATHER:
        use = FOR_FLAT_ALLGATHER if options.flatten else FOR_ALLGATHER
        return flatten(value, "x", use, options.axis)
    return flatten(value, "x", FOR_REDUCTION, 0)


@cython.final
cdef class _Broadcast(Request):
    cdef object _collect(self):
        cdef Operation *operation = &self.operation
        if operation.descriptions == NULL or not (operation.learns_form or self.value.texts):
            return assemble_result(self.value, self.out)
        sent = read(operation.descriptions[:operation.notices.length]).value
        cdef cnp.npy_intp length = operation.notices.detail
        cdef char *stream = operation.received
        if operation.learns_form:
            operation.received = NULL
            return materialise(sent, adopt(stream, BYTE, 1, &length))
        holder = self.value if self.out is None else self.out
        for leaf, text in zip((<Nest>holder).texts, texts(sent)):
            (<Leaf>leaf).result = text
        return assemble_result(self.value, self.out)


@cython.final
cdef class _Allgather(Request):
    cdef object _collect(self):
        if self.operation.notices != NULL:
            adopt_gathered(self.value, &self.operation.transfer.layout, self.operation.extents)
        return assemble_result(self.value, self.out)

    cdef object _explain(self):
        if self.operation.status != WRONG_ROOM:
            return Request._explain(self)
        cdef Py_ssize_t index = 0, count = len(self.value.leaves)
        cdef Notice *notices = self.operation.notices
        ranks = range(self.communicator.size)
        for index in range(count):
            total = sum([notices[rank * count + index].length for rank in ranks])
            rooms = [notices[rank * count + index].detail for rank in ranks]
            wrong = [rank for rank in ranks if rooms[rank] not in (-1, total)]
            if wrong:
                break
        name = "out" + self.value.name_of(self.value.leaves[index]).removeprefix("x")
        if self.communicator.rank in wrong:
            room = rooms[self.communicator.rank]
            return ValueError(f"{name} has length {room} on the axis, but the result has {total}")
        return MismatchError(
            f"{_messages.name_ranks(wrong)} refused {self.communicator.place(&self.operation)}: "
            f"there {name} does not have the result's length, {total}. No output was touched."
        )


cdef int address(
    Operation *operation, Communicator communicator, const Options *options,
    tnt_description *description,
) except -1:
    """Fill in all of the operation but its layout."""
    if not 0 <= options.root < communicator.size:
        raise ValueError(
            f"root must be a rank of {communicator.name}, from 0 to {communicator.size - 1}, "
            f"not {options.root}"
        )
    cdef int algorithm = communicator.resolve(options.algorithm)
    operation.route = communicator.route(options.collective, algorithm, options.root)
    operation.transfer.collective = options.collective
    operation.transfer.op = <tnt_op>options.op
    operation.transfer.root = options.root
    operation.description = description
    operation.header.call = description.words[0] = (
        <uint64_t>options.root << 32 | algorithm << 16 | options.op << 8 | options.collective
    )
    operation.header.form = tnt_form(description)
    operation.header.lengths = description.lengths
    return 0


cdef Request _new_request(Communicator communicator, const Options *options, Nest value):
    cdef Request request
    if options.collective == TNT_BROADCAST:
        request = _Broadcast.__new__(_Broadcast)
    elif options.collective == TNT_ALLGATHER:
        request = _Allgather.__new__(_Allgather)
    else:
        request = Request.__new__(Request)
    request.communicator = communicator
    request.value = value
    address(&request.operation, communicator, options, &value.description)
    return request


cdef Request prepare(Communicator communicator, const Options *options, Nest value, object out):
    cdef Request request = _new_request(communicator, options, value)
    cdef Operation *operation = &request.operation
    cdef bint is_root = communicator.rank == options.root
    if out is not None:
        request.out = flatten(
            out, "out", FOR_BROADCAST if options.collective == TNT_BROADCAST else FOR_REDUCTION, 0
        )
        if request.out.description.structure != value.description.structure:
            raise ValueError(_messages.different_structure(
                as_bytes(&request.out.description), as_bytes(&value.description)
            ))
    request.make_spans(len(value.leaves))

    if options.collective == TNT_ALLREDUCE:
        fuse_for_reduction(value, request.out, operation.transfer.op, &operation.transfer.layout)
    elif options.collective == TNT_BROADCAST:
        fuse_for_broadcast(value, request.out, is_root, &operation.transfer.layout)
        operation.learns_form = value.top is None and not is_root
        if operation.learns_form:
            operation.header.form = 0
        if operation.learns_form or value.texts is not None:
            operation.header.flags = TNT_NEEDS_FORM
    elif options.collective == TNT_ALLGATHER:
        operation.extents = <tnt_extent *>malloc((len(value.leaves) + 1) * sizeof(tnt_extent))
        if operation.extents == NULL:
            raise MemoryError
        if fuse_for_allgather(
            value, request.out, communicator.size, &operation.transfer.layout, operation.extents
        ):
            operation.header.flags = TNT_UNEVEN
    return request


cdef Request prepare_call(Communicator communicator, const Options *options, object x, object out):
    cdef bint is_root = communicator.rank == options.root
    if x is None and options.collective == TNT_BROADCAST and not is_root:
        x = out
    return prepare(communicator, options, flatten_for(options, x, is_root), out)


cdef int refuse(Communicator communicator, tnt_collective collective, object error) except -1:
    """Take the turn of a call that raised `error`, so that later calls stay paired."""
    cdef Options options = _options(collective, "auto")
    cdef Nest nothing = flatten(None, "x", FOR_REDUCTION, 0)
    reason = f"{type(error).__name__}: {error}"[:LONGEST_REASON]
    cdef bytes encoded = literals.head(literals.Tag.REFUSED) + literals.encode(reason)
    tnt_begin_description(&nothing.description)
    tnt_write_bytes(&nothing.description, encoded, len(encoded))
    cdef Request request = _new_request(communicator, &options, nothing)
    request.operation.header.flags = TNT_MISMATCH
    request.start()
    return 0


def call(Communicator communicator, str collective, x, op="sum"):
    """Run one of the library's own collectives."""
    cdef Options options
    communicator.check_usable()
    if collective == "allreduce":
        options = allreduce_options(op, "auto", None)
    elif collective == "broadcast":
        options = broadcast_options(0, "auto")
    else:
        options = allgather_options(0, "auto")
    return prepare_call(communicator, &options, x, None).run()


def decline(Communicator communicator, str collective, error):
    """As `refuse`, for callers in Python."""
    communicator.check_usable()
    refuse(communicator, COLLECTIVES.index(collective), error)

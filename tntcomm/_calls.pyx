"""Turns a collective's options and values into a request."""

cimport cython
cimport numpy as cnp
from libc.stdint cimport uint64_t
from libc.stdlib cimport calloc

from tntcomm._arrays.fusion cimport (
    adopt_gathered, assemble_result, fuse_for_allgather, fuse_for_broadcast, fuse_for_reduction,
)
from tntcomm._arrays.leaf cimport NO_GPU, SYMBOLIC, Leaf, adopt, current_stream
from tntcomm._arrays.nest cimport (
    FOR_ALLGATHER, FOR_BROADCAST, FOR_BROADCAST_ROOT, FOR_FLAT_ALLGATHER, FOR_REDUCTION, Use,
    as_bytes, flatten,
)
from tntcomm._core cimport AUTO, NCCL, SHARED
from tntcomm._cuda.device cimport attach
from tntcomm._cuda.driver cimport check
from tntcomm._cuda.visit cimport BY_NCCL, BY_NCCL_IF_EXACT, BY_ROUNDS, BY_STAGING, take_result
from tntcomm._native cimport (
    TNT_ALLGATHER, TNT_ALLREDUCE, TNT_BARRIER, TNT_BFLOAT16, TNT_BROADCAST, TNT_FLOAT16,
    TNT_MISMATCH, TNT_NEEDS_FORM, TNT_NEEDS_NCCL, TNT_ON_GPU, TNT_OPAQUE, TNT_UNEVEN,
    tnt_begin_description, tnt_extent, tnt_form, tnt_op, tnt_span, tnt_type, tnt_write_bytes,
)
from tntcomm._operation cimport WRONG_ROOM, Notice
from tntcomm._options cimport barrier_options, options_of
from tntcomm._transport.nccl cimport nccl_reduces

import numpy as np

from tntcomm import _messages
from tntcomm._arrays import gpu, literals
from tntcomm._arrays.description import materialise, read, texts
from tntcomm._errors import MismatchError
from tntcomm._names import COLLECTIVES, OPS

cdef cnp.dtype BYTE = np.dtype(np.uint8)
cdef int LONGEST_REASON = 1000
cdef tnt_type[3] NARROW_TYPES = [TNT_OPAQUE, TNT_FLOAT16, TNT_BFLOAT16]  # by compression


cdef Nest flatten_for(const Options *options, object value, bint is_root, object stand_in=None):
    cdef Use use = FOR_REDUCTION
    if options.collective == TNT_BROADCAST:
        use = FOR_BROADCAST_ROOT if is_root else FOR_BROADCAST
    elif options.collective == TNT_ALLGATHER:
        use = FOR_FLAT_ALLGATHER if options.flatten else FOR_ALLGATHER
    return flatten(value, "x", use, options.axis, stand_in)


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
            self._take_from_gpu()
        return assemble_result(self.value, self.out)

    cdef int _take_from_gpu(self) except -1:
        """Copy what the engine allocated there into CuPy's memory, which follows its streams."""
        cdef Operation *operation = &self.operation
        cdef Py_ssize_t index
        cdef Leaf leaf
        for index, leaf in enumerate(self.value.leaves):
            if operation.extents[index].allocated:
                operation.extents[index].allocated = False
                check(take_result(
                    operation.visit.gpu, cnp.PyArray_BYTES(leaf.buffer),
                    operation.transfer.layout.spans[index].output, cnp.PyArray_NBYTES(leaf.buffer),
                    current_stream(leaf.gpu),
                ))
        return 0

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
        <uint64_t>options.root << 32 | options.compression << 24 | algorithm << 16
        | options.op << 8 | options.collective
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
        if max(value.tracing, request.out.tracing) >= SYMBOLIC:
            raise TypeError("out= cannot be used inside tf.function; assign the result instead")
        if request.out.description.structure != value.description.structure:
            raise ValueError(_messages.different_structure(
                as_bytes(&request.out.description), as_bytes(&value.description)
            ))
    request.make_spans(len(value.leaves))

    if options.collective == TNT_ALLREDUCE:
        fuse_for_reduction(
            value, request.out, operation.transfer.op, NARROW_TYPES[options.compression],
            &operation.transfer.layout,
        )
    elif options.collective == TNT_BROADCAST:
        fuse_for_broadcast(value, request.out, is_root, &operation.transfer.layout)
        operation.learns_form = value.top is None and not is_root
        if operation.learns_form:
            operation.header.form = 0
        if operation.learns_form or value.texts is not None:
            operation.header.flags = TNT_NEEDS_FORM
    elif options.collective == TNT_ALLGATHER:
        operation.extents = <tnt_extent *>calloc(len(value.leaves) + 1, sizeof(tnt_extent))
        if operation.extents == NULL:
            raise MemoryError
        if fuse_for_allgather(
            value, request.out, communicator.size, &operation.transfer.layout, operation.extents
        ):
            operation.header.flags = TNT_UNEVEN
    if value.gpu != NO_GPU or options.algorithm == NCCL:
        _send_to_gpu(request, options)
    return request


cdef int _check_for_nccl(Nest value, const Operation *operation) except -1:
    cdef const tnt_span *span
    cdef Leaf leaf
    if value.gpu == NO_GPU and operation.transfer.collective != TNT_BARRIER:
        raise ValueError(
            'algorithm="nccl" needs a value with a leaf on a GPU, on every rank; use "auto"'
        )
    for index, leaf in enumerate(value.leaves):
        span = &operation.transfer.layout.spans[index]
        if operation.transfer.collective != TNT_ALLREDUCE or not (span.on_gpu or value.stand_in):
            continue
        if not nccl_reduces(<tnt_type>span.wire_type, operation.transfer.op):
            raise ValueError(
                f"{value.name_of(leaf)} is {leaf.array.dtype}, for which NCCL has no "
                f'"{OPS[operation.transfer.op]}"; use algorithm="auto", "ring" or "tree"'
            )
    return 0


cdef int _send_to_gpu(Request request, const Options *options) except -1:
    cdef Communicator communicator = request.communicator
    cdef Operation *operation = &request.operation
    cdef int ordinal = request.value.gpu, algorithm = communicator.resolve(options.algorithm)
    cdef Py_ssize_t index
    for index in range(len(request.value.leaves)):
        operation.transfer.layout.spans[index].on_gpu = (
            (<Leaf>request.value.leaves[index]).gpu != NO_GPU
        )
    if options.algorithm == NCCL:
        _check_for_nccl(request.value, operation)
        operation.header.flags |= TNT_NEEDS_NCCL
    if ordinal == NO_GPU:  # a barrier, which a rank that does not name NCCL must not pass for
        ordinal = gpu.current()
        operation.header.lengths += 1
    attach(&communicator.channel.wires.device, ordinal, communicator.size, communicator.name)
    operation.header.flags |= TNT_ON_GPU
    operation.visit.gpu = communicator.channel.wires.device.stream.gpu
    if algorithm == AUTO or algorithm == NCCL:
        operation.visit.way = BY_NCCL if algorithm == NCCL else BY_NCCL_IF_EXACT
    else:
        operation.visit.way = BY_STAGING if algorithm == SHARED else BY_ROUNDS
    if communicator.size > 1 and operation.visit.way != BY_STAGING:
        operation.visit.schedules = communicator.schedules(
            options.collective, AUTO if algorithm == NCCL else algorithm, options.root
        )
    return request.follow_stream() if request.value.stand_in is None else 0


cdef int refuse(Communicator communicator, tnt_collective collective, object error) except -1:
    """Take the turn of a call that raised `error`, so that later calls stay paired."""
    if not isinstance(error, Exception):
        communicator.interrupt()
        return 0
    cdef Options options = barrier_options("auto")
    options.collective = collective
    cdef Nest nothing = flatten(None, "x", FOR_REDUCTION, 0)
    reason = f"{type(error).__name__}: {error}"[:LONGEST_REASON]
    cdef bytes encoded = literals.head(literals.Tag.REFUSED) + literals.encode(reason)
    tnt_begin_description(&nothing.description)
    tnt_write_bytes(&nothing.description, encoded, len(encoded))
    cdef Request request = _new_request(communicator, &options, nothing)
    request.operation.header.flags = TNT_MISMATCH
    return request.enqueue()


def run_own(Communicator communicator, call, x):
    """Run one of the library's own collectives."""
    cdef Options options = options_of(call)
    communicator.check_usable()
    cdef Nest value = flatten_for(&options, x, communicator.rank == options.root)
    return prepare(communicator, &options, value, None).run()


def decline(Communicator communicator, str collective, error):
    """As `refuse`, for callers in Python."""
    communicator.check_usable()
    refuse(communicator, COLLECTIVES.index(collective), error)

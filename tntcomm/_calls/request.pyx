"""Requests: a call's memory while the engine uses it, and then its result or error."""

cimport numpy as cnp
from libc.stdint cimport uintptr_t
from libc.stdlib cimport free, malloc

from tntcomm._arrays.forms cimport Piece, rebuild
from tntcomm._arrays.leaf cimport NO_GPU, RECORDED, Leaf, current_stream, new_array, stream_on
from tntcomm._arrays.nest cimport FOR_BROADCAST, FOR_REDUCTION, flatten
from tntcomm._calls.fusion cimport adopt_outputs, assemble_result, check_structure, fuse
from tntcomm._cuda.driver cimport check
from tntcomm._cuda.stream_sync cimport (
    StreamSync, drop_result, record_ready_event, take_result, wait_done_event,
)
from tntcomm._diagnostics.location cimport locate_start
from tntcomm._engine.builder cimport (
    begin_copy, has_received, has_result, layout_of, learns_form, order_of, own_rows, rank_of,
    release_operation, roots_description, roots_words, rows_from, set_location, set_storage,
    size_of, status_of, sync_of, take_received, take_received_on_gpu, traits_of,
)
from tntcomm._engine.explain cimport explain_failure, peers_departure, warn_of_stall
from tntcomm._engine.matching cimport EAGER_BYTES
from tntcomm._engine.progress cimport (
    explain_background, poll, run_in_background, start_in_background, try_inline, wait_device,
)
from tntcomm._engine.status cimport CLOSED, INTERRUPTED, PEER_LOST, PENDING, RAISED, SUCCEEDED
from tntcomm._engine.work_queue cimport WorkQueue, has_failed, submit
from tntcomm._native cimport *

import copy
import logging
import os
import threading
import warnings

import numpy as np

from tntcomm._arrays import gpu
from tntcomm._arrays.description import read, texts
from tntcomm._arrays.kinds import Ended

cnp.import_array()

cdef cnp.dtype INT64 = np.dtype(np.int64), UINT8 = np.dtype(np.uint8)
cdef object log = logging.getLogger("tntcomm")
cdef set warned = set()
cdef object concluding = threading.RLock()


def _renew_lock():
    """The thread that may have held it at the fork does not exist in the child."""
    global concluding
    concluding = threading.RLock()


os.register_at_fork(after_in_child=_renew_lock)


cdef class Request(RequestBase):
    """A call that proceeds in the background: from `start`, `start_send` or `start_recv`.

    Leave the input and `out` alone until `wait` has returned.
    """

    def __init__(self):
        raise TypeError("a Request comes from start(), start_send() or start_recv()")

    def __dealloc__(self):
        release_operation(&self.operation)
        free(self.storage)

    def done(self):
        """Return whether `wait` would return or raise at once."""
        cdef bint has_ended = self._has_ended()
        if has_ended and status_of(&self.operation) == SUCCEEDED and self.stream is None:
            if self.is_plain or not has_result(&self.operation):
                self.wait()  # which lets go of the input, and can neither fail nor take time
        return has_ended

    def wait(self):
        """Block until the call has ended. Return its result, or raise its error."""
        if not self.concluded:
            self.communicator.check_process()
            self.await_end()
            self.communicator.reap()
            if self.is_plain and status_of(&self.operation) == SUCCEEDED:
                self.concluded, self.held = True, None
                return self.result
            with concluding:  # several threads may wait for one request
                self._conclude_once()
                self.communicator.unreported.pop(self, None)
        if self.error is not None:
            raise self.error
        return self.result

    cdef int reserve(self, size_t leaves) except -1:
        if leaves <= 1:
            set_storage(&self.operation, &self.only_leaf, &self.only_views, leaves)
            return 0
        self.storage = <LeafStorage *>malloc(leaves * (sizeof(LeafStorage) + sizeof(LeafViews)))
        if self.storage == NULL:
            raise MemoryError
        set_storage(&self.operation, self.storage, <LeafViews *>(self.storage + leaves), leaves)
        return 0

    cdef object run(self):
        """Take the group's next sequence number, and return the result."""
        cdef Communicator communicator = self.communicator
        cdef StreamSync *sync = sync_of(&self.operation)
        if sync.gpu != NULL:
            sync.returns_early = self.value.top is not None and not self.value.may_be_donated
        communicator.run(&self.operation, self, None)
        if not sync.mark:
            return self._conclude()
        communicator.hold(self)
        run_in_background(&communicator.queue, is_urgent=False)
        if not sync.returns_early:
            communicator.block_on_gpu(&self.operation)
        communicator.reap()  # the engine's notice that the work has ended may have come too soon
        self.has_returned = status_of(&self.operation) == SUCCEEDED
        return self._conclude()

    cdef int follow_stream(self) except -1:
        """Have the work on the GPU follow what the caller's stream has now."""
        self.value.order_streams(cupy_first=False)  # again, as the results' memory is new
        self.stream = stream_on(sync_of(&self.operation).gpu.ordinal)
        return record_ready_event(sync_of(&self.operation), <void *><uintptr_t>self.stream.ptr)

    cdef int locate_at(self, bytes location) except -1:
        self.location = location
        set_location(&self.operation, location)
        return 0

    cdef int enqueue(self) except -1:
        """Take the group's next sequence number without waiting for it."""
        cdef Communicator communicator = self.communicator
        self.locate_at(locate_start())
        communicator.hold(self)
        submit(&communicator.queue, &self.operation)
        if not try_inline(&communicator.queue, &self.operation, False):
            start_in_background(&communicator.queue, &self.operation)
        return 0

    cdef Request start(self):
        self.is_the_users = True
        self.enqueue()  # first, as a warning may be an error
        cdef str reason = explain_background(&self.communicator.queue, &self.operation)
        if reason is not None and reason not in warned:
            warned.add(reason)
            warnings.warn(f"{reason} advance only inside tntcomm calls", RuntimeWarning)
        return self

    cdef bint _has_ended(self) except -1:
        cdef WorkQueue *queue = &self.communicator.queue
        cdef bint ended
        with nogil:
            ended = poll(queue, &self.operation) and wait_device(queue, &self.operation, False)
        warn_of_stall(queue, self.communicator.name)
        return ended

    cdef int await_end(self) except -1:
        if status_of(&self.operation) == PENDING:
            try_inline(&self.communicator.queue, &self.operation, True)
        return self.communicator.block_on_gpu(&self.operation)

    cdef int _conclude_once(self) except -1:
        if self.concluded:
            return 0
        try:
            self.result = self._conclude()
            # CuPy's pool hands the memory that is dropped here to the stream that allocated it.
            if self.stream is not None:
                gpu.follow_current_stream(self.stream, sync_of(&self.operation).gpu.ordinal)
            self.value = self.out = self.late_out = self.held = self.stream = None
        except Exception as error:
            self.error = error
        self.concluded = True
        return 0

    cdef object _conclude(self):
        if status_of(&self.operation) != SUCCEEDED:
            raise self._explain()
        if sync_of(&self.operation).event != NULL:
            check(wait_done_event(
                sync_of(&self.operation), current_stream(sync_of(&self.operation).gpu.ordinal)
            ))
        return self._collect()

    cdef object _collect(self):
        cdef const tnt_collective_traits *traits = traits_of(&self.operation)
        cdef Nest holder = self.value if self.out is None else self.out
        if not has_result(&self.operation):
            return None
        if learns_form(&self.operation):
            return received_value(self.communicator, &self.operation, self.late_out)
        if holder.texts and (form := roots_description(&self.operation)) is not None:
            for leaf, text in zip(holder.texts, texts(read(form).value)):
                (<Leaf>leaf).result = text
        if traits.gathers or traits.exchanges:
            adopt_outputs(&self.operation, self.value)
        result = assemble_result(self.value, self.out)
        if self.late_out is not None:
            result = _fill(self.late_out, result)
        counts = received_counts(&self.operation) if traits.exchanges else None
        if self.record is not None:
            record_call(self.record, self.value, result, counts, None)
        return result if counts is None else (result, counts)

    cdef object _explain(self):
        return explain(self.communicator, &self.operation, self.value, NULL)


cdef object recorder_for(Nest value, object call, Communicator communicator, bint has_out):
    """For a recorded value that no op carries."""
    cdef Leaf leaf
    inputs = {
        index: leaf.value for index, leaf in enumerate(value.leaves)
        if leaf.tracing == RECORDED and leaf.library is value.tracer
    }
    return value.tracer.recorder(call, communicator, inputs, has_out)


cdef int record_call(object record, Nest value, object result, counts, serials) except -1:
    cdef Nest made = flatten(result, "the result", FOR_BROADCAST, 0)
    results = [(<Leaf>leaf).value for leaf in made.leaves]
    record(Ended(results, [(<Leaf>leaf).axis for leaf in value.leaves], counts, serials))
    return 0


cdef object explain(
    Communicator communicator, const Operation *operation, Nest value, const P2pOp *p2p
):
    """As `explain_failure`, for a caller that raises the error. The group and the job note that."""
    cdef WorkQueue *queue = &communicator.queue
    if status_of(operation) < PEER_LOST:
        return explain_failure(queue, operation, communicator.name, value, p2p)
    communicator.reap()
    communicator.has_raised |= has_failed(queue)
    # After an interrupt no Python code may run here: it would take an op's pending exception.
    if communicator.opening_error is None:
        error = explain_failure(queue, operation, communicator.name, value, p2p)
    else:
        error = copy.copy(communicator.opening_error)
    if communicator.is_shrunk:
        return _add_shrink_hint(communicator, error)
    control, departure = communicator.context.control, peers_departure(queue)
    if error.ranks:
        control.noticed.update(error.ranks)
    if departure == RAISED:
        control.announce_saving(None)
    elif departure in (CLOSED, INTERRUPTED):  # its exception may be passing a `with` block
        control.announce_saving(error.ranks)
    return error


cdef object _add_shrink_hint(Communicator communicator, error):
    """A retry loop that has left out `group=` would catch this error for ever, so warn too."""
    hint = f"Pass the group that shrink returned as group=, in place of {communicator.name}."
    if not communicator.has_warned_of_shrink:
        communicator.has_warned_of_shrink = True
        log.warning("tntcomm: a call was made on a group that has been shrunk. %s", hint)
    error.args = (f"{error} {hint}",)
    return error


cdef bint _is_replaced_by(Leaf given, Leaf leaf) except -1:
    """Whether a leaf of `out` gives way to a result of its own library, device and elements."""
    if given.is_mutable or given.is_variable or given.library is None:
        return False
    return (given.library, given.home, given.elements) == (leaf.library, leaf.home, leaf.elements)


cdef object _fill(object out, object result):
    """Copy a result into an `out` that could not be checked before the call."""
    cdef Request copier = Request.__new__(Request)
    cdef Nest value = flatten(result, "the result", FOR_REDUCTION, 0)
    cdef Nest target = flatten(out, "out", FOR_REDUCTION, 0)
    cdef tnt_span *span
    cdef Leaf leaf, given
    check_structure(target, value)
    for leaf, given in zip(value.leaves, target.leaves):
        if given.is_mutable and given.home != leaf.home:  # the root has its leaf elsewhere
            leaf.bring_to_host(with_data=True)
            leaf.home = given.home
        elif _is_replaced_by(given, leaf):  # so the result is placed as `given` is
            leaf.value, leaf.shortcut = given.value, None
    begin_copy(&copier.operation)
    copier.reserve(len(value.leaves))
    fuse(&copier.operation, value, target, TNT_SUM, guesses=False)
    for index, leaf in enumerate(value.leaves):
        if leaf.gpu != NO_GPU:  # `finish` copies it
            span = &layout_of(&copier.operation).spans[index]
            leaf.buffer, span.output = leaf.array, <char *>span.input
    tnt_copy_input(layout_of(&copier.operation), tnt_range(0, layout_of(&copier.operation).bytes))
    return assemble_result(value, target)


cdef object _adopt_on_gpu(Operation *operation):
    """Return the leaves that have stayed on a GPU as CuPy's bytes, which follow its streams."""
    cdef size_t length
    cdef char *received = take_received_on_gpu(operation, &length)
    cdef int ordinal = sync_of(operation).gpu.ordinal
    try:
        block, stream = gpu.empty((length,), UINT8, ordinal), stream_on(ordinal)
    except BaseException:
        drop_result(sync_of(operation).gpu, received)
        raise
    check(take_result(
        sync_of(operation).gpu, <char *><uintptr_t>block.data.ptr, received, length,
        <void *><uintptr_t>stream.ptr,
    ))
    return block


cdef object build_received(
    Communicator communicator, Operation *operation, const char *description, size_t described,
    Arrival arrival,
):
    """Return the value of a receiver that has learnt the form. `arrival` is new."""
    cdef size_t length
    arrival.group, arrival.order = communicator, order_of(operation)
    if sync_of(operation).received != NULL:
        arrival.on_gpu = _adopt_on_gpu(operation)
    cdef char *packed = take_received(operation, &length)
    arrival.takes_gpu = length > EAGER_BYTES  # so that the next such value can stay on the GPU
    return rebuild(description, described, packed, length, arrival)


cdef object received_value(Communicator communicator, Operation *operation, object out):
    """The result of a collective on a rank that has learnt the form."""
    cdef size_t described
    if not has_received(operation):  # the engine has filled `out`
        return out
    cdef const char *description = roots_words(operation, &described)
    cdef int sharers = size_of(operation) if traits_of(operation).cuts else 0
    cdef Arrival arrival = Arrival.__new__(Arrival)
    arrival.piece = Piece(rank_of(operation), sharers, own_rows(operation))
    result = build_received(communicator, operation, description, described, arrival)
    return result if out is None else _fill(out, result)


cdef object received_counts(const Operation *alltoall):
    cdef cnp.npy_intp rank, size = size_of(alltoall)
    cdef cnp.ndarray counts = new_array(INT64, 1, &size)
    for rank in range(size):
        (<int64_t *>cnp.PyArray_DATA(counts))[rank] = rows_from(alltoall, <int>rank)
    return counts

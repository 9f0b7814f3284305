"""Requests: a call's memory while the engine uses it, and then its result or error."""

cimport cython
cimport numpy as cnp
from libc.stdint cimport int64_t, uintptr_t
from libc.stdlib cimport free, malloc

from tntcomm._arrays.fusion cimport adopt_gathered, assemble_result
from tntcomm._arrays.leaf cimport JAX, Leaf, adopt, current_stream
from tntcomm._cuda.driver cimport check
from tntcomm._cuda.stream_sync cimport record_ready_event, take_result, wait_done_event
from tntcomm._diagnostics.explain cimport format_callers
from tntcomm._diagnostics.location cimport locate
from tntcomm._engine.operation cimport release_operation
from tntcomm._engine.progress cimport explain_background, poll, run_in_background, wait_device
from tntcomm._engine.work_queue cimport WorkQueue, submit
from tntcomm._native cimport (
    TNT_ALLTOALL, TNT_BARRIER, TNT_BROADCAST, TNT_REDUCE, TNT_SCATTER, tnt_has_result, tnt_notice,
    tnt_share_of_rows, tnt_total_length, tnt_traits,
)
from tntcomm._transport.status cimport SUCCEEDED, WRONG_LENGTH

import functools
import threading
import warnings

import numpy as np

from tntcomm._arrays import gpu
from tntcomm._arrays.description import materialise, read, texts
from tntcomm._diagnostics import wording
from tntcomm._errors import MismatchError

cdef cnp.dtype BYTE = np.dtype(np.uint8)
cdef set warned = set()
cdef object concluding = threading.RLock()


cdef class Request(RequestBase):
    """A call that proceeds in the background: from a plan's `start`, `start_send` or `start_recv`.

    Leave the input and `out` alone until `wait` has returned.
    """

    def __init__(self):
        raise TypeError("a Request comes from a plan's start(), start_send() or start_recv()")

    def __dealloc__(self):
        release_operation(&self.operation)
        free(self.operation.extents)
        if self.operation.transfer.layout.spans != &self.only_span:
            free(self.operation.transfer.layout.spans)

    def done(self):
        """Return whether `wait` would return or raise at once."""
        return self._has_ended()

    def wait(self):
        """Block until the call has ended. Return its result, or raise its error."""
        if not self.concluded:
            self.communicator.check_process()
            self.await_end()
            self.communicator.reap()
            with concluding:  # several threads may wait for one request
                self._conclude_once()
                self.communicator.unreported.pop(self, None)
        if self.error is not None:
            raise self.error
        return self.result

    cdef int make_spans(self, size_t count) except -1:
        cdef tnt_span *spans = &self.only_span
        if count > 1:
            spans = <tnt_span *>malloc(count * sizeof(tnt_span))
            if spans == NULL:
                raise MemoryError
        self.operation.transfer.layout.spans = spans
        return 0

    cdef object run(self):
        """Take the group's next sequence number, and return the result."""
        cdef Communicator communicator = self.communicator
        communicator.run(&self.operation, self, None)
        if not self.operation.sync.mark:
            return self._conclude()
        communicator.hold(self)
        run_in_background(&communicator.queue)
        # JAX refuses to donate an array that is still held here.
        if self.operation.transfer.collective == TNT_BARRIER or any(
            [(<Leaf>leaf).kind == JAX for leaf in self.value.leaves]
        ):
            communicator.block_on_gpu(&self.operation)
            communicator.reap()
        self.has_returned = self.operation.status == SUCCEEDED
        return self._conclude()

    cdef int follow_stream(self) except -1:
        """Have the work on the GPU follow what the caller's stream has now."""
        self.stream = gpu.current_stream(self.operation.sync.gpu.ordinal)
        return record_ready_event(&self.operation.sync, <void *><uintptr_t>self.stream.ptr)

    cdef int locate_at(self, bytes location) except -1:
        self.location = location
        self.operation.location = location
        return 0

    cdef int enqueue(self) except -1:
        """Take the group's next sequence number without waiting for it."""
        cdef Communicator communicator = self.communicator
        self.locate_at(locate())
        communicator.hold(self)
        submit(&communicator.queue, &self.operation)
        run_in_background(&communicator.queue)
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
        self.communicator.warn_of_stall()
        return ended

    cdef int await_end(self) except -1:
        return self.communicator.block_on_gpu(&self.operation)

    cdef int _conclude_once(self) except -1:
        if self.concluded:
            return 0
        try:
            self.result = self._conclude()
            # CuPy's pool hands the memory that is dropped here to the stream that allocated it.
            if self.stream is not None:
                gpu.follow_current_stream(self.stream, self.operation.sync.gpu.ordinal)
            self.value = self.out = self.held = self.stream = None
        except Exception as error:
            self.error = error
        self.concluded = True
        return 0

    cdef object _conclude(self):
        if self.operation.status != SUCCEEDED:
            raise self._explain()
        if self.operation.sync.gpu != NULL:
            wait_done_event(&self.operation.sync, current_stream(self.operation.sync.gpu.ordinal))
        return self._collect()

    cdef object _collect(self):
        return assemble_result(self.value, self.out)

    cdef object _explain(self):
        return self.communicator.explain(&self.operation)


def _share(int rank, int size, rows):
    return tnt_share_of_rows(rows, size, rank)


cdef object explain_length(Communicator communicator, const Operation *operation, Nest value):
    """For an allgather in which some rank's `out` is wrong. `value` is None for a lone array."""
    cdef size_t index = 0, count = operation.transfer.layout.count
    cdef const tnt_notice *notices = operation.notices
    cdef int64_t total = 0
    cdef int rank
    for index in range(count):
        total = tnt_total_length(notices + index, count, communicator.size)
        capacities = [notices[rank * count + index].detail for rank in range(communicator.size)]
        wrong = [rank for rank in range(communicator.size) if capacities[rank] not in (-1, total)]
        if wrong:
            break
    name = "out" if value is None else "out" + value.name_of(value.leaves[index]).removeprefix("x")
    if communicator.rank in wrong:
        capacity = capacities[communicator.rank]
        return ValueError(f"{name} has length {capacity} on the axis, but the result has {total}")
    return MismatchError(
        f"{wording.format_ranks(wrong)} refused {communicator.place(operation)}: "
        f"there {name} does not have the result's length, {total}. No output was touched."
        + format_callers(operation, communicator.size)
    )


cdef object explain_uneven(Communicator communicator, const Operation *operation):
    """For a call in which some rank runs under XLA, where the result's length is fixed."""
    text = wording.uneven_under_xla(communicator.place(operation))
    return MismatchError(text + format_callers(operation, communicator.size))


@cython.final
cdef class _FromRoot(Request):
    cdef object _collect(self):
        cdef Operation *operation = &self.operation
        if operation.descriptions == NULL or not (operation.learns_form or self.value.texts):
            return assemble_result(self.value, self.out)
        sent = read(operation.descriptions[:operation.notices.length]).value
        cdef cnp.npy_intp length = operation.notices.detail
        cdef char *packed = operation.received
        if operation.learns_form:
            operation.received = NULL
            share = None
            if operation.transfer.collective == TNT_SCATTER:
                share = functools.partial(_share, self.communicator.rank, self.communicator.size)
            return materialise(sent, adopt(packed, BYTE, 1, &length), share)
        holder = self.value if self.out is None else self.out
        for leaf, text in zip((<Nest>holder).texts, texts(sent)):
            (<Leaf>leaf).result = text
        return assemble_result(self.value, self.out)


@cython.final
cdef class _Gathering(Request):
    cdef object _collect(self):
        if not tnt_has_result(&self.operation.transfer, self.communicator.rank):
            return None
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
                    operation.sync.gpu, cnp.PyArray_BYTES(leaf.buffer),
                    operation.transfer.layout.spans[index].output, cnp.PyArray_NBYTES(leaf.buffer),
                    current_stream(leaf.gpu),
                ))
        return 0

    cdef object _explain(self):
        if self.operation.status != WRONG_LENGTH:
            return Request._explain(self)
        return explain_length(self.communicator, &self.operation, self.value)


@cython.final
cdef class _Reduce(Request):
    cdef object _collect(self):
        has_result = tnt_has_result(&self.operation.transfer, self.communicator.rank)
        return assemble_result(self.value, None) if has_result else None


@cython.final
cdef class _Alltoall(Request):
    cdef object _collect(self):
        cdef const tnt_notice *incoming = self.operation.notices + self.communicator.size
        cdef int rank
        counts = np.array(
            [incoming[rank].length for rank in range(self.communicator.size)], np.int64
        )
        adopt_gathered(self.value, &self.operation.transfer.layout, self.operation.extents)
        return assemble_result(self.value, None), counts

    cdef object _explain(self):
        if self.operation.status != WRONG_LENGTH:
            return Request._explain(self)
        return explain_uneven(self.communicator, &self.operation)


cdef Request new_request(tnt_collective collective):
    if collective == TNT_BROADCAST or collective == TNT_SCATTER:
        return _FromRoot.__new__(_FromRoot)
    if tnt_traits(collective).gathers:
        return _Gathering.__new__(_Gathering)
    if collective == TNT_ALLTOALL:
        return _Alltoall.__new__(_Alltoall)
    return _Reduce.__new__(_Reduce) if collective == TNT_REDUCE else Request.__new__(Request)

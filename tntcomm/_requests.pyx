"""Requests whose results are not simply the arrays that were reserved for them."""

cimport cython
cimport numpy as cnp
from libc.stdint cimport int64_t

from tntcomm._arrays.fusion cimport adopt_gathered, assemble_result
from tntcomm._arrays.leaf cimport Leaf, adopt, current_stream
from tntcomm._cuda.driver cimport check
from tntcomm._cuda.visit cimport take_result
from tntcomm._native cimport (
    TNT_ALLTOALL, TNT_BROADCAST, TNT_REDUCE, TNT_SCATTER, tnt_gathers, tnt_has_result, tnt_notice,
    tnt_share_of_rows, tnt_total_length,
)
from tntcomm._operation cimport WRONG_ROOM

import functools

import numpy as np

from tntcomm import _messages
from tntcomm._arrays.description import materialise, read, texts
from tntcomm._errors import MismatchError

cdef cnp.dtype BYTE = np.dtype(np.uint8)


def _share(int rank, int size, rows):
    return tnt_share_of_rows(rows, size, rank)


cdef object explain_room(Communicator communicator, const Operation *operation, Nest value):
    """For an allgather in which some rank's `out` is wrong. `value` is None for a lone array."""
    cdef size_t index = 0, count = operation.transfer.layout.count
    cdef const tnt_notice *notices = operation.notices
    cdef int64_t total = 0
    cdef int rank
    for index in range(count):
        total = tnt_total_length(notices + index, count, communicator.size)
        rooms = [notices[rank * count + index].detail for rank in range(communicator.size)]
        wrong = [rank for rank in range(communicator.size) if rooms[rank] not in (-1, total)]
        if wrong:
            break
    name = "out" if value is None else "out" + value.name_of(value.leaves[index]).removeprefix("x")
    if communicator.rank in wrong:
        room = rooms[communicator.rank]
        return ValueError(f"{name} has length {room} on the axis, but the result has {total}")
    return MismatchError(
        f"{_messages.name_ranks(wrong)} refused {communicator.place(operation)}: "
        f"there {name} does not have the result's length, {total}. No output was touched."
    )


@cython.final
cdef class _FromRoot(Request):
    cdef object _collect(self):
        cdef Operation *operation = &self.operation
        if operation.descriptions == NULL or not (operation.learns_form or self.value.texts):
            return assemble_result(self.value, self.out)
        sent = read(operation.descriptions[:operation.notices.length]).value
        cdef cnp.npy_intp length = operation.notices.detail
        cdef char *stream = operation.received
        if operation.learns_form:
            operation.received = NULL
            share = None
            if operation.transfer.collective == TNT_SCATTER:
                share = functools.partial(_share, self.communicator.rank, self.communicator.size)
            return materialise(sent, adopt(stream, BYTE, 1, &length), share)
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
                    operation.visit.gpu, cnp.PyArray_BYTES(leaf.buffer),
                    operation.transfer.layout.spans[index].output, cnp.PyArray_NBYTES(leaf.buffer),
                    current_stream(leaf.gpu),
                ))
        return 0

    cdef object _explain(self):
        if self.operation.status != WRONG_ROOM:
            return Request._explain(self)
        return explain_room(self.communicator, &self.operation, self.value)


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
        if self.operation.status != WRONG_ROOM:
            return Request._explain(self)
        return MismatchError(_messages.uneven_under_xla(self.communicator.place(&self.operation)))


cdef Request new_request(tnt_collective collective):
    if collective == TNT_BROADCAST or collective == TNT_SCATTER:
        return _FromRoot.__new__(_FromRoot)
    if tnt_gathers(collective):
        return _Gathering.__new__(_Gathering)
    if collective == TNT_ALLTOALL:
        return _Alltoall.__new__(_Alltoall)
    return _Reduce.__new__(_Reduce) if collective == TNT_REDUCE else Request.__new__(Request)

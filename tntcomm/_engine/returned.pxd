# A group's calls that native ops have returned from while their work was still on a GPU. They have
# no request, so this keeps what is needed to wait for one or to report its failure. For any thread.

from tntcomm._engine.matching cimport P2pOp
from tntcomm._engine.operation cimport Operation
from tntcomm._native cimport *

cdef struct ReturnedCall:  # copies, whose pointers to the call's own memory are void
    Operation operation  # first, for its node
    P2pOp p2p
    bint is_message

cdef struct ReturnedCalls:
    int lock, count
    tnt_queue calls

cdef bint note_returned(
    ReturnedCalls *returned, const Operation *operation, const P2pOp *p2p
) noexcept nogil
cdef bint first_unfinished(ReturnedCalls *returned, ReturnedCall *copy) noexcept nogil
cdef void forget_returned(ReturnedCalls *returned) noexcept nogil

cdef inline bint has_returned_calls(const ReturnedCalls *returned) noexcept nogil:
    return tnt_load(&returned.count)

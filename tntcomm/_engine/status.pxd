# How an operation has ended. The control plane also sends one as the reason why a rank has left.

cdef enum Status:
    PENDING
    SUCCEEDED
    # All ranks learn these together, and the group works on.
    MISMATCHED
    WRONG_LENGTH  # the given output of an allgather or alltoall has the wrong length on some rank
    OVERFLOWED  # a sum or product of Python's ints does not fit in int64
    REFUSED_ON_GPU  # the path that the call names cannot run
    # These end the group.
    PEER_LOST
    TIMED_OUT
    INTERRUPTED
    CLOSED
    TRANSPORT_FAILED
    GPU_FAILED
    OUT_OF_MEMORY
    WRONG_THREAD  # one that may not call the transport had to
    SHRUNK  # this member has begun to shrink the group
    RAISED  # its program has died of an exception
    DIED  # only as the cause of PEER_LOST: its process ended without leaving the group

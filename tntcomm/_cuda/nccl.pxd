# An error stays in `Nccl.error`.

from tntcomm._native cimport *

cdef extern from "nccl_api.h" nogil:
    ctypedef struct tnt_nccl_id:
        pass

cdef enum NcclFunction:
    NCCL_ALLREDUCE, NCCL_REDUCE, NCCL_REDUCE_SCATTER
    NCCL_BROADCAST, NCCL_ALLGATHER, NCCL_SEND, NCCL_RECEIVE

cdef struct NcclCall:
    NcclFunction function
    const char *source
    char *target
    size_t count
    int type, op, peer  # the peer may be a root

# One rank's end of a NCCL communicator.
cdef struct Nccl:
    void *comm
    void *stream
    NcclCall *calls  # of the next batch
    size_t count, capacity
    int error  # the first NCCL error code; a caller checks it after a batch
    char detail[256]  # NCCL's own account of that error

cdef int nccl_version() noexcept nogil
cdef bint nccl_reduces(tnt_type type, tnt_op op) noexcept nogil
cdef str explain_nccl(const Nccl *nccl)

# These only build a batch.
cdef void add_reduction(
    Nccl *nccl, NcclFunction function, const char *source, char *target, size_t length,
    tnt_type type, tnt_op op, int root,
) noexcept nogil
cdef void add_transfer(
    Nccl *nccl, NcclFunction function, const char *source, char *target, size_t length, int peer
) noexcept nogil
cdef uint64_t hash_connections(const Nccl *nccl) noexcept nogil

# Hold the lock of nccl_lock.pxi for these.
cdef void make_id(Nccl *nccl, tnt_nccl_id *id) noexcept nogil
cdef void connect(Nccl *nccl, const tnt_nccl_id *id, int rank, int size, bint blocks) noexcept nogil
cdef void run_batch(Nccl *nccl) noexcept nogil
cdef bint is_ready(Nccl *nccl) noexcept nogil
cdef void destroy(void *comm) noexcept nogil
cdef void abort(void *comm) noexcept nogil

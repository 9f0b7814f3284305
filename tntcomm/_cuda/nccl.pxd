# Hold the lock of nccl_lock.pxi for every call. An error stays in `Nccl.error`.

from tntcomm._native cimport *

cdef extern from "nccl_api.h" nogil:
    ctypedef struct tnt_nccl_id:
        pass

# One rank's end of a NCCL communicator. No call on it blocks for a peer.
cdef struct Nccl:
    void *comm
    void *stream
    int error  # the first NCCL error code; a caller checks it after a batch of calls
    char detail[256]  # NCCL's own account of that error

cdef int nccl_version() noexcept nogil
cdef bint nccl_reduces(tnt_type type, tnt_op op) noexcept nogil
cdef void make_id(Nccl *nccl, tnt_nccl_id *id) noexcept nogil
cdef void connect(Nccl *nccl, const tnt_nccl_id *id, int rank, int size) noexcept nogil
cdef bint is_ready(Nccl *nccl) noexcept nogil
cdef void destroy(void *comm) noexcept nogil
cdef void abort(void *comm) noexcept nogil
cdef str explain_nccl(const Nccl *nccl)

cdef void begin_batch(Nccl *nccl) noexcept nogil
cdef void end_batch(Nccl *nccl) noexcept nogil
cdef void allreduce(
    Nccl *nccl, const char *source, char *target, size_t length, tnt_type type, tnt_op op
) noexcept nogil
cdef void broadcast(
    Nccl *nccl, const char *source, char *target, size_t length, int root
) noexcept nogil
cdef void allgather(Nccl *nccl, const char *source, char *target, size_t length) noexcept nogil
cdef void send(Nccl *nccl, const char *source, size_t length, int peer) noexcept nogil
cdef void receive(Nccl *nccl, char *target, size_t length, int peer) noexcept nogil

from tntcomm._cuda.nccl cimport Nccl
from tntcomm._cuda.stream cimport Buffer, Stream
from tntcomm._native cimport tnt_layout, tnt_transfer, tnt_type

# Contiguous device memory of one type: a large leaf where it lies, or small ones packed together.
cdef struct Bucket:
    const char *input
    char *output
    size_t bytes
    tnt_type type
    bint is_packed

cdef struct Buckets:
    const tnt_transfer *whole
    int rank, size, blocks
    bint by_nccl  # its own collectives will run, and not a schedule
    Bucket *all  # `blocks` for each, whose outputs lie one after another
    size_t count
    char *is_packed  # by leaf
    unsigned packed_types  # a bit for each
    Buffer scratch
    tnt_transfer on_host  # the other leaves
    tnt_layout *host_parts

cdef bint pack_buckets(
    Buckets *buckets, Stream *stream, const tnt_transfer *transfer, int rank, int size, bint by_nccl
) noexcept nogil
cdef void run_collectives(const Buckets *buckets, Nccl *nccl) noexcept nogil
cdef void run_alone(const Buckets *buckets, Stream *stream) noexcept nogil
cdef void unpack_buckets(Buckets *buckets, Stream *stream) noexcept nogil

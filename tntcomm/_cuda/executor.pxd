from tntcomm._cuda.buckets cimport Buckets
from tntcomm._cuda.nccl cimport Nccl
from tntcomm._cuda.stream cimport Buffer, Stream
from tntcomm._transport.executor cimport Program

cdef struct Rounds:
    const Program *program
    const Buckets *buckets
    size_t bucket, segment, segment_bytes
    int round
    Buffer incoming  # a round's messages that wait to be reduced

cdef void begin_rounds(
    Rounds *rounds, const Program *program, const Buckets *buckets
) noexcept nogil
cdef void post_round(Rounds *rounds, Stream *stream, Nccl *nccl) noexcept nogil
cdef void finish_round(Rounds *rounds, Stream *stream) noexcept nogil

cdef inline bint has_rounds(const Rounds *rounds) noexcept nogil:
    return rounds.bucket < rounds.buckets.count

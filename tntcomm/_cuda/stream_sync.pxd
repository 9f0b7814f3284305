# For the caller's thread: record before submitting, wait before using the results, then end.

from libc.stdint cimport int64_t

from tntcomm._cuda.driver cimport Gpu
from tntcomm._transport.executor cimport Route

cdef enum GpuMethod:  # what the call's algorithm asks for, where NCCL can run
    BY_STAGING
    BY_ROUNDS
    BY_NCCL_IF_EXACT  # else by rounds
    BY_NCCL  # likewise, where NCCL has the op at all

cdef enum Obstacle:
    NO_OBSTACLE, PLACED_APART, LACKS_NCCL, OTHER_NCCL, SHARES_GPU

# Why NCCL cannot run, and a rank or two that show it.
cdef struct NcclCheck:
    Obstacle obstacle
    int rank, other

# What an operation needs on a GPU. With `gpu` NULL, this rank has no leaf there.
cdef struct StreamSync:
    const Gpu *gpu
    GpuMethod method
    const Route *schedules
    void *event  # first when the inputs are ready, then when the results are; or NULL
    int64_t mark  # of the group's stream, after the operation's work
    NcclCheck nccl_check

cdef int record_ready_event(StreamSync *sync, void *stream) except -1
cdef int wait_done_event(const StreamSync *sync, void *stream) except -1
cdef int take_result(
    const Gpu *gpu, char *target, char *source, size_t length, void *stream
) noexcept nogil
cdef int drain(const Gpu *gpu) noexcept nogil
cdef void drop_result(const Gpu *gpu, char *memory) noexcept nogil
cdef void end_sync(StreamSync *sync) noexcept nogil

# For the caller's thread: record before submitting, wait before using the results, then end.

from tntcomm._cuda.driver cimport Gpu
from tntcomm._native cimport *
from tntcomm._transport.executor cimport Route

cdef enum GpuMethod:  # what the call's algorithm asks for
    BY_QUICKEST  # that keeps the rules of arithmetic
    BY_NCCL  # wherever it has the op at all
    IN_RANK_ORDER
    BY_ROUNDS
    BY_STAGING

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
    int64_t mark  # of the device's stream, after the operation's work
    const int64_t *completed  # that stream's last mark that counts
    char *received  # the leaves of a receiver that had no value; see `place_received`
    size_t received_bytes
    bint returns_early  # the caller will use the results without asking whether they are valid
    NcclCheck refusal  # of a call that insists on NCCL

cdef inline bint is_refused(const StreamSync *sync) noexcept nogil:
    return sync.refusal.obstacle != NO_OBSTACLE

cdef inline bint is_done_on_gpu(const StreamSync *sync) noexcept nogil:
    return not sync.mark or sync.mark <= tnt_load_long(sync.completed)

cdef int record_ready_event(StreamSync *sync, void *stream) except -1
cdef int try_ready_event(StreamSync *sync, void *stream) noexcept nogil
cdef int check_ready_event(int error) except -1
cdef int wait_done_event(const StreamSync *sync, void *stream) noexcept nogil
cdef int download(
    const Gpu *gpu, const tnt_layout *layout, char *packed, void *stream
) noexcept nogil
cdef int upload(
    const Gpu *gpu, const tnt_layout *layout, const char *packed, void *stream
) noexcept nogil
cdef int take_result(
    const Gpu *gpu, char *target, char *source, size_t length, void *stream
) noexcept nogil
cdef int drain(const Gpu *gpu) noexcept nogil
cdef void drop_result(const Gpu *gpu, char *memory) noexcept nogil
cdef void end_sync(StreamSync *sync) noexcept nogil

from libc.stdint cimport int64_t, uint64_t

from tntcomm._cuda.buckets cimport Buckets
from tntcomm._cuda.executor cimport Rounds
from tntcomm._cuda.nccl cimport Nccl
from tntcomm._cuda.nccl_init cimport NcclInit
from tntcomm._cuda.ordering cimport LaunchStamp
from tntcomm._cuda.staging cimport Staging
from tntcomm._cuda.stream cimport Stream
from tntcomm._cuda.stream_sync cimport StreamSync
from tntcomm._native cimport (
    tnt_load, tnt_load_long, tnt_progress, tnt_span, tnt_store_long, tnt_transfer,
)

cdef enum Task:
    IDLE, CHOOSING, INITIALIZING, OPENING_WINDOW, CLOSING_WINDOW, ENDING
    PROPOSING, DECIDING, QUEUEING, CONNECTING, POSTING, SETTLING, UNPACKING

# A group's means of moving leaves that are on a GPU. Zeroed, it serves a rank that has none.
cdef struct Device:
    int attached  # to a GPU, and not yet closed; any thread may load it
    int64_t completed  # the last mark passed before any peer failed; any thread may load it
    int64_t checked  # the last mark passed before NCCL was found free of errors
    Stream stream
    Nccl nccl
    NcclInit init
    Staging staging
    Buckets buckets
    Rounds rounds
    LaunchStamp launch
    uint64_t *proposals  # for the stamp, by rank
    tnt_transfer gathering  # of those or of the RankInfos
    tnt_span gathered

    # The operation in hand.
    StreamSync *sync
    const tnt_transfer *transfer
    int rank, size
    bint placed_alike, insists
    Task task
    const tnt_transfer *for_host  # to be run before the next call, or NULL

cdef int attach(Device *device, int ordinal, int size, str name) except -1
cdef void begin_on_device(
    Device *device, StreamSync *sync, const tnt_transfer *transfer, int rank, int size,
    bint placed_alike, bint insists,
) noexcept nogil
cdef tnt_progress advance_device(Device *device) noexcept nogil
cdef char *allocate_on_device(Device *device, size_t length) noexcept nogil
cdef bint watch(Device *device) noexcept nogil
cdef bint wind_down(Device *device) noexcept nogil
cdef void close_device(Device *device) noexcept nogil
cdef void free_device(Device *device) noexcept nogil
cdef str explain_device(const Device *device)

cdef inline bint is_in_flight(const Device *device) noexcept nogil:
    """Whether the GPU has work of this group that is not known to have ended."""
    return tnt_load(&device.attached) and (
        tnt_load_long(&device.completed) < tnt_load_long(&device.stream.marked)
    )

cdef inline bint is_done_on_gpu(const Device *device, const StreamSync *sync) noexcept nogil:
    return sync.mark <= tnt_load_long(&device.completed)

cdef inline void confirm_completion(Device *device) noexcept nogil:
    """Call after `watch`, and after then finding that no peer has failed."""
    tnt_store_long(&device.completed, device.checked)

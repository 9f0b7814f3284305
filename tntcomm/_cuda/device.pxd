# Only a group's driver calls these, but for `attach`. Only `wind_down` waits for the GPU.

from tntcomm._cuda.nccl cimport Nccl, tnt_nccl_id
from tntcomm._cuda.stream cimport Buffer, Stream
from tntcomm._cuda.stream_sync cimport NcclCheck, StreamSync
from tntcomm._native cimport *
from tntcomm._transport.executor cimport Program

# Contiguous device memory of one type: a large leaf where it lies, or small ones packed together.
cdef struct Bucket:
    const char *input
    char *output
    size_t bytes
    tnt_type type
    bint is_packed

cdef struct Buckets:  # see buckets.pxi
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

cdef struct Rounds:  # see executor.pxi
    const Program *program
    const Buckets *buckets
    size_t bucket, segment, segment_bytes
    int round
    Buffer incoming  # a round's messages that wait to be reduced

cdef inline bint has_rounds(const Rounds *rounds) noexcept nogil:
    return rounds.bucket < rounds.buckets.count

cdef enum InitStage:
    UNASKED, COMPARING, SHARING_ID, DECIDED

# What a rank tells the others before they use NCCL together.
cdef struct RankInfo:
    uint64_t gpu
    uint64_t nccl_version
    tnt_nccl_id id

cdef struct NcclInit:  # see nccl_init.pxi
    InitStage stage
    NcclCheck nccl_check  # once decided
    tnt_nccl_id id  # of the group's communicator, unless refused
    RankInfo *infos  # by rank

# An operation's place in the launch order. Zeroed, it has none.
cdef struct LaunchStamp:
    uint64_t stamp
    uint64_t key  # breaks ties; equal on a group's ranks, and different for each group
    bint is_listed
    LaunchStamp *next

cdef struct Staging:  # see staging.pxi
    char *pinned  # two buffers, kept from call to call
    const tnt_transfer *whole
    tnt_transfer window  # the one in hand, as the host sees it
    tnt_layout *parts  # of that window, one for each block
    int rank, blocks
    size_t window_bytes, windows, current
    int64_t filled[2]  # the mark after which the host may use each buffer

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
cdef void close_device(Device *device, bint must_abort) noexcept nogil
cdef void free_device(Device *device) noexcept nogil
cdef str explain_device(const Device *device)

cdef inline bint uses_nccl(const Device *device) noexcept nogil:
    return device.nccl.comm != NULL

cdef inline bint is_launching(const Device *device) noexcept nogil:
    """Whether NCCL may have work of the operation in hand, which no mark covers yet."""
    return uses_nccl(device) and device.task != IDLE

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

# Only a group's advancer calls these, but for `attach`. Only `wind_down` waits for the GPU.
# Any thread may call `await_last_launches` and what deals with remains, once the group has failed.

from tntcomm._cuda.driver cimport Gpu, tnt_ipc_handle
from tntcomm._cuda.nccl cimport Nccl, tnt_nccl_id
from tntcomm._cuda.stream cimport Buffer, Stream
from tntcomm._cuda.stream_sync cimport NcclCheck, StreamSync
from tntcomm._native cimport *
from tntcomm._transport.executor cimport Program

cdef enum:
    REMEMBERED_BATCHES = 256
    WHOLE_GROUP = -1

# Contiguous device memory of one type: a leaf where it lies, or small ones packed together.
cdef struct Bucket:
    const char *input
    char *output
    size_t bytes
    tnt_type type
    bint is_packed

cdef struct Buckets:  # see buckets.pxi
    const tnt_transfer *whole
    int rank, size, parts
    bint sums_for_mean  # so the division is left to the unpacking
    Bucket *all  # `parts` for each
    size_t count, capacity_bytes
    char *is_packed  # by leaf
    unsigned packed_types  # a bit for each
    Buffer scratch
    bint has_host_leaves
    tnt_transfer on_host  # those
    tnt_layout *host_parts

cdef struct Rounds:  # see rounds.pxi
    const Program *program
    size_t bucket, fragment, fragment_bytes
    int round
    int places  # how many messages of a round may wait to be reduced
    bint has_aside
    size_t place_bytes
    Buffer incoming  # those messages, and then the chunk that is kept aside

# What a rank tells the others before their first transfer between GPUs.
cdef struct RankInfo:
    uint64_t gpu
    uint64_t nccl_version
    tnt_nccl_id id

cdef enum SurveyStep:
    UNASKED, COMPARING_GPUS, SHARING_ID, SURVEYED

cdef struct Survey:  # see survey.pxi
    SurveyStep step
    RankInfo *infos  # by rank
    NcclCheck nccl_check
    bint is_one_gpu  # that all ranks share
    tnt_nccl_id id  # of the communicator, if there may be one

# An operation's place in the launch order. Zeroed, it has none.
cdef struct LaunchStamp:
    uint64_t stamp
    uint64_t key  # breaks ties; equal on a device's ranks, and different for each device
    bint is_listed
    LaunchStamp *next

# A call of NCCL that has a thread of its own; see nccl_threads.pxi.
cdef struct NcclJob:
    Nccl nccl
    const Gpu *gpu
    tnt_nccl_id id
    int rank, size
    bint blocks, makes_comm
    int has_ended  # set by the first of its thread and a teardown that gives up on it
    int is_half_free

cdef enum LaunchStep:
    PROPOSING, DECIDING, QUEUEING, CONNECTING, AWAITING_COMM, POSTING, RUNNING, SETTLING

cdef struct Launch:  # see nccl_paths.pxi
    LaunchStep step
    LaunchStamp stamp
    Nccl nccl
    NcclJob *job  # or NULL
    uint64_t connected[REMEMBERED_BATCHES]  # hashes of batches that have run

cdef struct Staging:  # see staging.pxi
    char *pinned  # two buffers, kept from call to call
    tnt_transfer window  # the one in hand, as the host sees it
    tnt_layout *parts  # of that window
    size_t window_bytes, windows, current
    int64_t filled[2]  # the mark after which the host may use each buffer
    bint is_open  # the host has the current window

# A buffer that a process exports; see ipc_buffers.pxi.
cdef struct IpcBuffer:
    const Gpu *gpu
    char *memory  # in this process
    size_t bytes
    uint64_t id
    tnt_ipc_handle handle
    IpcBuffer *next

# What a rank tells the others at the start of a transfer by IPC.
cdef struct IpcOffer:
    uint64_t id  # 0 if it has no buffer
    tnt_ipc_handle handle
    size_t longest, slot_bytes

cdef enum IpcStep:
    OFFERING, MAPPING, FILLING, READING

cdef enum IpcVerdict:  # on a transfer, from the best to the worst
    WORKS, LACKS_MEMORY, NEVER_WORKS

cdef struct Ipc:  # see ipc.pxi
    IpcStep step
    IpcVerdict verdict
    bint has_worked
    IpcBuffer *lent  # or NULL
    IpcOffer *offers  # by rank
    const char **buffers  # by rank
    size_t window_bytes, windows, current
    int64_t filled

cdef enum Stage:
    IDLE, STARTING, COMPARING, SURVEYING, ON_PATH, LEAVING_PATH, MEASURING_HOST, ENDING

# What a group's devices have in common. Zeroed, it is that of a rank that has used no GPU.
cdef struct Devices:
    const Gpu *gpu
    int attached  # to that GPU, and not yet closed; any thread may load it
    int is_wanted  # the advancer asks a thread that waits to `attach`; that thread clears this
    Device *first
    int is_closed  # and so may have remains; any thread may load it
    # The owner sets the rest.
    bint survives  # the job is to outlive a rank
    int job_rank
    const int64_t *timeout

# One way in which leaves on a GPU travel. It may hand a transfer to another before any output is
# touched. Both functions are called within the GPU's context.
cdef struct GpuPath:
    bint (*begin)(Device *device) noexcept nogil  # False if the host has no memory
    # It asks for the host's help by leaving a transfer in `for_host`.
    tnt_progress (*advance)(Device *device) noexcept nogil
    bint waits_for_peers  # its kernels do, so they end only if the peers' do, or by an abort

# The means of moving leaves on a GPU among some ranks: a group's, or a sender and a receiver.
cdef struct Device:
    Devices *group
    Device *next
    int64_t order  # among the group's; its ranks agree on it
    int rank, size  # among its own ranks
    int peer  # of its messages, in the group; or WHOLE_GROUP
    int64_t lives_checked_at
    void *drained  # an event after its last work, if it was closed in the midst of some
    bint lacks_drained  # CUDA failed to make or to record that event
    int64_t completed  # the last mark passed before any peer failed; any thread may load it
    int64_t checked  # the last mark passed before NCCL was found free of errors
    Stream stream
    uint64_t *pinned_words  # that the GPU reads or writes: one for each rank, then a flag
    Survey survey
    Buckets buckets
    Staging staging
    Ipc ipc
    Launch launch
    Rounds rounds
    const char **operands  # of a reduction, by rank
    uint64_t *words  # by rank
    tnt_transfer gathering  # of those, or of other small items
    tnt_span gathered

    # The operation in hand.
    StreamSync *sync
    const tnt_transfer *transfer
    bint may_differ, insists
    Stage stage
    const GpuPath *path
    const tnt_transfer *for_host  # to be run before the next call, or NULL

cdef int attach(Devices *devices, int ordinal, int size, str name) except -1
cdef bint ask_for_gpu(Devices *devices, const tnt_layout *arriving) noexcept nogil
cdef void add_device(
    Devices *devices, Device *device, int rank, int size, int peer, int64_t order
) noexcept nogil
cdef bint watch(Devices *devices) noexcept nogil
cdef bint wind_down(Devices *devices) noexcept nogil
cdef bint has_unfinished_work(const Devices *devices) noexcept nogil
cdef bint any_waits_for_peers(const Devices *devices) noexcept nogil
cdef bint may_spoil_peers(const Devices *devices) noexcept nogil
cdef void close_devices(Devices *devices, bint has_lost_member) noexcept nogil
cdef void await_last_launches(Devices *devices) noexcept nogil
cdef int follow_remains(Devices *devices, void *stream) noexcept nogil
cdef bint release_remains(Devices *devices) noexcept nogil
cdef str explain_devices(const Devices *devices)

cdef char *allocate_on_device(Device *device, size_t length) noexcept nogil
cdef bint place_received(
    Device *device, StreamSync *sync, tnt_layout *layout, char *on_host
) noexcept nogil
cdef void begin_on_device(
    Device *device, StreamSync *sync, const tnt_transfer *transfer, bint may_differ, bint insists
) noexcept nogil
cdef tnt_progress advance_device(Device *device) noexcept nogil
cdef void free_device(Device *device) noexcept nogil

cdef inline bint waits_for_peers(const Device *device) noexcept nogil:
    """Whether it has taken a path whose kernels wait for other ranks."""
    return device.launch.nccl.comm != NULL or device.launch.job != NULL

cdef inline bint has_stalled(const Device *device, int64_t nanoseconds) noexcept nogil:
    cdef const Stream *stream = &device.stream
    return stream.passed < stream.marked and tnt_now() - stream.moved_at >= nanoseconds

cdef inline void confirm_completion(Device *device) noexcept nogil:
    """Call after `watch`, and after then finding that no peer has spoiled its work."""
    tnt_store_long(&device.completed, device.checked)

cdef inline bint has_work_in_flight(const Device *device) noexcept nogil:
    return tnt_load_long(&device.completed) < tnt_load_long(&device.stream.marked)

cdef inline bint is_in_flight(const Devices *devices) noexcept nogil:
    """Whether the GPU has work of this group that is not known to have ended. For any thread."""
    cdef const Device *device = NULL
    if tnt_load(&devices.attached):
        device = <const Device *>tnt_load_long(<const int64_t *>&devices.first)
    while device != NULL:
        if has_work_in_flight(device):
            return True
        device = <const Device *>tnt_load_long(<const int64_t *>&device.next)
    return False

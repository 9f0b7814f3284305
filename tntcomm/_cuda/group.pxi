# Attaches a group to its GPU, and watches and closes all of its devices.

cdef enum:
    WIND_DOWN_NS = 2_000_000_000
    NAP_NS = 100_000

cdef int64_t LAST_LAUNCH_NS = 30_000_000_000


cdef int attach(Devices *devices, int ordinal, int size, str name) except -1:
    """Give the group its GPU, unless it has it already."""
    cdef const Gpu *gpu = devices.gpu
    if gpu == NULL:
        from tntcomm._cuda import libraries

        gpu = open_gpu(ordinal)
        if size > 1:
            libraries.load_nccl()
    if devices.gpu == NULL:  # another thread may have been quicker
        devices.gpu = gpu
        tnt_store(&devices.attached, True)
    if devices.gpu.ordinal != ordinal:
        raise ValueError(
            f"x is on GPU {ordinal}, but this rank has used GPU {devices.gpu.ordinal} for "
            f"{name}; a rank has one GPU"
        )
    return 0


cdef bint has_leaf_on_gpu(const tnt_layout *layout) noexcept nogil:
    cdef size_t leaf
    for leaf in range(layout.count):
        if layout.spans[leaf].on_gpu:
            return True
    return False


cdef bint ask_for_gpu(Devices *devices, const tnt_layout *arriving) noexcept nogil:
    """For a receiver that has no value. After True, wait until `is_wanted` is cleared.

    Attaching needs Python, and would cost a program that uses no GPU much time and memory.
    """
    if tnt_load(&devices.attached) or not has_leaf_on_gpu(arriving):
        return False
    tnt_store(&devices.is_wanted, True)
    return True


cdef void add_device(
    Devices *devices, Device *device, int rank, int size, int peer, int64_t order
) noexcept nogil:
    """It is zeroed, and lasts as long as the group. The members close their devices in `order`."""
    cdef Device **link = &devices.first
    while link[0] != NULL and link[0].order < order:
        link = &link[0].next
    device.group, device.next, device.order = devices, link[0], order
    device.rank, device.size, device.peer = rank, size, peer
    tnt_store_long(<int64_t *>link, <int64_t>device)


cdef str explain_devices(const Devices *devices):
    cdef const Device *device = devices.first
    while device != NULL and not has_failed(device):
        device = device.next
    if device == NULL:
        return "the host ran out of memory"
    if device.launch.nccl.error:
        return explain_nccl(&device.launch.nccl)
    return explain_cuda(device.stream.error)


cdef void watch_device(Device *device) noexcept nogil:
    """Call within the GPU's context."""
    catch_up(&device.stream)
    if not waits_for_peers(device) or is_free_of_errors(&device.launch):
        device.checked = device.stream.passed


cdef bint watch(Devices *devices) noexcept nogil:
    """Learn what the GPU has passed. Return False after an error, when nothing more counts."""
    cdef Device *device = devices.first
    cdef int mode = push_context(devices.gpu)
    while device != NULL:
        if device.checked < device.stream.marked:
            watch_device(device)
        if has_failed(device):
            break
        device = device.next
    pop_context(devices.gpu, mode)
    return device == NULL


cdef bint has_unfinished_work(const Devices *devices) noexcept nogil:
    cdef const Device *device = devices.first
    while device != NULL and not has_stalled(device, 0):
        device = device.next
    return device != NULL


cdef bint any_waits_for_peers(const Devices *devices) noexcept nogil:
    cdef const Device *device = devices.first
    while device != NULL and not waits_for_peers(device):
        device = device.next
    return device != NULL


cdef bint may_spoil_peers(const Devices *devices) noexcept nogil:
    """Whether kernels that wait for peers may be queued, which no mark covers yet."""
    cdef const Device *device = devices.first
    while device != NULL and not (
        device.stage >= ON_PATH and device.path.waits_for_peers and waits_for_peers(device)
    ):
        device = device.next
    return device != NULL


cdef bint _is_checked(const Devices *devices) noexcept nogil:
    cdef const Device *device = devices.first
    while device != NULL and device.checked == device.stream.marked:
        device = device.next
    return device == NULL


cdef bint wind_down(Devices *devices) noexcept nogil:
    """Give work that the peers have finished a while to end here too. Return whether it has."""
    cdef int64_t deadline = tnt_now() + WIND_DOWN_NS
    while watch(devices) and not _is_checked(devices):
        if tnt_now() > deadline + (0 if has_unfinished_work(devices) else ABORT_NS):
            break
        tnt_nap(NAP_NS)
    return _is_checked(devices)


cdef void _record_drained(Device *device) noexcept nogil:
    device.lacks_drained = (
        cu.EventCreate(&device.drained, TNT_CU_EVENT_DISABLE_TIMING)
        or cu.EventRecord(device.drained, device.stream.handle)
    )


cdef void _close_device(Device *device, bint has_lost_member) noexcept nogil:
    cdef bint is_idle = device.completed == device.stream.marked and device.stage == IDLE
    cdef Teardown teardown = Teardown(
        device.stream.gpu, device.launch.nccl.comm, device.launch.job, NULL, NULL,
        is_idle and not (has_lost_member or has_failed(device)), 0,
    )
    if is_idle:
        teardown.pinned, teardown.more_pinned = device.staging.pinned, <char *>device.pinned_words
    elif device.pinned_words != NULL:  # before the abort, which lets the kernels end on garbage
        tnt_store_long(<int64_t *>&device.pinned_words[device.size], True)
    cdef int mode = push_context(device.stream.gpu)
    if not may_yet_launch(device):
        release(&device.stream, &device.buckets.scratch)
        release(&device.stream, &device.rounds.incoming)
        if not is_idle:
            _record_drained(device)
        close_stream(&device.stream)
    pop_context(device.stream.gpu, mode)
    tear_down(teardown)
    withdraw(&device.launch.stamp)  # last, as the next launch must wait for an abort
    forget_survey(device)


cdef void close_devices(Devices *devices, bint has_lost_member) noexcept nogil:
    """Stop the kernels that wait for a peer. A lost member may never close its end."""
    cdef Device *device = devices.first if tnt_load(&devices.attached) else NULL
    tnt_store(&devices.attached, False)
    while device != NULL:
        if device.stream.gpu != NULL:
            _close_device(device, has_lost_member)
        device = device.next
    tnt_store(&devices.is_closed, True)


cdef void await_last_launches(Devices *devices) noexcept nogil:
    """Wait until no thread can add to the streams of a group that has failed.

    The caller must give its leaves' memory back, so a thread that sticks ends the rank.
    """
    cdef const Device *device
    cdef int64_t waited = 0
    while not tnt_load(&devices.is_closed):
        tnt_nap(NAP_NS)
    device = devices.first
    while device != NULL and not may_yet_launch(device):
        device = device.next
    while device != NULL and (tnt_load(&aborts) or tnt_load(&batches_given_up)):
        if waited > LAST_LAUNCH_NS:
            end_stuck_rank(devices.job_rank, LAST_LAUNCH_NS)
        tnt_nap(EXIT_NAP_NS)
        waited += EXIT_NAP_NS


cdef int follow_remains(Devices *devices, void *stream) noexcept nogil:
    """Have later work on `stream` follow all that was cut off. Return a CUDA error code.

    Call it after `await_last_launches`, and never at the same time as itself or `release_remains`.
    """
    cdef Device *device = devices.first
    cdef int error = 0, mode = push_context(devices.gpu)
    while device != NULL and not error:
        if may_yet_launch(device) and device.drained == NULL:  # its stream was left open
            _record_drained(device)
        if device.lacks_drained:
            error = TNT_CUDA_ERROR_OUT_OF_MEMORY
        elif device.drained != NULL:
            error = cu.StreamWaitEvent(stream, device.drained, 0)
        device = device.next
    pop_context(devices.gpu, mode)
    return error


cdef bint release_remains(Devices *devices) noexcept nogil:
    """Free what work that was cut off has used, once it has ended. Return whether all of it has.

    Call it from one thread at a time, once the transport has done with the group's buffers.
    """
    cdef Device *device = devices.first
    if not tnt_load(&devices.is_closed):
        return False
    cdef int mode = push_context(devices.gpu)
    while device != NULL and not may_yet_launch(device):
        if device.drained != NULL:
            if cu.EventQuery(device.drained):
                break
            cu.EventDestroy(device.drained)
            device.drained = NULL
            abandon_ipc(&device.ipc)
            tear_down(Teardown(
                devices.gpu, NULL, NULL, device.staging.pinned, <char *>device.pinned_words, True, 0
            ))
        device = device.next
    pop_context(devices.gpu, mode)
    return device == NULL

# Attaches a group to its GPU, and watches and closes all of its devices.

cdef enum:
    WIND_DOWN_NS = 2_000_000_000
    NAP_NS = 100_000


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
    Devices *devices, Device *device, int rank, int size, int64_t order
) noexcept nogil:
    """It is zeroed, and lasts as long as the group. The members close their devices in `order`."""
    cdef Device **link = &devices.first
    while link[0] != NULL and link[0].order < order:
        link = &link[0].next
    device.group, device.next, device.order = devices, link[0], order
    device.rank, device.size = rank, size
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
    if not uses_nccl(device) or is_free_of_errors(&device.launch):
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


cdef void confirm_completion(Devices *devices) noexcept nogil:
    """Call after `watch`, and after then finding that no peer has failed."""
    cdef Device *device = devices.first
    while device != NULL:
        tnt_store_long(&device.completed, device.checked)
        device = device.next


cdef bint has_stalled(const Devices *devices, int64_t nanoseconds) noexcept nogil:
    cdef const Device *device = devices.first
    while device != NULL:
        if device.stream.passed < device.stream.marked:
            if tnt_now() - device.stream.moved_at >= nanoseconds:
                return True
        device = device.next
    return False


cdef bint waits_for_peers(const Devices *devices) noexcept nogil:
    """Whether the group has taken a path whose kernels wait for other ranks."""
    cdef const Device *device = devices.first
    while device != NULL and not uses_nccl(device):
        device = device.next
    return device != NULL


cdef bint may_spoil_peers(const Devices *devices) noexcept nogil:
    """Whether such a path has work of an unfinished operation, which no mark covers yet."""
    cdef const Device *device = devices.first
    while device != NULL:
        if device.stage != IDLE and device.path != NULL and device.path.waits_for_peers:
            return uses_nccl(device)
        device = device.next
    return False


cdef bint _is_checked(const Devices *devices) noexcept nogil:
    cdef const Device *device = devices.first
    while device != NULL and device.checked == device.stream.marked:
        device = device.next
    return device == NULL


cdef bint wind_down(Devices *devices) noexcept nogil:
    """Give work that the peers have finished a while to end here too. Return whether it has."""
    cdef int64_t deadline = tnt_now() + WIND_DOWN_NS
    while watch(devices) and not _is_checked(devices):
        if tnt_now() > deadline + (0 if has_stalled(devices, 0) else ABORT_NS):
            break
        tnt_nap(NAP_NS)
    return _is_checked(devices)


cdef void _close_device(Device *device, bint has_lost_member) noexcept nogil:
    # Otherwise the transport or the GPU may still be using the memory.
    cdef bint is_idle = device.completed == device.stream.marked and device.stage == IDLE
    cdef Teardown teardown = Teardown(
        device.stream.gpu, device.launch.nccl.comm, device.launch.job, NULL, NULL,
        is_idle and not (has_lost_member or has_failed(device)), 0,
    )
    cdef int mode
    if is_idle:
        mode = push_context(device.stream.gpu)
        release(&device.stream, &device.buckets.scratch)
        release(&device.stream, &device.rounds.incoming)
        close_stream(&device.stream)
        pop_context(device.stream.gpu, mode)
        teardown.pinned, teardown.more_pinned = device.staging.pinned, <char *>device.pinned_words
    elif device.pinned_words != NULL:  # before the abort, which lets the kernels end on garbage
        tnt_store_long(<int64_t *>&device.pinned_words[device.size], True)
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

# The steps that the two paths over NCCL share. They differ in the batches that they post.
#
#     PROPOSING -> DECIDING -> QUEUEING -+------------------------+-> POSTING -> RUNNING -> SETTLING
#                                        CONNECTING -> AWAITING_COMM     '--- the next round ---'

cdef uint64_t last_launcher = 0  # the key of the device whose launch `Gpu.launched` follows


cdef bint may_yet_launch(const Device *device) noexcept nogil:
    """Whether another thread, ours or NCCL's, may be about to put a batch on the stream."""
    cdef bint is_launching = device.stage == ON_PATH and device.path.waits_for_peers
    return is_launching and device.launch.step == SETTLING


cdef bint begin_nccl(Device *device) noexcept nogil:
    cdef bint sums_for_mean = device.path == &NCCLS_OWN and device.transfer.op == TNT_MEAN
    device.launch.step = PROPOSING
    return pack_buckets(device, IN_PLACE_BYTES, sums_for_mean) and reserve_pinned_words(device)


cdef tnt_progress _propose(Device *device) noexcept nogil:
    """The proposal cannot travel in the agreement. It would hold up the rank's other groups for as
    long as a peer takes to make the call, and that peer may be waiting in one of them.
    """
    cdef LaunchStamp *stamp = &device.launch.stamp
    cdef uint64_t key = stamp.key or tnt_mix_words(
        0, <uint64_t *>&device.survey.id, sizeof(device.survey.id) // sizeof(uint64_t)
    )
    device.launch.step = DECIDING
    return gather_word(device, propose(stamp, key))


cdef tnt_progress _queue(Device *device) noexcept nogil:
    cdef Launch *launch = &device.launch
    if launch.step == DECIDING:
        decide(&launch.stamp, largest_word(device))
        launch.step = QUEUEING
    if not is_first(&launch.stamp):
        return TNT_WAITING
    # The devices' streams could otherwise run their kernels in another order than the host's.
    if last_launcher != launch.stamp.key:
        note(&device.stream, cu.StreamWaitEvent(
            device.stream.handle, device.stream.gpu.launched, 0
        ))
    launch.step = CONNECTING if launch.nccl.comm == NULL else POSTING
    return TNT_MOVED


cdef void _spoil_after_failure(Device *device) noexcept nogil:
    """An aborted kernel just ends, and the caller's stream would go on with what lay there."""
    cdef const Buckets *buckets = &device.buckets
    cdef bint reduces = tnt_traits(device.transfer.collective).reduces
    cdef const Bucket *bucket
    cdef size_t index
    cdef int part
    device.stream.results.has_failed = &device.pinned_words[device.size]
    for index in range(buckets.count * buckets.parts):
        bucket, part = &buckets.all[index], index % buckets.parts
        if takes(buckets, part) and (reduces or not gives(buckets, part)):
            add_spoiled(&device.stream, bucket.output, bucket.bytes)
    launch_spoiler(&device.stream)


cdef tnt_progress _finish(Device *device) noexcept nogil:
    global last_launcher
    note(&device.stream, cu.EventRecord(device.stream.gpu.launched, device.stream.handle))
    last_launcher = device.launch.stamp.key
    withdraw(&device.launch.stamp)
    if device.sync.returns_early:
        _spoil_after_failure(device)
    unpack_buckets(&device.buckets, &device.stream)
    return TNT_DONE


cdef tnt_progress _post(Device *device) noexcept nogil:
    if device.path == &NCCLS_OWN:
        post_collectives(device)
    elif device.rounds.bucket < device.buckets.count:
        post_round(device)
    else:
        return _finish(device)
    device.launch.step = RUNNING
    return TNT_MOVED


cdef tnt_progress advance_nccl(Device *device) noexcept nogil:
    cdef Launch *launch = &device.launch
    cdef tnt_progress progress
    if launch.step == PROPOSING:
        return _propose(device)
    if launch.step == DECIDING or launch.step == QUEUEING:
        return _queue(device)
    if launch.step == POSTING:
        return _post(device)
    if launch.step == CONNECTING or launch.step == RUNNING:
        if (progress := call_nccl(device)) != TNT_DONE:
            return progress
        launch.step = AWAITING_COMM if launch.step == CONNECTING else SETTLING
        return TNT_MOVED
    if not has_settled(launch):
        return TNT_WAITING
    if launch.step == SETTLING and device.path == &NCCLS_OWN:
        return _finish(device)
    if launch.step == SETTLING:
        finish_round(device)
    launch.step = POSTING
    return TNT_MOVED

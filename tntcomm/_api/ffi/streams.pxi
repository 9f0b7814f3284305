# Calls whose leaves are on a GPU, and whose caller has named its stream.
#
# The caller may reuse the leaves' memory in that stream's order once `finish` has returned. So
# whatever the outcome, the stream then waits for all of the engine's work on that memory.


cdef void _prepare_site(Started *started, int ordinal) noexcept with gil:
    try:
        prepare_for_gpu(started.site, ordinal)
    except Exception as error:
        _keep_error(started, error)
    except BaseException as error:
        _keep_error(started, error)
        (<Communicator>started.site.communicator).abandon()
        raise_in_main_thread(error)


cdef void _note_cuda_error(Started *started, int code) noexcept with gil:
    try:
        check_ready_event(code)
    except Exception as error:
        _keep_error(started, error)


cdef inline void _check(Started *started, int code) noexcept nogil:
    if code:
        _note_cuda_error(started, code)


cdef const Operation *_choose_model(Started *started, int ordinal) noexcept nogil:
    cdef const Site *site = started.site
    cdef Operation *model = gpu_model_of(site)
    if not (started.on_gpu or site.needs_gpu):
        return site.model
    if model == NULL or sync_of(model).gpu.ordinal != ordinal:
        _prepare_site(started, ordinal)
    return site.model if started.error != NULL else gpu_model_of(site)


cdef void _bring_to_host(Started *started) noexcept nogil:
    """For a send that must not wait for its receiver."""
    cdef StreamSync *sync = sync_of(&started.operation)
    cdef tnt_layout *layout = layout_of(&started.operation)
    cdef size_t index
    started.packed = <char *>calloc(layout.bytes + 1, 1)
    if started.packed == NULL:
        shut_down(started.site.queue, OUT_OF_MEMORY)
        return
    _check(started, download(sync.gpu, layout, started.packed, started.stream))
    end_sync(sync)
    sync.gpu = NULL
    for index in range(layout.count):
        layout.spans[index].input = started.packed + layout.spans[index].offset
        layout.spans[index].on_gpu = False


cdef void *_start_on_stream(
    int64_t number, const tnt_leaf *leaves, int ordinal, void *stream
) noexcept nogil:
    cdef Started *started = _allocate(number)
    if _is_void(started):
        return started
    cdef const Site *site = started.site
    cdef StreamSync *sync = sync_of(&started.operation)
    cdef const tnt_layout *layout = layout_of(&started.operation)
    started.has_stream, started.stream = True, stream
    started.on_gpu = layout_of(site.model).count > 0
    _begin(started, _choose_model(started, ordinal))
    if sync.gpu != NULL and started.error == NULL:
        sync.returns_early = started.on_gpu  # a barrier that names NCCL is there to wait
        _check(started, try_ready_event(sync, stream))
    _lay_out(started, leaves)
    if site.is_message and layout.count:
        started.first_span = layout.spans[0]
        if site.sends and (layout.bytes <= EAGER_BYTES or site.peer == rank_of(site.model)):
            _bring_to_host(started)
    _submit(started)
    return started


cdef void _upload_received(Started *started) noexcept nogil:
    """For a message that has come whole into host memory, as a small one does."""
    cdef tnt_layout *layout = layout_of(&started.operation)
    cdef size_t length
    started.packed = take_received(&started.operation, &length)
    layout.count, layout.spans[0] = layout_of(started.site.model).count, started.first_span
    _check(started, upload(sync_of(&started.operation).gpu, layout, started.packed, started.stream))


cdef bint _returns_early(Started *started) noexcept nogil:
    """For a call whose work is on the GPU. Return False if the host must wait for that work."""
    cdef const StreamSync *sync = sync_of(&started.operation)
    cdef const P2pOp *p2p = &started.p2p if started.site.is_message else NULL
    run_in_background(started.site.queue, is_urgent=False)  # which watches for its failure
    return (
        sync.returns_early and status_of(&started.operation) == SUCCEEDED
        and not wait_done_event(sync, started.stream)
        and note_returned(started.site.returned, &started.operation, p2p)
    )


cdef void _hand_to_stream(Started *started) noexcept nogil:
    """For a call that has ended on the host."""
    cdef Operation *operation = &started.operation
    if sync_of(operation).gpu == NULL:
        return
    if sync_of(operation).mark and not _returns_early(started):
        _await_gpu(started)
    if is_left_on_gpu(operation):
        with gil:
            follow_failed_work(started.site.queue, started.stream)
    elif has_received(operation) and status_of(operation) == SUCCEEDED:
        _upload_received(started)

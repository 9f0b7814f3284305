# Starts a transfer on the data path that its route names, and ends all paths with the group.


cdef Status begin_phase(
    Paths *paths, Operation *operation, Phase phase, const tnt_transfer *transfer
) noexcept nogil:
    # A route has schedules for its own collective alone.
    cdef const Route *route = operation.route
    cdef bint has_memory = True
    if phase == SIZING_REPORTS or phase == REPORTING or transfer == &paths.device.gathering:
        route = paths.report_route
    elif transfer.collective != operation.transfer.collective:
        route = paths.report_route if transfer.collective == TNT_ALLGATHER else operation.form_route
    operation.phase = phase
    if route.shared:
        paths.active = BY_SHARED
        tnt_shared_begin(&paths.shared, transfer, NULL)
    elif route.across_hosts:
        paths.active = BY_HIERARCHY
        has_memory = begin_hierarchy(&paths.hierarchy, route, transfer)
    elif route.offloaded:
        paths.active = BY_OFFLOAD
        has_memory = paths.offload.begin(paths.offload, &paths.link, transfer, paths.size)
    else:
        paths.active = BY_SCHEDULE
        has_memory = begin_run(
            &paths.run, choose_program(route, tnt_longest(transfer, paths.size)), transfer,
            paths.size,
        )
    return PENDING if has_memory else OUT_OF_MEMORY


cdef Status begin_moving(
    Paths *paths, Operation *operation, const tnt_transfer *transfer
) noexcept nogil:
    if not operation.header.flags & TNT_ON_GPU:
        return begin_phase(paths, operation, MOVING, transfer)
    begin_on_device(
        &paths.device, &operation.sync, transfer, operation.header.flags & TNT_UNEVEN,
        operation.header.flags & TNT_INSISTS,
    )
    operation.phase, paths.active = ON_DEVICE, BY_DEVICE
    return PENDING


cdef void abandon_paths(Paths *paths, Operation *head) noexcept nogil:
    """Leave what the transport may still use, or deliver, to the lease of a group that ends."""
    cdef Hosts *hosts = &paths.hierarchy.hosts
    cdef size_t leaf
    cdef int peer
    tnt_shared_abandon(&paths.shared)
    tnt_shared_abandon(&hosts.shared)
    if paths.shared.segment == NULL and hosts.shared.rank == 0:
        abandon_agreement(&paths.agreement, &hosts.rail)
    # No peer sends a collective's data before this rank has taken part in its agreement.
    if head == NULL or head.phase == NEW or head.route.shared:
        return
    for peer in range(paths.size):
        expect_unmatched(&paths.link, peer, 0, LANES)
    abandon_run(&paths.run, &paths.link)
    abandon_hierarchy(&paths.hierarchy)
    if head.route.offloaded:
        paths.offload.abandon(paths.offload, &paths.link)
    # The transport may be passing on data that lies in the engine's own results.
    for leaf in range(head.transfer.layout.count if head.extents != NULL else 0):
        if head.extents[leaf].allocated and not head.transfer.layout.spans[leaf].on_gpu:
            head.extents[leaf].allocated = False
            abandon_memory(&paths.link, head.transfer.layout.spans[leaf].output)
    abandon_memory(&paths.link, head.received)
    head.received = NULL


cdef void release_paths(Paths *paths) noexcept nogil:
    free(paths.agreement.own)
    free(paths.report)
    free(paths.integers)
    free(paths.meta.parts)
    free(paths.run.memory)
    free_hierarchy(&paths.hierarchy)
    free_device(&paths.device)

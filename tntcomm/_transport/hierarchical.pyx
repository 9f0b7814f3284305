"""The hierarchical algorithm: shared memory within each host, and a schedule between the hosts.

The first ranks of each host are its *rails*: as many as the smallest host has ranks. The value is
cut into *windows*, and each window into a slice for each rail. For allreduce:

    host A   0  1  2          1. collect: each rail reduces its slice of its host's inputs
             |  |             2. cross: it runs the schedule with the same rail of the other hosts
    host B   3  4             3. spread: it hands the result to all ranks of its host

Each step is an ordinary transfer of ranges of the leaves, and broadcast and allgather take the same
three. A host's ranks collect and spread in the same order, while two other windows cross.

Cost: that of the schedule on H ranks, for H hosts; and two copies of a window.
"""

from libc.stdlib cimport free

from tntcomm._transport.executor cimport abandon_run, advance_run, begin_run, choose_program
from tntcomm._transport.leases cimport LANES

cdef enum:
    RAIL_BYTES = 64 * 1024  # a smaller value is not worth the messages of a further rail
    AHEAD = RUNS + 1  # windows that are collected before the first of them is spread


cdef bint _reserve_parts(SubTransfer *sub, size_t parts, size_t spans) noexcept nogil:
    cdef size_t needed = parts * sizeof(tnt_layout) + spans * sizeof(tnt_span)
    sub.parts = <tnt_layout *>tnt_reserve(sub.parts, &sub.capacity, needed)
    if sub.parts != NULL:
        sub.parts[0].spans = <tnt_span *>(sub.parts + parts)
    return sub.parts != NULL


cdef tnt_layout *_next_part(SubTransfer *sub) noexcept nogil:
    cdef tnt_layout *part = &sub.parts[sub.count]
    if sub.count:
        part.spans = part[-1].spans + part[-1].count
    part.count = part.bytes = part.block = 0
    sub.count += 1
    return part


cdef const tnt_transfer *_finish(
    const Hierarchy *hierarchy, SubTransfer *sub, tnt_collective collective, int root, int own_part
) noexcept nogil:
    sub.transfer = tnt_transfer(
        collective=collective, op=hierarchy.whole.op, root=root, layout=sub.parts[own_part],
        parts=NULL, longest=0, summands=hierarchy.hosts.size,
        is_borrowed=hierarchy.whole.is_borrowed, may_regroup=False,
    )
    if collective == TNT_ALLGATHER or collective == TNT_REDUCE_SCATTER:
        sub.transfer.parts = sub.parts
    sub.count = 0
    return &sub.transfer


cdef void _add(
    const Hierarchy *hierarchy, tnt_layout *onto, int rank, tnt_side side, size_t window, int rail
) noexcept nogil:
    """Add a rail's slice of a window; all of it for rail -1. In an allgather, of a rank's part."""
    cdef const tnt_transfer *whole = hierarchy.whole
    cdef tnt_layout packed = tnt_part(whole, rank if whole.collective == TNT_ALLGATHER else 0)
    cdef tnt_range wanted = tnt_piece(tnt_range(0, packed.bytes), hierarchy.window_bytes, window)
    tnt_clip(&packed, side, wanted if rail < 0 else tnt_share(wanted, hierarchy.rails, rail), onto)


cdef void _add_host(
    const Hierarchy *hierarchy, tnt_layout *onto, int host, size_t window, int rail
) noexcept nogil:
    cdef int place
    for place in range(hierarchy.hosts.starts[host], hierarchy.hosts.starts[host + 1]):
        _add(hierarchy, onto, hierarchy.hosts.ranks[place], TNT_OUTPUT, window, rail)


cdef inline bint _has_root(const Hierarchy *hierarchy) noexcept nogil:
    return hierarchy.root_host == hierarchy.hosts.rail.rank


cdef const tnt_transfer *_collection(Hierarchy *hierarchy, size_t window) noexcept nogil:
    """Return NULL if this host has nothing to collect."""
    cdef const Hosts *hosts = &hierarchy.hosts
    cdef const int *neighbours = hosts.ranks + hosts.starts[hosts.rail.rank]
    cdef tnt_collective collective = hierarchy.whole.collective
    cdef SubTransfer *sub = &hierarchy.local
    cdef int place
    if collective == TNT_BROADCAST:
        if not _has_root(hierarchy):
            return NULL
        _add(hierarchy, _next_part(sub), 0, TNT_INPUT, window, -1)
        return _finish(hierarchy, sub, TNT_BROADCAST, hierarchy.root_place, 0)
    for place in range(hosts.shared.size):
        _add(
            hierarchy, _next_part(sub), neighbours[place], TNT_INPUT, window,
            place if collective == TNT_ALLREDUCE else -1,
        )
    if collective == TNT_ALLREDUCE:
        collective = TNT_REDUCE_SCATTER
    return _finish(hierarchy, sub, collective, 0, hosts.shared.rank)


cdef const tnt_transfer *_crossing(Hierarchy *hierarchy, size_t window) noexcept nogil:
    cdef const Hosts *hosts = &hierarchy.hosts
    cdef SubTransfer *sub = &hierarchy.far[window % RUNS]
    cdef int host
    if hierarchy.whole.collective != TNT_ALLGATHER:
        _add(hierarchy, _next_part(sub), 0, TNT_OUTPUT, window, hosts.shared.rank)
        return _finish(hierarchy, sub, hierarchy.whole.collective, hierarchy.root_host, 0)
    for host in range(hosts.count):
        _add_host(hierarchy, _next_part(sub), host, window, hosts.shared.rank)
    return _finish(hierarchy, sub, TNT_ALLGATHER, 0, hosts.rail.rank)


cdef const tnt_transfer *_spreading(Hierarchy *hierarchy, size_t window) noexcept nogil:
    """Return NULL if this host's ranks have it all already."""
    cdef const Hosts *hosts = &hierarchy.hosts
    cdef tnt_layout *part
    cdef int rail, host
    if hosts.shared.size == 1 or (
        hierarchy.whole.collective == TNT_BROADCAST and _has_root(hierarchy)
    ):
        return NULL
    for rail in range(hosts.shared.size):
        part = _next_part(&hierarchy.local)
        if hierarchy.whole.collective != TNT_ALLGATHER:
            _add(hierarchy, part, 0, TNT_OUTPUT, window, rail)
            continue
        for host in range(hosts.count if rail < hierarchy.rails else 0):
            if host != hosts.rail.rank:
                _add_host(hierarchy, part, host, window, rail)
    return _finish(hierarchy, &hierarchy.local, TNT_ALLGATHER, 0, hosts.shared.rank)


cdef void _find_root(Hierarchy *hierarchy) noexcept nogil:
    cdef const Hosts *hosts = &hierarchy.hosts
    cdef int place = 0, host = 0
    while hosts.ranks[place] != hierarchy.whole.root:
        place += 1
        host += place == hosts.starts[host + 1]
    hierarchy.root_host, hierarchy.root_place = host, place - hosts.starts[host]


cdef bint begin_hierarchy(
    Hierarchy *hierarchy, const Route *route, const tnt_transfer *transfer
) noexcept nogil:
    """Return False if there is no memory for it."""
    cdef const Hosts *hosts = &hierarchy.hosts
    cdef size_t longest = tnt_longest(transfer, hosts.size)
    cdef size_t blocks = tnt_blocks(transfer, hosts.size)
    cdef size_t per_host = tnt_blocks(transfer, hosts.most_ranks)
    cdef const Program *program = choose_program(route, longest * per_host)
    cdef size_t lanes = tnt_divide_up(min(program.lanes, LANES), RUNS)  # for each run
    cdef size_t slice_bytes = program.fragment_bytes * lanes
    if transfer.collective == TNT_ALLGATHER:
        slice_bytes = tnt_round_up(tnt_divide_up(slice_bytes, per_host), TNT_LINE)
    else:
        slice_bytes *= program.chunks
    hierarchy.whole, hierarchy.program = transfer, program
    hierarchy.rails = <int>min(max(longest * per_host // RAIL_BYTES, 1u), <size_t>hosts.most_rails)
    hierarchy.window_bytes = hierarchy.rails * slice_bytes
    hierarchy.windows = tnt_divide_up(longest, hierarchy.window_bytes)
    hierarchy.collected = hierarchy.launched = hierarchy.spread = 0
    _find_root(hierarchy)

    cdef size_t spans = blocks * (transfer.layout.count + hierarchy.rails)
    cdef bint has_memory = _reserve_parts(&hierarchy.local, hosts.shared.size, spans)
    cdef int run
    for run in range(RUNS if hosts.shared.rank < hierarchy.rails else 0):
        hierarchy.runs[run].most_lanes = LANES // RUNS
        hierarchy.runs[run].first_lane = run * (LANES // RUNS)
        has_memory = has_memory and _reserve_parts(&hierarchy.far[run], hosts.count, spans)
    return has_memory


cdef inline bint _has_crossed(const Hierarchy *hierarchy, size_t window) noexcept nogil:
    if hierarchy.launched > window + RUNS:
        return True
    return hierarchy.launched > window and not hierarchy.is_running[window % RUNS]


cdef bint _advance_within_host(Hierarchy *hierarchy) noexcept nogil:
    """Return whether anything moved."""
    cdef const tnt_transfer *transfer
    cdef tnt_progress progress = TNT_DONE
    if hierarchy.is_collecting or hierarchy.is_spreading:
        progress = tnt_shared_advance(&hierarchy.hosts.shared)
    else:
        if hierarchy.collected < min(hierarchy.windows, hierarchy.spread + AHEAD):
            hierarchy.is_collecting = True
            transfer = _collection(hierarchy, hierarchy.collected)
        elif _has_crossed(hierarchy, hierarchy.spread):
            hierarchy.is_spreading = True
            transfer = _spreading(hierarchy, hierarchy.spread)
        else:
            return False
        if transfer != NULL:
            tnt_shared_begin(&hierarchy.hosts.shared, transfer, NULL)
            progress = tnt_shared_advance(&hierarchy.hosts.shared)
    if progress == TNT_DONE:
        hierarchy.collected += hierarchy.is_collecting
        hierarchy.spread += hierarchy.is_spreading
        hierarchy.is_collecting = hierarchy.is_spreading = False
    return progress != TNT_WAITING


cdef tnt_progress advance_hierarchy(Hierarchy *hierarchy, bint *is_out_of_memory) noexcept nogil:
    cdef Hosts *hosts = &hierarchy.hosts
    cdef bint moved = _advance_within_host(hierarchy)
    cdef size_t run = hierarchy.launched % RUNS
    cdef tnt_progress progress
    if hosts.shared.rank >= hierarchy.rails:
        hierarchy.launched = hierarchy.collected
    elif hierarchy.launched < hierarchy.collected and not hierarchy.is_running[run]:
        is_out_of_memory[0] = not begin_run(
            &hierarchy.runs[run], hierarchy.program, _crossing(hierarchy, hierarchy.launched),
            hosts.count,
        )
        if is_out_of_memory[0]:
            return TNT_FAILED
        hierarchy.is_running[run] = moved = True
        hierarchy.launched += 1
    for run in range(<size_t>RUNS):
        if hierarchy.is_running[run]:
            progress = advance_run(&hierarchy.runs[run], &hosts.rail)
            hierarchy.is_running[run] = progress != TNT_DONE
            moved = moved or progress != TNT_WAITING
    if hosts.rail.error:
        return TNT_FAILED
    if hierarchy.spread == hierarchy.windows:
        return TNT_DONE
    return TNT_MOVED if moved else TNT_WAITING


cdef void abandon_hierarchy(Hierarchy *hierarchy) noexcept nogil:
    cdef int run
    for run in range(RUNS):
        if hierarchy.runs[run].memory != NULL:
            abandon_run(&hierarchy.runs[run], &hierarchy.hosts.rail)


cdef void free_hierarchy(Hierarchy *hierarchy) noexcept nogil:
    cdef int run
    free(hierarchy.local.parts)
    for run in range(RUNS):
        free(hierarchy.far[run].parts)
        free(hierarchy.runs[run].memory)

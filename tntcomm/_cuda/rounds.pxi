# The path that runs one of our schedules over NCCL's send and receive, on each bucket in turn.
#
# A round is one batch of NCCL calls followed by its kernels. The stream keeps them in order, so the
# host does not wait for the data. There is one lane.

cdef enum:
    # It bounds the memory for incoming data, and is enough to hide the host's time for a round.
    MESSAGE_BYTES = 64 * 1024 * 1024


cdef Bucket _piece(const Device *device, int chunk, size_t fragment) noexcept nogil:
    """One fragment of one chunk of the bucket in hand."""
    cdef const Rounds *rounds = &device.rounds
    cdef bint has_parts = device.buckets.parts > 1
    cdef Bucket piece = parts_of(&device.buckets, rounds.bucket)[chunk if has_parts else 0]
    cdef tnt_range part = tnt_range(0, piece.bytes)
    if not has_parts:
        part = tnt_share(part, rounds.program.chunks, chunk)
    part = tnt_piece(part, rounds.fragment_bytes, fragment)
    piece.input += part.begin
    piece.output += part.begin
    piece.bytes = part.end - part.begin
    return piece


cdef size_t _longest_piece(const Device *device) noexcept nogil:
    cdef size_t longest = 0
    cdef int chunk
    for chunk in range(device.rounds.program.chunks):
        longest = max(longest, _piece(device, chunk, device.rounds.fragment).bytes)
    return longest


cdef inline bint _awaits_kernel(const Step *step) noexcept nogil:
    return step.action == REDUCE or step.action == FOLD


cdef bint begin_rounds(Device *device) noexcept nogil:
    cdef Rounds *rounds = &device.rounds
    cdef const Program *program = choose_program(
        device.sync.schedules, tnt_longest(device.transfer, device.size)
    )
    cdef int number, index, places, widest = program.widest
    cdef const Step *step
    rounds.program, rounds.places, rounds.has_aside = program, 0, False
    rounds.bucket = rounds.fragment = rounds.round = 0
    for number in range(program.round_count):
        places = 0
        for index in range(program.rounds[number].count):
            step = &program.rounds[number].steps[index]
            places += step.width if _awaits_kernel(step) else 0
            rounds.has_aside |= step.aside
            widest = device.size - 1 if step.action == FOLD else widest  # on all ranks alike
        rounds.places = max(rounds.places, places)
    rounds.fragment_bytes = tnt_round_up(MESSAGE_BYTES // widest, TNT_LINE)
    return begin_nccl(device)


cdef inline char *_place(const Rounds *rounds, int place) noexcept nogil:
    return rounds.incoming.memory + place * rounds.place_bytes


cdef inline const char *_own(const Rounds *rounds, const Step *step, Bucket piece) noexcept nogil:
    if step.from_aside:
        return _place(rounds, rounds.places)
    return piece.input if step.side == TNT_INPUT else piece.output


cdef inline char *_target(const Rounds *rounds, const Step *step, Bucket piece) noexcept nogil:
    return _place(rounds, rounds.places) if step.aside else piece.output


cdef void post_round(Device *device) noexcept nogil:
    cdef Rounds *rounds = &device.rounds
    cdef Round now = rounds.program.rounds[rounds.round]
    cdef Nccl *nccl = &device.launch.nccl
    cdef const Step *step
    cdef const char *source
    cdef char *incoming
    cdef size_t needed
    cdef Bucket piece
    cdef int i, chunk, place = 0
    if not rounds.round:
        rounds.place_bytes = tnt_round_up(_longest_piece(device), TNT_LINE)
        needed = (rounds.places + rounds.has_aside) * rounds.place_bytes
        reserve(&device.stream, &rounds.incoming, needed)
    for i in range(now.count):
        step = &now.steps[i]
        for chunk in range(step.first, step.first + step.width):
            piece = _piece(device, chunk, rounds.fragment)
            if step.action == SEND:
                source = _own(rounds, step, piece)
                if step.aside:  # a scan's result for that peer
                    source = _place(rounds, step.place)
                add_transfer(nccl, NCCL_SEND, source, NULL, piece.bytes, step.peer)
            elif step.action == RECEIVE:
                add_transfer(nccl, NCCL_RECEIVE, NULL, piece.output, piece.bytes, step.peer)
            elif _awaits_kernel(step):
                incoming, place = _place(rounds, place), place + 1
                add_transfer(nccl, NCCL_RECEIVE, NULL, incoming, piece.bytes, step.peer)


cdef void _reduce(Device *device, const Step *step, Bucket piece, char *incoming) noexcept nogil:
    cdef bint peer_first = step.peer < device.rank
    cdef const char *operands[2]
    operands[peer_first], operands[not peer_first] = _own(&device.rounds, step, piece), incoming
    launch_reduction(&device.stream, Reduction(
        &operands[0], 2, _target(&device.rounds, step, piece), piece.bytes, piece.type,
        device.transfer.op, step.weight if peer_first else step.own_weight,
        step.own_weight if peer_first else step.weight, device.size,
    ))


cdef void _fold(Device *device, const Step *step) noexcept nogil:
    """In a scan the last rank's result comes first, as each overwrites that rank's input."""
    cdef Bucket piece = _piece(device, step.first, device.rounds.fragment)
    cdef char *own_target = _target(&device.rounds, step, piece)
    cdef int rank
    device.operands[device.rank] = piece.input
    for rank in reversed(range(device.size)):
        piece.output = own_target if rank == device.rank else <char *>device.operands[rank]
        if rank == device.rank or tnt_traits(device.transfer.collective).is_prefix:
            reduce_in_rank_order(device, rank, piece)


cdef void finish_round(Device *device) noexcept nogil:
    """Call once the round's batch is on the stream."""
    cdef Rounds *rounds = &device.rounds
    cdef Round now = rounds.program.rounds[rounds.round]
    cdef const Step *fold = NULL
    cdef const Step *step
    cdef Bucket piece
    cdef int i, chunk, place = 0
    for i in range(now.count):
        step = &now.steps[i]
        for chunk in range(step.first, step.first + step.width):
            piece = _piece(device, chunk, rounds.fragment)
            if step.action == COPY:
                add_copy(&device.stream, piece.output, piece.input, piece.bytes)
            elif step.action == REDUCE:
                _reduce(device, step, piece, _place(rounds, place))
            elif step.action == FOLD:
                fold, device.operands[step.peer] = step, _place(rounds, place)
            place += _awaits_kernel(step)
    launch_moves(&device.stream)
    if fold != NULL:
        _fold(device, fold)
    mark(&device.stream)
    rounds.round += 1
    if rounds.round == rounds.program.round_count:
        rounds.round, rounds.fragment = 0, rounds.fragment + 1
        if not _longest_piece(device):
            rounds.fragment, rounds.bucket = 0, rounds.bucket + 1

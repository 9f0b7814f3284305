# Runs any schedule over NCCL's send and receive, on each bucket in turn.
#
# A round is one batch of NCCL calls followed by its kernels. The stream keeps them in order, so the
# host does not wait for the data. There is one lane.

cdef enum:
    # It bounds the memory for incoming data. A round costs the host about 0.3 ms, in which a fast
    # link carries this much.
    MESSAGE_BYTES = 64 * 1024 * 1024


cdef Bucket _piece(const Rounds *rounds, int chunk, size_t segment) noexcept nogil:
    """One segment of one chunk of the bucket in hand."""
    cdef const Buckets *buckets = rounds.buckets
    cdef bint gathers = buckets.whole.collective == TNT_ALLGATHER
    cdef Bucket piece = buckets.all[rounds.bucket * buckets.blocks + (chunk if gathers else 0)]
    cdef tnt_range part = tnt_range(0, piece.bytes)
    if not gathers:
        part = tnt_share(part, rounds.program.chunks, chunk)
    part = tnt_piece(part, rounds.segment_bytes, segment)
    piece.input += part.begin
    piece.output += part.begin
    piece.bytes = part.end - part.begin
    return piece


cdef void begin_rounds(
    Rounds *rounds, const Program *program, const Buckets *buckets
) noexcept nogil:
    rounds.program, rounds.buckets = program, buckets
    rounds.bucket = rounds.segment = rounds.round = 0
    rounds.segment_bytes = tnt_round_up(MESSAGE_BYTES // program.widest, TNT_LINE)


cdef size_t _incoming_bytes(const Rounds *rounds, Round now) noexcept nogil:
    cdef size_t total = 0
    cdef int i, chunk
    for i in range(now.count):
        for chunk in range(now.steps[i].first, now.steps[i].first + now.steps[i].width):
            if now.steps[i].action == REDUCE:
                total += tnt_round_up(_piece(rounds, chunk, rounds.segment).bytes, TNT_LINE)
    return total


cdef inline const char *_own(const Step *step, const Bucket *piece) noexcept nogil:
    return piece.input if step.side == TNT_INPUT else piece.output


cdef void post_round(Rounds *rounds, Stream *stream, Nccl *nccl) noexcept nogil:
    cdef Round now = rounds.program.rounds[rounds.round]
    cdef char *incoming = reserve(stream, &rounds.incoming, _incoming_bytes(rounds, now))
    cdef const Step *step
    cdef Bucket piece
    cdef int i, chunk
    if stream.error:
        return
    begin_batch(nccl)
    for i in range(now.count):
        step = &now.steps[i]
        for chunk in range(step.first, step.first + step.width):
            piece = _piece(rounds, chunk, rounds.segment)
            if step.action == SEND:
                send(nccl, _own(step, &piece), piece.bytes, step.peer)
            elif step.action == RECEIVE:
                receive(nccl, piece.output, piece.bytes, step.peer)
            elif step.action == REDUCE:
                receive(nccl, incoming, piece.bytes, step.peer)
                incoming += tnt_round_up(piece.bytes, TNT_LINE)
    end_batch(nccl)


cdef void _reduce(
    const Buckets *buckets, Stream *stream, const Step *step, const Bucket *piece,
    const char *incoming,
) noexcept nogil:
    cdef int summed = step.own_weight + step.weight
    cdef tnt_pair pair = tnt_pair(
        _own(step, piece), incoming, piece.output, piece.bytes, step.own_weight, step.weight,
        summed, piece.type, tnt_step_op(buckets.whole.op, piece.type, summed, buckets.size),
    )
    if step.peer < buckets.rank:
        pair.first, pair.second = pair.second, pair.first
        pair.first_weight, pair.second_weight = pair.second_weight, pair.first_weight
    launch_reduction(stream, pair)


cdef bint _has_segment(const Rounds *rounds) noexcept nogil:
    cdef int chunk
    for chunk in range(rounds.program.chunks):
        if _piece(rounds, chunk, rounds.segment).bytes:
            return True
    return False


cdef void finish_round(Rounds *rounds, Stream *stream) noexcept nogil:
    """Call once the round's batch is on the stream."""
    cdef Round now = rounds.program.rounds[rounds.round]
    cdef const char *incoming = rounds.incoming.memory
    cdef const Step *step
    cdef Bucket piece
    cdef int i, chunk
    for i in range(now.count):
        step = &now.steps[i]
        for chunk in range(step.first, step.first + step.width):
            piece = _piece(rounds, chunk, rounds.segment)
            if step.action == COPY:
                add_move(stream, piece.output, TNT_OPAQUE, piece.input, TNT_OPAQUE, piece.bytes, 1)
            elif step.action == REDUCE:
                _reduce(rounds.buckets, stream, step, &piece, incoming)
                incoming += tnt_round_up(piece.bytes, TNT_LINE)
    launch_moves(stream)
    rounds.round += 1
    if rounds.round == rounds.program.round_count:
        rounds.round, rounds.segment = 0, rounds.segment + 1
        if not _has_segment(rounds):
            rounds.segment, rounds.bucket = 0, rounds.bucket + 1

"""Runs any schedule over MPI messages. `_algorithms/schedule.py` defines the terms."""

cimport cython
from libc.stdlib cimport calloc, free, malloc

from tntcomm._native cimport (
    TNT_ALLGATHER, TNT_DONE, TNT_FAILED, TNT_INPUT, TNT_LINE, TNT_MOVED, TNT_OUTPUT, TNT_WAITING,
    tnt_copy_input, tnt_divide_up, tnt_in_place, tnt_longest, tnt_operands, tnt_pack, tnt_part,
    tnt_piece, tnt_reduce, tnt_share, tnt_unpack,
)
from tntcomm._transport.mpi cimport is_complete, start_receive, start_send

cdef enum:
    # Measured with `tntcomm bench --algorithm ring`. It also keeps counts within MPI's int.
    MESSAGE_BYTES = 256 * 1024

# One segment of one chunk.
cdef struct Piece:
    tnt_layout layout
    tnt_range range


@cython.final
cdef class Compiled:
    """A schedule as C data, each step marked with what this rank holds when it runs."""

    def __cinit__(self, schedule):
        cdef Program *program = &self.program
        cdef Step *step
        program.round_count = len(schedule.rounds)
        program.chunks = schedule.chunks
        program.lanes = min(schedule.lanes, LANES)
        program.most_steps = max(map(len, schedule.rounds))
        program.widest = schedule.widest
        program.rounds = <Round *>calloc(program.round_count, sizeof(Round))
        self.steps = step = <Step *>calloc(sum(map(len, schedule.rounds)), sizeof(Step))
        if program.rounds == NULL or step == NULL:
            raise MemoryError

        weights, written = {}, set()
        for number, steps in enumerate(schedule.rounds):
            program.rounds[number] = Round(step, len(steps))
            written_before = written.intersection([listed.first for listed in steps])
            for action, peer, first, width, weight in steps:
                in_output = first in (written_before if action == SEND else written)
                side = TNT_OUTPUT if in_output else TNT_INPUT
                step[0] = Step(action, peer, first, width, weight, weights.get(first, 1), side)
                chunks = range(first, first + width)
                if action != SEND:
                    written.update(chunks)
                if action == REDUCE:
                    weights.update(dict.fromkeys(chunks, step.own_weight + weight))
                step += 1

    def __dealloc__(self):
        free(self.program.rounds)
        free(self.steps)


cdef inline size_t _length(tnt_range part) noexcept nogil:
    return part.end - part.begin


cdef Piece _piece(const Run *run, int chunk, size_t segment) noexcept nogil:
    cdef Piece piece
    cdef tnt_range whole
    if run.transfer.collective == TNT_ALLGATHER:
        piece.layout = tnt_part(run.transfer, chunk)
        whole = tnt_range(0, piece.layout.bytes)
    else:
        piece.layout = run.transfer.layout
        whole = tnt_share(tnt_range(0, piece.layout.bytes), run.program.chunks, chunk)
    piece.range = tnt_piece(whole, run.segment_bytes, segment)
    return piece


cdef bint begin_run(
    Run *run, const Program *program, const tnt_transfer *transfer, int size
) noexcept nogil:
    """Return False if there is no memory for it."""
    cdef size_t longest = tnt_longest(transfer, size)
    if transfer.collective != TNT_ALLGATHER and program.chunks:
        longest = _length(tnt_share(tnt_range(0, longest), program.chunks, 0))
    cdef size_t lines = min(
        <size_t>(MESSAGE_BYTES // TNT_LINE // program.widest), tnt_divide_up(longest, TNT_LINE)
    )
    run.program = program
    run.transfer = transfer
    run.size = size
    run.segment_bytes = max(lines, 1u) * TNT_LINE
    run.message_bytes = run.segment_bytes * program.widest
    run.segments = max(tnt_divide_up(longest, run.segment_bytes), 1u)
    run.lane_count = run.busy_lanes = <int>min(<size_t>program.lanes, run.segments)

    cdef size_t messages = run.lane_count * program.most_steps
    cdef size_t needed = messages * (run.message_bytes + sizeof(Message))
    if needed > run.memory_bytes:
        free(run.memory)
        run.memory = <char *>malloc(needed)
        run.memory_bytes = needed if run.memory != NULL else 0
        if run.memory == NULL:
            return False
    cdef Message *records = <Message *>(run.memory + messages * run.message_bytes)
    cdef int number, first
    for number in range(run.lane_count):
        first = number * program.most_steps
        run.lanes[number] = Lane(
            number, 0, False, records + first, run.memory + first * run.message_bytes
        )
    return True


cdef void _post(
    const Run *run, Link *link, int number, const Step *step, Message *message, char *scratch
) noexcept nogil:
    """Start one send or receive. A message that lies within one leaf is sent straight from it.

    None is received into a leaf, as after a failure MPI could not be stopped from writing there.
    """
    cdef size_t length = 0
    cdef char *data = NULL
    cdef Piece piece
    cdef int chunk
    for chunk in range(step.first, step.first + step.width):
        piece = _piece(run, chunk, run.lanes[number].segment)
        if step.width == 1 and step.action == SEND and not run.transfer.is_borrowed:
            data = tnt_in_place(&piece.layout, step.side, piece.range)
        if data == NULL and step.action == SEND:
            tnt_pack(&piece.layout, step.side, piece.range, scratch + length)
        length += _length(piece.range)
    # Both ends know that a piece is empty and skip it. A bare signal always travels.
    message.pending = length > 0 or step.width == 0
    message.staged = scratch if step.action != SEND else NULL
    if data == NULL:
        data = scratch
    if message.pending and step.action == SEND:
        start_send(link, step.peer, number, data, length, &message.ticket)
    elif message.pending:
        start_receive(link, step.peer, number, data, length, &message.ticket)


cdef void reduce_step(
    const Step *step, int rank, int size, tnt_op op, const tnt_layout *layout, tnt_range part,
    const char *incoming, char *own,
) noexcept nogil:
    """Reduce `incoming` into the wire buffer `own` or, if that is NULL, into the leaves."""
    cdef const char *wires[2]
    cdef bint peer_first = step.peer < rank
    wires[peer_first] = own
    wires[not peer_first] = incoming
    cdef tnt_operands operands = tnt_operands(
        op=op, wires=&wires[0], count=2, side=step.side,
        first_weight=step.weight if peer_first else step.own_weight,
        other_weight=step.own_weight if peer_first else step.weight,
        size=size, to_output=own == NULL, to_wire=own,
    )
    tnt_reduce(layout, part, &operands)


cdef void _apply(
    const Run *run, int rank, const Step *step, size_t segment, const char *staged
) noexcept nogil:
    """Do the local work of a step whose message, if any, has arrived."""
    cdef Piece piece
    cdef int chunk
    for chunk in range(step.first, step.first + step.width):
        piece = _piece(run, chunk, segment)
        if step.action == COPY:
            tnt_copy_input(&piece.layout, piece.range)
            continue
        if step.action == RECEIVE:
            tnt_unpack(&piece.layout, piece.range, staged)
        else:
            reduce_step(
                step, rank, run.size, run.transfer.op, &piece.layout, piece.range, staged, NULL
            )
        staged += _length(piece.range)


cdef void _post_round(Run *run, Link *link, int number) noexcept nogil:
    cdef Lane *lane = &run.lanes[number]
    cdef Round now = run.program.rounds[lane.round]
    cdef int i
    for i in range(now.count):
        if now.steps[i].action == COPY:
            lane.messages[i] = Message(0, False, NULL)
            _apply(run, link.rank, &now.steps[i], lane.segment, NULL)
        else:
            _post(
                run, link, number, &now.steps[i], &lane.messages[i],
                lane.scratch + i * run.message_bytes,
            )
    lane.posted = True


cdef bint _finish_round(Run *run, Link *link, Lane *lane) noexcept nogil:
    """Return False while a message of the lane's round is still on its way."""
    cdef Round now = run.program.rounds[lane.round]
    cdef int i
    for i in range(now.count):
        if lane.messages[i].pending and not is_complete(link, &lane.messages[i].ticket):
            return False
        lane.messages[i].pending = False
    for i in range(now.count):
        if lane.messages[i].staged != NULL:
            _apply(run, link.rank, &now.steps[i], lane.segment, lane.messages[i].staged)
    lane.posted = False
    lane.round += 1
    if lane.round == run.program.round_count:
        lane.round = 0
        lane.segment += run.lane_count
        run.busy_lanes -= lane.segment >= run.segments
    return True


cdef tnt_progress advance_run(Run *run, Link *link) noexcept nogil:
    cdef bint moved = False
    cdef Lane *lane
    cdef int number
    for number in range(run.lane_count):
        lane = &run.lanes[number]
        if lane.posted and _finish_round(run, link, lane):
            moved = True
        if not lane.posted and lane.segment < run.segments:
            _post_round(run, link, number)
            moved = True
    if link.error:
        return TNT_FAILED
    if run.busy_lanes == 0:
        return TNT_DONE
    return TNT_MOVED if moved else TNT_WAITING

"""Runs any schedule over a link. `_algorithms/schedule.py` defines the terms."""

cimport cython
from libc.stdlib cimport calloc, free

from tntcomm._transport.link cimport (
    abandon_memory, abandon_request, has_ended, start_receive, start_send,
)

from tntcomm._names import MESSAGE_BYTES, Action

SEND, RECEIVE, REDUCE = Action.SEND, Action.RECEIVE, Action.REDUCE
COPY, FOLD = Action.COPY, Action.FOLD

# What a step moves of one fragment: a range of the packed buffer, or one of each of its ranks'
# parts.
cdef struct Piece:
    tnt_layout layout
    tnt_range range


@cython.final
cdef class Compiled:
    """A schedule as C data, each step marked with what this rank holds when it runs.

    Between hosts, `weigh` counts the ranks of a run of them, and `own_weight` those of this one.
    """

    def __cinit__(self, schedule, weigh=len, int own_weight=1):
        cdef Program *program = &self.program
        cdef Step *step
        cdef int place
        program.round_count = len(schedule.rounds)
        program.chunks, program.lanes = schedule.chunks, schedule.lanes
        program.most_steps = max(map(len, schedule.rounds))
        program.widest = schedule.widest
        program.fragment_bytes = max(MESSAGE_BYTES // TNT_LINE // schedule.widest, 1) * TNT_LINE
        program.rounds = <Round *>calloc(program.round_count, sizeof(Round))
        self.steps = step = <Step *>calloc(sum(map(len, schedule.rounds)), sizeof(Step))
        if program.rounds == NULL or step == NULL:
            raise MemoryError

        weights, is_aside = {}, {}  # of the chunks that have been written
        for number, steps in enumerate(schedule.rounds):
            program.rounds[number], place = Round(step, len(steps)), 0
            at_start = {listed.first: is_aside.get(listed.first) for listed in steps}
            for action, peer, first, width, sources, aside in steps:
                held = (at_start if action == SEND else is_aside).get(first)
                step[0] = Step(
                    action, peer, first, width, weigh(sources), weights.get(first, own_weight),
                    TNT_OUTPUT if held is False else TNT_INPUT, held is True, aside, place,
                )
                chunks = range(first, first + width)
                if action != SEND:
                    is_aside.update(dict.fromkeys(chunks, aside))
                if action == REDUCE:
                    weights.update(dict.fromkeys(chunks, step.own_weight + step.weight))
                place += width
                step += 1
            program.most_places = max(program.most_places, place)

    def __dealloc__(self):
        free(self.program.rounds)
        free(self.steps)


cdef inline size_t _length(tnt_range part) noexcept nogil:
    return part.end - part.begin


cdef inline bint _has_parts(const tnt_transfer *transfer) noexcept nogil:
    return tnt_traits(transfer.collective).gathers or tnt_traits(transfer.collective).cuts


cdef inline int _count_pieces(const Run *run, const Step *step) noexcept nogil:
    return step.width if _has_parts(run.transfer) else min(step.width, 1)


cdef Piece _piece(const Run *run, const Step *step, int index, size_t fragment) noexcept nogil:
    """A fragment's chunks are packed side by side, so that a wide step is one range."""
    cdef Piece piece
    cdef size_t chunks = run.program.chunks
    cdef tnt_range window
    if _has_parts(run.transfer):
        piece.layout = tnt_part(run.transfer, step.first + index)
        piece.range = tnt_piece(tnt_range(0, piece.layout.bytes), run.fragment_bytes, fragment)
        return piece
    piece.layout = run.transfer.layout
    window = tnt_piece(tnt_range(0, piece.layout.bytes), chunks * run.fragment_bytes, fragment)
    piece.range.begin = tnt_share(window, chunks, step.first).begin
    piece.range.end = tnt_share(window, chunks, step.first + step.width - 1).end
    return piece


cdef bint begin_run(
    Run *run, const Program *program, const tnt_transfer *transfer, int size
) noexcept nogil:
    """Return False if there is no memory for it."""
    cdef size_t longest = tnt_longest(transfer, size)
    if not _has_parts(transfer) and program.chunks:
        longest = tnt_divide_up(longest, program.chunks)
    run.program = program
    run.transfer = transfer
    run.size = size
    run.fragment_bytes = min(tnt_round_up(max(longest, 1u), TNT_LINE), program.fragment_bytes)
    run.fragments = max(tnt_divide_up(longest, run.fragment_bytes), 1u)
    run.lane_count = <int>min(<size_t>min(program.lanes, run.most_lanes), run.fragments)
    run.busy_lanes = run.lane_count

    cdef size_t scratch_bytes = (program.most_places + 1) * run.fragment_bytes
    cdef size_t lane_bytes = scratch_bytes + program.most_steps * sizeof(StepState)
    cdef size_t needed = run.lane_count * lane_bytes + (program.most_steps + 1) * sizeof(char *)
    run.memory = <char *>tnt_reserve(run.memory, &run.memory_bytes, needed)
    if run.memory == NULL:
        run.lane_count = 0
        return False
    cdef StepState *records = <StepState *>(run.memory + run.lane_count * scratch_bytes)
    cdef int number
    run.operands = <const char **>(run.memory + run.lane_count * lane_bytes)
    for number in range(run.lane_count):
        run.lanes[number] = Lane(
            number, 0, False, records + number * program.most_steps,
            run.memory + number * scratch_bytes,
        )
    return True


cdef inline char *_aside(const Run *run, const Lane *lane) noexcept nogil:
    return lane.scratch + run.program.most_places * run.fragment_bytes


cdef void _post(
    const Run *run, Link *link, int number, const Step *step, StepState *state
) noexcept nogil:
    """Start one send or receive. A message that lies within one leaf is sent straight from it.

    None is received into a leaf, as after a failure the transport could still write there.
    """
    cdef const Lane *lane = &run.lanes[number]
    cdef char *scratch = lane.scratch + step.place * run.fragment_bytes
    cdef char *data = _aside(run, lane) if step.action == SEND and step.from_aside else NULL
    cdef int index, pieces = _count_pieces(run, step)
    cdef size_t length = 0
    cdef Piece piece
    if step.action == SEND and step.aside:
        data = scratch
    for index in range(pieces):
        piece = _piece(run, step, index, lane.fragment)
        if data == NULL and step.action == SEND and pieces == 1 and not run.transfer.is_borrowed:
            data = tnt_in_place(&piece.layout, step.side, piece.range)
        if data == NULL and step.action == SEND:
            tnt_pack(&piece.layout, step.side, piece.range, scratch + length)
        length += _length(piece.range)
    state.arrived = scratch if step.action != SEND else NULL
    if data == NULL:
        data = scratch
    # Both ends know that a piece is empty and skip it. A bare signal always travels.
    if length == 0 and step.width:
        state.request.is_pending = False
    elif step.action == SEND:
        start_send(link, step.peer, run.first_lane + number, data, length, &state.request)
    else:
        start_receive(link, step.peer, run.first_lane + number, data, length, &state.request)


cdef void reduce_step(
    const Step *step, int rank, int size, tnt_op op, const tnt_layout *layout, tnt_range part,
    const char *incoming, const char *own, char *target,
) noexcept nogil:
    """`own` and `target` are wire buffers, or NULL for the leaves."""
    cdef const char *wires[2]
    cdef bint peer_first = step.peer < rank
    wires[peer_first] = own
    wires[not peer_first] = incoming
    cdef tnt_operands operands = tnt_operands(
        op=op, wires=&wires[0], count=2, side=step.side,
        first_weight=step.weight if peer_first else step.own_weight,
        other_weight=step.own_weight if peer_first else step.weight,
        size=size, to_output=target == NULL, to_wire=target,
    )
    tnt_reduce(layout, part, &operands)


cdef void _fold(const Run *run, int rank, const Lane *lane, const Step *step) noexcept nogil:
    cdef Piece piece = _piece(run, step, 0, lane.fragment)
    cdef char *target = _aside(run, lane) if step.aside else NULL
    cdef tnt_operands operands = tnt_operands(
        op=run.transfer.op, wires=run.operands, count=run.size, side=TNT_INPUT, first_weight=1,
        other_weight=1, size=run.size, to_output=not step.aside, to_wire=target,
    )
    cdef int peer
    run.operands[rank] = NULL
    if run.transfer.collective not in (TNT_SCAN, TNT_EXCLUSIVE_SCAN):
        tnt_reduce(&piece.layout, piece.range, &operands)
        return
    # The last rank's comes first, as each result overwrites that rank's input.
    for peer in reversed(range(run.size)):
        operands.count = operands.size = tnt_count_operands(run.transfer, peer, run.size)
        operands.to_output, operands.to_wire = peer == rank, <char *>run.operands[peer]
        tnt_reduce(&piece.layout, piece.range, &operands)


cdef void _apply(
    const Run *run, int rank, const Lane *lane, const Step *step, const char *arrived
) noexcept nogil:
    """Do the local work of a step whose message, if any, has arrived."""
    cdef Piece piece
    cdef int index
    for index in range(_count_pieces(run, step)):
        piece = _piece(run, step, index, lane.fragment)
        if step.action == COPY:
            tnt_copy_input(&piece.layout, piece.range)
            continue
        if step.action == RECEIVE:
            tnt_unpack(&piece.layout, piece.range, arrived)
        else:
            reduce_step(
                step, rank, run.transfer.summands or run.size, run.transfer.op, &piece.layout,
                piece.range, arrived, _aside(run, lane) if step.from_aside else NULL,
                _aside(run, lane) if step.aside else NULL,
            )
        arrived += _length(piece.range)


cdef void _post_round(Run *run, Link *link, int number) noexcept nogil:
    cdef Lane *lane = &run.lanes[number]
    cdef Round now = run.program.rounds[lane.round]
    cdef int i
    for i in range(now.count):
        if now.steps[i].action == COPY:
            lane.steps[i].request.is_pending, lane.steps[i].arrived = False, NULL
            _apply(run, link.rank, lane, &now.steps[i], NULL)
        else:
            _post(run, link, number, &now.steps[i], &lane.steps[i])
    lane.posted = True


cdef bint _finish_round(Run *run, Link *link, Lane *lane) noexcept nogil:
    """Return False while a message of the lane's round is still on its way."""
    cdef Round now = run.program.rounds[lane.round]
    cdef const Step *fold = NULL
    cdef int i
    for i in range(now.count):
        if not has_ended(link, &lane.steps[i].request):
            return False
    for i in range(now.count):
        if now.steps[i].action == FOLD:
            fold = &now.steps[i]
            run.operands[fold.peer] = lane.steps[i].arrived
        elif lane.steps[i].arrived != NULL:
            _apply(run, link.rank, lane, &now.steps[i], lane.steps[i].arrived)
    if fold != NULL:
        _fold(run, link.rank, lane, fold)
    lane.posted = False
    lane.round += 1
    if lane.round == run.program.round_count:
        lane.round = 0
        lane.fragment += run.lane_count
        run.busy_lanes -= lane.fragment >= run.fragments
    return True


cdef tnt_progress advance_run(Run *run, Link *link) noexcept nogil:
    cdef bint moved = False
    cdef Lane *lane
    cdef int number
    for number in range(run.lane_count):
        lane = &run.lanes[number]
        if lane.posted and _finish_round(run, link, lane):
            moved = True
        if not lane.posted and lane.fragment < run.fragments:
            _post_round(run, link, number)
            moved = True
    if link.error:
        return TNT_FAILED
    if run.busy_lanes == 0:
        return TNT_DONE
    return TNT_MOVED if moved else TNT_WAITING


cdef void abandon_run(Run *run, Link *link) noexcept nogil:
    """Hand the link the run's memory, and any messages that are still on their way."""
    cdef Lane *lane
    cdef int number, i
    for number in range(run.lane_count):
        lane = &run.lanes[number]
        for i in range(run.program.rounds[lane.round].count if lane.posted else 0):
            abandon_request(link, &lane.steps[i].request)
    abandon_memory(link, run.memory)
    run.memory, run.memory_bytes, run.lane_count = NULL, 0, 0

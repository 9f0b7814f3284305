# Begin a run, and advance it until TNT_DONE or abandon it. Only advancing writes to leaves.

from tntcomm._native cimport *
from tntcomm._transport.leases cimport LANES
from tntcomm._transport.link cimport Link, LinkRequest

cdef int SEND, RECEIVE, REDUCE, COPY, FOLD  # the codes of `Action`

cdef struct Step:
    int action, peer, first, width, weight
    int own_weight  # how many ranks' inputs this rank's chunks sum up so far
    tnt_side side  # where this rank's chunks are so far
    bint from_aside, aside  # whether they are in the lane's own buffer instead, before and after
    int place  # of its message in the lane's scratch, counted in fragments

cdef struct Round:
    Step *steps
    int count

cdef struct Program:
    Round *rounds
    int round_count, chunks, lanes, widest
    int most_steps, most_places  # in a round
    size_t fragment_bytes  # at most

cdef struct Choice:
    size_t limit  # the first whose limit holds the packed buffer runs
    const Program *program

# How a collective's data travels: by one of these three, or else by a schedule over all ranks.
cdef struct Route:
    bint shared, across_hosts, offloaded
    bint may_piggyback  # in the agreement round, if small
    const Choice *choices

cdef struct StepState:
    LinkRequest request
    char *arrived  # where what it receives waits to be unpacked or reduced, or NULL

cdef struct Lane:
    size_t fragment
    int round
    bint posted
    StepState *steps  # of its round
    char *scratch

cdef struct Run:
    int first_lane, most_lanes  # of the link, which its owner sets once
    const Program *program
    const tnt_transfer *transfer
    int size, lane_count, busy_lanes
    size_t fragment_bytes, fragments
    const char **operands  # of a fold
    Lane lanes[LANES]
    char *memory  # the lanes' messages and scratch, kept from run to run
    size_t memory_bytes


cdef class Compiled:
    cdef Program program
    cdef Step *steps

cdef bint begin_run(Run *, const Program *, const tnt_transfer *, int size) noexcept nogil
cdef tnt_progress advance_run(Run *run, Link *link) noexcept nogil
cdef void abandon_run(Run *run, Link *link) noexcept nogil
cdef void reduce_step(
    const Step *step, int rank, int size, tnt_op op, const tnt_layout *layout, tnt_range part,
    const char *incoming, const char *own, char *target,
) noexcept nogil

cdef inline const Program *choose_program(const Route *route, size_t longest) noexcept nogil:
    cdef const Choice *choice = route.choices
    while longest > choice.limit:
        choice += 1
    return choice.program

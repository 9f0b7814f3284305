# Ends a NCCL communicator and frees pinned memory, each time in a thread of its own.
#
# Both can wait for the whole GPU, and so for a kernel that only another group's abort will stop.

cdef enum:
    # An abort lets the peers' kernels end on garbage, so they must be told of it first.
    ABORT_DELAY_NS = 100_000_000
    EXIT_NAP_NS = 1_000_000

cdef struct Teardown:
    const Gpu *gpu
    void *comm
    NcclJob *job  # that has the communicator, or NULL
    char *pinned
    char *more_pinned
    bint is_orderly
    int number  # among the destroys

cdef int under_way = 0


cdef inline bint _must_abort(const Teardown *teardown) noexcept nogil:
    return not teardown.is_orderly and (teardown.comm != NULL or teardown.job != NULL)


cdef void _take_down(const Teardown *teardown) noexcept nogil:
    cdef int mode = push_context(teardown.gpu)
    cdef void *comm = teardown.comm
    cdef int64_t until
    if _must_abort(teardown):
        tnt_nap(ABORT_DELAY_NS)
        begin_abort()
        if teardown.job != NULL:
            comm = give_up_job(teardown.job)
        if comm != NULL:
            abort(comm)
        end_abort()
    elif comm != NULL:
        until = begin_destroy(teardown.number)
        destroy(comm)
        end_destroy(until)
    if teardown.pinned != NULL:
        cu.MemFreeHost(teardown.pinned)
    if teardown.more_pinned != NULL:
        cu.MemFreeHost(teardown.more_pinned)
    pop_context(teardown.gpu, mode)


cdef void *_take_down_in_thread(void *teardown) noexcept nogil:
    _take_down(<Teardown *>teardown)
    free(teardown)
    tnt_add(&under_way, -1)
    return NULL


cdef void tear_down(Teardown here) noexcept nogil:
    cdef Teardown *teardown = <Teardown *>malloc(sizeof(Teardown))
    if _must_abort(&here):
        announce_abort()
    elif here.comm != NULL:
        here.number = announce_destroy()
    if teardown != NULL:
        teardown[0] = here
        tnt_add(&under_way, 1)
        if start_thread(_take_down_in_thread, teardown):
            return
        tnt_add(&under_way, -1)
        free(teardown)
    _take_down(&here)


def wait_for_teardowns(double timeout):
    """For the exit, which ends CUDA and would crash a thread that is still inside NCCL."""
    cdef int64_t started = tnt_now()
    while tnt_load(&under_way):
        if timeout and tnt_now() - started > timeout * 1e9:
            raise CommTimeoutError(f"NCCL did not shut down within {timeout:g} s")
        PyErr_CheckSignals()
        with nogil:
            tnt_nap(EXIT_NAP_NS)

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
    char *pinned
    bint is_orderly
    int number  # among the destroys

cdef int under_way = 0


cdef void _end(const Teardown *teardown) noexcept nogil:
    cdef int64_t until
    push_context(teardown.gpu)
    if teardown.comm != NULL and teardown.is_orderly:
        until = begin_destroy(teardown.number)
        destroy(teardown.comm)
        end_destroy(until)
    elif teardown.comm != NULL:
        tnt_nap(ABORT_DELAY_NS)
        begin_abort()
        abort(teardown.comm)
        end_abort()
    if teardown.pinned != NULL:
        cu.MemFreeHost(teardown.pinned)
    pop_context(teardown.gpu)


cdef void *_end_in_thread(void *teardown) noexcept nogil:
    _end(<Teardown *>teardown)
    free(teardown)
    tnt_add(&under_way, -1)
    return NULL


cdef void tear_down(const Gpu *gpu, void *comm, char *pinned, bint is_orderly) noexcept nogil:
    cdef Teardown here = Teardown(gpu, comm, pinned, is_orderly, 0)
    cdef Teardown *teardown = <Teardown *>malloc(sizeof(Teardown))
    cdef pthread_t thread
    if comm != NULL and is_orderly:
        here.number = announce_destroy()
    elif comm != NULL:
        announce_abort()
    if teardown != NULL:
        teardown[0] = here
        tnt_add(&under_way, 1)
        if pthread_create(&thread, NULL, _end_in_thread, teardown) == 0:
            pthread_detach(thread)
            return
        tnt_add(&under_way, -1)
        free(teardown)
    _end(&here)


def wait_for_teardowns(double timeout):
    """For the exit, which ends CUDA and would crash a thread that is still inside NCCL."""
    cdef int64_t started = tnt_now()
    while tnt_load(&under_way):
        if timeout and tnt_now() - started > timeout * 1e9:
            raise CommTimeoutError(f"NCCL did not shut down within {timeout:g} s")
        PyErr_CheckSignals()
        with nogil:
            tnt_nap(EXIT_NAP_NS)

# Calls NCCL so that the advancer never waits in it for another rank.
#
# NCCL's non-blocking mode starts a thread for every batch, which takes longer than the batch. In
# its blocking mode, only making a communicator and connecting for a new kind of batch wait for the
# peers. So those get a thread of their own, a *job*, while the advancer goes on watching the peers.
# A batch like an earlier one runs in the advancer. Should it stick all the same, a watchdog ends
# the process.

cdef enum:
    WATCHDOG_NAP_NS = 250_000_000
    WATCHDOG_GRACE_NS = 1_000_000_000

# The batch that is running in an advancer.
cdef struct Watched:
    int64_t since  # or 0
    int64_t timeout
    int job_rank
    bint has_watchdog

cdef Watched watched
cdef int batches_given_up = 0  # whose threads are still inside NCCL, and may yet launch them


cdef void end_stuck_rank(int job_rank, int64_t nanoseconds) noexcept nogil:
    dprintf(
        2, b"tntcomm: rank %d has been stuck in a call of NCCL for over %g s, and that call "
        b"cannot be interrupted, so the rank ends\n", job_rank, nanoseconds / 1e9,
    )
    _exit(1)


cdef void *_watchdog(void *unused) noexcept nogil:
    cdef int64_t since, timeout, seen = 0, waited = 0
    while True:
        tnt_nap(WATCHDOG_NAP_NS)
        since, timeout = tnt_load_long(&watched.since), tnt_load_long(&watched.timeout)
        # It counts naps and not the clock, which runs on while the job is suspended.
        waited, seen = waited + WATCHDOG_NAP_NS if since and since == seen else 0, since
        if timeout and waited > timeout + WATCHDOG_GRACE_NS:
            end_stuck_rank(watched.job_rank, timeout)


cdef bint start_thread(void *(*function)(void *) noexcept nogil, void *argument) noexcept nogil:
    cdef pthread_t thread
    if pthread_create(&thread, NULL, function, argument):
        return False
    pthread_detach(thread)
    return True


cdef void _run_watched(Device *device) noexcept nogil:
    watched.has_watchdog = watched.has_watchdog or start_thread(_watchdog, NULL)
    watched.job_rank = device.group.job_rank
    tnt_store_long(&watched.timeout, tnt_load_long(device.group.timeout))
    tnt_store_long(&watched.since, tnt_now())
    run_batch(&device.launch.nccl)
    tnt_store_long(&watched.since, 0)


cdef void _let_go(NcclJob *job) noexcept nogil:
    """The second of its thread and its owner to let go frees it."""
    if not tnt_try_lock(&job.is_half_free):
        free(job.nccl.calls)
        free(job)


cdef void *_run_job(void *argument) noexcept nogil:
    cdef NcclJob *job = <NcclJob *>argument
    cdef int mode = push_context(job.gpu)
    if job.makes_comm:
        connect(&job.nccl, &job.id, job.rank, job.size, job.blocks)
    else:
        run_batch(&job.nccl)
    pop_context(job.gpu, mode)
    if tnt_try_lock(&job.has_ended):
        unlock_nccl()
    elif not job.makes_comm:
        tnt_add(&batches_given_up, -1)
    _let_go(job)
    return NULL


cdef bint _start_job(Device *device) noexcept nogil:
    """The job takes over the lock and the batch. After False the host has run out of memory."""
    cdef Launch *launch = &device.launch
    cdef NcclJob *job = <NcclJob *>calloc(1, sizeof(NcclJob))
    if job != NULL:
        job.nccl, job.gpu, job.id = launch.nccl, device.stream.gpu, device.survey.id
        job.rank, job.size, job.makes_comm = device.rank, device.size, launch.nccl.comm == NULL
        # Only a communicator in non-blocking mode can be aborted safely while it connects.
        job.blocks = not device.group.survives
    if job == NULL or not start_thread(_run_job, job):
        free(job)
        unlock_nccl()
        return False
    launch.job, launch.nccl.calls, launch.nccl.count, launch.nccl.capacity = job, NULL, 0, 0
    return True


cdef tnt_progress call_nccl(Device *device) noexcept nogil:
    """Make the communicator if there is none, or else run the batch. Then await `has_settled`."""
    cdef Launch *launch = &device.launch
    cdef uint64_t batch = hash_connections(&launch.nccl)
    cdef uint64_t *known = &launch.connected[(batch >> 32) % REMEMBERED_BATCHES]
    if not try_lock_nccl():
        return TNT_WAITING
    if known[0] == batch:
        _run_watched(device)
        unlock_nccl()
        return TNT_DONE
    known[0] = batch if launch.nccl.comm != NULL else 0
    return TNT_DONE if _start_job(device) else TNT_FAILED


cdef bint has_settled(Launch *launch) noexcept nogil:
    """Whether the last call has returned, and its work is on the stream."""
    cdef NcclJob *job = launch.job
    if job != NULL and not tnt_load(&job.has_ended):
        return False
    if job != NULL:
        launch.nccl, launch.job = job.nccl, NULL
        job.nccl.calls = NULL
        _let_go(job)
    if not try_lock_nccl():
        return False
    cdef bint has_returned = is_ready(&launch.nccl)
    unlock_nccl()
    return has_returned


cdef bint is_free_of_errors(Launch *launch) noexcept nogil:
    """False also if NCCL cannot be asked just now."""
    if launch.job != NULL or not try_lock_nccl():
        return False
    is_ready(&launch.nccl)
    unlock_nccl()
    return not launch.nccl.error


cdef void *give_up_job(NcclJob *job) noexcept nogil:
    """For a teardown that has waited for the job. Return the communicator to abort, or NULL.

    One that is still being made is left to its thread, as an abort would free it under that.
    """
    tnt_add(&batches_given_up, 1)  # first, as the job's thread may take it off again at once
    cdef bint is_stuck = tnt_try_lock(&job.has_ended)
    tnt_add(&batches_given_up, 0 if is_stuck and not job.makes_comm else -1)
    cdef void *comm = NULL if is_stuck and job.makes_comm else job.nccl.comm
    if is_stuck:
        unlock_nccl()
    _let_go(job)
    return comm

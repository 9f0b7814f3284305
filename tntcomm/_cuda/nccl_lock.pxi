# Lets one thread of the process call NCCL at a time, and none while a communicator ends.
#
# An abort or a destroy can block, even on a call that it keeps out. So each keeps other calls out
# only for a limited time. Aborts may overlap, as one may wait for a kernel that another will stop.

cdef int64_t ABORT_NS = 10_000_000_000
cdef int64_t DESTROY_NS = 1_000_000_000  # after this it is only waiting for a peer to close too
cdef int64_t LOCK_NAP_NS = 200_000

cdef int call_lock = 0
cdef int aborts = 0
cdef int64_t aborts_until = 0, destroy_until = 0

cdef int numbering_lock = 0
cdef int destroys_announced = 0, destroys_begun = 0


cdef bint _try_lock_between_destroys() noexcept nogil:
    if not tnt_try_lock(&call_lock):
        return False
    if destroy_until and tnt_now() < destroy_until:
        tnt_unlock(&call_lock)
        return False
    return True


cdef bint try_lock_nccl() noexcept nogil:
    if not _try_lock_between_destroys():
        return False
    if tnt_load(&aborts) and tnt_now() < tnt_load_long(&aborts_until):
        tnt_unlock(&call_lock)
        return False
    return True


cdef void unlock_nccl() noexcept nogil:
    tnt_unlock(&call_lock)


cdef void announce_abort() noexcept nogil:
    """No call begins from now on, as the failed communicator may be halfway through a launch."""
    tnt_store_long(&aborts_until, tnt_now() + ABORT_NS)
    tnt_add(&aborts, 1)


cdef void begin_abort() noexcept nogil:
    """Wait for a call in progress, unless it is stuck on a kernel that the abort has to stop."""
    cdef int64_t deadline = tnt_now() + 2 * DESTROY_NS
    while tnt_now() < deadline:
        if _try_lock_between_destroys():
            tnt_unlock(&call_lock)
            return
        tnt_nap(LOCK_NAP_NS)


cdef void end_abort() noexcept nogil:
    tnt_add(&aborts, -1)


cdef int announce_destroy() noexcept nogil:
    """Return a number for `begin_destroy`. A destroy is collective, so their order matters."""
    global destroys_announced
    tnt_lock(&numbering_lock)
    cdef int number = destroys_announced
    destroys_announced += 1
    tnt_unlock(&numbering_lock)
    return number


cdef int64_t begin_destroy(int number) noexcept nogil:
    """Wait for its turn. Return the time until which it keeps other calls out."""
    global destroy_until
    while tnt_load(&destroys_begun) != number or not try_lock_nccl():
        tnt_nap(LOCK_NAP_NS)
    cdef int64_t until = tnt_now() + DESTROY_NS
    destroy_until = until
    tnt_add(&destroys_begun, 1)
    tnt_unlock(&call_lock)
    return until


cdef void end_destroy(int64_t until) noexcept nogil:
    global destroy_until
    tnt_lock(&call_lock)
    if destroy_until == until:
        destroy_until = 0
    tnt_unlock(&call_lock)

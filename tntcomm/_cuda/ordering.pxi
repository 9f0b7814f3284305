# Puts the NCCL launches of all groups in one order, which every rank follows.
#
# NCCL deadlocks if two ranks launch the work of two communicators in different orders. This is
# Skeen's algorithm: each of an operation's ranks proposes a stamp from its logical clock, the
# largest proposal wins, and a process launches its operations in the order of their stamps.

cdef int order_lock = 0
cdef uint64_t clock = 0
cdef LaunchStamp *listed = NULL


cdef uint64_t propose(LaunchStamp *launch, uint64_t key) noexcept nogil:
    """List the stamp, and return this rank's proposal."""
    global clock, listed
    tnt_lock(&order_lock)
    clock += 1
    launch[0] = LaunchStamp(clock, key, True, listed)
    listed = launch
    tnt_unlock(&order_lock)
    return launch.stamp


cdef void decide(LaunchStamp *launch, uint64_t largest_proposal) noexcept nogil:
    global clock
    tnt_lock(&order_lock)
    launch.stamp = largest_proposal
    clock = max(clock, launch.stamp)
    tnt_unlock(&order_lock)


cdef inline bint _precedes(const LaunchStamp *one, const LaunchStamp *other) noexcept nogil:
    return one.stamp < other.stamp or (one.stamp == other.stamp and one.key < other.key)


cdef bint is_first(const LaunchStamp *launch) noexcept nogil:
    """Ask after `decide`. The stamp then stays first, because other stamps can only grow."""
    tnt_lock(&order_lock)
    cdef const LaunchStamp *other = listed
    while other != NULL and not _precedes(other, launch):
        other = other.next
    tnt_unlock(&order_lock)
    return other == NULL


cdef void withdraw(LaunchStamp *launch) noexcept nogil:
    """Let the next operation launch."""
    cdef LaunchStamp **link = &listed
    if not launch.is_listed:
        return
    tnt_lock(&order_lock)
    while link[0] != launch:
        link = &link[0].next
    link[0], launch.is_listed = launch.next, False
    tnt_unlock(&order_lock)

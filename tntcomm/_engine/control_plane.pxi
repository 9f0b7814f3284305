# The Python object that owns a job's `Control`. The opening of groups and the exit use it.

@cython.final
cdef class ControlPlane:
    """A job's. A quarter of the tags are `creation_tags`, and the rest are cut into blocks."""

    def __cinit__(self, transport, int largest_tag):
        cdef Leases *leases = &self.control.leases
        self.transport, self.control.transport = transport, <Transport *><uintptr_t>transport.table
        self.control.tunnel = Tunnel(_send_for_setup, _receive_for_setup, _abandon_for_setup)
        self.rank, self.size = self.control.transport.rank, self.control.transport.size
        self.control.grace_ns = <int64_t *>calloc(self.size, sizeof(int64_t))
        leases.blocks = min(largest_tag // 4 * 3 // TAGS_PER_BLOCK - 1, MOST_BLOCKS)
        leases.by_block = <Lease *>calloc(leases.blocks + 1, sizeof(Lease))
        self.control.windows = <Window *>calloc(self.size, sizeof(Window))
        self.control.is_held_up = <char *>calloc(self.size, 1)
        self.control.lives, self.control.lock_file = <int *>calloc(self.size, sizeof(int)), -1
        if not (
            self.control.grace_ns and leases.by_block and self.control.is_held_up
            and self.control.lives and self.control.windows
        ):
            raise MemoryError
        self.blocks = leases.blocks
        self.creation_tags = range(tag_of(leases.blocks + 1, 0), largest_tag)
        self.leavers, self.others_suspects = {self.rank}, {}
        self.savers, self.noticed, self.told_of_saving = set(), set(), {self.rank}
        self.control.leaves_as = CLOSED

    def __dealloc__(self):
        cdef int kind
        free(self.control.grace_ns)
        free(self.control.is_held_up)
        free(self.control.lives)
        free(self.control.windows)
        free(self.control.leases.by_block)
        for kind in range(INBOXES):
            while self.control.inboxes[kind].first != NULL:
                free(tnt_pop(&self.control.inboxes[kind]))

    def watch(self, lock_file, ranks, bint lingers):
        """Notice the deaths of these ranks, each of which has locked its byte of the file."""
        self.lock_file, self.control.lock_file = lock_file, lock_file.fileno()
        self.control.does_not_linger = not lingers
        for rank in ranks:
            self.control.lives[<int>rank] = WATCHED if rank != self.rank else UNWATCHED

    def lease(self, uint64_t group):
        """Return a block for the group, or 0 if none is free now."""
        cdef int block
        with nogil:
            tnt_lock(&self.control.lock)
            _exchange(&self.control)
            block = take_block(&self.control.leases, group)
            tnt_unlock(&self.control.lock)
        return block

    def lease_creation_tag(self, int block, int tag):
        """Return False if another of this rank's groups has it."""
        tnt_lock(&self.control.lock)
        cdef bint is_free = take_creation_tag(&self.control.leases, block, tag)
        tnt_unlock(&self.control.lock)
        return is_free

    def give_back(self, int block, bint may_be_in_use=False):
        """End the lease of a group that did not open here. If it did elsewhere, data may come."""
        with nogil:
            tnt_lock(&self.control.lock)
            self.control.leases.by_block[block].must_retire |= may_be_in_use
            tnt_unlock(&self.control.lock)
            close_inbox(&self.control, self.control.leases.by_block[block].group, block, False)

    def has_buffers(self, int block, uint64_t group):
        """Return whether the transport may still be using the memory of a group that has failed."""
        return tnt_load_long(&self.control.leases.by_block[block].buffers_of) == <int64_t>group

    def give_up_on(self, int rank, double seconds):
        """At exit, wait only so long for the rank, unless it has shown life by then."""
        set_grace(&self.control, rank, <int64_t>(seconds * 1e9))

    def announce_saving(self, ranks):
        """Ask those ranks, or all for None, to let this one end before they end the job."""
        cdef ControlMessage message
        memset(&message, 0, sizeof(message))
        message.state.cause = RAISED
        for rank in set(range(self.size) if ranks is None else ranks) - self.told_of_saving:
            self.told_of_saving.add(rank)
            send_control(&self.control, rank, &message)
        progress_control(&self.control)

    # The rest are for a rank that has left the job, when no other thread uses the control plane.

    @property
    def has_failure(self):
        return self.control.has_failure

    @property
    def unreceived(self):
        return self.control.unreceived

    @property
    def counts(self):
        """How many control messages this rank has sent, and received."""
        return <unsigned>self.control.sent, <unsigned>self.control.received

    @property
    def owed_messages(self):
        return self.control.undelivered

    def has_died(self, int rank):
        return has_died(&self.control, rank)

    def knows_of_death(self):
        cdef int rank
        for rank in range(self.size):
            has_died(&self.control, rank)
        return bool(self.control.knows_of_death)

    def count_as_dead(self, int rank):
        note_death(&self.control, rank)

    def mark_raised(self):
        tnt_store(&self.control.leaves_as, RAISED)

    def stop_watching(self):
        """From now on this rank counts as dead to its peers."""
        self.control.lock_file = -1
        if self.lock_file is not None:
            self.lock_file.close()

    def suspects(self):
        """Return the seconds to wait for each rank that this one gave up on."""
        if not self.control.suspects:
            return {}
        seconds = [self.control.grace_ns[rank] / 1e9 for rank in range(self.size)]
        return {rank: each for rank, each in enumerate(seconds) if each}

    def ask_who_has_left(self):
        """The answers gather in `leavers`. The messages also tell of suspects and deaths."""
        cdef ControlMessage message
        cdef int index
        memset(&message, 0, sizeof(message))
        message.asks, message.state.cause = True, DIED if self.control.knows_of_death else 0
        suspects = list(self.suspects())
        for first in range(0, max(len(suspects), 1), <int>MOST_SUSPECTED):
            message.state.suspected_count = min(len(suspects) - first, <int>MOST_SUSPECTED)
            for index in range(message.state.suspected_count):
                message.state.suspected[index] = suspects[first + index]
                message.state.waited = max(
                    message.state.waited, self.control.grace_ns[message.state.suspected[index]]
                )
            for rank in range(self.size):
                if rank != self.rank:
                    send_control(&self.control, rank, &message)

    def answer_for_absence(self):
        """Tell those who wait for this rank that it will not come.

        Return whether all is sent, and every block is drained.
        """
        cdef ControlMessage *message
        cdef int kind
        cdef tnt_queue states = tnt_queue(NULL, NULL)
        tnt_lock(&self.control.lock)  # a rank that has raised may have other threads left
        _exchange(&self.control)
        while (message := <ControlMessage *>tnt_pop(&self.control.inboxes[<int>STATE])) != NULL:
            if message.asks:
                _answer(&self.control, message, STATE)
            tnt_push(&states, message)
        # These are for groups that another thread was still opening, or that never opened here.
        for kind in range(<int>FLUSH, <int>VOTE + 1):
            while (message := <ControlMessage *>tnt_pop(&self.control.inboxes[kind])) != NULL:
                _discard(&self.control, message)
        _send_outbox(&self.control)
        is_quiet = self.control.outbox.first == NULL and not awaits_markers(&self.control.leases)
        tnt_unlock(&self.control.lock)
        while (message := <ControlMessage *>tnt_pop(&states)) != NULL:
            if message.group == 0 and not (message.asks or message.state.departure):
                self.savers.add(message.sender)
            elif message.group == 0:
                self.leavers.add(message.sender)
                for rank in message.state.suspected[:message.state.suspected_count]:
                    self.others_suspects[rank] = message.state.waited / 1e9
            free(message)
        return is_quiet

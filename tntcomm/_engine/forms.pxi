# Tells the root's form to the receivers that have no value. Each function that returns a Status
# begins the next phase and returns PENDING, or returns why the operation failed.
#
# The root attaches a *note* to its header, whether or not anyone will read it, so that learning the
# form takes no further step. Where the note has no room for the description, it takes two.


cdef size_t write_note(
    const Operation *operation, Note *note, size_t room, bint has_data
) noexcept nogil:
    """Return its length, or 0 if there is no room for one."""
    cdef int index, parts = _part_count(&operation.transfer, operation.size)
    cdef size_t *lengths = <size_t *>(note + 1)
    cdef size_t head = sizeof(Note) + parts * sizeof(size_t)
    cdef size_t described = _description_bytes(operation)
    if head > room:
        return 0
    if head + described > room:
        described = 0
    note[0] = Note(<uint32_t>described, has_data)
    for index in range(parts):
        lengths[index] = tnt_part(&operation.transfer, index).bytes
    memcpy(lengths + parts, operation.description.words, described)
    return head + described


cdef void attach_note(Paths *paths, const Operation *operation) noexcept nogil:
    """For the root in shared memory, between the beginning of the agreement and its first step.

    It keeps a copy of the head, as a peer may write to the slot as soon as that step is over.
    """
    cdef Note *note = <Note *>tnt_shared_next_note(&paths.shared)
    if operation.header.flags or not write_note(
        operation, note, TNT_NOTE_BYTES, tnt_shared_may_resume(&paths.shared)
    ):
        note[0] = Note(0, False)
    paths.own_note = note[0]


cdef bint unpack_after(
    const Note *note, const Operation *operation, const tnt_transfer *transfer
) noexcept nogil:
    """Return whether the data follows the note of an agreement between hosts."""
    cdef const size_t *lengths = <const size_t *>(note + 1)
    cdef int index, parts = _part_count(transfer, operation.size)
    cdef const char *data = <const char *>(lengths + parts) + note.description_bytes
    for index in range(operation.rank % parts):
        data += lengths[index]
    if note.has_data:
        _unpack_part(transfer, operation.rank % parts, data)
    return note.has_data


cdef tnt_transfer *_receive_whole(Paths *paths, Operation *operation) noexcept nogil:
    """Return the transfer of a receiver that has learnt the form, or NULL if there is no memory."""
    cdef size_t length = operation.form.own_bytes
    cdef char *target = operation.offered
    if target == NULL or length != operation.offered_bytes or not length or (
        operation.offered_form != form_of_rows(
            <const uint64_t *>operation.descriptions,
            operation.form.description_bytes // sizeof(uint64_t),
        )
    ):
        target = operation.received = tnt_allocate_result(length)
        operation.received_bytes = length
    cdef tnt_transfer *meta = _meta_transfer(
        paths, operation.transfer.collective, operation.transfer.root, NULL, target, length
    )
    meta.is_borrowed = False
    if meta.collective == TNT_SCATTER:
        meta.parts, meta.longest = tnt_new_parts(paths.size, 0), operation.form.longest
        if meta.parts == NULL:
            return NULL
        meta.parts[paths.rank] = meta.layout
    return meta if target != NULL else NULL


cdef tnt_transfer *_learn_from(Paths *paths, Operation *operation, const Note *note) noexcept nogil:
    cdef const size_t *lengths = <const size_t *>(note + 1)
    cdef int rank, shares = _part_count(&operation.transfer, paths.size)
    operation.form = <FormSize *>malloc(sizeof(FormSize))
    operation.descriptions = <char *>malloc(note.description_bytes)
    if operation.form == NULL or operation.descriptions == NULL:
        return NULL
    operation.form[0] = FormSize(note.description_bytes, lengths[paths.rank % shares], 0, 0, -1)
    for rank in range(shares):
        operation.form.longest = max(operation.form.longest, lengths[rank])
    memcpy(operation.descriptions, lengths + shares, note.description_bytes)
    return _receive_whole(paths, operation)


cdef const Note *_roots_note(const Paths *paths, const Operation *operation) noexcept nogil:
    """Return NULL unless it has the description, and the lack of that is the only flag."""
    cdef const Note *note = &paths.own_note
    if operation.header.flags != TNT_NEEDS_FORM:
        return NULL
    if paths.active == BY_AGREEMENT and paths.agreement.merged.payload_bytes:
        note = <const Note *>paths.agreement.merged.payload
    elif paths.active == BY_AGREEMENT or not operation.route.shared:
        return NULL
    elif not operation.has_input:
        note = <const Note *>tnt_shared_note(&paths.shared, operation.transfer.root)
    return note if note.description_bytes else NULL


cdef Status learn_form(Paths *paths, Operation *operation) noexcept nogil:
    """This may also return SUCCEEDED."""
    cdef const Note *note = _roots_note(paths, operation)
    cdef const tnt_transfer *transfer = &operation.transfer
    if note == NULL:
        return size_form(paths, operation)
    if operation.learns_form and (transfer := _learn_from(paths, operation, note)) == NULL:
        return OUT_OF_MEMORY
    if not note.has_data:
        return begin_moving(paths, operation, transfer)
    if paths.active == BY_AGREEMENT:
        unpack_after(note, operation, transfer)
        return SUCCEEDED
    operation.phase = MOVING
    tnt_shared_resume(&paths.shared, transfer)
    return PENDING


cdef Status _tell_each(
    Paths *paths, Operation *operation, Phase phase, const void *items, void *own, size_t item_bytes
) noexcept nogil:
    """The root has an item for each rank of a scatter, or one for all ranks of a broadcast."""
    cdef int count = _part_count(&operation.transfer, paths.size)
    cdef tnt_extent extent = tnt_extent(count, item_bytes, 1, 1, True, False)
    cdef tnt_transfer *meta = _meta_transfer(
        paths, operation.transfer.collective, operation.transfer.root, items, own,
        count * item_bytes,
    )
    if meta.collective == TNT_SCATTER and not tnt_cut_parts(meta, &extent, NULL, paths.rank, count):
        return OUT_OF_MEMORY
    return begin_phase(paths, operation, phase, meta)


cdef Status size_form(Paths *paths, Operation *operation) noexcept nogil:
    cdef const tnt_transfer *transfer = &operation.transfer
    cdef int rank, count = _part_count(transfer, paths.size)
    cdef FormSize *sizes = <FormSize *>malloc((1 + count) * sizeof(FormSize))
    if sizes == NULL:
        return OUT_OF_MEMORY
    operation.form = sizes
    for rank in range(count):
        sizes[1 + rank] = FormSize(
            _description_bytes(operation), tnt_part(transfer, rank).bytes, transfer.longest,
            transfer.layout.count, -1 if operation.splits == NULL else operation.splits[rank],
        )
    return _tell_each(paths, operation, SIZING_FORM, sizes + 1, sizes, sizeof(FormSize))


cdef Status share_form(Paths *paths, Operation *operation) noexcept nogil:
    operation.descriptions = <char *>malloc(operation.form.description_bytes)
    if operation.descriptions == NULL:
        return OUT_OF_MEMORY
    return begin_phase(paths, operation, SHARING_FORM, _meta_transfer(
        paths, TNT_BROADCAST, operation.transfer.root, operation.description.words,
        operation.descriptions, operation.form.description_bytes,
    ))


cdef Status _share_spans(Paths *paths, Operation *operation) noexcept nogil:
    """Tell each receiver where its leaves lie in the packed buffer, and which are on a GPU."""
    cdef const tnt_span *spans = tnt_part(&operation.transfer, 0).spans
    cdef size_t length = operation.form.leaves * sizeof(tnt_span)
    operation.spans = <tnt_span *>malloc(length + 1)
    if operation.spans == NULL:
        return OUT_OF_MEMORY
    return _tell_each(paths, operation, SHARING_SPANS, spans, operation.spans, length)


cdef Status move_with_form(Paths *paths, Operation *operation) noexcept nogil:
    cdef const tnt_transfer *transfer = &operation.transfer
    # A receiver's own value has no room for a piece that the root's splits have cut.
    operation.learns_form |= operation.form.own_rows >= 0 and not operation.has_input
    if operation.header.flags & TNT_ON_GPU:
        return _share_spans(paths, operation)
    if operation.learns_form and (transfer := _receive_whole(paths, operation)) == NULL:
        return OUT_OF_MEMORY
    return begin_moving(paths, operation, transfer)


cdef Status move_with_spans(Paths *paths, Operation *operation) noexcept nogil:
    cdef tnt_layout layout = tnt_layout(
        operation.spans, operation.form.leaves, operation.form.own_bytes, 0
    )
    if not operation.learns_form:
        return begin_moving(paths, operation, &operation.transfer)
    # Only a blocking call has no location yet, and so a thread that is sure to wait.
    if operation.phase == SHARING_SPANS and operation.location == NULL and (
        operation.offered == NULL and ask_for_gpu(&paths.devices, &layout)
    ):
        operation.phase, paths.active = AWAITING_GPU, BY_ANY_WAITER
        return PENDING
    cdef tnt_transfer *transfer = _receive_whole(paths, operation)
    if transfer == NULL:
        return OUT_OF_MEMORY
    if operation.received != NULL:  # or else it fills an array on the host
        if not place_received(&paths.device, &operation.sync, &layout, operation.received):
            return GPU_FAILED
        transfer.layout = layout
        if transfer.parts != NULL:
            transfer.parts[paths.rank] = layout
    return begin_moving(paths, operation, transfer)

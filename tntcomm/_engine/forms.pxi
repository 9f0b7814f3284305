# Tells the root's form to the receivers that have no value. Each function that returns a Status
# begins the next phase and returns PENDING, or returns why the operation failed.
#
# In shared memory the root attaches a *note* to its first step, whether or not anyone will read it,
# so that learning the form takes no further step. Otherwise it takes two.

# The ranks' numbers of bytes follow, one for a broadcast, and then the description.
cdef struct Note:
    uint64_t call  # as in the header, which tells it from an old one
    uint32_t description_bytes
    bint has_data  # the first step has carried its share, so the transfer goes on from there


cdef inline int _shares(const Operation *operation) noexcept nogil:
    return operation.size if tnt_traits(operation.transfer.collective).cuts else 1


cdef void attach_form(Paths *paths, const Operation *operation) noexcept nogil:
    """For the root, between the beginning of the agreement and its first step."""
    cdef size_t described = _description_bytes(operation)
    cdef int rank, shares = _shares(operation)
    cdef Note *note = <Note *>tnt_shared_next_note(&paths.shared)
    cdef size_t *lengths = <size_t *>(note + 1)
    paths.has_note = not operation.header.flags and (
        sizeof(Note) + shares * sizeof(size_t) + described <= TNT_NOTE_BYTES
    )
    if not paths.has_note:
        return
    paths.note_has_data = tnt_shared_may_resume(&paths.shared)
    note[0] = Note(operation.header.call, <uint32_t>described, paths.note_has_data)
    for rank in range(shares):
        lengths[rank] = tnt_part(&operation.transfer, rank).bytes
    memcpy(lengths + shares, operation.description.words, described)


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
    cdef int rank, shares = _shares(operation)
    operation.form = <FormSize *>malloc(sizeof(FormSize))
    operation.descriptions = <char *>malloc(note.description_bytes)
    if operation.form == NULL or operation.descriptions == NULL:
        return NULL
    operation.form[0] = FormSize(note.description_bytes, lengths[paths.rank % shares], 0, -1)
    for rank in range(shares):
        operation.form.longest = max(operation.form.longest, lengths[rank])
    memcpy(operation.descriptions, lengths + shares, note.description_bytes)
    return _receive_whole(paths, operation)


cdef Status learn_form(Paths *paths, Operation *operation) noexcept nogil:
    """The root may not read its own note, as a peer may be writing there by now."""
    cdef const Note *note = NULL
    cdef const tnt_transfer *transfer = &operation.transfer
    cdef bint has_note = False, has_data = False
    if paths.active != BY_SHARED or not operation.route.shared:
        pass
    elif operation.has_input:
        has_note, has_data = paths.has_note, paths.note_has_data
    else:
        note = <const Note *>tnt_shared_note(&paths.shared, transfer.root)
        has_note, has_data = note.call == operation.header.call, note.has_data
    if not has_note or operation.header.flags != TNT_NEEDS_FORM:
        return size_form(paths, operation)
    if operation.learns_form and (transfer := _learn_from(paths, operation, note)) == NULL:
        return OUT_OF_MEMORY
    if not has_data:
        return begin_moving(paths, operation, transfer)
    operation.phase = MOVING
    tnt_shared_resume(&paths.shared, transfer)
    return PENDING


cdef Status size_form(Paths *paths, Operation *operation) noexcept nogil:
    cdef const tnt_transfer *transfer = &operation.transfer
    cdef int rank, count = paths.size if transfer.collective == TNT_SCATTER else 1
    cdef FormSize *sizes = <FormSize *>malloc((1 + count) * sizeof(FormSize))
    cdef tnt_extent extent = tnt_extent(count, sizeof(FormSize), 1, 1, True, False)
    if sizes == NULL:
        return OUT_OF_MEMORY
    operation.form = sizes
    for rank in range(count):
        sizes[1 + rank] = FormSize(
            _description_bytes(operation), tnt_part(transfer, rank).bytes, transfer.longest,
            -1 if operation.splits == NULL else operation.splits[rank],
        )
    cdef tnt_transfer *meta = _meta_transfer(
        paths, transfer.collective, transfer.root, sizes + 1, sizes, count * sizeof(FormSize)
    )
    if meta.collective == TNT_SCATTER and not tnt_cut_parts(meta, &extent, NULL, paths.rank, count):
        return OUT_OF_MEMORY
    return begin_phase(paths, operation, SIZING_FORM, meta)


cdef Status share_form(Paths *paths, Operation *operation) noexcept nogil:
    operation.descriptions = <char *>malloc(operation.form.description_bytes)
    if operation.descriptions == NULL:
        return OUT_OF_MEMORY
    return begin_phase(paths, operation, SHARING_FORM, _meta_transfer(
        paths, TNT_BROADCAST, operation.transfer.root, operation.description.words,
        operation.descriptions, operation.form.description_bytes,
    ))


cdef Status move_with_form(Paths *paths, Operation *operation) noexcept nogil:
    cdef const tnt_transfer *transfer = &operation.transfer
    # A receiver's own value has no room for a piece that the root's splits have cut.
    operation.learns_form |= operation.form.own_rows >= 0 and not operation.has_input
    if operation.learns_form and (transfer := _receive_whole(paths, operation)) == NULL:
        return OUT_OF_MEMORY
    return begin_moving(paths, operation, transfer)

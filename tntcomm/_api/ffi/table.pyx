"""Implements `_native/table.h`.

A call takes the GIL only to word an error, to keep a failed call's memory, to prepare a site for a
GPU or to end it, and in a long wait, to run signal handlers and log a stall.
"""

cimport cython
from cpython.ref cimport Py_DECREF, Py_INCREF, PyObject
from libc.stdint cimport INT64_MAX
from libc.stdlib cimport calloc, free
from libc.string cimport strdup

from tntcomm._api.ffi.signals cimport (
    PASSED_ON_CTRL_C, STILL_BORROWED, borrow_signals, has_caught, raise_in_main_thread,
    return_signals, run_handlers,
)
from tntcomm._api.ffi.sites cimport (
    Placeholder, Site, acquire_site, gpu_model_of, prepare_for_gpu, release_site,
)
from tntcomm._calls.prepare cimport describe_refusal
from tntcomm._calls.request cimport explain
from tntcomm._core cimport Communicator
from tntcomm._cuda.driver cimport Gpu
from tntcomm._cuda.stream_sync cimport (
    StreamSync, check_ready_event, download, drain, end_sync, take_result, try_ready_event, upload,
    wait_done_event,
)
from tntcomm._engine.builder cimport (
    LeafStorage, LeafViews, add_leaf, allocate_output, begin_like, begin_p2p, expected_rows,
    has_received, has_rows, is_worth_guessing, keep_exact, layout_of, mark_borrowed, mark_refused,
    rank_of, release_operation, require_even, rows_from, seal, set_output, set_splits, set_storage,
    status_of, sync_of, take_output, take_received, traits_of,
)
from tntcomm._engine.explain cimport (
    explain_uneven, format_other_form, format_place, warn_of_p2p, warn_of_stall,
)
from tntcomm._engine.matching cimport EAGER_BYTES, P2pOp, release_p2p, unblock_sender
from tntcomm._engine.operation cimport Operation, is_abandoned, is_left_on_gpu, note_off_gpu
from tntcomm._engine.progress cimport (
    AWAITED, POLLED, STARTED, poll, progress_p2p, run_in_background, shut_down, wait, wait_device,
)
from tntcomm._engine.returned cimport note_returned
from tntcomm._engine.status cimport (
    GPU_FAILED, MISMATCHED, OUT_OF_MEMORY, PEER_LOST, SUCCEEDED, TIMED_OUT, WRONG_LENGTH,
)
from tntcomm._engine.work_queue cimport follow_failed_work, is_warning_due, submit, submit_p2p
from tntcomm._native cimport *

import os

from tntcomm._arrays import rows as row_checks
from tntcomm._errors import MismatchError

include "streams.pxi"

cdef enum:
    MOST_DIMENSIONS = 255
    SLICES_WITHOUT_GIL = 4

cdef struct Started:  # followed in memory by the storage of its leaves
    Operation operation
    P2pOp p2p  # of a message
    tnt_description description
    Site *site
    bint on_gpu, has_stream
    void *stream
    PyObject *error  # this rank's own, which takes the place of the call's outcome; or NULL
    tnt_span first_span  # of a receive on a stream, as the engine may replace it
    char *packed  # of a send that was brought to the host
    int64_t *counts  # of an alltoall, if they are the engine's to allocate

cdef list last_errors = []  # two, as both halves of a sendrecv may fail
cdef Started without_site  # stands for a call whose site has ended
cdef const char *NO_SITE = (
    b"tntcomm.CommError: this op's group is gone, as the Group and the function that traced the op "
    b"were both dropped; keep the Group for as long as a copy of its graph may run. If another "
    b"program has compiled the graph, compile it again in this one."
)


cdef void _describe_leaf(
    tnt_description *description, const Site *site, const Placeholder *placeholder,
    const tnt_leaf *leaf, bint on_gpu,
) noexcept nogil:
    """Describe the shape as the user has it, before the joined axis was moved to the front."""
    cdef intptr_t shape[MOST_DIMENSIONS]
    cdef int axis = site.axis_for_all, dimension
    if not axis or (axis == TNT_FLATTENED and not placeholder.axis):  # keys keep their words apart
        axis = max(placeholder.axis, 0) if leaf.ndim else TNT_NO_AXIS
    for dimension in range(leaf.ndim):
        shape[dimension] = leaf.shape[dimension]
    if 0 < axis < TNT_FLATTENED:
        for dimension in range(axis):
            shape[dimension] = leaf.shape[dimension + 1]
        shape[axis] = leaf.shape[0]
    tnt_describe_array(
        description, <tnt_type>placeholder.type, site.kind | TNT_IS_ON_GPU * on_gpu, leaf.ndim,
        shape, axis,
    )


cdef size_t _describe_dtype(
    tnt_description *description, const tnt_description *model, const Placeholder *placeholder
) noexcept nogil:
    """For one that the engine does not know. Return the model's next word."""
    cdef size_t start = description.count, words = placeholder.spelled_words
    tnt_write_bytes(
        description, <const char *>(model.words + placeholder.end_word), words * sizeof(uint64_t)
    )
    tnt_hash(description, &description.contents, start)
    return placeholder.end_word + words


cdef void _describe(Started *started, const tnt_leaf *leaves) noexcept nogil:
    """Copy the site's description, with the real leaves in the stand-ins' places."""
    cdef const Site *site = started.site
    cdef const tnt_description *model = site.description
    cdef tnt_description *description = &started.description
    cdef size_t index, end, copied = 1, count = layout_of(site.model).count
    tnt_begin_description(description)
    for index in range(count + 1):
        end = site.placeholders[index].first_word if index < count else model.count
        tnt_write_bytes(
            description, <const char *>(model.words + copied), (end - copied) * sizeof(uint64_t)
        )
        if index < count:
            _describe_leaf(
                description, site, &site.placeholders[index], &leaves[index], started.on_gpu
            )
            if started.on_gpu:
                tnt_describe_on_gpu(description, index)
            copied = site.placeholders[index].end_word
            if site.placeholders[index].spelled_words:
                copied = _describe_dtype(description, model, &site.placeholders[index])
    description.structure = model.structure


cdef bint _add_leaf(Started *started, size_t index, const tnt_leaf *leaf) noexcept nogil:
    """Return False if there is no memory for the result."""
    cdef Operation *operation = &started.operation
    cdef const Placeholder *placeholder = &started.site.placeholders[index]
    add_leaf(
        operation, <const char *>leaf.input, <tnt_type>placeholder.type, placeholder.itemsize,
        leaf.ndim, <const intptr_t *>leaf.shape, 0, started.on_gpu,
    )
    if layout_of(started.site.model).spans[index].integer == TNT_EXACT:
        keep_exact(operation, index)
    mark_borrowed(operation, leaf.is_borrowed and not started.on_gpu)  # no transport reads a GPU
    if leaf.output != NULL or not has_rows(operation):
        rows = expected_rows(operation, index) if has_rows(operation) else 0
        set_output(operation, index, <char *>leaf.output, rows, True)
        if traits_of(operation).exchanges:  # its gradient is sent back in even shares
            require_even(operation)
    elif not (started.on_gpu or traits_of(operation).exchanges):
        return not is_worth_guessing(operation, index) or allocate_output(operation, index)
    return True


cdef void _keep_error(Started *started, error) noexcept:
    Py_INCREF(error)
    started.error = <PyObject *>error


cdef void _refuse(Started *started, error) noexcept:
    """A collective must still be submitted, so that later calls stay paired."""
    tnt_free_description(&started.description)
    describe_refusal(&started.description, error)
    mark_refused(&started.operation)


cdef void _refuse_host(Started *started) noexcept with gil:
    _keep_error(started, ValueError(
        'algorithm="nccl" needs a GPU, but this function runs on the host; use "auto"'
    ))


cdef void _refuse_splits(Started *started, const tnt_leaf *leaves, size_t count) noexcept with gil:
    cdef const int64_t *splits = <const int64_t *>leaves[count].input
    cdef size_t index
    rows = [leaves[index].shape[0] for index in range(count)]
    try:
        for index in range(count):
            if rows[index] != rows[0]:
                raise ValueError(
                    row_checks.unequal(f"leaf {index}", rows[index], "leaf 0", rows[0])
                )
        listed = [splits[index] for index in range(<size_t>leaves[count].shape[0])]
        row_checks.check_splits(listed, started.site.size, rows[0] if rows else None)
    except ValueError as error:
        _refuse(started, error)


cdef bint _take_splits(Started *started, const tnt_leaf *leaves, size_t count) noexcept nogil:
    """Return False if there is no memory for the counts."""
    cdef const tnt_leaf *splits = &leaves[count]
    cdef int size = started.site.size
    cdef bint is_sound = not splits.ndim or splits.shape[0] == size
    cdef int64_t taken, left = leaves.shape[0] if count else INT64_MAX
    cdef size_t index
    for index in range(count):
        is_sound = is_sound and leaves[index].shape[0] == left
    if is_sound and splits.ndim:
        set_splits(&started.operation, <const int64_t *>splits.input)
        for taken in (<const int64_t *>splits.input)[:size]:
            is_sound = is_sound and 0 <= taken <= left
            left -= taken if is_sound and count else 0
        is_sound = is_sound and not (count and left)
    if not is_sound:
        _refuse_splits(started, leaves, count)
    if splits.output == NULL:
        started.counts = <int64_t *>tnt_allocate_result(size * sizeof(int64_t))
    return splits.output != NULL or started.counts != NULL


cdef void _give_counts(Started *started, tnt_leaf *counts) noexcept nogil:
    cdef int rank, size = started.site.size
    if started.counts != NULL:
        counts.output, counts.rows, started.counts = started.counts, size, NULL
    for rank in range(size):
        (<int64_t *>counts.output)[rank] = rows_from(&started.operation, rank)


cdef Started *_allocate(int64_t number) noexcept nogil:
    """If there is no call to start, return what `finish` takes for that: `without_site` or NULL."""
    cdef Site *site = acquire_site(number)
    if site == NULL:
        return &without_site
    cdef size_t count = layout_of(site.model).count
    cdef size_t leaf_bytes = sizeof(LeafStorage) + (sizeof(LeafViews) if site.is_message else 0)
    cdef Started *started = <Started *>calloc(1, sizeof(Started) + count * leaf_bytes)
    if started == NULL:
        shut_down(site.queue, OUT_OF_MEMORY)
        release_site(site)
    else:
        started.site = site
    return started


cdef inline bint _is_void(const Started *started) noexcept nogil:
    return started == NULL or started == &without_site


cdef inline bint _is_unsent(const Started *started) noexcept nogil:
    """A message that this rank refuses has no place in a sequence to keep."""
    return started.error != NULL and started.site.is_message


cdef inline void _begin(Started *started, const Operation *model) noexcept nogil:
    cdef const Site *site = started.site
    begin_like(&started.operation, model, started.on_gpu)
    if site.is_message:
        begin_p2p(&started.p2p, &started.operation, site.sends, site.peer, site.tag)
    cdef size_t count = layout_of(site.model).count
    cdef LeafStorage *storage = <LeafStorage *>(started + 1)
    cdef LeafViews *views = <LeafViews *>(storage + count) if site.is_message else NULL
    set_storage(&started.operation, storage, views, count)


cdef inline void _lay_out(Started *started, const tnt_leaf *leaves) noexcept nogil:
    cdef size_t index, count = layout_of(started.site.model).count
    if started.error != NULL:
        with gil:
            _refuse(started, <object>started.error)
        return
    _describe(started, leaves)
    cdef bint has_memory = not started.description.out_of_memory
    for index in range(count):
        has_memory = has_memory and _add_leaf(started, index, &leaves[index])
    if has_memory and traits_of(&started.operation).exchanges:
        has_memory = _take_splits(started, leaves, count)
    if not has_memory:
        shut_down(started.site.queue, OUT_OF_MEMORY)


cdef inline void _submit(Started *started) noexcept nogil:
    cdef const Site *site = started.site
    seal(&started.operation, &started.description)
    if not site.is_message:
        submit(site.queue, &started.operation)
    elif not _is_unsent(started):
        if not site.sends:  # an op cannot try again with another form
            unblock_sender(&started.p2p)
        submit_p2p(site.queue, &started.p2p)
        progress_p2p(site.queue, &started.p2p, STARTED)


cdef void *_start(
    int64_t number, const tnt_leaf *leaves, int in_background, int on_gpu
) noexcept nogil:
    cdef Started *started = _allocate(number)
    if _is_void(started):
        return started
    cdef const Site *site = started.site
    cdef const Gpu *gpu = sync_of(site.model).gpu
    # A site that is ready for a GPU may yet be given leaves on the host.
    started.on_gpu = on_gpu and gpu != NULL and layout_of(site.model).count > 0
    if started.on_gpu and drain(gpu):
        shut_down(site.queue, GPU_FAILED)
    if site.needs_gpu:
        _refuse_host(started)
    _begin(started, site.model)
    _lay_out(started, leaves)
    _submit(started)
    if in_background:
        run_in_background(site.queue, is_urgent=True)
    return started


cdef str _quote(error):
    return f"tntcomm.{type(error).__name__}: {error}"


cdef char *_message(const Started *started) noexcept with gil:
    cdef Communicator communicator = <Communicator>started.site.communicator
    cdef const Operation *ended = &started.operation
    cdef const P2pOp *p2p = &started.p2p if started.site.is_message else NULL
    if started.error != NULL and status_of(ended) < PEER_LOST:
        error = <object>started.error
    elif status_of(ended) == WRONG_LENGTH:
        error = explain_uneven(ended, format_place(started.site.queue, communicator.name, ended))
    elif status_of(ended) == MISMATCHED and p2p != NULL:
        error = MismatchError(format_other_form(p2p))
    else:
        error = explain(communicator, ended, None, p2p)
    last_errors[:] = [error, *last_errors[:1]]
    return strdup(_quote(error).encode(errors="replace"))


def error_quoted_in(str text):
    """Return the error with which an op has just failed, if the text quotes it; else None."""
    return next((error for error in last_errors if _quote(error) in text), None)


cdef void _attend(Started *started, bint *has_signals) noexcept with gil:
    """Do for a long wait what `Communicator.block` does."""
    cdef Communicator communicator = <Communicator>started.site.communicator
    try:
        has_signals[0] = has_signals[0] or borrow_signals()
        if has_signals[0] and (outcome := run_handlers()) != STILL_BORROWED:
            has_signals[0] = False
            if outcome == PASSED_ON_CTRL_C:
                communicator.abandon()
        warn_of_stall(started.site.queue, communicator.name)
        warn_of_p2p(started.site.queue, communicator.name, &started.p2p)
    except BaseException as error:
        communicator.abandon()
        raise_in_main_thread(error)


cdef inline bint _wait_a_slice(Started *started) noexcept nogil:
    if started.site.is_message:
        return progress_p2p(started.site.queue, &started.p2p, AWAITED)
    return wait(started.site.queue, &started.operation)


cdef void _wait(Started *started) noexcept nogil:
    cdef const Site *site = started.site
    cdef bint has_signals = False
    cdef unsigned slices = 0
    while not _wait_a_slice(started):
        slices += 1
        if (
            slices % SLICES_WITHOUT_GIL == 0 or (has_signals and has_caught())
            or is_warning_due(site.queue)
        ):
            _attend(started, &has_signals)
    if has_signals:
        with gil:
            return_signals()


cdef inline void _await_gpu(Started *started) noexcept nogil:
    while not wait_device(started.site.queue, &started.operation, True):
        pass


cdef int _is_done(void *handle) noexcept nogil:
    cdef Started *started = <Started *>handle
    if _is_void(started) or _is_unsent(started):
        return True
    if started.site.is_message:
        return progress_p2p(started.site.queue, &started.p2p, POLLED)
    return (
        poll(started.site.queue, &started.operation)
        and wait_device(started.site.queue, &started.operation, False)
    )


cdef void _release(Started *started) noexcept nogil:
    free(started.counts)
    free(started.packed)
    if started.error != NULL:
        with gil:
            Py_DECREF(<object>started.error)
    if started.site.is_message:
        release_p2p(&started.p2p)
    release_operation(&started.operation)
    tnt_free_description(&started.description)
    release_site(started.site)
    free(started)


@cython.final
cdef class _Held:
    cdef Started *started
    cdef tnt_release release
    cdef void *owner

    def __dealloc__(self):
        if self.release != NULL:
            self.release(self.owner)
        note_off_gpu(&self.started.operation)
        _release(self.started)


cdef void _hold(void *handle, tnt_release release, void *owner) noexcept with gil:
    cdef _Held held = _Held()
    held.started, held.release, held.owner = <Started *>handle, release, owner
    cdef Communicator communicator = <Communicator>held.started.site.communicator
    communicator.keep_arrays(&held.started.operation, held)


cdef tnt_outcome _finish(void *handle, tnt_leaf *leaves, tnt_report *report) noexcept nogil:
    cdef Started *started = <Started *>handle
    report.message, report.buffers_in_use = NULL, False
    if _is_void(started):
        report.message = NULL if started == NULL else strdup(NO_SITE)
        return TNT_GROUP_ENDED
    cdef Operation *operation = &started.operation
    if not _is_unsent(started):
        _wait(started)
    if started.has_stream:
        _hand_to_stream(started)
    else:
        _await_gpu(started)
    cdef int status = status_of(operation)
    if started.error != NULL and status < PEER_LOST:
        status = MISMATCHED
    cdef size_t index, count = layout_of(operation).count
    cdef char *output
    if status != SUCCEEDED:
        report.message, report.buffers_in_use = _message(started), is_abandoned(operation)
    elif has_rows(operation):
        for index in range(count):
            if (output := take_output(operation, index, &leaves[index].rows)) != NULL:
                leaves[index].output = output
        if traits_of(operation).exchanges:
            _give_counts(started, &leaves[count])
    if not report.buffers_in_use:
        _release(started)
    elif started.has_stream or not layout_of(started.site.model).count:
        report.buffers_in_use = False  # the binding has nothing that it could keep
        _hold(started, NULL, NULL)
    if status < PEER_LOST:
        return TNT_SUCCESS if status == SUCCEEDED else TNT_RANKS_DISAGREE
    return TNT_RANKS_LATE if status == TIMED_OUT else TNT_GROUP_ENDED


cdef int _take(int64_t number, void *target, void *result, size_t length) noexcept nogil:
    cdef Site *site = acquire_site(number)
    if site == NULL:
        return True
    cdef Operation *model = gpu_model_of(site)
    cdef const Gpu *gpu = sync_of(site.model if model == NULL else model).gpu
    release_site(site)  # the GPU lasts as long as the process
    # The framework may have earlier work on the target's memory, and later work on its contents.
    return (
        drain(gpu) or take_result(gpu, <char *>target, <char *>result, length, NULL) or drain(gpu)
    )


PROCESS = int.from_bytes(os.urandom(7))
cdef tnt_table table = tnt_table(
    TNT_TABLE_VERSION, PROCESS, _start, _start_on_stream, _finish, _take, _is_done, _hold
)
ADDRESS = <intptr_t>&table

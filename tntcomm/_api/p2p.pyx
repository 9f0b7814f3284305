"""Point-to-point messages as functions."""

cimport cython
cimport numpy as cnp
from cpython.long cimport PyLong_AsLongAndOverflow

from tntcomm._api.dispatch cimport communicator_of, communicator_without_op, transforming_kind
from tntcomm._arrays.forms cimport Arrival, hold_packed, packed_on_host
from tntcomm._arrays.geometry cimport are_apart, has_distinct_elements, in_fortran_order
from tntcomm._arrays.leaf cimport ARRAY, NO_GPU, RECORDED, SYMBOLIC, Leaf, native_type
from tntcomm._arrays.nest cimport FOR_REDUCTION, FOR_SENDING, Nest, flatten
from tntcomm._arrays.overlap cimport separate
from tntcomm._calls.fast_path cimport describe_plain
from tntcomm._calls.fusion cimport assemble_result, fuse, view_arrays, view_leaves
from tntcomm._calls.request cimport Request, build_received, explain, record_call, recorder_for
from tntcomm._core cimport Communicator
from tntcomm._engine.builder cimport (
    Options, add_leaf, ask_for_form, begin_p2p, has_input, layout_of, learns_form, order_of,
    place_message_on_gpu, propose_order, seal, set_output, status_of, sync_of, take_received,
)
from tntcomm._engine.explain cimport warn_of_p2p
from tntcomm._engine.matching cimport (
    ANY_SOURCE, EAGER_BYTES, P2pOp, promise_to_wait, release_p2p, sent_words, serial_of,
    source_of, unblock_sender, was_cancelled,
)
from tntcomm._engine.operation cimport is_left_on_gpu
from tntcomm._engine.progress cimport (
    AWAITED, POLLED, STARTED, P2pMode, progress_p2p, return_message, start_in_background,
    try_p2p_inline, wait_device,
)
from tntcomm._engine.status cimport SUCCEEDED
from tntcomm._engine.work_queue cimport WorkQueue, submit_p2p
from tntcomm._native cimport *

import operator

import numpy as np

from tntcomm._names import Call

cnp.import_array()

cdef Options AS_BROADCAST
AS_BROADCAST.collective = TNT_BROADCAST


@cython.final
cdef class _P2pRequest(Request):
    cdef P2pOp p2p
    cdef tnt_description description  # of a plain array

    def __dealloc__(self):
        release_p2p(&self.p2p)

    @property
    def _source(self):
        """The sender's rank, once a receive has ended."""
        return source_of(&self.p2p)

    cdef bint _progress(self, P2pMode mode) noexcept:
        with nogil:
            return progress_p2p(&self.communicator.queue, &self.p2p, mode)

    cdef inline int follow_gpu(self) except -1:
        """Call before `submit`, once the value has been copied as it needs."""
        return self.follow_stream() if sync_of(&self.operation).gpu != NULL else 0

    cdef inline void submit(self) noexcept:
        submit_p2p(&self.communicator.queue, &self.p2p)

    cdef object run(self):
        promise_to_wait(&self.p2p)
        self.follow_gpu()
        self.submit()
        self.await_end()
        return self._conclude()

    cdef int enqueue(self) except -1:
        cdef WorkQueue *queue = &self.communicator.queue
        self.follow_gpu()
        self.submit()
        if try_p2p_inline(queue, &self.p2p, False) and status_of(&self.operation) == SUCCEEDED:
            return 0
        try:
            self.communicator.hold_p2p(self, has_input(&self.operation))
        except BaseException:
            self.communicator.abandon()
            raise
        if self.communicator.router.is_shared or not self._progress(STARTED):
            start_in_background(queue, &self.operation)
        return 0

    cdef bint _has_ended(self) except -1:
        cdef WorkQueue *queue = &self.communicator.queue
        cdef bint has_ended = self._progress(POLLED)
        with nogil:
            return has_ended and wait_device(queue, &self.operation, False)

    cdef int await_end(self) except -1:
        cdef WorkQueue *queue = &self.communicator.queue
        try:
            if not try_p2p_inline(queue, &self.p2p, True):
                while not self._progress(AWAITED):
                    self.communicator.serve_engine()
                    warn_of_p2p(queue, self.communicator.name, &self.p2p)
            if sync_of(&self.operation).mark:
                self.communicator.await_gpu(&self.operation)
        except BaseException:
            self.communicator.abandon()
            wait_device(queue, &self.operation, False)  # which fails it, if its work was cut off
            raise
        finally:
            if is_left_on_gpu(&self.operation):
                self.communicator.keep_arrays(&self.operation, self)
        if self.is_the_users:
            self.communicator.p2p_requests.pop(self, None)
        return 0

    cdef object _collect(self):
        if self.is_plain:
            return self.result
        if has_input(&self.operation):
            return Request._collect(self)
        cdef Arrival arrival = Arrival.__new__(Arrival) if learns_form(&self.operation) else None
        try:
            if arrival is None:
                return Request._collect(self)
            return self._build(arrival) if self.out is None else self._upload(arrival)
        except BaseException as error:
            if arrival is not None and arrival.packed is None:  # there was no memory to hold it
                raise
            self._put_back(arrival)
            error.add_note(
                f"The message from rank {source_of(&self.p2p)} stays for the next receive."
            )
            raise

    cdef object _build(self, Arrival arrival):
        cdef size_t described
        cdef const char *description = sent_words(&self.p2p, &described)
        return build_received(self.communicator, &self.operation, description, described, arrival)

    cdef object _upload(self, Arrival arrival):
        """Fill an `out` on a GPU with a message that was whole on the host before the receive."""
        cdef _P2pRequest copy = _new_request(self.communicator, False, 0, 0)
        cdef size_t length
        cdef char *packed = take_received(&self.operation, &length)
        hold_packed(arrival, packed, length)
        _lay_out_into(copy, self.held, on_host=True)
        tnt_unpack(layout_of(&copy.operation), tnt_range(0, length), packed)
        return assemble_result(copy.value, copy.out)

    cdef int _put_back(self, Arrival arrival) except -1:
        """For a message that has come whole, but could not be made into the result."""
        cdef const tnt_layout *layout = layout_of(&self.operation)
        cdef cnp.ndarray packed
        cdef size_t index, described
        cdef const char *description
        cdef Leaf leaf
        if arrival is None:
            packed = np.empty(layout.bytes, np.uint8)
            order = "F" if order_of(&self.operation) == TNT_FORTRAN_ORDER else "C"
            for index, leaf in enumerate(self.value.leaves):
                data = leaf.on_host(leaf.buffer).ravel(order).view(np.uint8)
                packed[layout.spans[index].offset:][:len(data)] = data
        else:
            description = sent_words(&self.p2p, &described)
            packed = packed_on_host(description[:described], arrival)
        cdef const char *start = cnp.PyArray_BYTES(packed)
        with nogil:
            return_message(&self.communicator.queue, &self.p2p, start)
        return 0

    cdef bint _is_cancelled(self) noexcept:
        return was_cancelled(&self.p2p)

    cdef object _explain(self):
        return explain(self.communicator, &self.operation, None, &self.p2p)


cdef int _peer(Communicator communicator, str argument, object given) except -1:
    try:
        peer = given if type(given) is int else operator.index(given)
    except TypeError:
        hint = "; recv_any takes a message from any rank" * (argument == "source" and given is None)
        raise TypeError(f"{argument} must be an integer, not {given!r}{hint}") from None
    cdef int overflowed
    if not 0 <= PyLong_AsLongAndOverflow(peer, &overflowed) < communicator.size:
        raise ValueError(
            f"{argument} must be a rank of {communicator.name}, from 0 to {communicator.size - 1}, "
            f"not {peer}"
        )
    return peer


cdef inline int64_t _tag(object tag) except -1:
    cdef int64_t number
    try:
        number = tag if type(tag) is int else operator.index(tag)
    except TypeError:
        raise TypeError(f"tag must be an integer, not {tag!r}") from None
    except OverflowError:
        number = -1
    if number < 0:
        raise ValueError(f"tag must be from 0 to 2**63 - 1, not {tag}")
    return number


cdef _P2pRequest _new_request(Communicator communicator, bint sends, int peer, object tag):
    cdef _P2pRequest request = _P2pRequest.__new__(_P2pRequest)
    request.communicator = communicator
    begin_p2p(&request.p2p, &request.operation, sends, peer, _tag(tag))
    return request


cdef bint _is_eager(Nest value) noexcept:
    cdef size_t total = 0
    for leaf in value.leaves:
        total += cnp.PyArray_NBYTES((<Leaf>leaf).array)
    return total <= EAGER_BYTES


cdef _P2pRequest _lay_out(_P2pRequest request, Nest value, bint on_host):
    """A message that must not wait for its receiver is held in host memory."""
    cdef Communicator communicator = request.communicator
    if value.tracing >= SYMBOLIC:
        raise value.tracer.cannot_trace("send" if has_input(&request.operation) else "recv")
    if value.gpu != NO_GPU and (on_host or _is_eager(value)):
        value.bring_to_host(with_data=has_input(&request.operation))
    request.value = value
    request.reserve(len(value.leaves))
    fuse(&request.operation, value, request.out, TNT_SUM, guesses=False)
    if value.gpu != NO_GPU:
        place_message_on_gpu(
            &request.operation, &communicator.queue, communicator.router, value.gpu
        )
    seal(&request.operation, &value.description)
    return request


cdef _P2pRequest _lay_out_into(_P2pRequest request, object out, bint on_host):
    request.out, request.held = flatten(out, "out", FOR_REDUCTION, 0), out
    return _lay_out(request, flatten(out, "out", FOR_REDUCTION, 0), on_host)


cdef bint _lay_out_plain(_P2pRequest request, object value) except -1:
    """Return False unless the value is one plain array, which needs no `Nest`."""
    cdef cnp.ndarray array = <cnp.ndarray>value
    cdef bint sends = has_input(&request.operation)
    if native_type(value) == TNT_OPAQUE:
        return False
    if not (sends or (cnp.PyArray_ISWRITEABLE(array) and has_distinct_elements(array))):
        return False
    cdef tnt_type type = describe_plain(&request.description, &AS_BROADCAST, value, ARRAY)
    if type == TNT_OPAQUE:
        return False
    request.reserve(1)
    add_leaf(
        &request.operation, cnp.PyArray_BYTES(array), type, cnp.PyArray_ITEMSIZE(array),
        cnp.PyArray_NDIM(array), <intptr_t *>cnp.PyArray_DIMS(array), 0, False,
    )
    if not sends:
        set_output(&request.operation, 0, cnp.PyArray_BYTES(array), 0, True)
    cdef bint is_fortran = sends and in_fortran_order(array)
    cdef tnt_order order = TNT_FORTRAN_ORDER if is_fortran else TNT_ROWS_FIRST
    view_arrays(&request.operation, 0, array, array, 0, is_fortran, order)
    propose_order(&request.operation, order)
    seal(&request.operation, &request.description)
    request.is_plain, request.held, request.result = True, value, None if sends else value
    return True


cdef _P2pRequest _sending(Communicator communicator, x, dest, tag, bint may_be_plain=True):
    cdef int peer = _peer(communicator, "dest", dest)
    request = _new_request(communicator, True, peer, tag)
    if may_be_plain and _lay_out_plain(request, x):
        return request
    return _lay_out(request, flatten(x, "x", FOR_SENDING, 0), peer == communicator.rank)


cdef _P2pRequest _receiving(
    Communicator communicator, int source, out, tag, bint may_be_plain=True
):
    cdef _P2pRequest request = _new_request(communicator, False, source, tag)
    if out is None:
        request.reserve(1)
        ask_for_form(&request.operation, True)
    elif not (may_be_plain and _lay_out_plain(request, out)):
        _lay_out_into(request, out, on_host=False)
    return request


def send(x, dest, *, tag=0, group=None):
    """Send `x` to one rank, and return once `x` may be changed. It may block until `x` is received.

    Messages to one rank with one tag are received in the order they were sent. They are
    independent of the group's collectives.

    Args:
        x: An array, tensor or number, or any nesting of them. The receiver need not know its shape.
        dest: The receiver's rank in the group.
        tag: Any integer from 0; only a receive with the same tag takes the message.
        group: By default, the whole job.
    """
    _sending(communicator_without_op(group, "send"), x, dest, tag).run()


def recv(source, *, out=None, tag=0, group=None):
    """Return the next message that `source` sends with this tag.

    Args:
        source: The sender's rank in the group.
        out: Arrays to fill and return, with the message's nesting, dtypes and shapes.
        tag: As in `send`.
        group: By default, the whole job.

    Raises:
        ValueError: `out` does not fit the message. The message stays, for the next receive.
        PeerLostError: `source` has left without sending it.
    """
    cdef Communicator communicator = communicator_without_op(group, "recv")
    cdef int peer = _peer(communicator, "source", source)
    return _receiving(communicator, peer, out, tag).run()


def recv_any(*, tag=0, group=None):
    """Return the next message with this tag from any rank, and that rank.

    Raises:
        PeerLostError: A rank has died or failed, and no such message is left to take. Or all other
            ranks have exited or closed the group.
    """
    cdef Communicator communicator = communicator_without_op(group, "recv_any")
    cdef _P2pRequest request = _receiving(communicator, ANY_SOURCE, None, tag)
    value = request.run()
    return value, source_of(&request.p2p)


def start_send(x, dest, *, tag=0, group=None):
    """Start a `send` in the background and return a `Request`. Leave `x` alone until its `wait`."""
    cdef Communicator communicator = communicator_without_op(group, "start_send")
    communicator.check_request_limit()
    return _sending(communicator, x, dest, tag).start()


def start_recv(source, *, out=None, tag=0, group=None):
    """Start a `recv` in the background and return a `Request`, whose `wait` returns the message.

    The group's timeout counts only from that `wait`. If no message has come by the time the group
    is closed, it is cancelled.
    """
    cdef Communicator communicator = communicator_without_op(group, "start_recv")
    communicator.check_request_limit()
    return _receiving(communicator, _peer(communicator, "source", source), out, tag).start()


def start_recv_any(out, tag, group):
    """For the PyTorch backend, which reads the request's `_source`."""
    cdef Communicator communicator = communicator_without_op(group, "start_recv")
    communicator.check_request_limit()
    return _receiving(communicator, ANY_SOURCE, out, tag).start()


cdef object _trace_sendrecv(kind, Communicator communicator, x, dest, source, out, tag, group):
    kind.can_trace("sendrecv", True)
    if out is not None:
        raise kind.cannot_trace("out=")
    if dest is None and source is None:
        return None
    if x is None and source is not None:
        raise TypeError("a traced sendrecv receives a value of the form of x, so x cannot be None")
    dest = None if dest is None else _peer(communicator, "dest", dest)
    source = None if source is None else _peer(communicator, "source", source)
    call = Call("sendrecv", group, dest=dest, source=source, tag=_tag(tag))
    return kind.trace(call, x, splits=None, is_blocking=True)


def sendrecv(x, dest, source, *, out=None, tag=0, group=None):
    """Send `x` to `dest` while receiving from `source`, so that ranks in a ring never deadlock.

    `dest` or `source` may be this rank, or None to skip that half. `out` may be `x`.

    Returns:
        The message, or None if `source` is None.
    """
    cdef int[2] serials
    return _sendrecv(x, dest, source, out, tag, group, serials)


def sendrecv_for_gradient(x, dest, source, out, tag, group):
    """Return the serial numbers of the message sent and of that received."""
    cdef int[2] serials = [0, 0]
    _sendrecv(x, dest, source, out, tag, group, serials)
    return serials


cdef object _sendrecv(x, dest, source, out, tag, group, int *serials):
    cdef Communicator communicator = communicator_of(group)
    kind = transforming_kind(builds_graph=False)
    if kind is not None and (
        kind.is_tracing() or flatten(x, "x", FOR_SENDING, 0).tracing >= SYMBOLIC
    ):
        return _trace_sendrecv(kind, communicator, x, dest, source, out, tag, group)
    cdef _P2pRequest sending = None, receiving = None
    cdef bint may_overlap = out is not None and not (
        native_type(x) != TNT_OPAQUE and native_type(out) != TNT_OPAQUE and are_apart(x, out)
    )
    if dest is not None:
        sending = _sending(communicator, x, dest, tag, not may_overlap)
    if source is not None:
        peer = _peer(communicator, "source", source)
        receiving = _receiving(communicator, peer, out, tag, not may_overlap)
    if receiving is None:
        return None if sending is None else sending.run()
    cdef Nest value = None if sending is None else sending.value
    if sending is None and x is not None and native_type(x) == TNT_OPAQUE:
        value = flatten(x, "x", FOR_SENDING, 0)  # if it is recorded, so is the sender's
    result = receiving.run() if sending is None else _exchange(sending, receiving, may_overlap)
    serials[0] = 0 if sending is None else serial_of(&sending.p2p)
    serials[1] = serial_of(&receiving.p2p)
    if value is not None and value.tracing == RECORDED:
        dest = None if dest is None else operator.index(dest)
        call = Call("sendrecv", group, dest=dest, source=peer, tag=_tag(tag))
        record = recorder_for(value, call, communicator, out is not None)
        record_call(record, value, result, None, (serials[0], serials[1]))
    return result


cdef object _exchange(_P2pRequest sending, _P2pRequest receiving, bint may_overlap):
    if may_overlap:
        separate(sending.value, receiving.value, receiving.out, layout_of(&sending.operation))
        view_leaves(&sending.operation, sending.value)
    unblock_sender(&receiving.p2p)  # as it may be waiting here too
    promise_to_wait(&receiving.p2p)
    sending.follow_gpu()
    receiving.follow_gpu()
    sending.submit()
    receiving.submit()
    try:
        sending.await_end()
    finally:  # after an interrupt too, as the GPU may yet write to the receive's arrays
        receiving.await_end()
    sending._conclude()
    return receiving._conclude()

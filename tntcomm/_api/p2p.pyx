"""Point-to-point messages as functions."""

cimport cython
from cpython.exc cimport PyErr_CheckSignals

from tntcomm._api.dispatch cimport communicator_of
from tntcomm._arrays.leaf cimport SYMBOLIC
from tntcomm._arrays.nest cimport FOR_REDUCTION, FOR_SENDING, Nest, flatten
from tntcomm._arrays.overlap cimport separate
from tntcomm._calls.fusion cimport fuse
from tntcomm._calls.request cimport Request
from tntcomm._core cimport Communicator
from tntcomm._engine.builder cimport ask_for_form, begin_p2p, has_input, layout_of, seal
from tntcomm._engine.explain cimport sent_description, warn_of_p2p
from tntcomm._engine.matching cimport (
    ANY_SOURCE, P2pOp, release_p2p, source_of, unblock_sender, was_cancelled,
)
from tntcomm._engine.progress cimport (
    AWAITED, POLLED, STARTED, P2pMode, progress_p2p, run_in_background,
)
from tntcomm._engine.work_queue cimport submit_p2p
from tntcomm._native cimport *

import functools
import operator

from tntcomm._arrays.description import materialise, read

cdef Py_ssize_t LONGEST_REMEMBERED_BYTES = 4096
cdef object read_again = functools.lru_cache(256)(read)


@cython.final
cdef class _P2pRequest(Request):
    cdef P2pOp p2p

    def __dealloc__(self):
        release_p2p(&self.p2p)

    cdef bint _progress(self, P2pMode mode) noexcept:
        with nogil:
            return progress_p2p(&self.communicator.queue, &self.p2p, mode)

    cdef _P2pRequest submit(self):
        submit_p2p(&self.communicator.queue, &self.p2p)
        return self

    cdef int enqueue(self) except -1:
        self.communicator.hold_p2p(self, has_input(&self.operation))
        if not self.submit()._progress(STARTED):
            run_in_background(&self.communicator.queue)
        return 0

    cdef bint _has_ended(self) except -1:
        return self._progress(POLLED)

    cdef int await_end(self) except -1:
        try:
            while not self._progress(AWAITED):
                PyErr_CheckSignals()
                warn_of_p2p(&self.communicator.queue, self.communicator.name, &self.p2p)
        except BaseException:
            self.communicator.abandon()
            raise
        self.communicator.p2p_requests.pop(self, None)
        return 0

    cdef object _collect(self):
        packed = self._take_packed()
        if packed is None:
            return Request._collect(self)
        cdef bytes form = sent_description(&self.p2p)
        sent = (read_again if len(form) <= LONGEST_REMEMBERED_BYTES else read)(form)
        return materialise(sent.value, packed)

    cdef bint _is_cancelled(self) noexcept:
        return was_cancelled(&self.p2p)

    cdef object _explain(self):
        return self.communicator.explain_p2p(&self.operation, &self.p2p, ValueError)


cdef int _peer(Communicator communicator, str argument, object given) except -1:
    try:
        peer = operator.index(given)
    except TypeError:
        hint = "; recv_any takes a message from any rank" * (argument == "source" and given is None)
        raise TypeError(f"{argument} must be an integer, not {given!r}{hint}") from None
    if not 0 <= peer < communicator.size:
        raise ValueError(
            f"{argument} must be a rank of {communicator.name}, from 0 to {communicator.size - 1}, "
            f"not {peer}"
        )
    return peer


cdef _P2pRequest _new_request(Communicator communicator, bint sends, int peer, object tag):
    cdef _P2pRequest request = _P2pRequest.__new__(_P2pRequest)
    cdef int64_t number
    try:
        number = operator.index(tag)
    except TypeError:
        raise TypeError(f"tag must be an integer, not {tag!r}") from None
    except OverflowError:
        number = -1
    if number < 0:
        raise ValueError(f"tag must be from 0 to 2**63 - 1, not {tag}")
    request.communicator = communicator
    begin_p2p(&request.p2p, &request.operation, sends, peer, number)
    return request


cdef _P2pRequest _lay_out(_P2pRequest request, Nest value):
    if value.tracing >= SYMBOLIC:
        raise TypeError(
            f"point-to-point messages cannot be used inside {value.tracer.traced_scope}"
        )
    value.bring_to_host(with_data=has_input(&request.operation))
    request.value = value
    request.reserve(len(value.leaves))
    fuse(&request.operation, value, request.out, TNT_SUM, guesses=False)
    seal(&request.operation, &value.description)
    return request


cdef _P2pRequest _sending(Communicator communicator, object x, object dest, object tag):
    request = _new_request(communicator, True, _peer(communicator, "dest", dest), tag)
    return _lay_out(request, flatten(x, "x", FOR_SENDING, 0))


cdef _P2pRequest _receiving(Communicator communicator, int source, object out, object tag):
    cdef _P2pRequest request = _new_request(communicator, False, source, tag)
    if out is None:
        request.reserve(1)
        ask_for_form(&request.operation, True)
        return request
    request.out = flatten(out, "out", FOR_REDUCTION, 0)
    return _lay_out(request, flatten(out, "out", FOR_REDUCTION, 0))


def send(x, dest, *, tag=0, group=None):
    """Send `x` to one rank, and return once `x` may be changed. It may block until `x` is received.

    Messages to one rank with one tag are received in the order they were sent. They are
    independent of the group's collectives.

    Args:
        x: An array, tensor or number, or any nesting of them. The receiver learns its form.
        dest: The receiver's rank in the group.
        tag: Any integer from 0; only a receive with the same tag takes the message.
        group: By default, the whole job.
    """
    _sending(communicator_of(group), x, dest, tag).submit().wait()


def recv(source, *, out=None, tag=0, group=None):
    """Return the next message that `source` sends with this tag.

    Args:
        source: The sender's rank in the group.
        out: A value of the message's form to fill and return.
        tag: As in `send`.
        group: By default, the whole job.

    Raises:
        ValueError: `out` has another form. The message stays, for the next receive.
        PeerLostError: `source` has left without sending it.
    """
    cdef Communicator communicator = communicator_of(group)
    cdef int peer = _peer(communicator, "source", source)
    return _receiving(communicator, peer, out, tag).submit().wait()


def recv_any(*, tag=0, group=None):
    """Return the next message with this tag from any rank, and that rank.

    Raises:
        PeerLostError: All other ranks have left.
    """
    cdef _P2pRequest request = _receiving(communicator_of(group), ANY_SOURCE, None, tag)
    value = request.submit().wait()
    return value, source_of(&request.p2p)


def start_send(x, dest, *, tag=0, group=None):
    """Start a `send` in the background and return a `Request`. Leave `x` alone until its `wait`."""
    cdef Communicator communicator = communicator_of(group)
    communicator.check_request_limit()
    return _sending(communicator, x, dest, tag).start()


def start_recv(source, *, out=None, tag=0, group=None):
    """Start a `recv` in the background and return a `Request`, whose `wait` returns the message.

    The group's timeout counts only from that `wait`. If no message has come by the time the group
    is closed, it is cancelled.
    """
    cdef Communicator communicator = communicator_of(group)
    communicator.check_request_limit()
    return _receiving(communicator, _peer(communicator, "source", source), out, tag).start()


def sendrecv(x, dest, source, *, out=None, tag=0, group=None):
    """Send `x` to `dest` while receiving from `source`, so that ranks in a ring never deadlock.

    Either peer may be this rank, or None to skip that half. `out` may be `x`.

    Returns:
        The message, or None if `source` is None.
    """
    cdef Communicator communicator = communicator_of(group)
    cdef _P2pRequest sending = None, receiving = None
    if dest is not None:
        sending = _sending(communicator, x, dest, tag)
    if source is not None:
        receiving = _receiving(communicator, _peer(communicator, "source", source), out, tag)
    if sending is None or receiving is None:
        only = sending or receiving
        return None if only is None else (<_P2pRequest>only).submit().wait()
    if out is not None:
        separate(sending.value, receiving.value, receiving.out, layout_of(&sending.operation))
    unblock_sender(&receiving.p2p)  # as it may be waiting here too
    sending.submit()
    receiving.submit()
    sending.await_end()
    receiving.await_end()
    sending.wait()
    return receiving.wait()

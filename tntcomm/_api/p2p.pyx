"""Point-to-point messages as functions."""

cimport cython
cimport numpy as cnp
from cpython.exc cimport PyErr_CheckSignals
from libc.stdint cimport int64_t

from tntcomm._api.dispatch cimport communicator_of
from tntcomm._arrays.fusion cimport assemble_result, fuse_for_moving
from tntcomm._arrays.leaf cimport SYMBOLIC, adopt
from tntcomm._arrays.nest cimport FOR_REDUCTION, FOR_SENDING, Nest, Use, flatten
from tntcomm._arrays.overlap cimport separate
from tntcomm._calls.request cimport Request
from tntcomm._core cimport Communicator
from tntcomm._diagnostics.explain cimport offered, warn_of_parcel
from tntcomm._engine.matching cimport ANYONE, LISTENING, Parcel, release_parcel
from tntcomm._engine.operation cimport CLOSED
from tntcomm._engine.progress cimport AWAITED, POLLED, STARTED, Care, run_in_background, tend
from tntcomm._engine.work_queue cimport Channel, submit_parcel
from tntcomm._native cimport TNT_BROADCAST, tnt_form

import functools
import operator

import numpy as np

from tntcomm._arrays.description import materialise, read

cdef cnp.dtype BYTE = np.dtype(np.uint8)
cdef Py_ssize_t LONGEST_REMEMBERED_BYTES = 4096
cdef object read_again = functools.lru_cache(256)(read)


@cython.final
cdef class _Delivery(Request):
    cdef Parcel parcel

    def __dealloc__(self):
        release_parcel(&self.parcel)

    cdef bint _tend(self, Care care) noexcept:
        with nogil:
            return tend(&self.communicator.channel, &self.parcel, care)

    cdef _Delivery hand_in(self):
        submit_parcel(&self.communicator.channel, &self.parcel)
        return self

    cdef int enqueue(self) except -1:
        self.communicator.hold_parcel(self, self.parcel.sends)
        if not self.hand_in()._tend(STARTED):
            run_in_background(&self.communicator.channel)
        return 0

    cdef bint _has_ended(self) except -1:
        return self._tend(POLLED)

    cdef int await_end(self) except -1:
        cdef Channel *channel = &self.communicator.channel
        cdef int64_t next_warning = channel.roll.warning_after
        try:
            while not self._tend(AWAITED):
                PyErr_CheckSignals()
                warn_of_parcel(channel, self.communicator.name, &self.parcel, &next_warning)
        except BaseException:
            self.communicator.interrupt()
            raise
        self.communicator.parcels.pop(self, None)
        return 0

    cdef object _collect(self):
        if self.parcel.sends or self.out is not None:
            return None if self.parcel.sends else assemble_result(self.value, self.out)
        cdef cnp.npy_intp length = self.operation.transfer.layout.bytes
        cdef char *stream = self.operation.received
        cdef bytes form = offered(&self.parcel)
        sent = (read_again if len(form) <= LONGEST_REMEMBERED_BYTES else read)(form)
        self.operation.received = NULL
        return materialise(sent.value, adopt(stream, BYTE, 1, &length))

    cdef bint _is_cancelled(self) noexcept:
        return self.operation.status == CLOSED and self.parcel.stage == LISTENING

    cdef object _explain(self):
        return self.communicator.explain_parcel(&self.parcel, ValueError)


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


cdef _Delivery _new_delivery(Communicator communicator, int peer, object tag):
    cdef _Delivery delivery = _Delivery.__new__(_Delivery)
    delivery.communicator, delivery.parcel.operation = communicator, &delivery.operation
    delivery.operation.transfer.collective, delivery.parcel.peer = TNT_BROADCAST, peer
    try:
        delivery.parcel.tag = operator.index(tag)
    except TypeError:
        raise TypeError(f"tag must be an integer, not {tag!r}") from None
    except OverflowError:
        delivery.parcel.tag = -1
    if delivery.parcel.tag < 0:
        raise ValueError(f"tag must be from 0 to 2**63 - 1, not {tag}")
    return delivery


cdef int _lay_out(_Delivery delivery, object value, str name, Use use) except -1:
    cdef Nest nest = flatten(value, name, use, 0)
    if nest.tracing >= SYMBOLIC:
        raise TypeError("point-to-point messages cannot be used inside tf.function")
    nest.bring_to_host(with_data=delivery.parcel.sends)
    delivery.value, delivery.operation.description = nest, &nest.description
    delivery.operation.header.form = tnt_form(&nest.description)
    delivery.make_spans(len(nest.leaves))
    return fuse_for_moving(
        nest, delivery.out, has_input=delivery.parcel.sends, has_result=not delivery.parcel.sends,
        layout=&delivery.operation.transfer.layout,
    )


cdef _Delivery _sending(Communicator communicator, object x, object dest, object tag):
    cdef _Delivery delivery = _new_delivery(communicator, _peer(communicator, "dest", dest), tag)
    delivery.parcel.sends = True
    _lay_out(delivery, x, "x", FOR_SENDING)
    return delivery


cdef _Delivery _receiving(Communicator communicator, int source, object out, object tag):
    cdef _Delivery delivery = _new_delivery(communicator, source, tag)
    delivery.operation.learns_form = out is None
    if out is None:
        delivery.make_spans(1)
    else:
        delivery.out = flatten(out, "out", FOR_REDUCTION, 0)
        _lay_out(delivery, out, "out", FOR_REDUCTION)
    return delivery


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
    _sending(communicator_of(group), x, dest, tag).hand_in().wait()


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
    return _receiving(communicator, peer, out, tag).hand_in().wait()


def recv_any(*, tag=0, group=None):
    """Return the next message with this tag from any rank, and that rank.

    Raises:
        PeerLostError: All other ranks have left.
    """
    cdef _Delivery delivery = _receiving(communicator_of(group), ANYONE, None, tag)
    value = delivery.hand_in().wait()
    return value, delivery.parcel.peer


def start_send(x, dest, *, tag=0, group=None):
    """Start a `send` in the background and return a `Request`. Leave `x` alone until its `wait`."""
    cdef Communicator communicator = communicator_of(group)
    communicator.check_room()
    return _sending(communicator, x, dest, tag).start()


def start_recv(source, *, out=None, tag=0, group=None):
    """Start a `recv` in the background and return a `Request`, whose `wait` returns the message.

    The group's timeout counts only from that `wait`. If no message has come by the time the group
    is closed, it is cancelled.
    """
    cdef Communicator communicator = communicator_of(group)
    communicator.check_room()
    return _receiving(communicator, _peer(communicator, "source", source), out, tag).start()


def sendrecv(x, dest, source, *, out=None, tag=0, group=None):
    """Send `x` to `dest` while receiving from `source`, so that ranks in a ring never deadlock.

    Either peer may be this rank, or None to skip that half. `out` may be `x`.

    Returns:
        The message, or None if `source` is None.
    """
    cdef Communicator communicator = communicator_of(group)
    cdef _Delivery sending = None, receiving = None
    if dest is not None:
        sending = _sending(communicator, x, dest, tag)
    if source is not None:
        receiving = _receiving(communicator, _peer(communicator, "source", source), out, tag)
    if sending is None or receiving is None:
        only = sending or receiving
        return None if only is None else (<_Delivery>only).hand_in().wait()
    if out is not None:
        separate(sending.value, receiving.value, receiving.out, &sending.operation.transfer.layout)
    receiving.parcel.unblocks_sender = True  # as it may be waiting here too
    sending.hand_in()
    receiving.hand_in()
    sending.await_end()
    receiving.await_end()
    sending.wait()
    return receiving.wait()

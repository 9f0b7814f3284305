"""A transport between ranks that all live in one thread, which delivers in a seeded random order.

It keeps only the promises of `_transport/transport.pxd`. Each call into it may deliver a message.
"""

import collections
import contextlib
import ctypes
import dataclasses
import itertools
import random
import threading
import warnings
from ctypes import POINTER, c_char_p, c_int, c_size_t, c_ulong, c_void_p

from jobs import wait_until

import tntcomm as tnt
from tntcomm._algorithms.topology import Hosts
from tntcomm._core import Communicator
from tntcomm._engine.control import ControlPlane
from tntcomm._runtime.comm_factory import Context
from tntcomm._settings import read_settings

HANDLE = POINTER(c_size_t)
ARGUMENTS = {
    "send": (c_int, c_int, c_void_p, c_size_t, c_int, HANDLE),
    "receive": (c_int, c_int, c_void_p, c_size_t, HANDLE),
    "probe": (c_int, HANDLE, POINTER(c_int), POINTER(c_int)),
    "receive_probed": (HANDLE, c_void_p, c_int, HANDLE),
    "cancel": (HANDLE,),
    "test": (HANDLE, POINTER(c_int)),
}
FUNCTIONS = {name: ctypes.CFUNCTYPE(c_int, c_void_p, *each) for name, each in ARGUMENTS.items()}


class Table(ctypes.Structure):
    _fields_ = (
        *[("name", c_char_p), ("thread_limit", c_char_p), ("first_thread", c_ulong)],
        *[("is_funneled", c_int), ("rank", c_int), ("size", c_int), *FUNCTIONS.items()],
        ("has_failed", c_void_p),
    )


@dataclasses.dataclass(eq=False)
class Request:
    source: int
    tag: int
    address: int
    length: int
    copy: bytes | None = None  # of a send that completes before it is received
    is_complete: bool = False
    send: "Request | None" = None  # that was probed, and whose data is yet to come


def complete(send, receive):
    assert send.length <= receive.length
    ctypes.memmove(receive.address, send.address if send.copy is None else send.copy, send.length)
    send.is_complete = receive.is_complete = True


class Transport:
    def __init__(self, network, rank, size):
        self.network, self.rank, self.error = network, rank, 0
        self.arrived, self.posted, self._requests, self._handles = [], [], {}, itertools.count(1)
        functions = [kind(self._entry(getattr(self, name))) for name, kind in FUNCTIONS.items()]
        limit = b"the ranks share a thread"  # which keeps the progress thread out
        self._table = Table(
            b"the test", limit, threading.get_ident(), False, rank, size, *functions
        )
        self.table = ctypes.addressof(self._table)

    def _entry(self, method):
        def call(_, *arguments):
            try:
                self.network.deliver_one()
                return self.error or method(*arguments) or 0
            except BaseException as error:  # ctypes would only print it
                self.network.faults.append(error)
                return 1

        return call

    def _register(self, request, handle):
        handle[0] = next(self._handles)
        return self._requests.setdefault(handle[0], request)

    def match(self):
        for receive, send in itertools.product(list(self.posted), list(self.arrived)):
            is_open = receive in self.posted and send in self.arrived
            if is_open and (receive.source, receive.tag) == (send.source, send.tag):
                self.posted.remove(receive)
                self.arrived.remove(send)
                complete(send, receive)

    def send(self, rank, tag, data, length, is_synchronous, handle):
        send = self._register(Request(self.rank, tag, data, length), handle)
        if not is_synchronous and self.network.random.random() < 0.5:
            send.copy, send.is_complete = ctypes.string_at(data, length), True
        self.network.in_flight[self.rank, rank, tag].append(send)

    def receive(self, rank, tag, data, length, handle):
        self.posted.append(self._register(Request(rank, tag, data, length), handle))
        self.match()

    def probe(self, tag, probed, source, length):
        if send := next((each for each in self.arrived if each.tag == tag), None):
            self.arrived.remove(send)
            source[0], length[0] = send.source, self._register(send, probed).length

    def receive_probed(self, probed, data, length, handle):
        send = self._requests.pop(probed[0])
        receive = self._register(Request(send.source, send.tag, data, length), handle)
        receive.send = send

    def cancel(self, handle):
        if (receive := self._requests[handle[0]]) in self.posted:
            self.posted.remove(receive)
            receive.is_complete = True

    def test(self, handle, is_complete):
        """A handle is void once its request has been found complete."""
        request, network = self._requests[handle[0]], self.network
        if request.send and request.source not in network.stopped and network.random.random() < 0.5:
            complete(request.send, request)
        is_complete[0] = request.is_complete
        if is_complete[0]:
            del self._requests[handle[0]]


class Network:
    def __init__(self, size, seed):
        self.random, self.faults = random.Random(seed), []
        self.stopped = set()  # ranks whose messages can be probed, but do not arrive whole
        self.in_flight = collections.defaultdict(collections.deque)
        self.transports = [Transport(self, rank, size) for rank in range(size)]
        self.controls = [ControlPlane(transport, 32_767) for transport in self.transports]
        self._eagerness, self._left = self.random.choice([0.05, 0.3, 1]), set()
        blocks = [control.lease(1) for control in self.controls]
        self.groups = [self._open(rank, blocks) for rank in range(size)]

    def _open(self, rank, blocks):
        ranks, context = range(len(blocks)), Context(read_settings(), self.controls[rank])
        group = tnt.Group.__new__(tnt.Group)
        group._is_default = False
        group._communicator = Communicator(
            "the group", ranks, rank, blocks, Hosts(ranks), None, 1, context
        )
        return group

    def deliver_one(self):
        waiting = [key for key, sends in self.in_flight.items() if sends]
        if waiting and self.random.random() < self._eagerness:
            _, target, _ = key = self.random.choice(waiting)
            self.transports[target].arrived.append(self.in_flight[key].popleft())
            self.transports[target].match()

    def leave(self, rank):
        """As a rank's exit does. It then only answers its peers."""
        self.groups[rank].close()
        self._left.add(rank)

    def poll(self, requests):
        """Advance everything once, in a random order. Return whether all requests are done."""
        assert not self.faults
        is_drained = [self.controls[rank].answer_for_absence() for rank in sorted(self._left)]
        is_done = [request.done() for request in self.random.sample(requests, len(requests))]
        return all(is_done if requests else is_drained)

    def outcomes(self, requests):
        """Return each request's result or error."""
        wait_until(lambda: self.poll(requests))
        outcomes = []
        for request in requests:
            try:
                outcomes.append(request.wait())
            except (tnt.CommError, ValueError) as error:
                outcomes.append(error)
        return outcomes


@contextlib.contextmanager
def network(size, seed):
    """Afterwards every rank leaves, and no message or receive may be left over."""
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        opened = Network(size, seed)
        try:
            yield opened
        except BaseException as error:
            error.add_note(f"with {size} ranks and seed {seed}")
            for group in opened.groups:
                group._communicator.abandon()
            raise
    for rank in range(size):
        opened.leave(rank)
    if not any(transport.error for transport in opened.transports):
        wait_until(lambda: opened.poll([]))
        assert not any(each.posted or each.arrived for each in opened.transports), seed

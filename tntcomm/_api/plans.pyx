"""The collectives as plans: built once from an example value, then run or started many times.

A compiled class shows no signature, so each docstring opens with it.
"""

from tntcomm._api.dispatch cimport Plan
from tntcomm._arrays.leaf cimport Leaf
from tntcomm._arrays.nest cimport Nest
from tntcomm._calls.options cimport check_options
from tntcomm._calls.prepare cimport flatten_for
from tntcomm._native cimport *


cdef class TensorAllreducer(Plan):
    """TensorAllreducer(x, group=None, *, op="sum", algorithm="auto", compression=None, name=None)

    A reusable `allreduce` for values with the nesting, dtypes and shapes of `x`.

    Building it sends nothing.
    """

    def __init__(self, x, group=None, *, op="sum", algorithm="auto", compression=None, name=None):
        check_options(&self.options, TNT_ALLREDUCE, op, 0, 0, algorithm, compression)
        self.learn(x, group, name)

    def allreduce(self, x, out=None):
        """Run the collective and return its result."""
        return self.call(x, out, blocking=True)

    def start(self, x, out=None):
        """Start the collective in the background and return a `Request`."""
        return self.call(x, out, blocking=False)


cdef class TensorBroadcaster(Plan):
    """TensorBroadcaster(x, root_rank=0, group=None, *, algorithm="auto", name=None)

    A reusable `broadcast` for values with the nesting, dtypes and shapes of `x`.

    Building it sends nothing. A receiver may build it from None, and then gets whatever the root
    sends.
    """

    def __init__(self, x, root_rank=0, group=None, *, algorithm="auto", name=None):
        check_options(&self.options, TNT_BROADCAST, None, root_rank, 0, algorithm, None)
        self.learn(x, group, name)
        cdef Nest nest = flatten_for(&self.options, x, is_root=False)
        for leaf in nest.leaves + (nest.texts or []):
            (<Leaf>leaf).result = (<Leaf>leaf).placeholder()
        self.blank = nest.assemble(in_place=False)
        if x is None:
            self.form = 0

    def broadcast(self, x=None, out=None):
        """Run the collective and return its result. Only the root has to pass `x`."""
        return self.call(x, out, blocking=True)

    def start(self, x=None, out=None):
        """Start the collective in the background and return a `Request`."""
        return self.call(x, out, blocking=False)


cdef class TensorAllgatherer(Plan):
    """TensorAllgatherer(x, group=None, *, axis=None, algorithm="auto", name=None)

    A reusable `allgather` for values like `x`, whose length on `axis` may vary.

    With `axis=None` each array is flattened. Building it sends nothing.
    """

    def __init__(self, x, group=None, *, axis=None, algorithm="auto", name=None):
        check_options(&self.options, TNT_ALLGATHER, None, 0, axis, algorithm, None)
        self.learn(x, group, name)

    def allgather(self, x, out=None):
        """Run the collective and return its result."""
        return self.call(x, out, blocking=True)

    def start(self, x, out=None):
        """Start the collective in the background and return a `Request`."""
        return self.call(x, out, blocking=False)


cdef class Barrier(Plan):
    """Barrier(group=None, *, algorithm="auto", name=None)

    A `barrier` that can also run in the background. Building it sends nothing.
    """

    def __init__(self, group=None, *, algorithm="auto", name=None):
        check_options(&self.options, TNT_BARRIER, None, 0, 0, algorithm, None)
        self.learn(None, group, name)

    def execute(self):
        """Return once every rank has reached the barrier."""
        self.call(None, None, blocking=True)

    def start(self):
        """Reach the barrier, and return a `Request` that is done once every rank has."""
        return self.call(None, None, blocking=False)

"""A collective that a framework has traced, and that it runs later by calling back into Python."""

from tntcomm._api.dispatch cimport refuse_in
from tntcomm._arrays.leaf cimport Leaf
from tntcomm._arrays.nest cimport Nest
from tntcomm._calls.options cimport options_of
from tntcomm._calls.prepare cimport flatten_for, prepare
from tntcomm._calls.request cimport Request
from tntcomm._core cimport Communicator
from tntcomm._diagnostics.location cimport locate
from tntcomm._engine.builder cimport Options

import numpy as np

from tntcomm._api.group import check_group
from tntcomm._arrays.nest import map_leaves
from tntcomm._names import COLLECTIVES
from tntcomm._runtime import state


def _leaves_of(value):
    leaves = []
    map_leaves(leaves.append, value)
    return leaves


def _empty_like(blank):
    return np.empty((0,) * blank.ndim, blank.dtype)


def _gathered_shape(blank, int axis, int size):
    if axis < 0:
        return (blank.size * size,)
    return (*blank.shape[:axis], blank.shape[axis] * size, *blank.shape[axis + 1:])


cdef class TracedCall:
    """`make_blank` returns the value with NumPy arrays of the right forms for leaves.

    `await_earlier` waits for the traced calls that this thread has handed to the framework.
    """

    cdef object call, blank, await_earlier
    cdef bytes location
    cdef readonly int rank, size
    cdef readonly list inputs  # the blank leaves
    cdef readonly list axes, shapes, dtypes  # for each leaf: allgather's axis or -1; the result's

    def __init__(self, call, make_blank, await_earlier):
        self.call, self.await_earlier, self.location = call, await_earlier, locate()
        cdef Communicator communicator = self._communicator()
        cdef Options options
        cdef Nest value
        try:
            options = options_of(call)
            self.blank = make_blank()
            if self.blank is None and call.collective == "broadcast":
                raise TypeError("every rank must pass a value of the root's form to this broadcast")
            is_root = communicator.rank == options.root
            value = flatten_for(&options, self.blank, is_root, _empty_like)
            prepare(communicator, &options, value, None)
        except BaseException as error:
            refuse_in(call.group, COLLECTIVES.index(call.collective), error)
            raise
        self.rank, self.size = communicator.rank, communicator.size
        self.inputs = _leaves_of(self.blank)
        self.axes = [(<Leaf>leaf).axis for leaf in value.leaves]
        self.dtypes = [(<Leaf>leaf).buffer.dtype for leaf in value.leaves]
        self.shapes = [
            _gathered_shape(blank, axis, self.size) if call.collective == "allgather"
            else blank.shape
            for blank, axis in zip(self.inputs, self.axes)
        ]

    cdef Communicator _communicator(self):
        """The default group may be another job's by the time a compiled function runs."""
        group = self.call.group
        check_group(group)
        cdef Communicator communicator = (
            state.current().world if group is None else group._communicator
        )
        communicator.check_usable()
        communicator.await_traced_calls = self.await_earlier
        return communicator

    def assemble(self, leaves):
        """Return the leaves in the value's structure."""
        remaining = iter(leaves)
        return map_leaves(lambda _: next(remaining), self.blank)

    def run(self, leaves):
        """Return the results of these NumPy arrays."""
        cdef Communicator communicator = self._communicator()
        cdef Options options = options_of(self.call)
        if (communicator.rank, communicator.size) != (self.rank, self.size):
            raise ValueError("the function was traced in a job with other ranks; trace it anew")
        cdef Nest value = flatten_for(&options, self.assemble(leaves), self.rank == options.root)
        cdef Request request = prepare(communicator, &options, value, None)
        request.locate_at(self.location)
        results = _leaves_of(request.run())
        for leaf, result, shape in zip(value.leaves, results, self.shapes):
            if result.shape != shape:
                raise ValueError(
                    f"a traced allgather needs equal shapes on all ranks, but "
                    f"{value.name_of(leaf)} gives {result.shape} and not {shape}; pad it, or "
                    "gather it outside the trace"
                )
        return results

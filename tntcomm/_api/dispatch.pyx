"""Sends each call its way: by the fast path, as a request, or to a framework's ops."""

cimport cython
from cpython.ref cimport PyObject
from libc.string cimport memset

from tntcomm._arrays.leaf cimport RECORDED, SHAPELESS, SYMBOLIC
from tntcomm._arrays.nest cimport Nest, as_bytes
from tntcomm._calls.fast_path cimport (
    FastCall, describe_plain, fast_request, prepare_fast, reduce_float, run_fast,
)
from tntcomm._calls.options cimport as_call
from tntcomm._calls.prepare cimport flatten_for, prepare, refuse
from tntcomm._calls.request cimport Request
from tntcomm._engine.builder cimport encode_name
from tntcomm._engine.operation cimport Operation
from tntcomm._native cimport *

import os
import sys

from tntcomm._api.group import Group, check_group
from tntcomm._arrays.kinds import TRACERS
from tntcomm._diagnostics import wording
from tntcomm._names import CALLS, public_name
from tntcomm._runtime import state

cdef Communicator world = None  # saves a call into Python; stale once it is closed
cdef dict modules = sys.modules
cdef list tracers = TRACERS
cdef object graph_builder = None  # the `Kind` that traces even calls on constants, once loaded
cdef object graphs = None  # its `graph_stack()`
cdef Py_ssize_t modules_searched = 0  # how many there were when it was last found missing
cdef size_t operation_bytes = sizeof(Operation)  # a constant would make memset a slow `rep stos`


def _forget_world():
    global world
    world = None


os.register_at_fork(after_in_child=_forget_world)


cdef inline int _check_group(object group) except -1:
    if group is not None and not isinstance(group, Group):  # saves a call into Python
        check_group(group)
    return 0


cdef Communicator communicator_of(object group):
    global world
    cdef Communicator communicator
    if group is None:
        if world is None or world.closed:
            world = state.current().world
        communicator = world
    else:
        _check_group(group)
        communicator = group._communicator
    communicator.check_usable()
    if communicator.await_traced_calls is not None:
        communicator.await_traced_calls()
    return communicator


@cython.boundscheck(False)
@cython.wraparound(False)
cdef inline object _active_tracer():
    """Return the `Kind` whose library is tracing a function in this thread, or None."""
    cdef Py_ssize_t index
    for index in range(len(tracers)):
        if (<tuple>tracers[index])[0] in modules and tracers[index][1].is_tracing():
            return tracers[index][1]
    return None


cdef int _find_graph_builder() except -1:
    global graph_builder, graphs, modules_searched
    cdef Py_ssize_t count = len(modules)
    try:
        for module, kind in tracers:
            if modules.get(module) is not None and (found := kind.graph_stack()) is not None:
                graph_builder, graphs = kind, found
    except ImportError:  # it is still loading, so the next call must look again
        return 0
    modules_searched = count
    return 0


cdef inline bint _is_building_graph() except -1:
    """Every call asks this, and counting the modules is quicker than looking one up."""
    if graphs is None and len(modules) != modules_searched:
        _find_graph_builder()
    return graphs is not None and graphs.stack and graph_builder.is_tracing()


cdef Communicator communicator_without_op(object group, str call):
    """For a call that cannot be part of a graph, and so would run only while that is traced."""
    if _is_building_graph():
        raise graph_builder.cannot_trace(call)
    return communicator_of(group)


cdef int refuse_in(object group, int code, object error) except -1:
    cdef Communicator communicator = communicator_of(group)
    # Ranks trace at different times, so a call that is only being traced takes no sequence number.
    return 0 if _active_tracer() else refuse(communicator, code, error)


@cython.freelist(4)
cdef class Plan:
    def __cinit__(self):
        self.options.name = <PyObject *>None

    cdef int learn(self, object example, object group, object name) except -1:
        cdef tnt_description plain
        cdef tnt_description *description = &plain
        cdef Nest nest = None
        cdef Py_ssize_t length
        _check_group(group)
        if name is not None:
            encode_name(name, &length)
        self.name, self.options.name = name, <PyObject *>name
        if describe_plain(&plain, &self.options, example) == TNT_OPAQUE:
            nest = flatten_for(&self.options, example, is_root=False)
            description = &nest.description
        self.group = group
        self.form = 0 if nest is not None and nest.tracing == SHAPELESS else tnt_form(description)
        self.described = as_bytes(description)
        return 0

    cdef object call(self, object x, object out, bint blocking):
        return perform(self.group, &self.options, x, out, blocking, self)


cdef object _tracer_for(const Options *options, Nest value, object active):
    """Return the `Kind` whose op must run the call, or None. An op also has a gradient."""
    tracer = value.tracer or active or (_active_tracer() if options.splits != NULL else None)
    if tracer is None:
        return None
    is_symbolic = active is not None or value.tracing >= SYMBOLIC
    return tracer if tracer.can_trace(CALLS[options.code], is_symbolic) else None


cdef inline int _check_form(Nest value, Plan plan, uint64_t form) except -1:
    if form and value.tracing != SHAPELESS and tnt_form(&value.description) != form:
        raise ValueError(wording.different_form(as_bytes(&value.description), plan.described))
    return 0


cdef object _perform_by_request(
    Communicator communicator, group, const Options *options, x, out, bint blocking, Plan plan,
    tracer,
):
    cdef uint64_t form = 0 if plan is None else plan.form
    cdef Request request = None
    cdef Nest nest
    try:
        if tracer is not None and out is not None:
            raise tracer.cannot_trace("out=")
        if not blocking:
            communicator.check_request_limit()
            request = None if tracer else fast_request(communicator, options, x, out, form)
        if request is None:
            nest = flatten_for(options, x, communicator.rank == options.root)
            _check_form(nest, plan, form)
            tracer = _tracer_for(options, nest, tracer)
            if out is not None or tracer is None or (nest.tracing == RECORDED and nest.texts):
                request = prepare(communicator, options, nest, out)
                if nest.tracing == RECORDED:
                    reason = "" if tracer is None else " with text" if out is None else " with out="
                    request.recorded_call = public_name(CALLS[options.code]) + reason
    except BaseException as error:
        refuse_in(group, options.collective, error)
        raise
    if request is not None:
        return request.run() if blocking else request.start()
    splits = None if options.splits == NULL else <object>options.splits
    return tracer.trace(as_call(options, group), x, splits, blocking)


cdef object perform(group, const Options *options, x, out, bint blocking, Plan plan):
    cdef Communicator communicator = communicator_of(group)
    cdef object tracer = None
    if options.collective == TNT_BARRIER:  # there is no tensor to tell
        tracer = _active_tracer()
    elif _is_building_graph():
        tracer = graph_builder
    cdef Operation operation
    cdef FastCall fast
    fast.operation = <Operation *>memset(&operation, 0, operation_bytes)
    if x is None and options.collective == TNT_BROADCAST and communicator.rank != options.root:
        x = plan.blank if out is None and plan is not None else out
    if blocking and tracer is None:
        if prepare_fast(&fast, communicator, options, x, out, 0 if plan is None else plan.form):
            return run_fast(&fast, communicator, options.code, x, out)
        if options.collective == TNT_ALLREDUCE and out is None and plan is None:
            if (total := reduce_float(&fast, communicator, options, x)) is not None:
                return total
    return _perform_by_request(communicator, group, options, x, out, blocking, plan, tracer)

"""Sends each call its way: by the fast path, as a request, or to a framework's ops."""

cimport cython
from cpython.object cimport Py_NE, PyObject_GetAttr, PyObject_RichCompareBool
from cpython.ref cimport PyObject
from libc.string cimport memset

from tntcomm._arrays.leaf cimport ARRAY, RECORDED, SHAPELESS, SYMBOLIC
from tntcomm._arrays.nest cimport Nest, as_bytes
from tntcomm._calls.fast_path cimport (
    DECLINED, FastCall, describe_plain, fast_request, prepare_fast, reduce_float, run_by_shortcut,
    run_fast,
)
from tntcomm._calls.options cimport as_call
from tntcomm._calls.prepare cimport flatten_for, prepare, refuse
from tntcomm._calls.request cimport Request, recorder_for
from tntcomm._engine.builder cimport encode_name
from tntcomm._engine.operation cimport Operation
from tntcomm._native cimport *

import os
import sys

from tntcomm._api.group import Group, check_group
from tntcomm._arrays.kinds import TRACERS
from tntcomm._diagnostics import wording
from tntcomm._names import CALLS
from tntcomm._runtime import state

cdef Communicator world = None  # saves a call into Python; stale once it is closed
cdef dict modules = sys.modules
cdef list probes = []  # each `Kind` that traces and is loaded, followed by its `trace_probe()`
cdef Py_ssize_t modules_searched = 0  # how many there were when the probes were last listed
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
        communicator.follow_traced_calls()
    return communicator


cdef int _list_probes() except -1:
    global probes, modules_searched
    cdef Py_ssize_t count = len(modules)
    cdef list found = []
    for module, kind in TRACERS:
        try:
            if modules.get(module) is not None:
                found.append((kind, *kind.trace_probe()))
        except ImportError:  # it is still loading, so the next call must look again
            count = 0
    probes, modules_searched = found, count
    return 0


@cython.boundscheck(False)
@cython.wraparound(False)
cdef object transforming_kind(bint builds_graph):
    """Every call asks this, and counting the modules is quicker than looking one up."""
    cdef tuple probe
    if len(modules) != modules_searched:
        _list_probes()
    for probe in probes:
        if PyObject_RichCompareBool(PyObject_GetAttr(probe[1], probe[2]), probe[3], Py_NE):
            if not builds_graph or probe[0].is_tracing():
                return probe[0]
    return None


cdef Communicator communicator_without_op(object group, str call):
    """For a call that cannot be part of a graph, and so would run only while that is traced."""
    if (kind := transforming_kind(builds_graph=True)) is not None:
        raise kind.cannot_trace(call)
    return communicator_of(group)


cdef int refuse_in(object group, int code, object error) except -1:
    cdef Communicator communicator = communicator_of(group)
    # Ranks trace at different times, so a call that is only being traced takes no sequence number.
    return 0 if transforming_kind(builds_graph=True) else refuse(communicator, code, error)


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
        if describe_plain(&plain, &self.options, example, ARRAY) == TNT_OPAQUE:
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
    tracer = value.tracer or active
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
                    call = as_call(options, group)
                    request.record = recorder_for(nest, call, communicator, out is not None)
    except BaseException as error:
        refuse_in(group, options.collective, error)
        raise
    if request is not None:
        return request.run() if blocking else request.start()
    splits = None if options.splits == NULL else <object>options.splits
    return tracer.trace(as_call(options, group), x, splits, blocking)


cdef object perform(group, const Options *options, x, out, bint blocking, Plan plan):
    cdef Communicator communicator = communicator_of(group)
    cdef object tracer = transforming_kind(builds_graph=True)
    cdef uint64_t form = 0 if plan is None else plan.form
    cdef Operation operation
    cdef FastCall fast
    fast.operation = <Operation *>memset(&operation, 0, operation_bytes)
    if x is None and options.collective == TNT_BROADCAST and communicator.rank != options.root:
        x = plan.blank if out is None and plan is not None else out
    if blocking and tracer is None:
        if prepare_fast(&fast, communicator, options, x, out, form, ARRAY):
            return run_fast(&fast, communicator, options.code, x, out)
        if options.collective == TNT_ALLREDUCE and out is None and plan is None:
            if (total := reduce_float(&fast, communicator, options, x)) is not None:
                return total
        if (result := run_by_shortcut(&fast, communicator, options, x, out, form)) is not DECLINED:
            return result
    return _perform_by_request(communicator, group, options, x, out, blocking, plan, tracer)

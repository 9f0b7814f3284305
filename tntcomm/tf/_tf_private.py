"""The private names of TensorFlow that the ops and Keras need, outside XLA."""

import contextlib
import functools
import itertools
import re
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python import pywrap_tfe
from tensorflow.python.autograph.core import ag_ctx
from tensorflow.python.client import session
from tensorflow.python.eager import context, core, execute, record
from tensorflow.python.eager.polymorphic_function import autograph_util, polymorphic_function
from tensorflow.python.framework import op_callbacks, op_def_library, ops
from tensorflow.python.ops import control_flow_v2_func_graphs, gradients_util, resource_variable_ops

from tntcomm._frameworks.tf_private import is_recorded as is_recorded

DRAW = re.compile(
    r"\w*(Uniform|Normal|Gamma|Poisson|Binomial|Multinomial)(Int|FullInt)?(V\d)?"
)  # ops
Function = polymorphic_function.Function

# The graphs of the gradients that `order_backward_functions` has seen.
_backward_graphs = weakref.WeakSet[tf.Graph]()


def versions() -> str:
    keras = sys.modules.get("keras")
    return f"TensorFlow {tf.__version__}" + (f" with Keras {keras.__version__}" if keras else "")


def bypassed(name: str) -> RuntimeError:
    """For a release that no longer calls a function that tntcomm wraps."""
    return RuntimeError(
        f"{versions()} did not call `{name}`, which tntcomm wraps, so results would be wrong; "
        "upgrade tntcomm, or install a version that its page 'What has been tested' lists"
    )


def stop_recording() -> Any:
    return record.stop_recording()


def in_xla() -> bool:
    return tf.__internal__.get_enclosing_xla_context() is not None


def inlined(function: Any) -> Any:
    """Return what a `tf.function` runs, and any other function as it is."""
    if not isinstance(function, Function):
        return function
    if tf.executing_eagerly() or not function._autograph:
        return function.python_function
    options = function._experimental_autograph_options
    converted = autograph_util.py_func_from_autograph(function.python_function, options)

    def run(*arguments: Any, **keywords: Any) -> Any:
        with ag_ctx.ControlStatusCtx(ag_ctx.Status.ENABLED):
            return converted(*arguments, **keywords)

    return run


def copy_if_special(function: Any) -> Any:
    """Return one without traces if `inlined` would lose its XLA or its signature, or else None."""
    is_special = function._jit_compile or function.input_signature is not None
    return function._clone(function.python_function) if is_special else None


def is_in_loop() -> bool:
    """Whether the body of a `tf.while_loop`, `map_fn` or `vectorized_map` is being traced."""
    bodies = control_flow_v2_func_graphs.WhileBodyFuncGraph
    return any(
        isinstance(graph, bodies) or "loop_body" in graph.get_name_scope()
        for graph in ops._default_graph_stack.stack
    )


@contextlib.contextmanager
def intercepting(names: re.Pattern[str], handle: Callable[..., Any]) -> Iterator[None]:
    """Have `handle(name, inputs, run)` perform this thread's eager ops with such names.

    It also gets the calls of graph functions, and some other ops.
    """
    thread, is_active = threading.get_ident(), True
    quickly, slowly = pywrap_tfe.TFE_Py_FastPathExecute, execute.execute

    def applies() -> bool:
        return is_active and threading.get_ident() == thread

    def quick(context: Any, name: str, *others: Any) -> Any:
        if applies() and names.fullmatch(name):
            raise core._FallbackException
        return quickly(context, name, *others)

    def slow(op_name: str | bytes, num_outputs: int, inputs: Any, *more: Any, **named: Any) -> Any:
        run = functools.partial(slowly, op_name, num_outputs, inputs, *more, **named)
        return handle(tf.compat.as_str(op_name), inputs, run) if applies() else run()

    pywrap_tfe.TFE_Py_FastPathExecute, execute.execute = quick, slow
    try:
        yield
    finally:
        is_active = False
        if execute.execute is slow:  # or another thread's lie on top, and these stay, idle
            pywrap_tfe.TFE_Py_FastPathExecute, execute.execute = quickly, slowly


@contextlib.contextmanager
def noting_ops() -> Iterator[set[str]]:
    """Yield the names of the ops that this thread runs or traces in the block."""
    names: set[str] = set()

    def note(op_type: str | bytes, *_: Any, **__: Any) -> None:
        names.add(tf.compat.as_str(op_type))

    op_callbacks.add_op_callback(note)
    try:
        yield names
    finally:
        op_callbacks.remove_op_callback(note)


def dtype_of_variable(handle: Any) -> tf.DType | None:
    """Return None for any other tensor."""
    held = getattr(getattr(handle, "_handle_data", None), "shape_and_type", [])
    return tf.as_dtype(held[0].dtype) if len(held) == 1 and handle.dtype == tf.resource else None


def shift_graph_seed(by: int) -> None:
    """Give the random ops of the function being traced, if they are seeded, other numbers."""
    graph = tf.compat.v1.get_default_graph()
    if not tf.executing_eagerly() and graph.seed is not None:
        graph.seed += by << 16


def plain_variables() -> Any:
    """Hide new variables from `tf.function`, which allows them in its first trace alone."""
    return tf.variable_creator_scope(
        lambda _, **arguments: resource_variable_ops.default_variable_creator_v2(**arguments)
    )


def order_backward_functions(token: tf.Variable) -> None:
    """Keep program order in the gradient of any function that uses `token`.

    A tape around a `tf.function` builds that gradient without automatic control dependencies, so
    each rank could run its collectives in another order, or drop one whose result it ignores.
    """
    differentiate = getattr(gradients_util, "_GradientsHelper", None)
    if differentiate is None:
        return  # `check_backward_order` raises where that matters

    @functools.wraps(differentiate)
    def in_order(*arguments: Any, **keywords: Any) -> Any:
        forward, backward = keywords.get("src_graph"), tf.compat.v1.get_default_graph()
        _backward_graphs.add(backward)
        gradients = differentiate(*arguments, **keywords)
        # A custom gradient may hold collectives although its function has none.
        captured = [x for g in (forward, backward) for x in getattr(g, "external_captures", ())]
        is_ordered = getattr(backward, "_add_control_dependencies", False)
        if not is_ordered and any(tensor is token.handle for tensor in captured):
            stateful = [op for op in backward.get_operations() if op._is_stateful]
            for earlier, later in itertools.pairwise(stateful):
                later._add_control_input(earlier)
            backward.control_outputs += stateful[-1:]
        return gradients

    gradients_util._GradientsHelper = in_order


def check_backward_order() -> None:
    """Raise if the op being traced is part of a gradient that nothing will put in order."""
    for graph in ops._default_graph_stack.stack:
        is_backward = getattr(graph, "name", "").startswith("__backward_")
        if is_backward and not graph._add_control_dependencies and graph not in _backward_graphs:
            raise bypassed("_GradientsHelper")


def is_in_branch() -> bool:
    """Whether a branch of `tf.cond` is being traced, in which every stateful op will run."""
    graph = tf.compat.v1.get_default_graph()
    is_branch = isinstance(graph, control_flow_v2_func_graphs.CondBranchFuncGraph)
    return is_branch and graph._add_control_dependencies and not in_xla()


def is_in_v1_control_flow(graph: tf.Graph) -> bool:
    return graph._get_control_flow_context() is not None


def repeats_in_parallel(op: tf.Operation) -> bool:
    """Whether the op is a loop, or in one of TF1's kind, whose iterations may overlap."""
    if op.type == "While":
        return bool(op.get_attr("parallel_iterations") > 1)
    context = op._control_flow_context
    while context is not None and getattr(context, "parallel_iterations", 1) == 1:
        context = context.outer_context
    return context is not None


def unordered_bodies() -> list[tf.Graph]:
    """Return the branches and loop bodies being traced in which TensorFlow keeps no order."""
    bodies, graph = [], tf.compat.v1.get_default_graph()
    while graph.building_function:
        bodies += [] if graph._add_control_dependencies else [graph]
        graph = graph.outer_graph
    return bodies


def add_feeds(
    choose: Callable[[tf.Graph, list[Any], list[tf.Tensor]], list[tf.Tensor]],
    trial_op: Callable[[tf.Graph], tf.Operation | None],
) -> None:
    """Have each `Session.run` also feed 0 to the tensors chosen for what it fetches and feeds.

    Where a graph has a `trial_op`, a session first runs that once, to check that this still works.
    """
    plain, plain_run = getattr(session.BaseSession, "_do_run", None), session.BaseSession.run
    if plain is None:
        raise bypassed("_do_run")
    checked = weakref.WeakSet[Any]()

    @functools.wraps(plain_run)
    def run(own: Any, *arguments: Any, **keywords: Any) -> Any:
        if own not in checked and (op := trial_op(own.graph)) is not None:
            plain_run(own, op)
            if own not in checked:
                raise bypassed("_do_run")
        return plain_run(own, *arguments, **keywords)

    @functools.wraps(plain)
    def do_run(own: Any, handle: Any, targets: Any, fetches: Any, feeds: Any, *others: Any) -> Any:
        if handle is None:  # not a partial run
            checked.add(own)
            chosen = choose(own.graph, [*targets, *fetches], [key.deref() for key in feeds])
            feeds = feeds | {tensor.ref(): np.zeros((), np.float32) for tensor in chosen}
        return plain(own, handle, targets, fetches, feeds, *others)

    session.BaseSession.run, session.BaseSession._do_run = run, do_run


def capture(handle: tf.Tensor) -> tf.Tensor:
    """A conditional's gradient cannot capture an eager tensor, but the function around it can."""
    graph = tf.compat.v1.get_default_graph()
    if tf.executing_eagerly() or not graph.building_function:
        return handle
    while graph.outer_graph.building_function and hasattr(graph, "_forward_graph"):
        graph = graph.outer_graph
    return graph.capture(handle)


def apply_op(
    name: str, results: int, inputs: dict[str, Any], attributes: dict[str, Any]
) -> list[tf.Tensor]:
    """Run or trace an op that has no generated wrapper. Attributes are ints or lists of dtypes."""
    if not tf.executing_eagerly():
        return list(op_def_library._apply_op_helper(name, **inputs, **attributes)[3])
    flat: list[Any] = []
    if "inputs" in inputs:
        attributes = {"T": [tensor.dtype for tensor in inputs["inputs"]], **attributes}
    for key, value in attributes.items():
        flat += [key, [x.as_datatype_enum for x in value] if isinstance(value, list) else value]
    tensors = tf.nest.flatten(list(inputs.values()))
    return list(
        execute.execute(name.encode(), results, tensors, tuple(flat), context.context()) or []
    )

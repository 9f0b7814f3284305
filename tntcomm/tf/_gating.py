"""Has a Keras optimizer skip a variable whose gradient turns out, as the graph runs, to be absent.

A graph cannot pass None for such a gradient. It passes zeros, and the variable gets a *gate*.
"""

import contextlib
import contextvars
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from tntcomm._frameworks.tensors import backing
from tntcomm.tf import _tf_private
from tntcomm.tf._wrapping import expecting, is_keras_own, overriding, wrap

Update = Callable[[Any], Any]
# It gets the gradient, as it is after scaling and clipping, and a function that applies it. For
# weight decay and constraints, the gradient is None.
Gate = Callable[[Any, Update], None]

_APPLY = "_backend_apply_gradients"  # a private method of Keras's optimizers
# An attribute of a graph. By each variable's id, it lists the gradients that tapes gave, each with
# a tensor that tells whether some rank had one, or with None if this rank did.
_NOTES = "_tntcomm_gradients"
# An attribute of a variable, with that tensor's last value, for an optimizer in another graph.
_PRESENCE = "_tntcomm_presence"

_given = contextvars.ContextVar[dict[int, Gate]]("gates")  # by the id of a TensorFlow variable


def branch(update: Update, choose: Callable[[], Any]) -> Callable[[], None]:
    """For `tf.cond`, whose branches must return the same."""

    def run() -> None:
        update(choose())

    return run


def when(is_present: tf.Tensor, gradient: Any, update: Update) -> None:
    tf.cond(is_present, branch(update, lambda: gradient), lambda: None)


def note(variable: tf.Variable, gradient: Any, is_present: tf.Tensor | None) -> None:
    """For a tape, which does not know the optimizer that will get its gradient."""
    graph = tf.compat.v1.get_default_graph()
    setattr(graph, _NOTES, notes := getattr(graph, _NOTES, {}))
    notes.setdefault(id(variable), []).append((gradient, is_present))
    if is_present is not None and not hasattr(variable, _PRESENCE):
        _install()
        with tf.init_scope(), tf.device(variable.device), _tf_private.plain_variables():
            setattr(variable, _PRESENCE, tf.Variable(True, trainable=False))
    if hasattr(variable, _PRESENCE):
        getattr(variable, _PRESENCE).assign(True if is_present is None else is_present)


def _notes_on(variable: tf.Variable) -> Iterator[tuple[Any, tf.Tensor | None]]:
    graph = tf.compat.v1.get_default_graph()
    while graph.building_function:
        yield from getattr(graph, _NOTES, {}).get(id(variable), ())
        graph = graph.outer_graph


def _noted_gate(variable: tf.Variable, gradient: Any) -> Gate | None:
    last = getattr(variable, _PRESENCE, None)
    if last is None:
        return None
    notes = list(_notes_on(variable))
    # A gradient that was clipped or scaled on its way is another tensor, so any note may be its.
    notes = [each for each in notes if each[0] is gradient] or notes
    flags = [flag for _, flag in notes if flag is not None] if notes else [last.read_value()]
    last.assign(True)  # the next gradient may come from a plain tape
    if not flags:
        return None
    values = gradient.values if isinstance(gradient, tf.IndexedSlices) else gradient
    is_nonzero = tf.reduce_any(tf.not_equal(values, tf.zeros_like(values)))
    return functools.partial(when, tf.reduce_all(flags) | is_nonzero)


def _apply(plain: Callable[..., None], optimizer: Any, grads: Any, variables: list[Any]) -> None:
    gates = {}
    for gradient, variable in zip(grads, map(backing, variables), strict=True):
        if gate := _given.get({}).get(id(variable)) or _noted_gate(variable, gradient):
            gates[id(variable)] = gate
    if not gates:
        plain(optimizer, grads, variables)
        return
    update_step, decay = optimizer.update_step, optimizer._apply_weight_decay
    called = set()

    def through_gate(variable: Any, gradient: Any, update: Update) -> None:
        gates.get(id(backing(variable)), lambda *_: update(gradient))(gradient, update)

    def gated_step(gradient: Any, variable: Any, learning_rate: Any) -> None:
        called.add("optimizer.update_step")
        through_gate(variable, gradient, lambda given: update_step(given, variable, learning_rate))

    def gated_decay(chosen: list[Any]) -> None:
        called.add("_apply_weight_decay")
        for variable in chosen if optimizer.weight_decay is not None else ():
            through_gate(variable, None, lambda _, variable=variable: decay([variable]))  # type: ignore[misc]

    with overriding(optimizer, update_step=gated_step, _apply_weight_decay=gated_decay):
        plain(optimizer, grads, variables)
    may_skip = tf.executing_eagerly() and optimizer.gradient_accumulation_steps
    if is_keras_own(type(optimizer), "update_step") and not may_skip:
        for name in {"optimizer.update_step", "_apply_weight_decay"} - called:
            raise _tf_private.bypassed(name)
    for variable in [x for x in variables if id(backing(x)) in gates and x.constraint is not None]:
        through_gate(variable, None, lambda _, x=variable: x.assign(x.constraint(x)))  # type: ignore[misc]
        # Keras goes on to constrain all the variables that this list holds.
        variables[:] = [each for each in variables if each is not variable]


def _install() -> None:
    """`apply` itself would not do, as a step may look that up before the tape's note."""
    keras = sys.modules.get("keras")
    if keras and keras.__version__.startswith("3.") and keras.backend.backend() == "tensorflow":
        if not hasattr(keras.optimizers.Optimizer, _APPLY):
            raise _tf_private.bypassed(_APPLY)
        wrap(keras.optimizers.Optimizer, _APPLY, _apply)


@contextlib.contextmanager
def gating(gates: dict[int, Gate]) -> Iterator[None]:
    """Around an optimizer's `apply`."""
    if gates:
        _install()
    token = _given.set(gates)
    try:
        with expecting(*[_APPLY] * bool(gates)):
            yield
    finally:
        _given.reset(token)

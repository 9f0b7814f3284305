"""Orders the ops in a TF1 graph, where only edges do.

Each op waits for a *mark* of every earlier one. A run feeds the marks of those that it does not
need, which cuts their edges, so they and their inputs are not computed.
"""

import contextlib
import functools
import itertools
from collections.abc import Collection, Iterable, Iterator
from typing import Any

import tensorflow as tf

from tntcomm.tf import _tf_private

_ATTRIBUTE = "_tntcomm_turns"


def _upstream(ends: Iterable[Any], cuts: Collection[str]) -> set[tf.Operation]:
    """Return the ops that run for these tensors and ops, if the tensors named `cuts` are fed."""
    found, waiting = set(), list(ends)
    while waiting:
        end = waiting.pop()
        op = end if isinstance(end, tf.Operation) else end.op
        if end.name not in cuts and op not in found:
            found.add(op)
            waiting += [*op.inputs, *op.control_inputs]
    return found


def _users(token: tf.Tensor) -> list[tf.Operation]:
    """In a conditional or loop of TF1's own kind, an op gets the token through a relay."""
    users = []
    for op in token.consumers():
        is_relay = op.type in ("Enter", "Switch")
        users += [user for output in op.outputs for user in _users(output)] if is_relay else [op]
    return users


def _check_order(users: list[tf.Operation], unmarked: Iterable[tf.Operation], cuts: Any) -> None:
    for op in unmarked:
        if _tf_private.repeats_in_parallel(op):
            raise ValueError(
                f"the iterations of {op.name} may overlap, so the ranks could pair their "
                "collectives wrongly; give the loop parallel_iterations=1"
            )
        before = _upstream([op], cuts)
        for other in users:
            if other not in before and op not in _upstream([other], cuts):
                raise ValueError(
                    f"nothing orders the collectives of {op.name} and {other.name}, so the ranks "
                    "could pair them wrongly; join them with tf.control_dependencies"
                )


class _Order:
    """Of one graph. Its token is in no collection, so checkpoints do not hold it."""

    def __init__(self) -> None:
        self.token = tf.raw_ops.VarHandleOp(dtype=tf.float32, shape=[], shared_name="tntcomm_order")
        self.marks: dict[tf.Operation, tf.Tensor] = {}
        self.inner_tokens: dict[tf.Graph, tf.Tensor] = {}  # of branches and loop bodies
        self._unneeded: dict[Any, list[tf.Tensor]] = {}

    def unneeded_marks(self, ends: list[Any], fed: list[tf.Tensor]) -> list[tf.Tensor]:
        cuts = frozenset(tensor.name for tensor in fed)
        key = frozenset(end.name for end in ends), cuts
        if key not in self._unneeded:
            needed = _upstream(ends, cuts | {mark.name for mark in self.marks.values()})
            last = max((i for i, op in enumerate(self.marks) if op in needed), default=0)
            earlier = itertools.islice(self.marks.items(), last)
            unneeded = [mark for op, mark in earlier if op not in needed]
            self._check(needed, cuts | {mark.name for mark in unneeded})
            self._unneeded[key] = unneeded
        return self._unneeded[key]

    def _check(self, needed: set[tf.Operation], cuts: frozenset[str]) -> None:
        users = [op for op in _users(self.token) if op in needed]
        if unmarked := [op for op in users if op not in self.marks]:
            _check_order(users, unmarked, cuts)
            for inner in map(_users, self.inner_tokens.values()):
                _check_order(inner, inner, ())


def _unneeded_marks(graph: tf.Graph, ends: list[Any], fed: list[tf.Tensor]) -> list[tf.Tensor]:
    order: _Order | None = getattr(graph, _ATTRIBUTE, None)
    return order.unneeded_marks(ends, fed) if order else []


def _harmless_op(graph: tf.Graph) -> tf.Operation | None:
    order: _Order | None = getattr(graph, _ATTRIBUTE, None)
    return order.token.op if order else None


@functools.cache
def _hook_sessions() -> None:
    _tf_private.add_feeds(_unneeded_marks, _harmless_op)


@contextlib.contextmanager
def next_turn() -> Iterator[tf.Tensor]:
    """Yield the token for one op. Inside a function, conditional or loop it gets no mark."""
    _hook_sessions()
    with tf.init_scope(), tf.device("CPU"):
        graph = tf.compat.v1.get_default_graph()
        order = getattr(graph, _ATTRIBUTE, None) or _Order()
        setattr(graph, _ATTRIBUTE, order)
    if tf.inside_function() or _tf_private.is_in_v1_control_flow(graph):
        bodies = _tf_private.unordered_bodies()
        order.inner_tokens |= {body: body.capture(order.token) for body in bodies}
        own = order.inner_tokens.get(tf.compat.v1.get_default_graph())
        with tf.control_dependencies([] if own is None else own.consumers()):
            yield _tf_private.capture(order.token) if own is None else own
        return
    with tf.device("CPU"):
        # Stateful, or the optimizer would turn its inputs into control edges, which no feed cuts.
        gate = tf.raw_ops.Assert(condition=True, data=[tf.zeros([]), *order.marks.values()])
    earlier = set(order.token.consumers())
    with tf.control_dependencies([gate]):
        yield order.token
    (op,) = set(order.token.consumers()) - earlier
    with tf.device("CPU"), tf.control_dependencies([op]):
        order.marks[op] = tf.identity(0.0, name="tntcomm_mark")

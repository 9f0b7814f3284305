"""Orders the ops in a TF1 graph, where only edges do.

Each op waits for a *mark* of every earlier one. A run feeds the marks of those that it does not
need, which cuts their edges, so they and their inputs are not computed.
"""

import contextlib
import functools
import itertools
import logging
from collections.abc import Collection, Iterable, Iterator
from typing import Any

import tensorflow as tf

from tntcomm import _tf_private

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


class _Turns:
    """Of one graph. Its token is in no collection, so checkpoints do not hold it."""

    def __init__(self) -> None:
        self.token = tf.raw_ops.VarHandleOp(dtype=tf.float32, shape=[], shared_name="tntcomm_order")
        self.marks: dict[tf.Operation, tf.Tensor] = {}
        self._unneeded: dict[Any, list[tf.Tensor]] = {}

    def unneeded_marks(self, ends: list[Any], fed: list[tf.Tensor]) -> list[tf.Tensor]:
        cuts = frozenset(tensor.name for tensor in fed)
        key = frozenset(end.name for end in ends), cuts
        if key not in self._unneeded:
            needed = _upstream(ends, cuts | {mark.name for mark in self.marks.values()})
            last = max((i for i, op in enumerate(self.marks) if op in needed), default=0)
            earlier = itertools.islice(self.marks.items(), last)
            self._unneeded[key] = [mark for op, mark in earlier if op not in needed]
            self._warn_of_races(needed, cuts | {mark.name for mark in self._unneeded[key]})
        return self._unneeded[key]

    def _warn_of_races(self, needed: set[tf.Operation], cuts: frozenset[str]) -> None:
        # In a conditional or loop of TF1's kind, an op gets the token through a relay.
        users, waiting = [], self.token.consumers()
        while waiting:
            op = waiting.pop()
            if op.type in ("Enter", "Switch"):
                waiting += [user for output in op.outputs for user in output.consumers()]
            elif op in needed:
                users.append(op)
        for unmarked in (op for op in users if op not in self.marks):
            before = _upstream([unmarked], cuts)
            for other in users:
                if other not in before and unmarked not in _upstream([other], cuts):
                    logging.getLogger("tntcomm").warning(
                        "tntcomm: nothing orders the collectives of %s and %s, so the ranks may "
                        "pair them wrongly; join them with tf.control_dependencies",
                        unmarked.name,
                        other.name,
                    )
                    return


def _unneeded_marks(graph: tf.Graph, ends: list[Any], fed: list[tf.Tensor]) -> list[tf.Tensor]:
    turns: _Turns | None = getattr(graph, _ATTRIBUTE, None)
    return turns.unneeded_marks(ends, fed) if turns else []


@functools.cache
def _hook_sessions() -> None:
    _tf_private.add_feeds(_unneeded_marks)


@contextlib.contextmanager
def next_turn() -> Iterator[tf.Tensor]:
    """Yield the token for one op. Inside a function, conditional or loop it gets no mark."""
    _hook_sessions()
    with tf.init_scope(), tf.device("CPU"):
        graph = tf.compat.v1.get_default_graph()
        turns = getattr(graph, _ATTRIBUTE, None) or _Turns()
        setattr(graph, _ATTRIBUTE, turns)
    if tf.inside_function() or _tf_private.is_in_v1_control_flow(graph):
        yield _tf_private.capture(turns.token)
        return
    with tf.device("CPU"):
        # Stateful, or the optimizer would turn its inputs into control edges, which no feed cuts.
        gate = tf.raw_ops.Assert(condition=True, data=[tf.zeros([]), *turns.marks.values()])
    earlier = set(turns.token.consumers())
    with tf.control_dependencies([gate]):
        yield turns.token
    (op,) = set(turns.token.consumers()) - earlier
    with tf.device("CPU"), tf.control_dependencies([op]):
        turns.marks[op] = tf.identity(0.0, name="tntcomm_mark")

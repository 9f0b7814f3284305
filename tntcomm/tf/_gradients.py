"""Combines the ranks' gradients, each of which may be dense, sparse or None.

A rank cannot know while it traces what the others will hold, so a first, tiny allreduce tells it
at run time. A gradient is dense if any rank's is; else sparse if any rank's is; else absent.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import tensorflow as tf

from tntcomm._api.group import Group, check_group
from tntcomm._calls import options
from tntcomm._frameworks import tensors
from tntcomm._names import Call
from tntcomm._runtime import state
from tntcomm.tf import _adjoints, _tf_private, _xla
from tntcomm.tf._collectives import Collective, run

_DENSE, _SPARSE, _NONE = range(3)


class Undecided(NamedTuple):
    """A combined gradient whose kind is known only when the graph runs.

    If it is dense, `slices` has every row in order. If it is absent, it is zero.
    """

    slices: tf.IndexedSlices | tf.Tensor  # a tensor where it cannot be sparse
    is_dense: tf.Tensor
    is_sparse: tf.Tensor
    lacking_somewhere: tf.Tensor  # some rank had None


Combined: TypeAlias = tf.Tensor | tf.IndexedSlices | Undecided | None


def reduction(op: str, compression: str | None, group: Group | None) -> Call:
    call = Call("allreduce", group, op=op, compression=compression)
    options.check(call)
    if op not in ("mean", "sum"):
        raise ValueError(f"gradients are combined with op='mean' or op='sum', not {op!r}")
    check_group(group)
    return call


def _kind(gradient: Any) -> int:
    return (
        _NONE if gradient is None else _SPARSE if isinstance(gradient, tf.IndexedSlices) else _DENSE
    )


def _buckets(sources: dict[int, Any]) -> Iterator[list[int]]:
    """The last variables come first, as the backward pass reaches them first."""
    limit = state.current().settings.fusion_bytes
    bucket: list[int] = []
    filled = 0
    for index, source in reversed(sources.items()):
        bucket.append(index)
        filled += (source.shape.num_elements() or 0) * source.dtype.size
        if filled >= limit:
            yield bucket
            bucket, filled = [], 0
    if bucket:
        yield bucket


def _densified(gradient: Any, source: Any) -> tf.Tensor:
    if gradient is None:
        return tf.zeros(_shape(source), source.dtype)
    return tf.math.unsorted_segment_sum(gradient.values, gradient.indices, _shape(source)[0])


def _shape(source: Any) -> Any:
    return source.shape.as_list() if source.shape.is_fully_defined() else tf.shape(source)


def _no_rows(source: Any) -> tuple[tf.Tensor, tf.Tensor]:
    row = tf.convert_to_tensor(_shape(source), tf.int32)[1:]
    return tf.zeros([0], tf.int64), tf.zeros(tf.concat([[0], row], 0), source.dtype)


def _gather_rows(call: Call, gradient: Any, source: Any) -> tuple[tf.Tensor, tf.Tensor]:
    """In rank order, which is the order of the rows in the joined batch."""
    rows = (
        _no_rows(source)
        if gradient is None
        else (tf.cast(gradient.indices, tf.int64), gradient.values)
    )
    collective = Collective(Call("allgather", call.group), rows)
    indices, values = collective.launch(collective.inputs, in_background=False)()
    return indices, values / collective.traced.size if call.op == "mean" else values


class _Combiner:
    def __init__(self, call: Call, gradients: dict[int, Any], sources: dict[int, Any]) -> None:
        self._call, self._gradients, self._sources = call, gradients, sources
        self._in_xla = _tf_private.in_xla()
        kinds = [
            [_kind(g) == kind for kind in (_DENSE, _SPARSE, _NONE)] for g in gradients.values()
        ]
        anywhere = run(Call("allreduce", call.group, op="or"), tf.constant(kinds))
        self._anywhere = anywhere.numpy() if tf.executing_eagerly() else anywhere
        self._rows = {index: row for row, index in enumerate(sources)}

    def _any_rank_has(self, index: int, kind: int) -> Any:
        return self._anywhere[self._rows[index], kind]

    def _dense_part(self, index: int) -> tf.Tensor:
        """What this rank adds to the allreduce; nothing if no rank's gradient is dense."""
        gradient, source = self._gradients[index], self._sources[index]
        if _kind(gradient) == _DENSE:
            return gradient
        if self._in_xla:  # shapes cannot wait for the other ranks
            return _densified(None, source) if gradient is None else tf.zeros([0], source.dtype)
        return tf.cond(
            self._any_rank_has(index, _DENSE),
            lambda: _densified(gradient, source),
            lambda: tf.zeros([0], source.dtype),
        )

    def _slices(self, index: int, rows: tuple[tf.Tensor, tf.Tensor]) -> tf.IndexedSlices:
        source = self._sources[index]
        indices, values = rows
        if not tf.executing_eagerly():
            indices.set_shape([None])
            values.set_shape(tf.TensorShape([None]).concatenate(source.shape[1:]))
        return tf.IndexedSlices(values, indices, tf.cast(_shape(source), tf.int64))

    def _settle_under_xla(self, index: int, dense: tf.Tensor) -> Combined:
        gradient, source = self._gradients[index], self._sources[index]
        if gradient is None:
            return Undecided(
                dense, self._any_rank_has(index, _DENSE), tf.constant(False), tf.constant(True)
            )
        if not gradient.values.shape.is_fully_defined():
            raise ValueError(
                f"the gradient of {getattr(source, 'name', index)} is sparse, and under XLA its "
                "number of rows must be known when it is traced; "
                f"fix the batch size, or {_xla.REMEDY}"
            )
        return self._slices(index, _gather_rows(self._call, gradient, source))

    def _settle(self, index: int, dense: tf.Tensor) -> Combined:
        gradient, source = self._gradients[index], self._sources[index]
        if _kind(gradient) == _DENSE:
            return dense
        if self._in_xla:
            return self._settle_under_xla(index, dense)
        is_dense = self._any_rank_has(index, _DENSE)
        is_sparse = ~is_dense & self._any_rank_has(index, _SPARSE)
        if tf.executing_eagerly():
            if is_sparse:
                return self._slices(index, _gather_rows(self._call, gradient, source))
            return dense if is_dense else None
        if source.shape.rank == 0:
            held = tf.reduce_sum(dense)  # one element, or none
        else:
            rows = tf.switch_case(
                tf.cast(is_dense, tf.int32) + 2 * tf.cast(is_sparse, tf.int32),
                [
                    lambda: _no_rows(source),
                    lambda: (tf.range(tf.shape(dense, tf.int64)[0]), dense),
                    lambda: _gather_rows(self._call, gradient, source),
                ],
            )
            held = self._slices(index, rows)
        return Undecided(held, is_dense, is_sparse, self._any_rank_has(index, _NONE))

    def kinds_differ(self) -> Any:
        return tf.reduce_any(tf.reduce_sum(tf.cast(self._anywhere, tf.int32), 1) > 1)

    def combine(self) -> dict[int, Combined]:
        started = []
        for bucket in _buckets(self._sources):
            collective = Collective(self._call, {i: self._dense_part(i) for i in bucket})
            started.append((collective, collective.launch(collective.inputs, in_background=True)))
        dense = {}
        for collective, finish in started:
            dense.update(collective.traced.assemble(finish()))
        return {index: self._settle(index, dense[index]) for index in self._sources}


class Outcome(NamedTuple):
    # `Undecided` occurs only in a graph, and only where this rank's own gradient is not dense.
    gradients: list[Combined]
    kinds_differ: Callable[[], Any]  # between ranks, for some variable


def combine(call: Call, gradients: Sequence[Any], sources: Sequence[Any]) -> Outcome:
    if len(gradients) != len(sources):
        raise ValueError(f"there are {len(gradients)} gradients for {len(sources)} variables")
    backed = dict(enumerate(map(tensors.backing, sources)))
    chosen = {i: x for i, x in backed.items() if x is not None and _adjoints.is_differentiable(x)}
    if not chosen:
        return Outcome(list(gradients), lambda: tf.constant(False))
    with _tf_private.stop_recording():
        combiner = _Combiner(call, {i: gradients[i] for i in chosen}, chosen)
        combined = combiner.combine()
    return Outcome([combined.get(index) for index in range(len(sources))], combiner.kinds_differ)

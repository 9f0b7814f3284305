"""Gradients of the collectives: those of the sum of all ranks' losses."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tntcomm._api.ffi.sites import Traced
from tntcomm._names import Call

ByLeaf = dict[int, tf.Tensor]


class Forward(NamedTuple):
    call: Call
    traced: Traced
    inputs: list[tf.Tensor]
    results: list[tf.Tensor]
    run: Callable[[Call, Any], Any]
    in_xla: bool

    def allreduce(self, x: Any, op: str = "sum", compression: str | None = None) -> Any:
        return self.run(Call("allreduce", self.call.group, self.call.algorithm, op, compression), x)


def is_differentiable(tensor: tf.Tensor) -> bool:
    return bool(tensor.dtype.is_floating or tensor.dtype.is_complex)


def _extreme(forward: Forward, totals: ByLeaf) -> ByLeaf:
    """Ranks that tie for the minimum or maximum share the gradient, as in `tf.reduce_max`."""
    won = {i: tf.cast(forward.inputs[i] == forward.results[i], totals[i].dtype) for i in totals}
    winners = forward.allreduce(won)
    return {i: totals[i] * won[i] / winners[i] for i in totals}


def _product(forward: Forward, totals: ByLeaf) -> ByLeaf:
    """Each rank needs the product of the others' factors, which the whole product may have lost."""
    own, rank = {i: forward.inputs[i][None] for i in totals}, forward.traced.rank
    gradients = {}
    for i, factors in forward.run(Call("allgather", forward.call.group), own).items():
        # In a narrow type, a partial product could overflow where the gradient does not.
        wide = tf.complex128 if factors.dtype.is_complex else tf.float64
        others = tf.cast(tf.concat([factors[:rank], factors[rank + 1 :]], 0), wide)
        gradient = tf.cast(totals[i], wide) * tf.math.conj(tf.reduce_prod(others, 0))
        gradients[i] = tf.cast(gradient, factors.dtype)
    return gradients


def _own_rows(forward: Forward, totals: ByLeaf) -> ByLeaf:
    axes = {i: max(forward.traced.axes[i], 0) for i in totals}
    shapes = {i: tf.shape(forward.inputs[i]) for i in totals}
    lengths = {
        i: tf.size(forward.inputs[i])
        if forward.call.axis is None
        else tf.concat([shapes[i], [1]], 0)[axes[i]]  # a scalar gives one row
        for i in totals
    }
    everyones = forward.run(Call("allgather", forward.call.group), lengths)
    gradients = {}
    for i, total in totals.items():
        rows = tf.range(lengths[i]) + tf.reduce_sum(everyones[i][: forward.traced.rank])
        gradients[i] = tf.reshape(tf.gather(total, rows, axis=axes[i]), shapes[i])
    return gradients


def _all_rows(forward: Forward, shares: ByLeaf) -> ByLeaf:
    """Undo a reduce_scatter's cut. XLA gathers only equal lengths, so there shares are padded."""
    call, size = Call("allgather", forward.call.group), forward.traced.size
    if not forward.in_xla:
        joined = forward.run(call, shares)
        return {i: tf.ensure_shape(joined[i], forward.inputs[i].shape) for i in shares}
    padded, kept = {}, {}
    for i, share in shares.items():
        lengths = [len(range(rank, forward.inputs[i].shape[0], size)) for rank in range(size)]
        padding = tf.zeros([lengths[0] - share.shape[0], *share.shape[1:]], share.dtype)
        padded[i] = tf.concat([share, padding], 0)
        kept[i] = np.flatnonzero(np.arange(lengths[0]) < np.array(lengths)[:, None])
    return {i: tf.gather(joined, kept[i]) for i, joined in forward.run(call, padded).items()}


def by_leaf(inputs: list[tf.Tensor], results: list[tf.Tensor], upstream: list[Any]) -> ByLeaf:
    """Return a dense gradient for the result of each input that has one."""
    given = {
        i: tf.zeros_like(results[i]) if upstream[i] is None else tf.convert_to_tensor(upstream[i])
        for i, tensor in enumerate(inputs)
        if is_differentiable(tensor)
    }
    if not tf.executing_eagerly():
        for i, gradient in given.items():
            gradient.set_shape(results[i].shape)
    return given


def adjoint(forward: Forward, upstream: list[Any]) -> list[tf.Tensor | None]:
    call = forward.call
    if call.op in ("and", "or"):
        return [None] * len(upstream)
    given = by_leaf(forward.inputs, forward.results, upstream)
    if call.collective != "reduce_scatter":
        totals = forward.allreduce(given, "mean" if call.op == "mean" else "sum", call.compression)
    elif call.op == "mean":
        totals = _all_rows(forward, {i: each / forward.traced.size for i, each in given.items()})
    else:
        totals = _all_rows(forward, given)
    if call.collective == "reduce_scatter" and call.op in ("min", "max"):
        whole = _all_rows(forward, {i: forward.results[i] for i in given})
        forward = forward._replace(results=[whole.get(i) for i in range(len(upstream))])
    if call.collective == "allgather":
        totals = _own_rows(forward, totals)
    elif call.collective == "broadcast" and forward.traced.rank != call.root:
        with tf.control_dependencies(list(totals.values())):  # or a Session would leave them out
            totals = {i: tf.zeros_like(total) for i, total in totals.items()}
    elif call.op in ("min", "max"):
        totals = _extreme(forward, totals)
    elif call.op == "prod":
        totals = _product(forward, totals)
    return [totals.get(i) for i in range(len(upstream))]

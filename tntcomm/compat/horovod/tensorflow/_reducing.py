"""The collectives that reduce."""

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

import tntcomm as tnt
from tntcomm.compat._support import checking
from tntcomm.compat.horovod._process_sets import (
    ProcessSet,
    global_process_set,
    group_if_member,
    not_a_member,
)
from tntcomm.compat.horovod.tensorflow._calling import (
    as_tensor,
    group_of,
    named,
    scaled,
    with_gradient_times,
)
from tntcomm.compat.horovod.tensorflow._options import (
    Average,
    Compression,
    ReduceOp,
    compression_name,
    op_name,
)
from tntcomm.tf import _tf_private


def _reduced(
    tensors: list[tf.Tensor], op: str, size: int, reduce: Callable[[Any, str], Any]
) -> list[tf.Tensor]:
    """An average of integers is their sum, divided and rounded towards zero, in their dtype."""
    summed = {
        index: x if x.dtype == tf.uint64 else tf.cast(x, tf.int64)
        for index, x in enumerate(tensors)
        if op == "mean" and x.dtype.is_integer
    }
    others = [None if index in summed else x for index, x in enumerate(tensors)]
    results = reduce(others, op) if len(summed) < len(tensors) else others
    for index, total in reduce(summed, "sum").items() if summed else ():
        mean = tf.truncatediv(total, tf.constant(size, total.dtype))
        results[index] = tf.cast(mean, tensors[index].dtype)
    return list(results)


def _gathered(slices: tf.IndexedSlices, op: str, name: Any, group: tnt.Group) -> tf.IndexedSlices:
    own = (tf.convert_to_tensor(slices.values), tf.convert_to_tensor(slices.indices))
    values, indices = named(name, own, lambda x: tnt.allgather(x, group=group))
    return tf.IndexedSlices(
        values / group.size if op == "mean" else values, indices, slices.dense_shape
    )


def grouped_allreduce(
    tensors: Sequence[Any],
    average: bool | None = None,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Any = Compression.none,
    op: ReduceOp | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
    ignore_name_scope: bool = False,
    name: str | None = None,
) -> list[Any]:
    """As `allreduce`, for a list of tensors that travel together."""
    if group_if_member(process_set) is None and _tf_private.is_in_branch():
        # TensorFlow also traces a branch that `process_set_included_op` keeps this rank out of.
        tf.debugging.Assert(tf.constant(False), [not_a_member(process_set)])
        return [x if isinstance(x, tf.IndexedSlices) else as_tensor(x) for x in tensors]
    group = group_of(process_set)
    with checking("allreduce", group):
        reduction, narrowing = op_name(op, average), compression_name(compression)
        given = [x if isinstance(x, tf.IndexedSlices) else as_tensor(x) for x in tensors]
        own = [scaled(x, prescale_factor) for x in given]
        dense = [x for x in own if not isinstance(x, tf.IndexedSlices)]
        if len(dense) < len(own) and reduction not in ("mean", "sum"):
            raise NotImplementedError(
                "IndexedSlices take Average or Sum; make them dense with tf.convert_to_tensor"
            )

    def reduce(values: Any, op: str) -> Any:
        return named(
            name, values, lambda x: tnt.allreduce(x, op, group=group, compression=narrowing)
        )

    totals = iter(_reduced(dense, reduction, group.size, reduce))
    results = [
        _gathered(x, reduction, name, group) if isinstance(x, tf.IndexedSlices) else next(totals)
        for x in own
    ]
    return [scaled(result, postscale_factor) for result in results]


def allreduce(
    tensor: Any,
    average: bool | None = None,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Any = Compression.none,
    op: ReduceOp | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
    ignore_name_scope: bool = False,
) -> Any:
    """Return the ranks' average, or another reduction. `IndexedSlices` are gathered."""
    (result,) = grouped_allreduce(
        [tensor],
        average,
        compression=compression,
        op=op,
        prescale_factor=prescale_factor,
        postscale_factor=postscale_factor,
        process_set=process_set,
        name=name,
    )
    return result


def grouped_reducescatter(
    tensors: Sequence[Any],
    device_dense: str = "",
    compression: Any = Compression.none,
    op: ReduceOp = Average,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    *,
    name: str | None = None,
    ignore_name_scope: bool = False,
) -> list[tf.Tensor]:
    """As `reducescatter`, for a list of tensors that travel together."""
    group = group_of(process_set)
    with checking("reduce_scatter", group):
        reduction, _ = op_name(op), compression_name(compression)
        packed = [compression.compress(scaled(as_tensor(x), prescale_factor)) for x in tensors]

    def reduce(values: Any, op: str) -> Any:
        return named(name, values, lambda x: tnt.reduce_scatter(x, op, group=group))

    shares = _reduced([x for x, _ in packed], reduction, group.size, reduce)
    # Horovod's gradient is that many times the true one, and learning rates were tuned to it.
    return [
        with_gradient_times(scaled(compression.decompress(x, ctx), postscale_factor), group.size)
        for x, (_, ctx) in zip(shares, packed, strict=True)
    ]


def reducescatter(
    tensor: Any,
    device_dense: str = "",
    compression: Any = Compression.none,
    op: ReduceOp = Average,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
    ignore_name_scope: bool = False,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> tf.Tensor:
    """Return this rank's rows of the ranks' average, or of another reduction."""
    (share,) = grouped_reducescatter(
        [tensor], "", compression, op, process_set, prescale_factor, postscale_factor, name=name
    )
    return share

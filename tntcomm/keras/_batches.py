"""Counts, cuts and fingerprints a batch: any nesting of dense, ragged and sparse tensors."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from tntcomm.keras import _private


class Batch(NamedTuple):
    whole: Any
    own: Any  # this rank's rows of it
    rows: tf.Tensor  # of each leaf
    fingerprint: tf.Tensor


def _start_of(rows: tf.Tensor, index: int, count: int) -> tf.Tensor:
    """Of piece `index`, as `numpy.array_split` cuts."""
    return rows // count * index + tf.minimum(rows % count, index)


def counts(rows: int, count: int) -> list[int]:
    return [rows // count + (index < rows % count) for index in range(count)]


def _is_absent(leaf: Any) -> bool:
    return leaf is None or isinstance(leaf, tf.experimental.Optional)


def _as_tensor(leaf: Any) -> Any:
    if _is_absent(leaf):
        return None
    tensor = leaf if tf.is_tensor(leaf) else tf.convert_to_tensor(leaf)
    if tensor.shape.rank == 0:
        raise ValueError("the data holds a scalar where a batch belongs; batch the dataset")
    return tensor


def leaves(data: Any) -> list[Any]:
    return [leaf for leaf in tf.nest.flatten(data) if leaf is not None]


def rows_of(data: Any) -> tf.Tensor:
    """Of its first leaf."""
    leaf = leaves(data)[0]
    if isinstance(leaf, tf.RaggedTensor):
        return leaf.nrows(tf.int64)
    return tf.shape(leaf, tf.int64)[0]


def take(data: Any, start: Any, stop: Any) -> Any:
    def of(leaf: Any) -> Any:
        if not isinstance(leaf, tf.SparseTensor):
            return None if leaf is None else leaf[start:stop]
        inner = leaf.dense_shape[1:]
        first, size = tf.concat([[start], 0 * inner], 0), tf.concat([[stop - start], inner], 0)
        return tf.sparse.slice(leaf, first, size)

    return tf.nest.map_structure(of, data)


def piece(data: Any, index: int, count: int) -> Any:
    rows = rows_of(data)
    return take(data, _start_of(rows, index, count), _start_of(rows, index + 1, count))


def join(batches: Sequence[Any]) -> Any:
    return (
        tf.nest.map_structure(lambda *parts: _private.concat(parts), *batches) if batches else None
    )


def _fingerprint(data: Any) -> tf.Tensor:
    parts = tf.nest.flatten(leaves(data), expand_composites=True)
    each = tf.concat([tf.fingerprint(tf.reshape(part, [1, -1])) for part in parts], 1)
    return tf.bitcast(tf.fingerprint(each)[0], tf.int64)


def examine(given: Any, index: int, count: int, *, is_compared: bool) -> Batch:
    """Works eagerly, and in a dataset's `map`."""
    data = tf.nest.map_structure(_as_tensor, given)
    return Batch(
        data,
        data if count == 1 else piece(data, index, count),
        tf.stack([rows_of(leaf) for leaf in leaves(data)]),
        _fingerprint(data) if is_compared else tf.constant(0, tf.int64),
    )


def on_elements(dataset: tf.data.Dataset, function: Callable[[Any], Any]) -> Callable[..., Any]:
    """For the dataset's `map` or `filter`, which unpack an element that is a tuple."""
    is_unpacked = type(dataset.element_spec) is tuple
    return lambda *parts: function(parts if is_unpacked else parts[0])


def check_outputs(outputs: Any, data: Any) -> None:
    given = int(rows_of(data))
    for leaf in leaves(outputs):
        if not leaf.shape.rank or int(rows_of(leaf)) != given:
            raise ValueError(
                f"an output of shape {leaf.shape} has no row for each of {given} samples, so it "
                "cannot be joined over the ranks; use model.local.predict"
            )

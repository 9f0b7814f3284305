"""Gives every rank the whole batch's rows, for a loss or a metric that may pool them."""

import contextlib
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tntcomm._errors import MismatchError
from tntcomm.keras import _private
from tntcomm.keras._weighing import Weights, refusal
from tntcomm.tf import _tf_private, allgather
from tntcomm.tf._errors import stands_for

_NAME = "rows for a loss or metric"


def has_rows(leaf: Any) -> bool:
    return bool((tf.is_tensor(leaf) or isinstance(leaf, np.ndarray)) and leaf.shape != ())


def _gather(own: list[tf.Tensor], weights: Weights) -> tuple[list[tf.Tensor], Any]:
    """Also return where this rank's rows start in each."""
    group = weights.group
    if not _tf_private.in_xla():
        lengths = tf.stack([tf.shape(x)[0] for x in own])[None]
        wholes, lengths = allgather((own, lengths), group=group, name=_NAME)
        return wholes, tf.unstack(tf.reduce_sum(lengths[: group.rank], 0), len(own))
    # XLA gathers only equal lengths.
    rows, most = np.array(weights.static_rows), max(weights.static_rows)
    padded = [tf.concat([x, tf.zeros([most - x.shape[0], *x.shape[1:]], x.dtype)], 0) for x in own]
    kept = np.flatnonzero(np.arange(most) < rows[:, None])
    wholes = [tf.gather(x, kept) for x in allgather(padded, group=group, name=_NAME)]
    return wholes, [int(rows[: group.rank].sum())] * len(own)


def _join(tensors: list[tf.Tensor], weights: Weights, owner: str) -> list[tf.Tensor]:
    rows, rank = weights.static_rows, weights.group.rank
    length = rows and (rows[rank] or next(filter(None, rows)))  # its own, or the borrowed ones
    are_static = [x.shape[0] == length for x in tensors]
    if _tf_private.in_xla() and not all(are_static):
        raise refusal(
            f"{owner} needs the whole batch, but under XLA only tensors with one row for each "
            "sample can be gathered; pass jit_compile=False"
        )
    presence = tf.cast(weights.presence(), tf.int32)
    own = [
        x[: rows[rank] if is_static else tf.shape(x)[0] * presence]
        for x, is_static in zip(tensors, are_static, strict=True)
    ]
    with _tf_private.stop_recording():
        gathered = _gather([*map(tf.stop_gradient, own)], weights)
    joined = []
    for x, is_static, whole, start in zip(own, are_static, *gathered, strict=True):
        if x.dtype.is_floating:
            # Every rank computes the same loss, so the gradient of its own rows needs no message.
            parts = [whole[:start], weights.with_whole_gradient(x), whole[start + tf.shape(x)[0] :]]
            whole = tf.concat(parts, 0)
        joined.append(tf.ensure_shape(whole, [sum(rows), *x.shape[1:]]) if is_static else whole)
    return joined


def joined(value: Any, weights: Weights, owner: str) -> Any:
    """Return `value` with all ranks' rows in each of its tensors."""
    weights.require_whole_share(owner)
    leaves = [leaf for leaf in keras.tree.flatten(value) if has_rows(leaf)]
    if weights.group.size == 1 or not leaves:
        return value
    if any(
        isinstance(x, tf.RaggedTensor | tf.SparseTensor) or x.dtype == tf.string for x in leaves
    ):
        raise refusal(
            f"{owner} needs the whole batch, but ragged, sparse and string tensors cannot be "
            "gathered for it; give it dense, numeric ones"
        )
    parts = [(tf.convert_to_tensor(leaf), _private.attached(leaf)) for leaf in leaves]
    flat = _join(tf.nest.flatten(parts), weights, owner)
    wholes = (_private.attach(*each) for each in tf.nest.pack_sequence_as(parts, flat))
    return keras.tree.map_structure(lambda leaf: next(wholes) if has_rows(leaf) else leaf, value)


@contextlib.contextmanager
def noting_errors(owner: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        error.add_note(
            f"tntcomm gave {owner} the rows of all ranks, but any other tensor that it reads has "
            "this rank's alone. Pass that among its arguments, or give Model exact=False."
        )
        raise


def explained(error: Exception) -> Exception:
    """Return a clearer error if the collectives of the ranks' steps did not match."""
    if not stands_for(error, MismatchError):
        return error
    clearer = refusal(
        "a loss or metric that may pool its rows needs the whole batch, but the ranks' rows do not "
        "fit together; pad all shards to one length, and call it alike on every rank"
        if _NAME in str(error)
        else "the ranks took different ways through the step, around a batch normalisation, a "
        "loss, a metric or a tape; make no such part depend on a rank's rows or random numbers"
    )
    clearer.__cause__ = error
    return clearer

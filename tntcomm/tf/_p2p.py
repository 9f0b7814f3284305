"""Point-to-point messages as pairs of ops, so that neighbours may send to each other at once."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tntcomm._api.ffi.sites import Traced
from tntcomm._api.group import Group
from tntcomm._frameworks import tensors
from tntcomm._names import Call
from tntcomm.tf import _graphs, _ops

Finish = Callable[[], list[tf.Tensor]]
_UNFILLED = (tf.float16, tf.float32, tf.float64)  # TensorFlow has `Empty` for only some dtypes


def _stand_in(tensor: tf.Tensor) -> np.ndarray[Any, Any]:
    return np.empty((0,) * tensor.shape.rank, tensors.numpy_dtype(tensor.dtype))


def _start(name: str, leaves: list[tf.Tensor], group: Group, peer: int) -> Finish:
    address = name == "send", peer, 0
    traced = Traced(tensors.KIND, Call("broadcast", group), leaves, _stand_in, address=address)
    traced.keep_with(group)
    _graphs.keep(traced.handle)
    site, dtypes = traced.site, [leaf.dtype for leaf in leaves]
    ticket = _ops.start(name, site, leaves, dtypes)
    return lambda: [
        tf.ensure_shape(result, leaf.shape)
        for result, leaf in zip(_ops.finish_on_host(site, ticket, dtypes), leaves, strict=True)
    ]


def start_send(leaves: Sequence[tf.Tensor], dest: int, group: Group) -> Finish:
    return _start("send", list(leaves), group, dest)


def start_recv(
    shapes: Sequence[Any], dtypes: Sequence[tf.DType], source: int, group: Group
) -> Finish:
    """The shapes may be tensors, and must be the sender's."""
    blanks = [
        tf.raw_ops.Empty(shape=shape, dtype=dtype) if dtype in _UNFILLED else tf.zeros(shape, dtype)
        for shape, dtype in zip(shapes, dtypes, strict=True)
    ]
    return _start("recv", blanks, group, source)


def start_send_with_shapes(leaves: Sequence[tf.Tensor], dest: int, group: Group) -> list[Finish]:
    shapes = [tf.shape(leaf) for leaf in leaves]
    return [start_send(part, dest, group) for part in (shapes, leaves)]


def recv_with_shapes(specs: Sequence[tf.TensorSpec], source: int, group: Group) -> list[tf.Tensor]:
    lengths = [[spec.shape.rank] for spec in specs]
    shapes = start_recv(lengths, [tf.int32] * len(specs), source, group)()
    leaves = start_recv(shapes, [spec.dtype for spec in specs], source, group)()
    return [tf.ensure_shape(leaf, spec.shape) for leaf, spec in zip(leaves, specs, strict=True)]

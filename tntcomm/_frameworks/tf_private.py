"""The private names of TensorFlow that eager tensors need. `tf/_tf_private.py` has the rest."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python.autograph.core import config as autograph_config
from tensorflow.python.eager import record
from tensorflow.python.framework import ops

from tntcomm._frameworks.shortcuts import TensorFlowShortcut

# AutoGraph would rewrite all of tntcomm that a traced function reaches.
autograph_config.CONVERSION_RULES = (
    autograph_config.DoNotConvert("tntcomm"),
    *autograph_config.CONVERSION_RULES,
)


def host_view(tensor: tf.Tensor) -> np.ndarray[Any, Any]:
    """Unlike `numpy()`, this does not copy a tensor in host memory."""
    return np.asarray(tensor._numpy())


def is_recorded(tensor: tf.Tensor) -> bool:
    return bool(record.could_possibly_record() and record.should_record_backprop([tensor]))


def graph_stack() -> Any:
    """A release that lacks the name gets a stack that is never empty, which is only slower."""
    graphs = getattr(ops, "_default_graph_stack", None)
    return graphs if hasattr(graphs, "stack") else SimpleNamespace(stack=[None])


def tie(result: Any, inputs: list[tf.Tensor], backward: Callable[..., Any]) -> None:
    """Have the tapes that record any input call `backward` for a tensor or a variable."""

    def note(output: tf.Tensor, sources: list[tf.Tensor]) -> None:
        record.record_operation_backprop_only("Tntcomm", [output], sources, backward)

    if not isinstance(result, tf.Variable):
        note(result, inputs)
        return
    # The inputs may come from this very variable, and a tape cannot walk a cycle. So a link stands
    # between them. Noted anew, it counts as unused, and the tapes forget its inputs with it.
    link = tf.identity(0.0)
    note(link, inputs)
    for part in getattr(result, "values", [result]):  # a mirrored variable has several
        note(part.handle, [link])
    note(link, inputs)


def shortcut(value: Any) -> TensorFlowShortcut | None:
    if type(value) is not ops.EagerTensor:
        return None
    return TensorFlowShortcut(tf, ops.EagerTensor, record.could_possibly_record)

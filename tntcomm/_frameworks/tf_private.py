"""The private names of TensorFlow that eager tensors need. `tf/_tf_private.py` has the rest."""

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


def shortcut(value: Any) -> TensorFlowShortcut | None:
    if type(value) is not ops.EagerTensor:
        return None
    return TensorFlowShortcut(tf, ops.EagerTensor, record.could_possibly_record)

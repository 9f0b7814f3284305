"""Calls some of a model's layers, as the model would."""

from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from tntcomm.keras import _private
from tntcomm.keras._pipelining.partitioning import Node, Partition

Values = dict[int, Any]  # by the id of the symbolic tensor


class Nodes(keras.Layer):  # type: ignore[misc]
    """A layer, so that Keras hands `training` on and collects the losses."""

    def __init__(self, partition: Partition) -> None:
        super().__init__(name="partition")
        self.parts = partition.layers
        self.__dict__["_in_order"] = partition.nodes  # not for Keras to track
        self.built = True

    def call(self, anything: tf.Tensor, work: Callable[[], None], training: bool) -> tf.Tensor:
        work()
        return anything

    def run(self, values: Values, training: bool, before: Callable[[Node], None]) -> Values:
        """Add their results to `values`. Return the masks that the results came with."""
        masks = {}

        def work() -> None:
            for node in self._in_order:
                before(node)
                arguments, keywords = node.arguments.fill_in(values)
                results = keras.tree.flatten(node.operation(*arguments, **keywords))
                for symbol, result in zip(node.outputs, results, strict=False):
                    values[id(symbol)] = result
                    if (mask := _private.mask_of(result)) is not None:
                        masks[id(symbol)] = mask

        self(tf.constant(0), work=work, training=training)
        return masks

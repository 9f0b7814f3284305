"""Traces the whole model once, without running it, to learn what its tensors are really like.

The model's graph does not tell: a nested model hides its masks, and attention takes the masks off
its inputs, for all their later readers too.
"""

from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from tntcomm.keras import _private
from tntcomm.keras._pipelining import private
from tntcomm.keras._pipelining.nodes import Nodes, Values
from tntcomm.keras._pipelining.partitioning import Node, Partition

_READS_WEIGHTS = {"ReadVariableOp", "ResourceGather", "ResourceGatherNd", "VariableShape"}


def _of_any_batch(symbol: keras.KerasTensor, example: Any) -> tf.TypeSpec:
    shape = [None, *symbol.shape[1:]]
    if isinstance(example, tf.RaggedTensor):
        return tf.RaggedTensorSpec(shape, example.dtype, example.ragged_rank)
    kind = tf.SparseTensorSpec if isinstance(example, tf.SparseTensor) else tf.TensorSpec
    return kind(shape, example.dtype)


def _specs(values: dict[Any, Any]) -> dict[Any, tf.TensorSpec]:
    dense = {key: x for key, x in values.items() if isinstance(x, tf.Tensor)}
    return {key: tf.TensorSpec(x.shape, x.dtype) for key, x in dense.items()}


def unused_weights(model: keras.Model, data: Any) -> set[int]:
    """Return the ids of those without a gradient. A partition would take them to have zeros."""
    weights, unused = model.trainable_weights, set[int]()

    def trace() -> None:
        x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(data)
        with tf.GradientTape() as tape:
            loss = model.compute_loss(x, y, model(x, training=True), sample_weight)
        gradients = tape.gradient(loss, weights)
        unused.update(id(x) for x, each in zip(weights, gradients, strict=True) if each is None)

    tf.function(trace, autograph=False).get_concrete_function()
    return unused


class DryRun:
    """Make it while this rank has all the weights. Symbolic tensors are known by their ids."""

    def __init__(self, model: keras.Model, x: Any, training: bool) -> None:
        self._graph = graph = _private.graph_of(model)
        self._unmasked: dict[Node, list[int]] = {}  # what it reads without a mask; None is the end
        examples = zip(graph.inputs, private.standardized_inputs(graph, x), strict=True)
        signature = {id(s): _of_any_batch(s, given) for s, given in examples if given is not None}
        values: Values = dict.fromkeys(map(id, graph.inputs))

        def note(node: Node) -> None:
            keys = map(id, graph.outputs if node is None else node.input_tensors)
            self._unmasked[node] = [key for key in keys if _private.mask_of(values[key]) is None]

        def trace(*inputs: Any) -> None:
            values.update(zip(signature, inputs, strict=True))
            with keras.StatelessScope():
                masks = Nodes(Partition(_private.nodes_in_order(graph))).run(values, training, note)
            note(None)
            self.specs, self.mask_specs = _specs(values), _specs(masks)
            outputs = {id(values[id(symbol)]) for symbol in graph.outputs}
            self.attached = {  # to the outputs, under whichever symbols they pass a cut
                key: _specs(_private.attached(x, as_if_eager=model.run_eagerly))
                for key, x in values.items()
                if id(x) in outputs
            }

        traced = tf.compat.v1.wrap_function(trace, list(signature.values()))
        masks = {n: _private.mask_of(values[id(symbol)]) for n, symbol in enumerate(graph.outputs)}
        masks = {place: mask for place, mask in masks.items() if mask is not None}
        self._masking = traced.prune([values[key] for key in signature], masks) if masks else None

    def strip_masks(self, values: Values, node: Node) -> None:
        """Before a node, or None at the end: take off those that another partition would have."""
        for key in self._unmasked[node]:
            if _private.mask_of(values[key]) is not None:
                _private.set_mask(values[key], None)

    def mask_outputs(self, outputs: Sequence[tf.Tensor], x: Any) -> None:
        """Give stand-ins for the model's outputs the masks that the outputs for `x` would have."""
        if self._masking is None:
            return
        if any(op.type in _READS_WEIGHTS for op in self._masking.graph.get_operations()):
            raise ValueError(
                "an output's mask depends on the model's weights, so its loss cannot be weighted "
                "across micro-batches; pass micro_batches=1, or use sample weights"
            )
        inputs = [each for each in private.standardized_inputs(self._graph, x) if each is not None]
        for place, mask in self._masking(*inputs).items():
            _private.set_mask(outputs[place], mask)

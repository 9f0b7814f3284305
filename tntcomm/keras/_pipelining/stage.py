"""Runs one partition on one micro-batch, forward and back, between its neighbours' messages."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import keras
import tensorflow as tf

from tntcomm._group import Group
from tntcomm.keras._pipelining import private
from tntcomm.keras._pipelining.partitioning import Partition
from tntcomm.tf import _messages

_Symbols = Sequence[keras.KerasTensor]


@dataclasses.dataclass
class Pass:
    """One micro-batch on its way through this partition."""

    values: dict[int, Any]  # by the id of the symbolic tensor
    tape: tf.GradientTape = dataclasses.field(default_factory=tf.GradientTape)
    received: dict[int, list[tf.Tensor]] = dataclasses.field(default_factory=dict)
    sent: dict[int, list[tf.Tensor]] = dataclasses.field(default_factory=dict)
    objective: tf.Tensor | None = None
    sending: list[_messages.Finish] = dataclasses.field(default_factory=list)
    returning: list[_messages.Finish] = dataclasses.field(default_factory=list)


class _Layers(keras.Layer):  # type: ignore[misc]
    """As a layer, so that Keras hands `training` on and collects the losses."""

    def __init__(self, partition: Partition) -> None:
        super().__init__(name="partition")
        self.parts = partition.layers
        self.built = True

    def call(self, anything: tf.Tensor, work: Callable[[], None], training: bool) -> tf.Tensor:
        work()
        return anything


def _with_masks(symbols: _Symbols) -> list[keras.KerasTensor]:
    masks = map(private.mask_of, symbols)
    return [*symbols, *(mask for mask in masks if mask is not None)]


def _floats(leaves: Sequence[tf.Tensor]) -> list[tf.Tensor]:
    return [leaf for leaf in leaves if leaf.dtype.is_floating or leaf.dtype.is_complex]


class Stage:
    """`group` has one rank for each partition."""

    def __init__(self, model: keras.Model, partition: Partition, group: Group) -> None:
        self._functional, self._partition, self._group = private.graph_of(model), partition, group
        self._layers = _Layers(partition)
        self.place = group.rank, group.size
        self.is_last = group.rank == group.size - 1

    def begin(self, x: Any) -> Pass:
        inputs = private.standardized_inputs(self._functional, x)
        begun = Pass(dict(zip(map(id, self._functional.inputs), inputs, strict=True)))
        for source, symbols in self._partition.sources.items():
            specs = [tf.TensorSpec(each.shape, each.dtype) for each in _with_masks(symbols)]
            leaves = _messages.recv_with_shapes(specs, source, self._group)
            masks = iter(leaves[len(symbols) :])
            for symbol, leaf in zip(symbols, leaves, strict=False):
                begun.values[id(symbol)] = leaf
                if private.mask_of(symbol) is not None:
                    private.set_mask(leaf, next(masks))
            begun.received[source] = _floats(leaves[: len(symbols)])
        return begun

    def compute(self, current: Pass, training: bool) -> list[tf.Tensor]:
        """Return the losses that the layers add. In training, call it under the pass's tape."""
        values = current.values

        def work() -> None:
            for node in self._partition.nodes:
                arguments, keywords = node.arguments.fill_in(values)
                results = keras.tree.flatten(node.operation(*arguments, **keywords))
                values.update(zip(map(id, node.outputs), results, strict=False))

        self._layers(tf.constant(0), work=work, training=training)
        for target, symbols in self._partition.targets.items():
            # Copies, so that a tensor for two partitions gets two gradients.
            current.sent[target] = [tf.identity(tf.cast(values[id(x)], x.dtype)) for x in symbols]
        return list(self._layers.losses)

    def outputs(self, current: Pass) -> Any:
        flat = [current.values[id(symbol)] for symbol in self._functional.outputs]
        return private.packed_outputs(self._functional, flat)

    def send(self, current: Pass) -> None:
        for target, symbols in self._partition.targets.items():
            leaves = [*current.sent[target], *self._masks(current, symbols)]
            current.sending += _messages.start_send_with_shapes(leaves, target, self._group)

    def _masks(self, current: Pass, symbols: _Symbols) -> list[tf.Tensor]:
        masks = []
        for symbol in symbols:
            foretold, mask = private.mask_of(symbol), private.mask_of(current.values[id(symbol)])
            if (foretold is None) != (mask is None):
                raise ValueError(
                    f"the mask of {symbol} cannot leave its partition, as it is not the one that "
                    "its layer's compute_mask() gives; move the cut"
                )
            masks += [] if mask is None else [tf.cast(mask, foretold.dtype)]
        return masks

    def backward(self, current: Pass, variables: Sequence[Any]) -> list[Any]:
        """Return the gradients of `variables`, and start to return those of the inputs."""
        sent = {peer: floats for peer, x in current.sent.items() if (floats := _floats(x))}
        arriving = [
            _messages.start_recv([*map(tf.shape, x)], [leaf.dtype for leaf in x], peer, self._group)
            for peer, x in sent.items()
        ]
        results = [leaf for leaves in sent.values() for leaf in leaves]
        upstream = [leaf for finish in arriving for leaf in finish()]
        if current.objective is not None:
            results.append(current.objective)
            upstream.append(tf.ones_like(current.objective))
        sources = current.received, list(variables)
        of_inputs, of_variables = (
            current.tape.gradient(results, sources, upstream)
            if results
            else tf.nest.map_structure(lambda _: None, sources)
        )
        for peer, leaves in current.received.items():
            gradients = [
                tf.zeros_like(leaf) if gradient is None else tf.convert_to_tensor(gradient)
                for leaf, gradient in zip(leaves, of_inputs[peer], strict=True)
            ]
            if gradients:
                current.returning.append(_messages.start_send(gradients, peer, self._group))
        return list(of_variables)

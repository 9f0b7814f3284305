"""Runs one partition on one micro-batch, forward and back, between its neighbours' messages."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from tntcomm._api.group import Group
from tntcomm.keras import _private
from tntcomm.keras._pipelining import private
from tntcomm.keras._pipelining.dry_run import DryRun
from tntcomm.keras._pipelining.nodes import Nodes, Values
from tntcomm.keras._pipelining.partitioning import Partition
from tntcomm.tf import _p2p

_Symbols = Sequence[keras.KerasTensor]


@dataclasses.dataclass
class Pass:
    """One micro-batch on its way through this partition."""

    values: Values
    masks: Values = dataclasses.field(default_factory=dict)
    tape: tf.GradientTape = dataclasses.field(default_factory=tf.GradientTape)
    received: dict[int, list[tf.Tensor]] = dataclasses.field(default_factory=dict)
    sent: dict[int, list[tf.Tensor]] = dataclasses.field(default_factory=dict)
    objective: tf.Tensor | None = None
    scored: list[tuple[tf.Tensor, tf.Tensor]] = dataclasses.field(default_factory=list)  # gradients
    sending: list[_p2p.Finish] = dataclasses.field(default_factory=list)
    returning: list[_p2p.Finish] = dataclasses.field(default_factory=list)


def floats(leaves: Sequence[tf.Tensor]) -> list[tf.Tensor]:
    return [leaf for leaf in leaves if leaf.dtype.is_floating or leaf.dtype.is_complex]


class Stage:
    """`group` has one rank for each partition."""

    def __init__(
        self, model: keras.Model, partition: Partition, dry_run: DryRun, group: Group
    ) -> None:
        self._functional, self._partition, self._group = _private.graph_of(model), partition, group
        self._nodes, self.dry_run = Nodes(partition), dry_run
        self.place = group.rank, group.size
        self.is_last = group.rank == group.size - 1

    def _masked(self, symbols: _Symbols) -> list[int]:
        return [key for key in map(id, symbols) if key in self.dry_run.mask_specs]

    def _with_logits(self, symbols: _Symbols) -> list[int]:
        """A loss is computed from an output's logits, if it has any, so they travel with it."""
        return [x for x in map(id, symbols) if _private.LOGITS in self.dry_run.attached.get(x, ())]

    def begin(self, x: Any) -> Pass:
        inputs = private.standardized_inputs(self._functional, x)
        begun = Pass(dict(zip(map(id, self._functional.inputs), inputs, strict=True)))
        for source, symbols in self._partition.sources.items():
            specs = [self.dry_run.specs[id(symbol)] for symbol in symbols]
            specs += [self.dry_run.specs[key] for key in self._with_logits(symbols)]
            mask_specs = [self.dry_run.mask_specs[key] for key in self._masked(symbols)]
            leaves = _p2p.recv_with_shapes(specs + mask_specs, source, self._group)
            leaves, masks = leaves[: len(specs)], leaves[len(specs) :]
            begun.values.update(zip(map(id, symbols), leaves, strict=False))
            for key, logits in zip(self._with_logits(symbols), leaves[len(symbols) :], strict=True):
                _private.attach(begun.values[key], {_private.LOGITS: logits})
            for key, mask in zip(self._masked(symbols), masks, strict=True):
                _private.set_mask(begun.values[key], mask)
            begun.received[source] = floats(leaves)
        return begun

    def compute(self, current: Pass, training: bool) -> list[tf.Tensor]:
        """Return the losses that the layers add. In training, call it under the pass's tape."""
        strip_masks = functools.partial(self.dry_run.strip_masks, current.values)
        current.masks = self._nodes.run(current.values, training, strip_masks)
        for target, symbols in self._partition.targets.items():
            # Copies, so that a tensor for two partitions gets two gradients.
            leaves = [current.values[id(symbol)] for symbol in symbols]
            for key in self._with_logits(symbols):
                leaves.append(_private.attached(current.values[key])[_private.LOGITS])
            current.sent[target] = [*map(tf.identity, leaves)]
        return list(self._nodes.losses)

    def outputs(self, current: Pass) -> Any:
        self.dry_run.strip_masks(current.values, None)
        flat = [current.values[id(symbol)] for symbol in self._functional.outputs]
        return private.packed_outputs(self._functional, flat)

    def spread_outputs(self, outputs: Any) -> Any:
        """Return the last partition's outputs on every one."""
        last, symbols = self._group.size - 1, self._functional.outputs
        if self.is_last:
            parts = [(leaf, _private.attached(leaf)) for leaf in keras.tree.flatten(outputs)]
            leaves = tf.nest.flatten(parts)
            sends = [_p2p.start_send_with_shapes(leaves, to, self._group) for to in range(last)]
            for finish in tf.nest.flatten(sends):
                finish()
            return outputs
        specs = [(self.dry_run.specs[id(x)], self.dry_run.attached[id(x)]) for x in symbols]
        leaves = _p2p.recv_with_shapes(tf.nest.flatten(specs), last, self._group)
        flat = [_private.attach(*each) for each in tf.nest.pack_sequence_as(specs, leaves)]
        return private.packed_outputs(self._functional, flat)

    def send(self, current: Pass) -> None:
        for target, symbols in self._partition.targets.items():
            leaves = [*current.sent[target], *(current.masks[key] for key in self._masked(symbols))]
            current.sending += _p2p.start_send_with_shapes(leaves, target, self._group)

    def backward(self, current: Pass, variables: Sequence[Any]) -> list[Any]:
        """Return the gradients of `variables`, and start to return those of the inputs."""
        sent = {peer: own for peer, x in current.sent.items() if (own := floats(x))}
        arriving = [
            _p2p.start_recv([*map(tf.shape, x)], [leaf.dtype for leaf in x], peer, self._group)
            for peer, x in sent.items()
        ]
        results = [leaf for leaves in sent.values() for leaf in leaves]
        upstream = [leaf for finish in arriving for leaf in finish()]
        if current.objective is not None:
            results.append(current.objective)
            upstream.append(tf.ones_like(current.objective))
        results += [output for output, _ in current.scored]
        upstream += [gradient for _, gradient in current.scored]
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
                current.returning.append(_p2p.start_send(gradients, peer, self._group))
        return list(of_variables)

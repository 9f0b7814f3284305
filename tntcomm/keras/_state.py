"""Keeps the ranks' copies of a model's weights and optimizer state alike."""

import hashlib
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import keras
import tensorflow as tf

from tntcomm._api.collectives import allreduce, broadcast
from tntcomm._api.group import Group
from tntcomm._frameworks import tensors
from tntcomm.keras import _private, _sharing, _starting
from tntcomm.keras._private import Optimizer
from tntcomm.keras._together import check_alike, together

Key = tuple[int, int]  # the model or an optimizer, and a variable of it


def _digest(table: Any) -> str:
    return f"{len(table)} entries ({hashlib.sha256(repr(table).encode()).hexdigest()[:8]})"


class State:
    def __init__(self, model: keras.Model, group: Group) -> None:
        self._model, self._group = model, group
        self.used_optimizers: dict[int, Optimizer] = {}

    def optimizers(self) -> list[Optimizer]:
        """A custom `train_step` may have several."""
        held = tf.nest.flatten([x for name, x in vars(self._model).items() if name[0] != "_"])
        found = {id(each): each for each in held if isinstance(each, keras.optimizers.Optimizer)}
        return list((found | self.used_optimizers).values())

    def _variables(self) -> dict[Key, Any]:
        owners = [self._model.weights, *(optimizer.variables for optimizer in self.optimizers())]
        return {(n, i): x for n, variables in enumerate(owners) for i, x in enumerate(variables)}

    def _settings(self, with_optimizers: bool) -> dict[str, str]:
        settings = {}
        for index, layer in enumerate(_private.all_layers(self._model)):
            name = f"layer {index} ({type(layer).__name__})"
            if hasattr(layer, "get_vocabulary"):
                settings[f"the vocabulary of {name}"] = _digest(layer.get_vocabulary())
            elif isinstance(layer, keras.layers.Discretization):
                settings[f"the bins of {name}"] = _digest([*(layer.bin_boundaries or ())])
        for index, optimizer in enumerate(self.optimizers() * with_optimizers):
            for name, value in _sharing.settings_of(optimizer).items():
                settings[f"the {name} of optimizer {index}"] = value
        return settings

    def check_settings(self, *, with_optimizers: bool) -> None:
        """What is not held in variables cannot be copied, and must agree."""
        check_alike(self._group, together(self._group, lambda: self._settings(with_optimizers)))

    def build_optimizer(self, optimizer: Optimizer, variables: Sequence[Any]) -> None:
        _private.build(optimizer, variables)

    def _build_optimizers_alike(self) -> None:
        """One rank's may have been built alone, by loading a checkpoint."""
        model, optimizers = self._model, self.optimizers()
        _starting.build_optimizers_alike(model, optimizers, self._group, self.build_optimizer)

    def _copy(self, variables: Iterable[Any], root: int) -> None:
        listed = list(variables)
        broadcast(listed, root, out=listed, group=self._group)

    def is_built_alike(self) -> bool:
        count = len(self._model.weights)
        most, least = allreduce((count, -count), "max", group=self._group)
        return bool(most == -least)

    def align_weights(self) -> None:
        """Give every rank those of rank 0."""
        weights = self._model.weights
        broadcast(weights, out=weights, group=self._group)
        _starting.refresh_normalizations(self._model)
        self._part_seeds()

    def align_optimizers(self) -> None:
        self._build_optimizers_alike()
        self._copy((x for each in self.optimizers() for x in each.variables), 0)

    def _part_seeds(self) -> None:
        """Ranks that were seeded alike would drop the same units, and draw the same noise."""
        for state in _private.seed_states(self._model):
            if "_tnt_is_parted" not in vars(state):
                vars(state)["_tnt_is_parted"] = True
                seed, counter = state.numpy().tolist()
                tensors.backing(state).assign([seed ^ self._group.rank << 16, counter])

    def keys_of(self, ids: Collection[int]) -> list[Key]:
        return [key for key, x in self._variables().items() if id(x) in ids] if ids else []

    def spread(self, assigned: dict[int, list[Key]]) -> None:
        """Give every rank what any assigned. Where several did, the first rank's value stands."""
        self._build_optimizers_alike()
        variables, done = self._variables(), set[Key]()
        for rank, keys in assigned.items():
            if fresh := [key for key in keys if key not in done]:
                self._copy(map(variables.get, fresh), rank)
                done.update(fresh)

"""The weights and optimizer state of a cut model, of which each rank keeps its partition's.

A callback on one rank may read the rest. It then asks for them in a *round*, which the other ranks
join when their own callbacks are done; the first round in which nobody asks is the last.
"""

import functools
from collections.abc import Iterable, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tntcomm._api.collectives import allgather, broadcast
from tntcomm._api.group import Group
from tntcomm._api.p2p import recv, start_send
from tntcomm.keras import _hooks
from tntcomm.keras._groups import StepGroups
from tntcomm.keras._pipelining import absence, optimizers, private
from tntcomm.keras._pipelining.partitioning import Partition
from tntcomm.keras._private import Optimizer
from tntcomm.keras._state import State

NOTHING, WEIGHTS, EVERYTHING = range(3)
_TAG = 1  # the steps' messages have 0


def _assign(variable: Any, value: Any) -> None:
    """Not as a callback's decision, which would be passed on."""
    with _hooks.setting(_hooks.listener, None):
        variable.assign(value)


class PartedState(State):
    def __init__(self, model: keras.Model, group: Group, groups: StepGroups) -> None:
        super().__init__(model, group)
        self._groups = groups
        self._homes: dict[int, int] = {}  # the partition of each weight, by id
        self.may_fetch = False  # the other ranks are within a call of the model too
        self.is_parted = False  # on all ranks alike; some may hold more for the moment
        self._holds_others = True

    def settle(self, partitions: Sequence[Partition]) -> None:
        self._homes = {id(x): index for index, each in enumerate(partitions) for x in each.weights}

    def is_own(self, weight: Any) -> bool:
        return self._homes[id(weight)] == self._groups.pipeline.rank

    def _slots(self) -> list[tuple[Any, Any]]:
        built = [each for each in self.optimizers() if each.built and self._homes]
        return [pair for each in built for pair in optimizers.slots_of(each)]

    def _held_by(self, partition: int, extent: int) -> list[Any]:
        pairs = [(x, x) for x in self._model.weights] + self._slots() * (extent == EVERYTHING)
        return [held for held, weight in pairs if self._homes[id(weight)] == partition]

    def _release(self, variable: Any, extent: int) -> None:
        absence.release(variable, functools.partial(self._fetch, extent, variable.path))

    def build_optimizer(self, optimizer: Optimizer, variables: Sequence[Any]) -> None:
        """Other partitions' state is freed as it is made, so the whole never exists."""

        def note(slot: Any, weight: Any) -> None:
            if self._homes and not self.is_own(weight):
                self._release(slot, EVERYTHING)

        with private.noting_slots(optimizer, note):
            super().build_optimizer(optimizer, variables)

    def release_slots(self) -> None:
        for slot, weight in self._slots():
            if not self.is_own(weight):
                self._release(slot, EVERYTHING)

    def part(self) -> None:
        """Let go of all that belongs to other partitions."""
        if self._holds_others or not self.is_parted:
            self.release_slots()
            for weight in self._model.weights:
                if not self.is_own(weight):
                    self._release(weight, WEIGHTS)
            private.forget_traces(self._model)  # they would read the weights without fetching
        self.is_parted, self._holds_others = True, False

    def _fetch(self, extent: int, path: str) -> None:
        if self.may_fetch:
            self.round(extent)
        elif extent == WEIGHTS:
            raise RuntimeError(
                f"{path} is on another rank, as training ended before the weights were gathered; "
                "evaluate or save the tntcomm model on every rank, or load a checkpoint"
            )
        else:
            raise RuntimeError(
                f"{path} is on another rank, as each keeps its own partition's optimizer state; "
                "to save it, call the tntcomm model's save() on every rank, and to restore it, "
                "load_weights()"
            )

    def round(self, wanted: int) -> bool:
        """Return whether any rank asked for something."""
        with tf.init_scope():
            wishes = allgather(np.int8(wanted), group=self._group).tolist()
            pipeline, own = self._groups.pipeline, self._groups.pipeline.rank
            others = [partition for partition in range(pipeline.size) if partition != own]
            replicas = wishes[self._group.rank - own :]
            sends = [
                start_send(self._held_by(own, replicas[to]), to, tag=_TAG, group=pipeline)
                for to in others
                if replicas[to]
            ]
            for source in others if wanted else ():
                values = recv(source, tag=_TAG, group=pipeline)
                for variable, value in zip(self._held_by(source, wanted), values, strict=True):
                    if absence.is_absent(variable):  # else it was loaded here, or is up to date
                        _assign(variable, value)
                self._holds_others = True
            for request in sends:
                request.wait()
        return any(wishes)

    def gather_weights(self) -> None:
        if self.is_parted:
            self.round(WEIGHTS)
            self.is_parted = False

    def _copy(self, variables: Iterable[Any], root: int) -> None:
        listed = list(variables)
        given = listed if self._group.rank == root else None
        for variable, value in zip(listed, broadcast(given, root, group=self._group), strict=True):
            _assign(variable, value)
        self._holds_others = self._holds_others or any(variable.ndim for variable in listed)

    def _copy_from_first_replica(self, variables: list[Any]) -> None:
        broadcast(variables, out=variables, group=self._groups.peers)

    def align_weights(self) -> None:
        if self.is_parted:
            self._copy_from_first_replica(self._held_by(self._groups.pipeline.rank, WEIGHTS))
        else:
            super().align_weights()

    def align_optimizers(self) -> None:
        """Where rank 0 has loaded or fetched other partitions' state, that counts."""
        self._build_optimizers_alike()
        slots = self._slots()
        of_slots = {id(slot) for slot, _ in slots}
        variables = (x for each in self.optimizers() for x in each.variables)
        self._copy((x for x in variables if id(x) not in of_slots), 0)
        at_hand = [not (self.is_own(weight) or absence.is_absent(slot)) for slot, weight in slots]
        are_sent = broadcast(np.array(at_hand, bool), group=self._group)
        for (slot, weight), is_sent in zip(slots, are_sent, strict=True):
            if is_sent:
                self._copy([slot], 0)
            if not self.is_own(weight):
                self._release(slot, EVERYTHING)
        self._copy_from_first_replica([slot for slot, weight in slots if self.is_own(weight)])

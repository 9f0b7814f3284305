"""One rank's part in a pipeline: it runs one partition, on its replica's share of each batch."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import keras

from tntcomm._api.group import Group
from tntcomm._api.objects import allgather_object
from tntcomm.keras import _batches, _together
from tntcomm.keras._pipelining import partitioning, private
from tntcomm.keras._pipelining.dry_run import DryRun, unused_weights
from tntcomm.keras._pipelining.stage import Stage
from tntcomm.keras._pipelining.state import NOTHING, PartedState
from tntcomm.keras._pipelining.step import PipelineStep, Plan
from tntcomm.keras._replica import Replica
from tntcomm.keras._sharding import Share


class Pipeline(Replica):
    state: PartedState

    def __init__(
        self, model: keras.Model, group: Group, partitions: int, micro_batches: int, *, exact: bool
    ) -> None:
        super().__init__(model, group, partitions, exact=exact)
        self._micro_batches = micro_batches
        self._dry_runs: list[DryRun] = []  # for inference, and for training
        self._unused: set[int] = set()

    def _new_state(self) -> PartedState:
        return PartedState(self.model, self.group, self.groups)

    def _new_step(self, name: str, share: Share) -> PipelineStep:
        model, state, pipeline = self.model, self.state, self.groups.pipeline
        if not model.built:
            model.build((None, *_batches.leaves(share.data)[0].shape[1:]))
        partitions = partitioning.partition(model)
        state.settle(partitions)
        if not (self._dry_runs and state.is_parted):
            x = keras.utils.unpack_x_y_sample_weight(share.data)[0]
            self._dry_runs = [DryRun(model, x, training) for training in (False, True)]
        if name != "predict_step":
            private.build_metrics(model, share.data, exact=self.exact)
        trained: list[Any] = []
        if name == "train_step":
            state.build_optimizer(model.optimizer, model.trainable_variables)
            trained = list(filter(state.is_own, model.trainable_weights))
            if not state.is_parted:  # else a callback has asked for a new trace
                self._unused = unused_weights(model, share.data)
        dry_run = self._dry_runs[name == "train_step"]
        stage = Stage(model, partitions[pipeline.rank], dry_run, pipeline)
        plan = Plan(self._micro_batches, self.exact, trained, self._unused)
        return PipelineStep(model, name, stage, self.groups, plan)

    def _check(self, name: str, share: Share) -> None:
        self.state.gather_weights()  # as the check runs the model without its cuts
        super()._check(name, share)

    def run(self, name: str, share: Share) -> Any:
        if self.state.is_parted:
            self.state.part()  # with what a callback fetched
        self._prepare(name, share)
        if name == "train_step":
            self.state.part()
        return self._take(name, share)

    def own_logs(self) -> dict[str, Any]:
        return {}

    def predict(self, share: Share) -> Any:
        outputs = self.run("predict_step", share)
        everyones = allgather_object(outputs if share.own_rows else None, group=self.group)
        partitions = self.groups.partitions
        return _batches.join([x for x in everyones[partitions - 1 :: partitions] if x is not None])

    def together(self, action: Callable[[], Any]) -> dict[int, Any]:
        outcome = _together.attempt(action)
        while self.state.round(NOTHING):
            pass
        return _together.conclude(self.group, *outcome)

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        if self.state.may_fetch:  # a callback is calling the model
            yield
            return
        self.state.may_fetch = is_in_step = True
        try:
            with super().running():
                self.state.gather_weights()  # if the last call was cut short
                yield
        except BaseException as error:
            is_in_step = _together.is_shared(error)
            raise
        finally:
            self.state.may_fetch = False
            if is_in_step:
                self.state.gather_weights()
                self.state.release_slots()

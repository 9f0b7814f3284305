"""Decides how a model's work is divided among the ranks."""

import enum
import numbers
from typing import Any

import keras

from tntcomm._api.group import Group
from tntcomm.keras._pipelining import partitioning
from tntcomm.keras._pipelining.pipeline import Pipeline
from tntcomm.keras._replica import Replica
from tntcomm.keras._together import check_alike, together


class ParallelStrategy(enum.Flag):
    """What a `Model` may do: share out the batch, run partitions on different ranks, or both."""

    DATA = enum.auto()
    PIPELINING = enum.auto()
    ALL = DATA | PIPELINING


def _check_arguments(model: Any, strategy: Any, micro_batches: Any, exact: Any) -> None:
    if not isinstance(model, keras.Model):
        raise TypeError(f"model must be a Keras 3 model, not {model!r}")
    if not (isinstance(strategy, ParallelStrategy) and strategy):
        raise TypeError(
            f"parallel_strategy must be ParallelStrategy.DATA, PIPELINING or ALL, not {strategy!r}"
        )
    if not (isinstance(micro_batches, numbers.Integral) and int(micro_batches) > 0):
        raise ValueError(f"micro_batches must be a positive integer, not {micro_batches!r}")
    if not isinstance(exact, bool):
        raise TypeError(f"exact must be True or False, not {exact!r}")


def _count_partitions(model: keras.Model, strategy: ParallelStrategy, ranks: int) -> int:
    cuts, count = partitioning.cuts_in(model), 1
    may_run_whole = ParallelStrategy.DATA in strategy and ranks == 1
    if cuts and ParallelStrategy.PIPELINING in strategy and not may_run_whole:
        partitioning.check_kind(model)
        count = len(partitioning.partition(model)) if model.built else len(cuts) + 1
    if ranks % count or (ranks != count and ParallelStrategy.DATA not in strategy):
        fitting = f"{count}, {2 * count}, {3 * count}, ... ranks"
        if ParallelStrategy.DATA not in strategy:
            fitting = f"{count} alone (under ParallelStrategy.ALL, {fitting})"
        raise ValueError(
            f"the model has {count} partition{'s' * (count > 1)}, which does not fit {ranks} "
            f"rank{'s' * (ranks > 1)}; run it on {fitting}, change its SplitLayers, or pass "
            "ParallelStrategy.DATA"
        )
    return count


def divide(model: Any, strategy: Any, micro_batches: Any, exact: Any, group: Group) -> Replica:
    """Return this rank's part. What is wrong on any rank raises on all."""

    def plan() -> dict[str, int]:
        _check_arguments(model, strategy, micro_batches, exact)
        count = _count_partitions(model, strategy, group.size)
        return {"the number of partitions": count, "micro_batches": micro_batches, "exact": exact}

    plans = together(group, plan)
    check_alike(group, plans)
    count = plans[0]["the number of partitions"]
    if count == 1:
        return Replica(model, group, exact=exact)
    return Pipeline(model, group, count, micro_batches, exact=exact)

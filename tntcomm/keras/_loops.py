"""Runs Keras's own loops with distributed data, steps and callbacks.

They run on a *twin*: an object that shares the model's attributes, but whose class has `Loops` just
above `keras.Model`. So a subclass's own `fit` still runs, and the model itself is never changed.
"""

import dataclasses
import functools
import inspect
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tntcomm.keras import _batches, _private
from tntcomm.keras._callback_sync import CallbackSync
from tntcomm.keras._feed import Feed, Source
from tntcomm.keras._replica import Replica
from tntcomm.keras._sharding import share_of
from tntcomm.keras._together import check_alike, together


@dataclasses.dataclass
class Run:
    """One call of a loop. Of each source, only what Keras's arguments do not say is filled in."""

    replica: Replica
    data: Source = dataclasses.field(default_factory=lambda: Source(None))
    validation: Source = dataclasses.field(default_factory=lambda: Source(None))
    predicted_rows: list[list[int]] = dataclasses.field(default_factory=list)


def _bind(name: str, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> dict[str, Any]:
    bound = inspect.signature(getattr(keras.Model, name)).bind(None, *arguments, **keywords)
    bound.apply_defaults()
    _, *named = bound.arguments.items()
    given = dict(named)
    others: dict[str, Any] = given.pop("kwargs", {})
    return given | others


def _take_source(given: dict[str, Any], source: Source) -> Source:
    names = ("x", "y", "sample_weight", "class_weight", "shuffle", "batch_size")
    steps = given.pop("steps_per_epoch" if "epochs" in given else "steps")
    taken = {name: given.pop(name) for name in names if name in given}
    return dataclasses.replace(source, steps=steps, **taken)


def _take_validation(given: dict[str, Any], data: Source, source: Source) -> Source:
    split, held_out = given.pop("validation_split"), given.pop("validation_data")
    if split and held_out is None and data.x is not None:
        whole = (data.x, data.y, data.sample_weight)
        (data.x, data.y, data.sample_weight), held_out = _private.split_off(whole, split)
        source = dataclasses.replace(source, is_sharded=data.is_sharded)
    source.x, source.y, source.sample_weight = keras.utils.unpack_x_y_sample_weight(held_out)
    source.batch_size = given.pop("validation_batch_size")
    source.steps = given.pop("validation_steps")
    if not (source.batch_size or source.micro_batch_size):
        source.batch_size = data.batch_size
    return source


def _in_rank_order(outputs: Any, rows: list[list[int]]) -> Any:
    """They come step by step, and each step holds some of every shard."""
    owners = np.concatenate([np.repeat(np.arange(len(step)), step) for step in rows])
    order = np.argsort(owners, kind="stable")

    def reorder(leaf: Any) -> Any:
        return leaf[order] if isinstance(leaf, np.ndarray) else tf.gather(leaf, order)

    return tf.nest.map_structure(lambda leaf: None if leaf is None else reorder(leaf), outputs)


class Loops(keras.Model):  # type: ignore[misc]
    __slots__ = ("_tnt_run",)
    _tnt_run: Run

    def _tnt_prepare(self, name: str, arguments: Any, keywords: Any) -> tuple[Feed, dict[str, Any]]:
        run, group = self._tnt_run, self._tnt_run.replica.group
        given: dict[str, Any] = {}

        def read() -> dict[str, Any]:
            given.update(_bind(name, arguments, keywords))
            run.data = _take_source(given, run.data)
            if name == "fit":
                run.validation = _take_validation(given, run.data, run.validation)
            if name != "predict" and not self.compiled:
                raise ValueError(f"call compile() before {name}()")
            loop = {key: given[key] for key in ("epochs", "initial_epoch") if key in given}
            return {"the method": name, "steps_per_execution": self.steps_per_execution} | loop

        check_alike(group, together(group, read))
        feed = Feed(group, run.replica.groups, run.data)
        sync = CallbackSync(run.replica, given["callbacks"], given["verbose"])
        return feed, given | {"callbacks": [sync], "verbose": 0}

    def fit(self, *arguments: Any, **keywords: Any) -> Any:
        feed, given = self._tnt_prepare("fit", arguments, keywords)
        replica, validation = self._tnt_run.replica, self._tnt_run.validation
        replica.check_soon()
        own_frequency = None if validation.x is None else given["validation_freq"]
        if frequencies := together(replica.group, lambda: own_frequency):
            held_out = Feed(replica.group, replica.groups, validation)
            given["validation_data"], given["validation_steps"] = held_out, held_out.steps
            given["validation_freq"] = frequencies[min(frequencies)]
        history = super().fit(feed, steps_per_epoch=feed.steps, **given)
        history.set_model(replica.model)
        return history

    def evaluate(self, *arguments: Any, **keywords: Any) -> Any:
        if isinstance(keywords.get("x", (*arguments, None)[0]), Feed):  # from `fit`
            return super().evaluate(*arguments, **keywords)
        feed, given = self._tnt_prepare("evaluate", arguments, keywords)
        return super().evaluate(feed, steps=feed.steps, **given)

    def predict(self, *arguments: Any, **keywords: Any) -> Any:
        feed, given = self._tnt_prepare("predict", arguments, keywords)
        rows = self._tnt_run.predicted_rows
        rows.clear()
        outputs = super().predict(feed, steps=feed.steps, **given)
        return _in_rank_order(outputs, rows) if feed.is_sharded else outputs

    def _tnt_execute(self, name: str, iterator: Iterator[Any]) -> Any:
        replica = self._tnt_run.replica
        items = itertools.islice(iterator, self.steps_per_execution)
        logs = [replica.run(name, share_of(replica.group, replica.groups, item)) for item in items]
        if not logs:
            raise StopIteration
        return logs[-1]

    def _tnt_predict(self, items: list[Any]) -> Any:
        run = self._tnt_run
        shares = [share_of(run.replica.group, run.replica.groups, item) for item in items]
        run.predicted_rows += [share.read_rows for share in shares]
        return _batches.join(list(map(run.replica.predict, shares)))

    # Properties, so that they hide the model's own functions.
    @property
    def train_function(self) -> Callable[..., Any]:
        return functools.partial(self._tnt_execute, "train_step")

    @property
    def test_function(self) -> Callable[..., Any]:
        return functools.partial(self._tnt_execute, "test_step")

    @property
    def predict_function(self) -> Callable[..., Any]:
        return self._tnt_predict


@functools.cache
def _twin_class(kind: type) -> type:
    return Loops if kind is keras.Model else type(kind.__name__, (kind, Loops), {})


def twin(run: Run) -> Any:
    model = run.replica.model
    kind: type = type(model)
    other: Any = object.__new__(_twin_class(kind))
    object.__setattr__(other, "__dict__", vars(model))
    object.__setattr__(other, "_tnt_run", run)
    return other

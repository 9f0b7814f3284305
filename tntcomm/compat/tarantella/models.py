"""Stands in for `tarantella.models`. Every rank makes these calls."""

import os
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import keras

import tntcomm.keras
from tntcomm._api.group import Group
from tntcomm.compat import _support
from tntcomm.keras import ParallelStrategy
from tntcomm.keras._optimizer import distributor_of
from tntcomm.keras._together import together

__all__ = [
    "Model",
    "Sequential",
    "clone_model",
    "load_model",
    "model_from_config",
    "model_from_json",
    "save_model",
]


class Model(tntcomm.keras.Model):
    """A `tntcomm.Model`, whose `micro_batches` is also called `num_pipeline_stages`."""

    __slots__ = ()

    def __init__(
        self,
        model: keras.Model,
        parallel_strategy: ParallelStrategy = ParallelStrategy.ALL,
        num_pipeline_stages: int | None = None,
        *,
        micro_batches: int | None = None,
        group: Group | None = None,
        exact: bool = True,
    ) -> None:
        given = {x for x in (num_pipeline_stages, micro_batches) if x is not None} or {1}
        if len(given) > 1:
            raise ValueError("num_pipeline_stages and micro_batches are the same; give one")
        super().__init__(model, parallel_strategy, given.pop(), group=group, exact=exact)

    @classmethod
    def from_config(
        cls, config: dict[str, Any], custom_objects: dict[str, Any] | None = None
    ) -> "Model":
        """As `model_from_config`."""
        return model_from_config(config, custom_objects)

    @property
    def model(self) -> keras.Model:
        """The plain Keras model, which is also called `local`."""
        return self.local

    @property
    def group(self) -> Group:
        """The ranks that take part."""
        return self._replica.group

    @property
    def rank(self) -> int:
        """This process's rank in the job."""
        return tntcomm.get_rank()

    @property
    def dist_optimizer(self) -> Any:
        """The model's optimizer, made a `DistributedOptimizer`; None before `compile`."""
        optimizer = getattr(self.local, "optimizer", None)
        if optimizer is None or distributor_of(optimizer):
            return optimizer
        return tntcomm.keras.DistributedOptimizer(optimizer, group=self.group)


class Sequential(Model):
    """A `Model` of a `keras.Sequential`. Layers may be added later, but cuts must be given here."""

    __slots__ = ()

    def __init__(
        self, layers: Sequence[keras.Layer] | None = None, name: str | None = None
    ) -> None:
        super().__init__(keras.Sequential(layers, name=name))


def _wrapped(make: Callable[[], keras.Model]) -> Model:
    """If one rank cannot make the model, as when it lacks the file, all raise."""
    made = []
    together(Group(), lambda: made.append(make()))
    return Model(made[0])


def _local(model: Any) -> keras.Model:
    return model.local if isinstance(model, tntcomm.keras.Model) else model


def _from_config(config: dict[str, Any], custom_objects: dict[str, Any] | None) -> keras.Model:
    if "class_name" in config:
        return keras.saving.deserialize_keras_object(config, custom_objects)
    if "input_layers" in config:
        return keras.Model.from_config(config, custom_objects=custom_objects)
    # Keras's own `from_config` may leave a Sequential that refuses every batch size.
    layers = [keras.layers.deserialize(layer, custom_objects) for layer in config["layers"]]
    return keras.Sequential(layers, config.get("trainable", True), config.get("name"))


def load_model(filepath: str | os.PathLike[str], compile: bool = True, **kwargs: Any) -> Model:
    """As `keras.saving.load_model`, returning a `Model`."""
    return _wrapped(lambda: keras.saving.load_model(filepath, compile=compile, **kwargs))


def save_model(model: Model, filepath: str | os.PathLike[str], **kwargs: Any) -> None:
    """As the model's own `save`."""
    if not isinstance(model, tntcomm.keras.Model):
        raise TypeError(f"model must be a tnt.Model, not {model!r}; save that with its own save()")
    model.save(filepath, **kwargs)


def clone_model(model: Model | keras.Model, **kwargs: Any) -> Model:
    """As `keras.models.clone_model`, returning a `Model`."""
    return _wrapped(lambda: keras.models.clone_model(_local(model), **kwargs))


def model_from_config(
    config: dict[str, Any], custom_objects: dict[str, Any] | None = None
) -> Model:
    """Return a `Model` for what `get_config` or `keras.saving.serialize_keras_object` gave."""
    return _wrapped(lambda: _from_config(config, custom_objects))


def model_from_json(json_string: str, custom_objects: dict[str, Any] | None = None) -> Model:
    """As `keras.models.model_from_json`, returning a `Model`."""
    return _wrapped(lambda: keras.models.model_from_json(json_string, custom_objects))


def __getattr__(name: str) -> NoReturn:
    raise _support.missing(__name__, name, {"model_from_yaml": "use model_from_json"})

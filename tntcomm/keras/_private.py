"""The private names of Keras that tntcomm relies on; `_pipelining/private.py` has the rest."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import keras
import tensorflow as tf
from keras.src import backend
from keras.src.backend.tensorflow import trainer
from keras.src.losses import loss
from keras.src.losses import losses as loss_classes
from keras.src.random import seed_generator
from keras.src.trainers import compile_utils, data_adapters
from keras.src.trainers.data_adapters import array_data_adapter, array_slicing, data_adapter
from keras.src.utils import naming

from tntcomm._frameworks import tensors
from tntcomm.keras._wrapping import expecting, is_keras_own, note_call, overriding

Optimizer: TypeAlias = keras.optimizers.Optimizer
Variable = backend.Variable
DataAdapter = data_adapter.DataAdapter
get_data_adapter = data_adapters.get_data_adapter
are_arrays = array_data_adapter.can_convert_arrays
split_off = array_slicing.train_validation_split
losses = loss
REDUCE_LOSS = "reduce_weighted_values"
LOSS_MODULES = (loss, loss_classes)  # each has that function under a name of its own
CompileLoss = compile_utils.CompileLoss  # it calls the losses that `compile` was given
auto_name = naming.auto_name
MOMENTS = "_moments"  # the method of BatchNormalization


class Checkpointed(tf.__internal__.tracking.Trackable):  # type: ignore[misc]
    """To `tf.train.Checkpoint` it is its `local` model, to which it must pass on attributes."""

    def _trackable_children(self, *arguments: Any, **keywords: Any) -> Any:
        return self.local._trackable_children(*arguments, **keywords)


def concat(parts: Sequence[Any]) -> Any:
    return parts[0] if len(parts) == 1 or parts[0] is None else trainer.concat(list(parts))


def all_layers(layer: keras.Layer) -> list[keras.Layer]:
    return list(layer._flatten_layers())


def seed_states(model: keras.Model) -> list[Any]:
    """The global one too, which `keras.random` uses when it is given no seed."""
    own = [seeds for layer in all_layers(model) for seeds in layer._seed_generators]
    return [seeds.state for seeds in (*own, seed_generator.global_seed_generator())]


def loss_tracker(model: keras.Model) -> keras.metrics.Mean:
    """Each `compile` makes another."""
    return model._loss_tracker


def output_loss_trackers(model: keras.Model) -> list[keras.Metric]:
    return list(getattr(model._compile_loss, "metrics", ()))


def resumed_epoch(model: keras.Model) -> int | None:
    return model._initial_epoch  # type: ignore[no-any-return]


def resume_at(model: keras.Model, epoch: int) -> None:
    model._initial_epoch = epoch


def redirect_backups(
    callback: keras.callbacks.BackupAndRestore, back_up: Callable[[Callable[[Path], None]], None]
) -> None:
    """Have it call `back_up`, with a function that writes its files into a given folder."""

    def write_into(folder: Path) -> None:
        keys = ("_weights_path", "_training_metadata_path")
        with overriding(callback, **{x: str(folder / Path(vars(callback)[x]).name) for x in keys}):
            type(callback)._save_model(callback)

    def save_model() -> None:
        note_call("_save_model")
        back_up(write_into)

    def on_epoch_end(*arguments: Any, **keywords: Any) -> None:
        with expecting("_save_model"):
            type(callback).on_epoch_end(callback, *arguments, **keywords)

    callback._save_model = save_model
    if callback.save_freq == "epoch" and is_keras_own(type(callback), "on_epoch_end"):
        callback.on_epoch_end = on_epoch_end


def built_variables(optimizer: Optimizer) -> list[Any]:
    """The model's variables that the optimizer was built for."""
    return list(optimizer._trainable_variables)


def build(optimizer: Optimizer, variables: Sequence[Any]) -> None:
    """As `apply` would, so that the optimizer's variables get the same names."""
    if not optimizer.built:
        with keras.name_scope(optimizer.name, caller=optimizer):
            optimizer.build(list(variables))
        optimizer.built = True


def unscaled(optimizer: Optimizer) -> Optimizer:
    """Look through a LossScaleOptimizer."""
    return getattr(optimizer, "inner_optimizer", optimizer)


def has_schedule(optimizer: Optimizer) -> bool:
    return not isinstance(tensors.backing(unscaled(optimizer)._learning_rate), tf.Variable)


def velocities(optimizer: Optimizer) -> list[Any]:
    """The sums of earlier steps that an optimizer with a `momentum` keeps, once it is built."""
    inner = unscaled(optimizer)
    held = getattr(inner, "momentums", None) or getattr(inner, "_momentums", [])
    return [each for each in held if each is not None] if getattr(inner, "momentum", 0) else []


def count_step(optimizer: Optimizer) -> None:
    unscaled(optimizer)._iterations.assign_add(1)


def nested_optimizers(optimizer: Optimizer) -> Iterator[Optimizer]:
    """The innermost comes first."""
    inner = [optimizer.inner_optimizer] if hasattr(optimizer, "inner_optimizer") else []
    for each in inner or getattr(optimizer, "optimizers", []):
        yield from nested_optimizers(each)
    yield optimizer


Update = Callable[[Any], None]
Gate = Callable[[Any, Update], None]


@contextlib.contextmanager
def gated_updates(optimizer: Optimizer, gates: dict[int, Gate]) -> Iterator[None]:
    """Put some variables' updates, weight decay included, in the hands of their gates.

    `gates` is keyed by the id of a TensorFlow variable. A gate gets the gradient, as it is after
    scaling and clipping, or None for weight decay, and a function that applies it.
    """

    def gating(updater: Optimizer) -> contextlib.AbstractContextManager[None]:
        update_step, decay = updater.update_step, updater._apply_weight_decay

        def gated_step(gradient: Any, variable: tf.Variable, learning_rate: Any) -> None:
            note_call("optimizer.update_step")
            gate = gates.get(id(tensors.backing(variable)), lambda given, update: update(given))
            gate(gradient, lambda chosen: update_step(chosen, variable, learning_rate))

        def gated_decay(variables: Sequence[Any]) -> None:
            note_call("_apply_weight_decay")
            gated = {id(v): gate for v in variables if (gate := gates.get(id(tensors.backing(v))))}
            decay([variable for variable in variables if id(variable) not in gated])
            for variable in variables:
                if id(variable) in gated:
                    gated[id(variable)](None, lambda _, variable=variable: decay([variable]))  # type: ignore[misc]

        return overriding(updater, update_step=gated_step, _apply_weight_decay=gated_decay)

    updaters = list(nested_optimizers(optimizer)) if gates else []
    expected = []
    if updaters and all(is_keras_own(type(each), "update_step") for each in updaters):
        has_decay = getattr(unscaled(optimizer), "weight_decay", None)
        expected = ["optimizer.update_step", *["_apply_weight_decay"] * bool(has_decay)]
    with contextlib.ExitStack() as stack, expecting(*expected):
        for updater in updaters:
            stack.enter_context(gating(updater))
        yield

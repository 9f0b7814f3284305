"""The private names of Keras that tntcomm relies on; `_pipelining/private.py` has the rest."""

import functools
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
from tntcomm.keras._backend import VERSION
from tntcomm.tf._wrapping import expecting, is_keras_own, note_call, overriding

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
CompileMetrics = compile_utils.CompileMetrics
# Before that release, `fit` and `evaluate` read their batches in the graph, with unknown sizes.
READS_BATCHES_EAGERLY = VERSION >= (3, 16)
auto_name = naming.auto_name
MOMENTS = "_moments"  # the method of BatchNormalization
_MASK, LOGITS = "_keras_mask", "_keras_logits"  # attributes of a tensor


class Checkpointed(tf.__internal__.tracking.Trackable):  # type: ignore[misc]
    """To `tf.train.Checkpoint` it is its `local` model, to which it must pass on attributes."""

    def _trackable_children(self, *arguments: Any, **keywords: Any) -> Any:
        return self.local._trackable_children(*arguments, **keywords)


def concat(parts: Sequence[Any]) -> Any:
    return parts[0] if len(parts) == 1 or parts[0] is None else trainer.concat(list(parts))


def all_layers(layer: keras.Layer) -> list[keras.Layer]:
    return list(layer._flatten_layers())


def graph_of(model: keras.Model) -> Any:
    """Return None for a Sequential model whose layers make no graph."""
    return model._functional if isinstance(model, keras.Sequential) else model


def nodes_in_order(graph: keras.Model) -> list[Any]:
    by_depth = graph._nodes_by_depth
    return [
        x for depth in sorted(by_depth, reverse=True) for x in by_depth[depth] if not x.is_input
    ]


def mask_of(tensor: Any) -> Any:
    return getattr(tensor, _MASK, None)


def set_mask(tensor: Any, mask: Any) -> None:
    setattr(tensor, _MASK, mask)


def attached(tensor: Any, *, as_if_eager: bool = False) -> dict[str, tf.Tensor]:
    """What a loss reads beside the values: their mask, and the logits that they came from."""
    logits = getattr(tensor, LOGITS, None)
    has_op = tf.is_symbolic_tensor(tensor) and not as_if_eager
    if logits is None and has_op and tensor.op.type in ("Sigmoid", "Softmax"):
        logits = tensor.op.inputs[0]
    return {name: x for name, x in ((_MASK, mask_of(tensor)), (LOGITS, logits)) if x is not None}


def attach(tensor: tf.Tensor, others: dict[str, tf.Tensor]) -> tf.Tensor:
    for name, other in others.items():
        setattr(tensor, name, other)
    return tensor


def pads_text(layer: keras.Layer) -> bool:
    """Whether it pads each row to the batch's longest."""
    return (
        isinstance(layer, keras.layers.TextVectorization)
        and (layer._output_mode, layer._output_sequence_length) == ("int", None)
        and layer._split is not None
        and not layer._ragged
    )


def wrapped_function(wrapper: Any) -> tuple[Any, dict[str, Any]]:
    """Of a loss or a metric that wraps one, with its options."""
    attributes = vars(wrapper)
    return attributes.get("fn", attributes.get("_fn")), attributes.get("_fn_kwargs", {})


def compiled_losses(model: keras.Model) -> list[keras.Loss]:
    """They are known once the model's loss has been called."""
    return [each.loss for each in getattr(model._compile_loss, "_flat_losses", None) or ()]


def compiled_metrics(model: keras.Model) -> Any:
    return model._compile_metrics


def given_to_compile(model: keras.Model) -> list[Any]:
    """The losses and metrics, nested as the user gave them."""
    metrics = model._compile_metrics
    return [model.loss, metrics and (metrics._user_metrics, metrics._user_weighted_metrics)]


def members_of(metric: keras.Metric | None) -> list[keras.Metric]:
    """Return the metrics in the container that `compile` made, and any other metric itself."""
    if not isinstance(metric, CompileMetrics):
        return [metric] if metric else []
    outputs = (*metric._flat_metrics, *metric._flat_weighted_metrics) if metric.built else ()
    return [each for output in filter(None, outputs) for each in output.metrics]


def own_metrics(model: keras.Model) -> list[keras.Metric]:
    """Without those of its layers."""
    return list(model._get_own_metrics())


@functools.cache
def attributes_of_keras() -> frozenset[str]:
    """The names under which Keras keeps its own state in a subclass of the user's."""
    model = keras.Model(name="probe")
    model.compile(None)
    return frozenset(
        {
            *vars(model),
            *vars(keras.Metric(name="probe")),
            "built",
            "_built",
            "call",
            "add_loss",
            "build",
        }
    )


def refill(container: Any, entries: list[Any]) -> None:
    """Without Keras tracking the entries again."""
    kind: Any = next(kind for kind in (list, dict, set) if isinstance(container, kind))
    kind.clear(container)
    (list.extend if kind is list else kind.update)(container, entries)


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

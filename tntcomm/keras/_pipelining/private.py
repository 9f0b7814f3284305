"""The private names of Keras that only pipelines rely on."""

import contextlib
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import keras
import tensorflow as tf
from keras.src import backend
from keras.src.models import functional

from tntcomm.keras._private import (
    Optimizer,
    Variable,
    built_variables,
    compiled_metrics,
    graph_of,
    unscaled,
)
from tntcomm.keras._rowwise import is_known_metric
from tntcomm.tf._tf_private import bypassed
from tntcomm.tf._wrapping import note_call, overriding

GRAPH_MODELS = (functional.Functional, keras.Sequential)
CLIP = "_clip_gradients"  # the method of an optimizer


def standardized_inputs(graph: keras.Model, x: Any) -> list[Any]:
    return list(graph._standardize_inputs(x))


def packed_outputs(graph: keras.Model, flat: Sequence[Any]) -> Any:
    return functional.unpack_singleton(keras.tree.pack_sequence_as(graph._outputs_struct, flat))


def compiled_loss(model: keras.Model, x: Any, y: Any, y_pred: Any, sample_weight: Any) -> Any:
    """Without the losses that layers add."""
    zero = tf.zeros([], keras.config.floatx())
    with overriding(model, _losses_override=[zero]):
        if not any(loss is zero for loss in model.losses):
            raise bypassed("_losses_override")
        return model.compute_loss(x, y, y_pred, sample_weight)


def build_metrics(model: keras.Model, data: Any, *, exact: bool) -> None:
    """Create the metrics' variables, also where no step would."""

    def symbolic(leaf: Any) -> Any:
        return None if leaf is None else keras.KerasTensor((None, *leaf.shape[1:]), leaf.dtype.name)

    def score(y: Any, y_pred: Any, sample_weight: Any) -> Any:
        if metrics := compiled_metrics(model):
            if not metrics.built:
                metrics.build(y, y_pred)
            # Every partition updates the others, which in an eager model may not be traceable.
            if not exact or is_known_metric(metrics, y, y_pred):
                metrics.update_state(y, y_pred, sample_weight)
        return compiled_loss(model, None, y, y_pred, sample_weight)

    _, y, sample_weight = keras.utils.unpack_x_y_sample_weight(data)
    y, sample_weight = tf.nest.map_structure(symbolic, (y, sample_weight))
    graph = graph_of(model)
    backend.compute_output_spec(score, y, packed_outputs(graph, graph.outputs), sample_weight)


def forget_traces(model: keras.Model) -> None:
    model.train_function = model.test_function = model.predict_function = None


def slot_lists(optimizer: Optimizer) -> dict[str, list[Any]]:
    """Its attributes that hold one variable, or None, for each of the model's."""
    count = len(built_variables(optimizer))
    return {
        name: slots
        for name, slots in vars(optimizer).items()
        if isinstance(slots, list)
        and len(slots) == count
        and name not in ("_variables", "_trainable_variables")
        and all(isinstance(slot, Variable | None) for slot in slots)
    }


@contextlib.contextmanager
def noting_slots(optimizer: Optimizer, note: Callable[[Any, Any], None]) -> Iterator[None]:
    """Tell `note` of each variable that the optimizer makes in the shape of another."""
    inner = unscaled(optimizer)
    plain = inner.add_variable_from_reference

    def noted(reference_variable: Any, *arguments: Any, **keywords: Any) -> Any:
        slot = plain(reference_variable, *arguments, **keywords)
        note(slot, reference_variable)
        return slot

    with overriding(inner, add_variable_from_reference=noted):
        yield


def view_of(optimizer: Optimizer, own: Collection[int], spare: Any) -> Optimizer:
    """As if it had been built for the variables with these ids, and for the scalar `spare`."""
    view = object.__new__(type(optimizer))
    attributes = vars(view)
    attributes.update(vars(optimizer))
    attributes.pop("apply", None)  # a DistributedOptimizer's
    if hasattr(optimizer, "inner_optimizer"):
        attributes["inner_optimizer"] = view_of(optimizer.inner_optimizer, own, spare)
    built = built_variables(optimizer)
    places = [place for place, variable in enumerate(built) if id(variable) in own]
    for name, slots in slot_lists(optimizer).items():
        attributes[name] = [*(slots[place] for place in places), Variable("zeros", (), name=name)]
    attributes["_trainable_variables"] = variables = [*(built[place] for place in places), spare]
    indices = {optimizer._var_key(variable): place for place, variable in enumerate(variables)}
    attributes["_trainable_variables_indices"] = indices
    if (decays := attributes.get("_weight_decay_by_var_key")) is not None:
        attributes["_weight_decay_by_var_key"] = {**decays, optimizer._var_key(spare): False}
    return view


def clip_with(optimizer: Optimizer, clip: Callable[[Sequence[Any]], list[Any]]) -> None:
    def clip_gradients(gradients: Sequence[Any]) -> list[Any]:
        note_call(CLIP)
        return clip(gradients)

    vars(optimizer)[CLIP] = clip_gradients

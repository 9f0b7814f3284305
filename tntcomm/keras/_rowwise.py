"""The parts of Keras that are known to treat each row of a batch alone.

They are listed by name, so that whatever a later Keras adds is computed on the whole batch, or
checked, until it has been looked at.
"""

from collections.abc import Iterable
from typing import Any

import keras

from tntcomm.keras import _private
from tntcomm.tf._wrapping import is_keras_own


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


# As metrics, these pair every label with every prediction if the labels lack the last axis.
_BROADCASTING = _words(
    """
    binary_crossentropy binary_focal_crossentropy categorical_accuracy categorical_crossentropy
    categorical_focal_crossentropy categorical_generalized_cross_entropy categorical_hinge hinge
    kl_divergence poisson squared_hinge top_k_categorical_accuracy
    """
)
_FUNCTIONS = _BROADCASTING | _words(
    """
    accuracy binary_accuracy concordance_correlation cosine_similarity ctc huber log_cosh
    mean_absolute_error mean_absolute_percentage_error mean_squared_error
    mean_squared_logarithmic_error pearson_correlation sparse_categorical_accuracy
    sparse_categorical_crossentropy sparse_categorical_focal_crossentropy
    sparse_top_k_categorical_accuracy
    """
)
_COUNTING_METRICS = _words(
    """
    AUC BinaryIoU F1Score FBetaScore FalseNegatives FalsePositives IoU MeanIoU OneHotIoU
    OneHotMeanIoU Precision PrecisionAtRecall R2Score Recall RecallAtPrecision
    RootMeanSquaredError SensitivityAtSpecificity SpecificityAtSensitivity TrueNegatives
    TruePositives
    """
)
_LAYER_PACKAGES = _words(
    "activations attention convolutional merging normalization pooling regularization reshaping rnn"
)
_OPERATIONS = _words(
    """
    Add Any Cast CenterCrop Dense Divide Embedding Functional Identity InputLayer LogicalAnd
    LogicalOr Masking Multiply Normalization NotEqual Relu Rescaling Resizing Sequential
    Subtract TrueDivide
    """
)
_SCORING = ("compute_loss", "compute_metrics", "get_metrics_result")


def _name_in_keras(part: Any) -> str:
    """Of a function, or of an object's class. It is empty for the user's own."""
    named = part if hasattr(part, "__name__") else type(part)
    return named.__name__ if str(named.__module__).startswith("keras.") else ""


def _spares_the_rows(axes: Any) -> bool:
    """None stands for all axes."""
    return all(axis is not None and (axis == -1 or axis > 0) for axis in keras.tree.flatten(axes))


def _dimensions(value: Any) -> set[int]:
    shapes = [leaf.shape for leaf in keras.tree.flatten(value) if hasattr(leaf, "shape")]
    return {(shape.rank or 0) if hasattr(shape, "rank") else len(shape) for shape in shapes}


def _have_inner_axes(value: Any) -> bool:
    """Keras reduces the last axis, which in a vector is that of the rows."""
    return min(_dimensions(value), default=2) > 1


def _wraps_one_of(names: Iterable[str], wrapper: Any) -> bool:
    function, options = _private.wrapped_function(wrapper)
    return _name_in_keras(function) in names and _spares_the_rows(options.get("axis", -1))


def is_known_loss(loss: keras.Loss, y_pred: Any) -> bool:
    return (
        bool(_name_in_keras(loss)) and _have_inner_axes(y_pred) and _wraps_one_of(_FUNCTIONS, loss)
    )


def is_known_metric(metric: keras.Metric, y_true: Any, y_pred: Any) -> bool:
    """Whether its variables are sums over the rows. `compile`'s must have been built."""
    if isinstance(metric, _private.CompileMetrics):
        return all(is_known_metric(each, y_true, y_pred) for each in _private.members_of(metric))
    name = _name_in_keras(metric)
    if name in ("Mean", "Sum"):
        return True
    names = _FUNCTIONS - _BROADCASTING if len(_dimensions((y_true, y_pred))) > 1 else _FUNCTIONS
    is_listed = name in _COUNTING_METRICS or _wraps_one_of(names, metric)
    return bool(name) and is_listed and _have_inner_axes(y_pred)


def _is_known_operation(operation: Any) -> bool:
    name, attributes = _name_in_keras(operation), vars(operation)
    package = type(operation).__module__.removeprefix("keras.src.layers.").partition(".")[0]
    if not (name and (name in _OPERATIONS or package in _LAYER_PACKAGES)):
        return False
    activations = filter(None, map(attributes.get, ("activation", "recurrent_activation")))
    regularizer = getattr(operation, "activity_regularizer", None)
    return (
        "call" not in attributes
        and all(map(_name_in_keras, activations))
        and (regularizer is None or _name_in_keras(regularizer) in ("L1", "L2", "L1L2"))
        and _spares_the_rows([attributes.get(x, -1) for x in ("axis", "axes")])
        and _spares_the_rows(attributes.get("_attention_axes") or -1)
    )


def _is_known_layer(layer: Any) -> bool:
    if not _is_known_operation(layer):
        return False
    if isinstance(layer, keras.Model):
        graph = _private.graph_of(layer)
        return graph is not None and all(
            _is_known_layer(node.operation) and _have_inner_axes((node.input_tensors, node.outputs))
            for node in _private.nodes_in_order(graph)
        )
    # Attention's inner layers are its own making, but a wrapper's are the user's choice.
    is_wrapper = isinstance(layer, keras.Layer) and ".attention." not in type(layer).__module__
    return not is_wrapper or all(map(_is_known_layer, _private.all_layers(layer)[1:]))


def keeps_keras_own(model: keras.Model, *methods: str) -> bool:
    return all(name not in vars(model) and is_keras_own(type(model), name) for name in methods)


def is_known_step(model: keras.Model, name: str) -> bool:
    """Whether the step is exact as it stands, as Keras's losses and metrics are made so."""
    losses = [x for x in keras.tree.flatten(model.loss) if isinstance(x, keras.Loss)]
    return (
        keeps_keras_own(model, name, *_SCORING)
        and all(is_keras_own(type(loss), "__call__") for loss in losses)
        and _is_known_layer(model)
    )

"""Whatever is drawn, tnt.Model equals plain Keras or refuses. On 2 and 3 ranks."""

import functools
import inspect
from unittest import mock

import hypothesis
import keras
import model_parts as parts
import numpy as np
import pytest
from hypothesis import strategies as st
from jobs import EXAMPLES
from keras import layers, losses, metrics, optimizers
from model_checks import remove, shared_folder
from serial import assert_close, assert_same_model, pair, samples
from shared_rank import cache_in_test

import tntcomm as tnt
from tntcomm.keras import _joining

LAYERS = {
    "dense": lambda: layers.Dense(4, "elu", kernel_regularizer="l2", activity_regularizer="l1"),
    "batch norm": lambda: layers.BatchNormalization(epsilon=0.1),
    "layer norm": layers.LayerNormalization,
    "scaling": parts.Scaling,
    "centring": parts.Centring,
    "softmax of the rows": lambda: layers.Softmax(axis=0),
    "summed penalty": parts.SummedPenalty,
    "counting": parts.Counting,
}
KINDS = {"plain": keras.Sequential, "own step": parts.OwnStep, "clipping": parts.Clipping}
KINDS |= {"summing": parts.Summing, "cut": keras.Sequential}
REFUSABLE = {"centring", "softmax of the rows", "summed penalty", "counting", "summing"}
LOSSES = {
    "string": lambda: "binary_crossentropy",
    "sum": lambda: losses.Huber(reduction="sum"),
    "weighted mean": lambda: losses.MeanSquaredError("mean_with_sample_weight"),
    "dice": losses.Dice,
    "summing function": lambda: parts.summed_error,
    "root": lambda: parts.root_error,
    "function of each row": lambda: parts.row_error,
    "subclass": parts.Contrastive,
}
METRICS = {
    "string": lambda: "mae",
    "accuracy": metrics.BinaryAccuracy,
    "count": lambda: metrics.TruePositives(name="count"),
    "built late": lambda: metrics.F1Score("macro", 0.5),
    "function": lambda: parts.root_error,
    "subclass": parts.SmallestError,
}
OPTIMIZERS = {
    "sgd": lambda: optimizers.SGD(0.05),
    "momentum": lambda: optimizers.SGD(0.02, momentum=0.9, global_clipnorm=0.5),
    # With a small epsilon, Adam turns the rounding of a gradient of zero into a step.
    "adamw": lambda: optimizers.AdamW(0.01, epsilon=1e-2, weight_decay=0.1),
    "accumulating": lambda: optimizers.RMSprop(0.01, epsilon=1e-2, gradient_accumulation_steps=2),
}


def names(table):
    return st.sampled_from(list(table))


DRAWS = st.fixed_dictionaries(
    {
        "ranks": st.sampled_from([3, 2]),
        # Or most draws would be refused.
        "layers": st.lists(names([*LAYERS, *sorted(LAYERS.keys() - REFUSABLE) * 2]), max_size=3),
        "kind": names(KINDS),
        "micro_batches": st.integers(1, 3),
        "loss": names(LOSSES),
        "metrics": st.lists(names(METRICS), max_size=3, unique=True),
        "optimizer": names(OPTIMIZERS),
        "is_weighted": st.booleans(),
        "mode": st.sampled_from(["graph", "eager", "graph", "xla"]),
        "actions": st.lists(
            st.tuples(names(["fit", "evaluate", "predict", "reload"]), st.integers(1, 12)),
            min_size=2,
            max_size=4,
        ),
    }
)


@cache_in_test
def group_of(ranks):
    return tnt.Group(range(ranks))


def compare(draw, folder):
    is_cut, group = draw["kind"] == "cut", group_of(draw["ranks"])
    wrap = functools.partial(tnt.Model, micro_batches=draw["micro_batches"], group=group)

    def make():
        middle = [LAYERS[name]() for name in draw["layers"]]
        for _ in range((draw["ranks"] - 1) * is_cut):
            middle += [tnt.keras.layers.SplitLayer(), layers.Dense(3, "tanh")]
        return parts.stack(*middle, kind=KINDS[draw["kind"]], activation="sigmoid")

    listed = "weighted_metrics" if draw["is_weighted"] else "metrics"
    serial, model = pair(
        make,
        draw["mode"],
        wrap=wrap,
        optimizer=OPTIMIZERS[draw["optimizer"]],
        loss=LOSSES[draw["loss"]](),
        **{listed: lambda: [METRICS[name]() for name in draw["metrics"]] or None},
    )
    x, y = samples(14)
    data = {"x": x, "y": (y > 0).astype("f4"), "verbose": 0}
    data["sample_weight"] = np.abs(x[:, 0]) if draw["is_weighted"] else None
    for action, size in draw["actions"]:
        if action == "reload":
            model.save(folder / "model.keras")
            serial.save(path := folder / f"serial-{group.rank}.keras")
            serial = keras.saving.load_model(path)
            model = wrap(keras.saving.load_model(folder / "model.keras"))
            tnt.barrier(group=group)
            continue
        run = {
            "fit": lambda m, size=size: m.fit(**data, batch_size=size, shuffle=False).history,
            "evaluate": lambda m, size=size: m.evaluate(**data, batch_size=size),
            "predict": lambda m, size=size: m.predict(x, size, verbose=0),
        }[action]
        assert_close(run(model), run(serial), tolerance=2e-4)
        assert_close(model.get_weights(), serial.get_weights(), tolerance=2e-4)
        tnt.assert_identical(model.get_weights(), group=group)


def may_be_refused(draw):
    has_pieces = draw["kind"] == "cut" and draw["micro_batches"] > 1
    parts = {*draw["layers"], draw["kind"]}
    return parts & (REFUSABLE | {"batch norm"} if has_pieces else REFUSABLE)


def try_draws(count):
    folder, outcomes = shared_folder(), []

    @hypothesis.settings(
        max_examples=count,
        derandomize=True,  # so that every rank draws the same
        database=None,
        deadline=None,
        phases=[hypothesis.Phase.generate],
    )
    @hypothesis.given(DRAWS)
    def check(draw):
        if tnt.get_rank() < draw["ranks"]:
            try:
                compare(draw, folder)
                outcomes.append("equal")
            except ValueError as error:
                if not (may_be_refused(draw) and "exact=False" in str(error)):
                    raise
        tnt.barrier()

    check()
    assert outcomes
    remove(folder)


@pytest.mark.slow
def check_a_few_draws():
    try_draws(6)


@pytest.mark.exhaustive
def check_many_draws():
    try_draws(EXAMPLES)


def exported(module):
    # `compile` takes none of these. Steps of one's own try `Mean` and `Sum`.
    skipped = [
        "Loss",
        "Metric",
        "Mean",
        "MeanMetricWrapper",
        "Sum",
        "get",
        "serialize",
        "deserialize",
    ]
    return {n: x for n, x in vars(module).items() if callable(x) and n not in skipped}


ARGUMENTS = {"num_classes": 3, "target_class_ids": [0, 1]}
ARGUMENTS |= dict.fromkeys(("recall", "precision", "specificity", "sensitivity"), 0.5)
POOLING = {"circle", "dice", "tversky"}


def instance(part):
    if not isinstance(part, type):
        return functools.partial(part, q=0.5) if "generalized" in part.__name__ else part
    parameters = inspect.signature(part).parameters.values()
    options = {x.name: ARGUMENTS[x.name] for x in parameters if x.default is x.empty}
    return part(
        **options | ({"sparse_y_pred": False} if part.__name__ in ("IoU", "MeanIoU") else {})
    )


def labels_for(name):
    classes, name = np.arange(11) % 3, name.lower()
    if name == "binaryiou":
        return (classes[:, None] > 0).astype("f4")
    if "percentage" in name:
        return 1 + np.eye(3, dtype="f4")[classes]
    if name == "ctc":
        return 1 + classes[:, None] % 2
    is_sparse = any(map(name.__contains__, ("sparse", "circle", "generalized")))
    return classes if is_sparse or name in ("iou", "meaniou") else np.eye(3, dtype="f4")[classes]


def classifier(name=""):
    if name.lower() == "ctc":
        return keras.Sequential([parts.stack(outputs=9), layers.Reshape((3, 3))])
    if name == "BinaryIoU":
        return parts.stack(outputs=1, activation="sigmoid")
    return parts.stack(outputs=3, activation="softmax")


@pytest.mark.slow
def check_each_loss_of_keras():
    x = samples(11)[0]
    for name, loss in exported(losses).items():
        serial, model = pair(functools.partial(classifier, name), "eager", loss=instance(loss))
        with mock.patch.object(_joining, "joined", wraps=_joining.joined) as joined:
            for rows in (slice(0, 9), slice(9, 11)):
                given = x[rows], labels_for(name)[rows]
                assert_close(*(each.train_on_batch(*given) for each in (model, serial)), name=name)
        assert_same_model(serial, model)
        assert joined.called == (name.lower() in POOLING or "generalized_" in name), name


def try_each_metric(mode):
    x, weights = samples(11)[0], np.linspace(0.5, 2, 11)
    kinds = {}
    for name, metric in exported(metrics).items():
        kinds.setdefault(labels_for(name).shape, {})[name] = metric
    for chosen in kinds.values():

        def make(chosen=chosen):
            made = {name: instance(metric) for name, metric in chosen.items()}
            for name, metric in made.items():
                if isinstance(metric, keras.Metric):
                    metric.name = name
            return list(made.values())

        first = next(iter(chosen))
        y, build = labels_for(first), functools.partial(classifier, first)
        loss = "mse" if y.ndim == 2 else "sparse_categorical_crossentropy"
        serial, model = pair(build, mode, loss=loss, metrics=make, weighted_metrics=make)
        options = {"batch_size": 5, "verbose": 0, "return_dict": True}
        with mock.patch.object(_joining, "joined", side_effect=AssertionError):
            got = model.evaluate(x, y, sample_weight=weights, **options)
        assert_close(got, serial.evaluate(x, y, sample_weight=weights, **options))
        assert len(got) == 1 + 2 * len(chosen)


@pytest.mark.slow
def check_each_metric_of_keras():
    try_each_metric("eager")


@pytest.mark.exhaustive
def check_each_metric_of_keras_in_a_graph():
    try_each_metric("graph")

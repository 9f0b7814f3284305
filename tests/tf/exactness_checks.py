"""What pools a batch's rows is computed as in one process, or refused by name. On 3 ranks."""

import functools
from unittest import mock

import keras
import model_parts as parts
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, losses, metrics, ops
from model_checks import PLAIN, X, Y
from model_parts import stack
from serial import assert_close, assert_same_fit, assert_same_model, pair, samples

import tntcomm as tnt
from tntcomm.keras import _checking
from tntcomm.keras.layers import SplitLayer

LABELS = (Y > 0).astype("f4")
INEXACT = functools.partial(tnt.Model, exact=False)


def refused(cause):
    return pytest.raises(ValueError, match=f"(?s){cause}.*exact=False")


def fit(make, mode="graph", **options):
    return pair(make, mode, **options)[1].fit(X, Y, verbose=0, **PLAIN)


def stepping(**methods):
    return functools.partial(stack, kind=type("Changed", (parts.OwnStep,), methods))


def check_metric_objects_in_a_first_evaluation():
    def chosen():
        return [metrics.TruePositives(name="count"), metrics.AUC(name="auc")]

    serial, model = pair(lambda: stack(activation="sigmoid"), metrics=chosen)
    assert_close(*(each.evaluate(X, LABELS, 5, verbose=0) for each in (model, serial)))


def check_a_step_is_traced_once_and_one_of_known_parts_is_not_checked():
    _, model = pair(stack, metrics=lambda: ["mae"])
    with mock.patch.object(_checking, "check", side_effect=AssertionError):
        model.fit(X[:10], Y[:10], epochs=2, verbose=0, **PLAIN)
    # TensorFlow traces it again if the first trace created the optimizer's variables.
    assert model._replica._steps["train_step"]._function.experimental_get_tracing_count() <= 2


def pooling_pair(mode, *middle, **options):
    def make():
        return stack(*(each() for each in middle), activation="sigmoid")

    options |= {"metrics": lambda: [parts.SmallestError(), parts.root_error, "mae"]}
    return pair(make, mode, loss=losses.Dice(), **options)


def check_normalization_and_a_loss_and_metrics_that_pool():
    assert_same_fit(*pooling_pair("eager", layers.BatchNormalization), X, LABELS, **PLAIN)


@pytest.mark.slow
def check_the_same_in_a_graph_and_under_xla():
    for mode in ("graph", "xla"):
        assert_same_fit(*pooling_pair(mode, layers.BatchNormalization), X, LABELS, **PLAIN)


def check_layers_that_pool_are_named():
    for layer, cause in [
        (parts.Centring, r"output of layer 'centring\w*' \(Centring\).* each sample alone"),
        (lambda: layers.Softmax(axis=0), r"\(Softmax\)"),
        (lambda: layers.Softmax(axis=None), r"\(Softmax\)"),
        (parts.SummedPenalty, r"\(SummedPenalty\) passes to add_loss .* a mean"),
        (parts.Counting, r"assigns to the weight '.*rows'"),
    ]:
        make = lambda layer=layer: stack(layer())  # noqa: E731
        serial, model = pair(make, "eager")
        with refused(cause):
            model.fit(X, Y, verbose=0, **PLAIN)
        assert_same_model(serial, model)
    with refused("Centring"):
        tnt.Model(stack(parts.Centring())).predict(X, verbose=0)


def check_without_exactness_each_rank_normalizes_alone_and_nothing_is_refused():
    make = lambda: stack(layers.BatchNormalization(), parts.Centring())  # noqa: E731
    serial, model = pair(make, "eager", wrap=INEXACT)
    shares = zip(np.split(X[:9], 3), np.split(Y[:9], 3), strict=True)
    expected = np.mean([np.mean((serial(x, training=True) - y) ** 2) for x, y in shares])
    assert_close(model.train_on_batch(X[:9], Y[:9]), expected)
    tnt.assert_identical(model.get_weights())
    with pytest.raises(ValueError, match="exact must be the same"):
        tnt.Model(stack(), exact=tnt.get_rank() > 0)


@pytest.mark.slow
def check_steps_that_use_their_gradients():
    def late(self, gradients):  # on no batch that is checked
        limit = tf.where(self.optimizer.iterations == 1, 0.01, 1e3)
        return [tf.clip_by_value(each, -limit, limit) for each in gradients]

    def of_a_step_ahead(self, x, y, predicted, weights):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((self(x) - y) ** 2)
        return loss + 0.1 * tf.linalg.global_norm(tape.gradient(loss, self.weights))

    def unreduced(self, x, y, predicted, weights):
        return tf.reduce_mean(losses.MeanSquaredError(None)(y, predicted))

    def dice(self, x, y, predicted, weights):
        return losses.Dice()(y_pred=tf.sigmoid(predicted), y_true=tf.sigmoid(y))

    for make in (
        stepping(adjusted=late),
        *(stepping(objective=x) for x in (of_a_step_ahead, unreduced, dice)),
    ):
        assert_same_fit(*pair(make), X, Y, **PLAIN)
    assert_same_fit(*pair(functools.partial(stack, kind=parts.Clipping), "xla"), X, Y, **PLAIN)


@pytest.mark.slow
def check_gradients_that_are_clipped_for_each_sample():
    def train_step(self, data):
        def clipped(sample):
            with tf.GradientTape() as tape:
                loss = tf.reduce_sum((self(sample[0][None]) - sample[1]) ** 2)
            return tf.clip_by_global_norm(tape.gradient(loss, self.weights), 1.0)[0]

        means = [tf.reduce_mean(each, 0) for each in tf.vectorized_map(clipped, data)]
        self.optimizer.apply(means, self.weights)
        return {"first": means[-1][0]}

    assert_same_fit(*pair(stepping(train_step=train_step)), X, Y, **PLAIN)


@pytest.mark.slow
def check_steps_that_would_differ_are_named():
    def logging(value):
        return stepping(
            train_step=lambda self, data: (
                parts.OwnStep.train_step(self, data) | {"odd": value(data[1])}
            )
        )

    def in_a_branch(self, data):
        parts.OwnStep.train_step(self, data)
        self.metrics[0].update_state(0.0)
        return tf.cond(tf.size(data[0]) > 0, self.get_metrics_result, self.get_metrics_result)

    for make, cause in [
        (functools.partial(stack, kind=parts.Summing), "gradient of the loss for .* keras.Loss"),
        (logging(tf.reduce_max), "logged value 'odd'"),
        (logging(tf.identity), "logged value 'odd'"),
        (
            stepping(adjusted=lambda _, given: [x + tf.random.normal(x.shape) for x in given]),
            "noise",
        ),
        (stepping(train_step=in_a_branch), "reads metric 'loss' inside a tf.cond"),
    ]:
        with refused(cause):
            fit(make)


@pytest.mark.slow
def check_a_term_that_is_off_at_first_is_found_later():
    factor = tf.Variable(0.0)

    def objective(self, x, y, predicted, weights):
        return tf.reduce_mean((y - predicted) ** 2) + factor * tf.reduce_sum(predicted**2)

    _, model = pair(stepping(objective=objective), "eager")
    raising = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: factor.assign(0.1))
    with refused("gradient"):
        model.fit(X, Y, epochs=4, callbacks=[raising], verbose=0, batch_size=4)
    assert model.optimizer.iterations == 9
    with refused("gradient"):
        model.fit(X, Y, verbose=0)


class Noisy(keras.Model):
    """Draws in the usual ways, and keeps state that Keras does not track."""

    def __init__(self):
        super().__init__()
        self.parts = [layers.Dense(3), layers.BatchNormalization(), layers.Dropout(0.5)]
        self.seeds, self.generator = keras.random.SeedGenerator(1), tf.random.Generator.from_seed(1)
        self.calls, self.seen, self.counter = 0, {"all": []}, tf.Variable(0)
        self.numbers = iter(tf.data.Dataset.range(9))

    def call(self, x, training=False):
        x += keras.random.normal(ops.shape(x), seed=self.seeds) + self.generator.normal([5])
        x += tf.map_fn(lambda row: tf.random.uniform([]), x)[:, None]
        for part in self.parts:
            x = part(x, training=training)
        if training:
            self.calls += 1
            self.seen["all"].append(int(next(self.numbers)))
            self.counter.assign_add(1)
        return x[:, :2] + tf.reduce_mean(tf.split(tf.random.normal([2 * len(x), 2]), 2), 0)


def check_the_check_allows_noise_and_changes_nothing():
    _, model = pair(Noisy, "eager")
    model(X)
    next(model.numbers)
    model.fit(X, Y, verbose=0, batch_size=11)
    assert (model.calls, int(model.counter), model.seeds.state[1]) == (1, 1, 2)
    assert model.seen["all"] == [1]


@pytest.mark.slow
def check_metrics_of_the_model_itself():
    class Median(keras.Metric):
        def __init__(self):
            super().__init__(name="median")
            self.errors = []

        def update_state(self, y_true, y_pred, sample_weight=None):
            self.errors += np.abs(y_true - y_pred).ravel().tolist()

        def reset_state(self):
            self.errors = []

        def result(self):
            return np.median(self.errors)

    class Measuring(parts.OwnStep):
        def __init__(self, parts_):
            super().__init__(parts_)
            self.smallest, self.latest = parts.SmallestError(), metrics.Mean("latest")

        def objective(self, x, y, predicted, weights):
            self.smallest.update_state(y, predicted)
            self.latest.reset_state()
            self.latest.update_state(y)
            return super().objective(x, y, predicted, weights)

    assert_same_fit(*pair(functools.partial(stack, kind=Measuring)), X, Y, **PLAIN)
    checked = lambda: stack(parts.Scaling())  # noqa: E731
    assert_same_fit(*pair(checked, "eager", metrics=lambda: [Median()]), X, Y, **PLAIN)
    models = pair(cut_twice, "eager", wrap=in_pieces, metrics=lambda: [Median()])
    assert_same_fit(*models, X, Y, **PLAIN)


@pytest.mark.slow
def check_a_function_that_was_traced_before():
    class Delegating(parts.OwnStep):
        @tf.function
        def inner(self, data):
            if tf.size(data[0]) > 0:
                tf.debugging.assert_all_finite(data[0], "AutoGraph still converts this")
            return parts.OwnStep.train_step(self, data)

        def train_step(self, data):
            return {f"own {name}": value for name, value in self.inner(data).items()}

    make = functools.partial(stack, kind=Delegating)
    serial, model = pair(make, loss=losses.MeanSquaredError("sum"), metrics=lambda: ["mae"])
    for each in (serial, model.local):
        each.fit(X[:2], Y[:2], verbose=0)
    assert_same_fit(serial, model, X, Y, **PLAIN)
    if tnt.get_rank() == 1:
        model.local.fit(X[:2], Y[:2], verbose=0)  # would wait for the others if it communicated


@pytest.mark.slow
def check_padded_text():
    def make(**options):
        text = layers.TextVectorization(vocabulary=["a", "b"])
        rest = [layers.Embedding(4, 3, **options), layers.GlobalAveragePooling1D(), layers.Dense(2)]
        return keras.Sequential([keras.Input((), dtype="string"), text, *rest])

    # The rows that are checked are equally long.
    texts = tf.constant(["a b"] * 5 + [" ".join("ab" * length) for length in range(1, 7)])
    with refused("TextVectorization.* output_sequence_length"):
        tnt.Model(make()).predict(texts, 5, verbose=0)
    assert_same_fit(*pair(functools.partial(make, mask_zero=True)), texts, Y, **PLAIN)


@pytest.mark.slow
def check_a_loss_of_ones_own_gets_masks_logits_and_a_static_shape():
    def make():
        saturated = layers.Dense(2, "sigmoid", bias_initializer=keras.initializers.Constant(30))
        embedding = layers.Embedding(6, 3, mask_zero=True)
        return keras.Sequential([keras.Input((4,), dtype="int32"), embedding, saturated])

    def loss(y, predicted):
        return losses.binary_crossentropy(y, predicted) / predicted.shape[0]

    tokens = np.random.default_rng(0).integers(0, 3, (10, 4))
    assert_same_fit(*pair(make, loss=loss), tokens, np.zeros((10, 4, 2)), **PLAIN)


@pytest.mark.slow
def check_outputs_and_labels_without_a_last_axis():
    def vector():
        return stack(layers.Dense(1), layers.Reshape(()), kind=lambda x: keras.Sequential(x[:-1]))

    for loss in ("cosine_similarity", losses.MeanSquaredError("sum")):
        models = pair(vector, "eager", loss=loss, metrics=lambda: [metrics.PearsonCorrelation()])
        assert_same_fit(*models, X[:10], Y[:10, 0], **PLAIN)
    assert_same_fit(*pair(stack, "eager", loss=losses.CosineSimilarity(None)), X, Y, **PLAIN)
    for name in vars(metrics):
        serial, model = pair(lambda: stack(outputs=1, activation="sigmoid"), "eager")
        try:
            serial.compile(loss="mse", metrics=[name], run_eagerly=True)
            expected = serial.test_on_batch(X, LABELS[:, 0])
        except Exception:
            continue  # Keras does not take it so
        model.compile(loss="mse", metrics=[name], run_eagerly=True)
        if np.isfinite(np.hstack(expected)).all():
            assert_close(model.test_on_batch(X, LABELS[:, 0]), expected, name=name)


@pytest.mark.slow
def check_each_outputs_logged_loss_with_a_short_last_batch():
    def make():
        x = keras.Input((5,))
        return keras.Model(x, [layers.Dense(2, name=name)(x) for name in "pq"])

    for mode, steps in [("graph", 1), ("eager", 1), ("graph", 2)]:
        models = pair(make, mode, loss=["mse", parts.root_error], steps_per_execution=steps)
        assert_same_fit(*models, X, [Y, -Y], batch_size=4, shuffle=False)


@pytest.mark.slow
def check_what_cannot_be_gathered():
    def make():
        return keras.Sequential([keras.Input((None, 1)), layers.Dense(1)])

    x = np.ones((2, 2 + tnt.get_rank(), 1), "f4")
    options = {"tnt_distribute_dataset": False, "batch_size": 6, "verbose": 0}
    with refused("pad all shards to one length"):
        pair(make, loss=parts.row_error)[1].fit(x, x, **options)
    history = pair(make, loss=parts.row_error, wrap=INEXACT)[1].fit(x, x, **options).history
    assert np.isfinite(history["loss"]).all()
    with refused("MelSpectrogram.* loudest"):
        tnt.Model(keras.Sequential([layers.MelSpectrogram()])).predict(np.ones((3, 4096)))


def cut_twice(*middle, activation=None):
    cuts = [SplitLayer(), layers.Dense(3, "tanh"), SplitLayer()]
    return stack(*middle, *cuts, activation=activation)


in_pieces = functools.partial(tnt.Model, micro_batches=2)


@pytest.mark.slow
def check_pipelines_pool_over_micro_batches():
    def chosen():
        return [parts.SmallestError(), "mae"]

    make = functools.partial(cut_twice, activation="sigmoid")
    models = pair(make, wrap=in_pieces, loss=losses.Dice(), metrics=chosen)
    assert_same_fit(*models, X[:10], LABELS[:10], validation_data=(X[:5], LABELS[:5]), **PLAIN)
    for layer, cause in [
        (layers.BatchNormalization, "assigns '.*moving_mean'.* micro_batches=1"),
        (parts.Centring, "Centring"),
    ]:
        with refused(cause):
            fit(lambda layer=layer: cut_twice(layer()), "eager", wrap=in_pieces)


@pytest.mark.slow
def check_pipelines_with_an_early_output_and_one_without_a_loss():
    def make():
        x = keras.Input((5,))
        hidden = layers.Dense(4, "tanh")(x)
        saturated = keras.initializers.Constant(30)
        early = layers.Dense(2, "sigmoid", bias_initializer=saturated, name="early")(hidden)
        unscored = layers.Dense(2, name="unscored")(hidden)
        last = layers.Dense(2, name="last")(SplitLayer()(layers.Dense(3)(SplitLayer()(hidden))))
        return keras.Model(x, {"early": early, "last": last, "unscored": unscored})

    def optimizer():
        return keras.optimizers.SGD(0.05, weight_decay=0.5)

    x, y = samples(10)
    targets = {"early": np.zeros_like(y), "last": y, "unscored": y}
    for last in ("mse", parts.root_error):
        loss = {"early": "binary_crossentropy", "last": last}
        assert_same_fit(
            *pair(make, wrap=in_pieces, loss=loss, optimizer=optimizer), x, targets, **PLAIN
        )


@pytest.mark.slow
def check_a_loss_that_reads_a_weight():
    def reading(model):
        return lambda y, predicted: parts.root_error(y, predicted) + model.weights[-1][0] ** 2

    for make, wrap in [(stack, tnt.Model), (cut_twice, in_pieces)]:
        models = pair(make, wrap=wrap)
        for each in models:
            each.compile("sgd", reading(each))
        assert_same_fit(*models, X[:10], Y[:10], **PLAIN)


@pytest.mark.slow
def check_the_hardest_samples_and_a_random_branch_are_refused():
    def hardest(self, x, y, predicted, weights):
        errors = tf.reduce_mean((y - predicted) ** 2, 1)
        return tf.reduce_mean(tf.math.top_k(errors, min(8, len(errors))).values)

    class Branching(keras.Layer):
        def __init__(self):
            super().__init__()
            self.parts = [layers.BatchNormalization(), layers.BatchNormalization()]

        def build(self, shape):
            for part in self.parts:
                part.build(shape)

        def call(self, x, training=False):
            return self.parts[tnt.get_rank() % 2](x, training=training)

    with refused("gradient"):
        pair(stepping(objective=hardest), "eager")[1].train_on_batch(*samples(15))
    with refused("different ways through the step"):
        fit(lambda: stack(Branching()), "eager")


@pytest.mark.slow
def check_a_step_that_updates_every_other_batch():
    def train_step(self, data):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((self(data[0]) - data[1]) ** 2)
        gradients = tape.gradient(loss, self.weights)
        update = lambda: self.optimizer.apply(gradients, self.weights)  # noqa: E731
        tf.cond(self.calls.assign_add(1) % 2 == 0, update, lambda: None)
        return {"own": loss}

    models = pair(stepping(train_step=train_step), optimizer=keras.optimizers.SGD)
    for each in models:
        each.calls = tf.Variable(0, trainable=False)
        each.optimizer.build(each.weights)
    assert_same_fit(*models, X, Y, **PLAIN)


@pytest.mark.slow
def check_an_optimizer_that_draws_noise_keeps_the_ranks_alike():
    class Langevin(keras.optimizers.SGD):
        def update_step(self, gradient, variable, learning_rate):
            super().update_step(
                gradient + tf.random.normal(gradient.shape), variable, learning_rate
            )

    for mode in ("graph", "eager"):
        _, model = pair(stack, mode, optimizer=Langevin)
        model.train_on_batch(X, Y)
        tnt.assert_identical(model.get_weights())

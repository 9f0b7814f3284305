"""tnt.Model with other kinds of model, loss and data, on 3 ranks."""

import contextlib
import copy
import io

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import callbacks, layers
from model_checks import PLAIN, X, Y, batched, remove, shared_folder
from serial import assert_close, assert_same_fit, assert_same_model, dense, pair, samples
from tf_jobs import MODES

import tntcomm as tnt


class Subclassed(keras.Model):
    def __init__(self):
        super().__init__()
        self.hidden, self.last = layers.Dense(4, "tanh"), layers.Dense(2)

    def call(self, x):
        return self.last(self.hidden(x))


def check_an_unbuilt_subclass():
    for mode in MODES:
        serial, model = pair(Subclassed, mode, optimizer=lambda: keras.optimizers.Adam(0.01))
        assert_same_fit(serial, model, X, Y, **PLAIN)
        assert_close([*model.optimizer.variables], [*serial.optimizer.variables])
    serial, model = pair(Subclassed)
    assert_close(model.predict(X, 5, verbose=0), serial.predict(X, verbose=0))


class Rivals(keras.Model):
    """Two optimizers, no `call`, and logs that are renamed or are not metrics."""

    def __init__(self):
        super().__init__()
        self.parts = [layers.Dense(2), layers.Dense(2)]
        self.second_optimizer = keras.optimizers.Adam(0.01, global_clipnorm=0.5)
        self.tracker = keras.metrics.Mean("tracked")

    def train_step(self, data):
        x, y = data
        for part, optimizer in zip(
            self.parts, (self.optimizer, self.second_optimizer), strict=True
        ):
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean((self.parts[0](x) * self.parts[1](x) - y) ** 2)
            optimizer.apply(tape.gradient(loss, part.weights), part.weights)
        self.tracker.update_state(loss)
        return {"renamed": self.tracker.result(), "last": loss}


class TracedRivals(Rivals):
    @tf.function
    def train_step(self, data):
        if tf.size(data[0]) > 0:
            tf.debugging.assert_all_finite(data[0], "AutoGraph still converts this")
        return Rivals.train_step(self, data)


class ByHand(Subclassed):
    def train_step(self, data):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((self(data[0]) - data[1]) ** 2)
        for variable, gradient in zip(self.weights, tape.gradient(loss, self.weights), strict=True):
            self.descend(variable, gradient)
        return {"own_loss": float(loss) if self.run_eagerly else loss}

    def descend(self, variable, gradient):
        variable.assign_sub(0.1 * gradient)


def check_custom_train_steps():
    for kind in (Rivals, TracedRivals, ByHand):
        assert_same_fit(*pair(kind), X, Y, **PLAIN)
    assert_same_fit(*pair(ByHand, "eager"), X, Y, **PLAIN)


def check_steps_that_would_drift_apart_are_refused():
    class Hidden(ByHand):
        def descend(self, variable, gradient):
            variable.value.assign_sub(0.1 * gradient)

    def stateful():
        return keras.Sequential([keras.Input(batch_shape=(3, 1, 5)), layers.GRU(2, stateful=True)])

    assert_same_fit(*pair(Hidden), X, Y, **PLAIN)
    with pytest.raises(ValueError, match="not seen to call a Keras optimizer"):
        pair(Hidden, wrap=lambda model: tnt.Model(model, exact=False))[1].fit(X, Y, verbose=0)
    for make, mode, cause in [
        (Rivals, "eager", "created weights"),
        (stateful, "graph", "is stateful"),
    ]:
        with pytest.raises(ValueError, match=cause):
            pair(make, mode)[1].fit(X, Y, verbose=0)


def check_an_overridden_fit_runs():
    class Doubling(Subclassed):
        def fit(self, x, y, **options):
            return super().fit(2 * x, y, **options)

    assert_same_fit(*pair(Doubling), X, Y, **PLAIN)


def check_nested_inputs_and_outputs_with_sample_weights():
    def make():
        inputs = {"a": keras.Input((5,), name="a"), "b": keras.Input((3,), name="b")}
        hidden = layers.Dense(4, "tanh", kernel_regularizer="l2", activity_regularizer="l1")(
            layers.concatenate(list(inputs.values()))
        )
        return keras.Model(inputs, {n: layers.Dense(2, name=n)(hidden) for n in ("p", "q")})

    a, b, p, q = samples(15, 5, 3, 2, 2)
    losses = {"p": "mse", "q": keras.losses.Huber(reduction="sum")}
    serial, model = pair(make, loss=losses, weighted_metrics=lambda: {"p": ["mae"]})
    x, y, weights = {"a": a, "b": b}, {"p": p, "q": q}, np.arange(15, dtype="f4") / 15
    assert_same_fit(serial, model, x, y, sample_weight=weights, **PLAIN)
    assert_close(*(each.predict(x, 7, verbose=0) for each in (model, serial)))


def check_each_reduction_of_a_loss():
    for reduction in ("sum", "mean_with_sample_weight", None):
        loss = keras.losses.MeanSquaredError(reduction=reduction)
        assert_same_fit(*pair(dense, loss=loss), X, Y, sample_weight=np.abs(X[:, 0]), **PLAIN)


def check_masked_tokens_and_sparse_gradients():
    def make(normalization):
        embedding = layers.Embedding(6, 3, mask_zero=True)
        return keras.Sequential([keras.Input((4,), dtype="int32"), embedding, normalization()])

    random = np.random.default_rng(0)
    tokens = random.integers(1, 6, (12, 4)) * (np.arange(4) < random.integers(1, 5, (12, 1)))
    targets = random.normal(size=(12, 4, 3)).astype("f4")
    options = {"optimizer": lambda: keras.optimizers.Adam(0.01), "metrics": lambda: ["mae"]}
    for mode in MODES:
        serial, _ = pair(lambda: make(layers.BatchNormalization), mode, **options)
        _, model = pair(lambda: make(tnt.keras.layers.SyncBatchNormalization), mode, **options)
        assert_same_fit(serial, model, tokens, targets, **PLAIN)


def check_an_overflow_on_one_rank_skips_the_step_everywhere():
    def optimizer():
        inner = tnt.keras.DistributedOptimizer(keras.optimizers.SGD(0.1))
        return keras.optimizers.LossScaleOptimizer(inner, initial_scale=4.0)

    _, model = pair(dense, optimizer=optimizer)
    started, targets = model.get_weights(), np.where(np.arange(11)[:, None] == 10, np.inf, Y)
    model.fit(X, targets, batch_size=11, verbose=0)
    assert_close(model.get_weights(), started)
    assert float(model.optimizer.dynamic_scale) == 2
    serial, _ = pair(dense, optimizer=lambda: keras.optimizers.SGD(0.1))
    assert_same_fit(serial, model, X, Y, **PLAIN)


def check_plain_batch_normalization_and_dropout():
    def make():
        return keras.Sequential(
            [keras.Input((5,)), layers.BatchNormalization(), layers.Dropout(0.5, seed=1)]
        )

    serial, model = pair(make)
    for each in (serial, model):
        each.fit(X, X, verbose=0, **PLAIN)
    tnt.assert_identical(model.get_weights())
    assert_close(model.layers[0].moving_mean.numpy(), serial.layers[0].moving_mean.numpy())
    assert np.isfinite(model.get_weights()).all()
    masks = tnt.allgather(model.layers[1](np.ones((1, 64)), training=True).numpy())
    assert len(np.unique(masks, axis=0)) == 3


class Reshuffling(keras.utils.PyDataset):
    def __init__(self, seed, **options):
        super().__init__(**options)
        self.random, self.order = np.random.default_rng(seed), np.arange(11)

    def __len__(self):
        return 3

    def __getitem__(self, index):
        rows = self.order[5 * index : 5 * index + 5]
        return X[rows], Y[rows]

    def on_epoch_end(self):
        self.order = self.random.permutation(11)


def check_kinds_of_data():
    serial, model = pair(dense)
    unknown = batched(X, Y).filter(lambda x, y: True)
    assert_same_fit(serial, model, unknown, shuffle=False, validation_data=unknown)
    endless = batched(X, Y).repeat()
    assert_same_fit(serial, model, endless, shuffle=False, steps_per_epoch=2, epochs=3)
    for workers in (1, 2):
        own = {"x": Reshuffling(tnt.get_rank(), workers=workers)}
        assert_same_fit(serial, model, Reshuffling(0, workers=workers), shuffle=False, own=own)
    own = {"batch_size": None, "tnt_micro_batch_size": 2}
    assert_same_fit(serial, model, X, Y, batch_size=6, shuffle=False, own=own)
    shard = slice(tnt.get_rank(), None, 3)
    own = {"x": X[shard], "y": Y[shard], "tnt_distribute_dataset": False}
    own |= {"validation_data": (X[shard], -Y[shard]), "tnt_distribute_validation_dataset": False}
    options = {"batch_size": 6, "shuffle": False, "validation_data": (X, -Y)}
    assert_same_fit(serial, model, X, Y, own=own, **options)
    for method in ("train_on_batch", "test_on_batch"):
        assert_close(*(getattr(each, method)(X[:2], Y[:2]) for each in (model, serial)))
    assert_close(model.predict_on_batch(X), serial.predict_on_batch(X))
    assert_close(*(each.evaluate(X, Y, 4, verbose=0) for each in (model, serial)))


def check_each_sample_is_seen_once_an_epoch_however_arrays_are_shuffled():
    class Counting(keras.Model):
        def __init__(self):
            super().__init__()
            self.seen = [keras.metrics.Sum(f"sample_{index}") for index in range(11)]

        def train_step(self, data):
            for index, metric in enumerate(self.seen):
                metric.update_state(data[:, index])
            return {metric.name: metric.result() for metric in self.seen}

    history = pair(Counting)[1].fit(np.eye(11, dtype="f4"), batch_size=5, epochs=2, verbose=0)
    assert list(history.history.values()) == [[1, 1]] * 11


def check_several_steps_an_execution():
    serial, model = pair(dense, steps_per_execution=2)
    assert_same_fit(serial, model, X, Y, **PLAIN)
    assert_close(*(each.predict(X, 4, verbose=0) for each in (model, serial)))


def check_strings_ragged_and_sparse_tensors():
    class Odd(keras.Model):
        def predict_step(self, x):
            return {
                "text": x["text"] + "!",
                "ragged": x["ragged"] * 2,
                "sum": self.total(x["sparse"]),
            }

        def total(self, sparse):
            return tf.sparse.reduce_sum(sparse, 1)

    x = {
        "text": tf.constant(list("abcde")),
        "ragged": tf.ragged.range([1, 0, 3, 2, 1]),
        "sparse": tf.sparse.from_dense(np.eye(5) * np.arange(5)),
    }
    data = tf.data.Dataset.from_tensor_slices(x).batch(4)
    for given in (data, data if tnt.get_rank() == 1 else None):
        outputs = tnt.Model(Odd()).predict(given, verbose=0)
        assert outputs["text"].tolist() == [b"a!", b"b!", b"c!", b"d!", b"e!"]
        assert outputs["ragged"].to_list() == (x["ragged"] * 2).to_list()
        assert outputs["sum"].tolist() == [0, 1, 2, 3, 4]


def check_where_callbacks_run_and_what_they_see():
    rank, folder, seen = tnt.get_rank(), shared_folder(), {}
    wrapped = tnt.keras.callbacks.Callback

    def noting(name):
        return callbacks.LambdaCallback(on_epoch_end=lambda _, logs: seen.update({name: {**logs}}))

    given = [
        noting("everywhere"),
        wrapped(noting("own"), aggregate_logs=False),
        wrapped(noting("once"), run_on_all_ranks=False),
        callbacks.CSVLogger(folder / f"one-{rank}.csv"),
        wrapped(callbacks.CSVLogger(folder / f"each-{rank}.csv"), run_on_all_ranks=True),
        callbacks.LearningRateScheduler(lambda epoch: 0.0, verbose=1),
    ]
    serial, model = pair(dense)
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        model.fit(X, Y, 11, callbacks=given, verbose=2 * (rank > 0), shuffle=False)
    lines = printed.getvalue()
    assert (lines.count("loss:"), lines.count("Scheduler")) == (rank == 1, rank == 0)
    assert sorted(seen) == ["everywhere", *["once"] * (rank == 0), "own"]
    share = np.array_split(np.arange(11), 3)[rank]
    assert_close(seen["everywhere"]["loss"], serial.evaluate(X, Y, verbose=0))
    assert_close(seen["own"]["loss"], serial.evaluate(X[share], Y[share], verbose=0))
    names = sorted(path.stem for path in folder.iterdir())
    assert names == ["each-0", "each-1", "each-2", "one-0"]
    remove(folder)


def check_what_one_ranks_callback_does_in_mid_epoch_holds_everywhere():
    class Meddling(callbacks.Callback):
        def on_train_batch_end(self, batch, logs):
            self.model.layers[0].bias.assign(np.full(4, logs["loss"]))
            self.model.optimizer.learning_rate = 0.01
            self.model.predict(X, verbose=0)
            self.model.stop_training = batch == 1

    own = {"callbacks": [Meddling()] * (tnt.get_rank() == 2)}
    history = assert_same_fit(*pair(dense), X, Y, callbacks=[Meddling()], own=own, **PLAIN)
    assert len(history["loss"]) == 1


def check_state_that_rank_0_alone_loaded():
    folder = shared_folder()
    for mode in ("graph", "eager"):
        serial, model = pair(dense, mode, optimizer=lambda: keras.optimizers.Adam(0.01))
        serial.fit(X, Y, verbose=0, **PLAIN)
        if tnt.is_master_rank():
            serial.save_weights(folder / "start.weights.h5")
            model.optimizer.build(model.trainable_variables)
            model.load_weights(folder / "start.weights.h5")
        assert_same_fit(serial, model, X, Y, **PLAIN)
    remove(folder)


def check_compiling_again_and_saving_from_every_rank():
    folder = shared_folder()
    serial, model = pair(lambda: dense(tnt.keras.layers.SyncBatchNormalization(trainable=False)))
    assert_same_fit(serial, model, X, Y, **PLAIN)
    for each in (serial, model):
        each.layers[0].trainable = False
        each.compile("sgd", "mae")
    assert_same_fit(serial, model, X, Y, **PLAIN)
    model.save(folder / f"{tnt.get_rank()}.keras", tnt_save_all_devices=True)
    assert_same_model(serial, keras.saving.load_model(folder / f"{2 - tnt.get_rank()}.keras"))
    remove(folder)


def check_sync_batch_normalization_with_the_optimizer_alone():
    x, y = samples(12)
    serial, _ = pair(lambda: dense(layers.BatchNormalization()))
    keras.utils.set_random_seed(0)
    model = dense(tnt.keras.layers.SyncBatchNormalization())
    model.compile(tnt.keras.DistributedOptimizer(keras.optimizers.SGD(0.05, momentum=0.5)), "mse")
    serial.fit(x, y, 6, shuffle=False, verbose=0)
    model.fit(x[tnt.get_rank() :: 3], y[tnt.get_rank() :: 3], 2, shuffle=False, verbose=0)
    assert_same_model(serial, model)


def check_statistics_that_rank_0_alone_adapted():
    serial, model = pair(
        lambda: keras.Sequential([keras.Input((5,)), layers.Normalization(), dense()])
    )
    for each in (serial, model)[: 1 + tnt.is_master_rank()]:
        each.layers[0].adapt(3 * X + 1)
    assert_same_fit(serial, model, X, Y, **PLAIN)


def check_settings_that_differ_between_ranks_are_refused():
    lookup = layers.IntegerLookup(vocabulary=[1, 2 + (tnt.get_rank() == 1)])
    with pytest.raises(
        ValueError, match=r"vocabulary of layer \d \(IntegerLookup\) must be the same"
    ):
        tnt.Model(keras.Sequential([lookup])).predict(np.arange(4), verbose=0)
    _, model = pair(dense, optimizer=lambda: keras.optimizers.SGD(momentum=tnt.get_rank() / 4))
    with pytest.raises(ValueError, match=r"momentum of optimizer 0 .* 0.25 on rank 1"):
        model.fit(X, Y, verbose=0)


def check_ranks_that_were_seeded_alike_draw_different_noise():
    drawn = []

    class Noisy(Subclassed):
        def test_step(self, data):
            noise = [
                tf.random.normal([]),
                keras.random.normal([]),
                self.dropout(tf.range(64.0), training=True),
            ]
            tf.numpy_function(lambda *x: drawn.extend(map(np.sum, x)), noise, [])
            return {"nothing": 0.0}

    keras.utils.set_random_seed(0)
    plain = Noisy()
    plain.dropout = layers.Dropout(0.5)
    plain.compile()
    tnt.Model(plain)
    tnt.Model(plain).evaluate(X, verbose=0)
    assert len(np.unique(tnt.allgather(np.array(drawn[-3:])))) == 9


def check_a_forced_retrace():
    serial, model = pair(dense)
    assert_same_fit(serial, model, X, Y, **PLAIN)
    for each in (serial, model):
        each.optimizer.clipvalue = 1e-3
        each.make_train_function(force=True)
    assert_same_fit(serial, model, X, Y, **PLAIN)


def check_what_cannot_be_joined_or_copied_points_to_the_local_model():
    model = tnt.Model(keras.Sequential([layers.Lambda(lambda x: tf.concat([x, x], 0))]))
    with pytest.raises(ValueError, match=r"use model\.local\.predict"):
        model.predict(X, verbose=0)
    with pytest.raises(TypeError, match="its `local` model can"):
        copy.copy(model)

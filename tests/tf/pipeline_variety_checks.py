"""Cut models with other layers, losses, optimizers, data and callbacks, on 4 ranks."""

import functools

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import callbacks, layers, optimizers
from model_checks import remove, shared_folder
from pipeline_checks import PLAIN, X, Y, chain, clipping_adam, cut, first
from serial import assert_close, assert_same_fit, assert_same_model, pair, samples

import tntcomm as tnt
from tntcomm.keras.layers import SplitLayer


def check_other_counts_of_ranks_partitions_and_micro_batches():
    for ranks, partitions, micro_batches in [(1, 3, 2), (2, 2, 1), (2, 2, 8), (4, 4, 3)]:
        if first(ranks):
            models = pair(functools.partial(chain, partitions), wrap=cut(micro_batches, ranks))
            assert_same_fit(*models, X, Y, group=first(ranks), **PLAIN)


def check_eager_steps_of_a_model_without_an_input():
    def make():
        return keras.Sequential([layers.Dense(4, "tanh"), SplitLayer(), layers.Dense(2)])

    serial, model = pair(make, "eager", wrap=cut())
    assert_close(*(each.evaluate(X, Y, 4, verbose=0) for each in (model, serial)))
    assert_same_fit(serial, model, X, Y, **PLAIN)
    assert_close(*(each.train_on_batch(X, Y) for each in (model, serial)))
    assert_same_model(serial, model)


def check_masks_cross_the_cut_and_weigh_the_loss():
    def make():
        tokens = keras.Input((None,), dtype="int32")
        x = layers.Dense(3, "tanh")(layers.Embedding(6, 3, mask_zero=True)(tokens))
        x = layers.SimpleRNN(3, return_sequences=True)(SplitLayer()(x))
        return keras.Model(tokens, layers.Dense(3)(x))

    random = np.random.default_rng(0)
    tokens = random.integers(1, 6, (14, 4)) * (np.arange(4) < random.integers(1, 5, (14, 1)))
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True, ignore_class=0)
    models = pair(make, wrap=cut(), loss=loss, optimizer=clipping_adam, metrics=lambda: ["acc"])
    assert_same_fit(*models, tokens, random.integers(0, 3, (14, 4)), **PLAIN)


def check_a_summed_loss_with_sample_weights():
    models = pair(chain, wrap=cut(), loss=keras.losses.MeanSquaredError(reduction="sum"))
    assert_same_fit(*models, X, Y, sample_weight=np.abs(X[:, 0]), **PLAIN)


def check_a_frozen_partition_with_averaging_and_accumulation():
    def optimizer():
        options = {"use_ema": True, "ema_momentum": 0.5, "gradient_accumulation_steps": 2}
        return optimizers.AdamW(0.01, global_clipnorm=0.3, **options)

    for make in (lambda: chain(trainable=False), chain):
        assert_same_fit(*pair(make, wrap=cut(), optimizer=optimizer), X[:14], Y[:14], **PLAIN)


def check_each_of_keras_optimizers():
    for name in ("Adadelta", "Adafactor", "Adagrad", "Ftrl", "Lamb", "Lion", "Nadam", "RMSprop"):
        if first(2):
            make = functools.partial(getattr(optimizers, name), 0.05)
            models = pair(chain, wrap=cut(1, ranks=2), optimizer=make)
            assert_same_fit(*models, X, Y, group=first(2), shuffle=False)


def check_an_overflow_in_one_partition_skips_the_step_in_all():
    class Overflowing(layers.Layer):
        def call(self, x):
            return tf.custom_gradient(lambda y: (tf.identity(y), lambda up: up * np.inf))(x)

    def make():
        parts = [layers.Dense(4), Overflowing(), SplitLayer(), layers.Dense(2)]
        return keras.Sequential([keras.Input((5,)), *parts])

    def scaling():
        return optimizers.LossScaleOptimizer(clipping_adam(), initial_scale=4.0)

    _, model = pair(make, wrap=cut(), optimizer=scaling)
    started = model.get_weights()
    model.fit(X, Y, verbose=0)
    assert_close(model.get_weights(), started)
    assert float(model.optimizer.dynamic_scale) == 2
    assert_same_fit(*pair(chain, wrap=cut(), optimizer=scaling), X[:14], Y[:14], **PLAIN)


def check_shards_and_data_on_one_rank():
    serial, model = pair(chain, wrap=cut())
    shard = slice(tnt.get_rank(), None, 4)
    own = {"x": X[:13][shard], "y": Y[:13][shard], "tnt_distribute_dataset": False}
    assert_same_fit(serial, model, X[:13], Y[:13], batch_size=4, shuffle=False, own=own)
    own = {"x": X, "y": Y} if tnt.get_rank() == 3 else {"x": None}
    assert_same_fit(serial, model, X, Y, own=own, **PLAIN)
    shard = np.split(X, [7, 7, 9])[tnt.get_rank()]
    outputs = model.predict(shard, 8, tnt_distribute_dataset=False, verbose=0)
    assert_close(outputs, serial.predict(X, verbose=0))


def check_callbacks_that_use_the_whole_model_on_one_rank():
    def given(seen):
        class Peeking(callbacks.Callback):
            def on_epoch_end(self, epoch, logs):
                seen.append(self.model.predict(X, verbose=0))
                self.model.layers[0].bias.assign(np.full(4, 0.1 * epoch))

        stopping = callbacks.EarlyStopping(patience=2, restore_best_weights=True)
        return [Peeking(), callbacks.ReduceLROnPlateau(patience=1), stopping]

    seen, expected = [], []
    own = {"callbacks": given(seen) * (tnt.get_rank() == 3)}
    options = {"validation_data": (X, -Y), "epochs": 30, "callbacks": given(expected)} | PLAIN
    history = assert_same_fit(*pair(chain, wrap=cut()), X, Y, own=own, **options)
    assert len(history["loss"]) < 30
    assert_close(seen, expected * (tnt.get_rank() == 3))


def check_saving_and_resuming():
    folder = shared_folder()
    serial, model = pair(chain, wrap=cut(), optimizer=clipping_adam)
    assert_same_fit(serial, model, X[:14], Y[:14], **PLAIN)
    with pytest.raises(RuntimeError, match="call the tntcomm model's save"):
        model.local.save(folder / f"alone-{tnt.get_rank()}.keras")
    model.save(folder / "model.keras")
    model.save_weights(folder / "model.weights.h5")
    loaded = cut()(keras.saving.load_model(folder / "model.keras"))
    _, restored = pair(chain, wrap=cut(), optimizer=clipping_adam)
    if tnt.is_master_rank():
        restored.optimizer.build(restored.trainable_variables)
        restored.load_weights(folder / "model.weights.h5")
    for each in (serial, model, loaded, restored):
        each.fit(X[:14], Y[:14], verbose=0, **PLAIN)
        assert_same_model(serial, each)
    remove(folder)


def check_a_backup_resumes_after_a_callback_raised():
    def fail(epoch, logs):
        if epoch == 1 and tnt.get_rank() == 1:
            raise OSError("the disk is full")

    folder = shared_folder()
    serial, model = pair(chain, wrap=cut(), optimizer=clipping_adam)
    given = [
        callbacks.LambdaCallback(on_epoch_begin=fail),
        callbacks.BackupAndRestore(folder / "b"),
    ]
    with pytest.raises(OSError, match="the disk is full"):
        model.fit(X[:14], Y[:14], epochs=3, callbacks=given, verbose=0, **PLAIN)
    tnt.assert_identical(model.get_weights())
    _, model = pair(chain, wrap=cut(), optimizer=clipping_adam)
    history = model.fit(X[:14], Y[:14], epochs=3, callbacks=given[1:], verbose=0, **PLAIN)
    serial.fit(X[:14], Y[:14], epochs=3, verbose=0, **PLAIN)
    assert history.epoch == [1, 2]
    assert_same_model(serial, model)
    remove(folder)


def check_a_failed_step_raises_everywhere_and_training_goes_on():
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    x, labels = samples(8)[0], np.arange(8) % 2
    for wrap in (cut(), functools.partial(tnt.Model, parallel_strategy=tnt.ParallelStrategy.DATA)):
        serial, model = pair(chain, wrap=wrap, loss=loss)
        with pytest.raises(tf.errors.InvalidArgumentError, match="label value of 7"):
            model.train_on_batch(x, np.array([*labels[:-1], 7]))
        assert_same_fit(serial, model, x, labels, shuffle=False)


def check_an_interrupted_fit_loses_nothing():
    def interrupt(epoch, logs):
        raise KeyboardInterrupt

    serial, model = pair(chain, wrap=cut())
    serial.fit(X, Y, verbose=0, **PLAIN)
    with pytest.raises(KeyboardInterrupt):
        model.fit(X, Y, verbose=0, callbacks=[callbacks.LambdaCallback(None, interrupt)], **PLAIN)
    with pytest.raises(RuntimeError, match="before the weights were gathered"):
        model.get_weights()
    for each in (serial, model)[: 1 + tnt.is_master_rank()]:
        each.layers[-1].bias.assign([1, 2])
    model.fit(X, Y, epochs=0, verbose=0)
    assert_same_fit(serial, model, X, Y, **PLAIN)


def check_masks_that_the_graph_does_not_foretell():
    def attention(x):
        return layers.MultiHeadAttention(1, 4)(x, x)

    def nested(x):
        return keras.Sequential([layers.Dense(4, "tanh")])(x)

    random = np.random.default_rng(0)
    tokens = random.integers(1, 6, (8, 4)) * (np.arange(4) < random.integers(1, 5, (8, 1)))
    targets = random.normal(size=(8, 4, 2)).astype("f4")
    for wire in (
        lambda x: layers.add([SplitLayer()(x), attention(SplitLayer()(x))]),
        lambda x: SplitLayer()(layers.add([x, attention(layers.Dropout(0.0)(x))])),
        lambda x: nested(SplitLayer()(nested(x))),
    ):

        def make(wire=wire):
            inputs = keras.Input((4,), batch_size=4, dtype="int32")
            embedded = layers.Embedding(6, 4, mask_zero=True)(inputs)
            return keras.Model(inputs, layers.Dense(2)(wire(embedded)))

        if first(2):
            options = {"batch_size": 4, "shuffle": False, "validation_data": (tokens, -targets)}
            models = pair(make, wrap=cut(ranks=2))
            assert_same_fit(*models, tokens, targets, group=first(2), **options)

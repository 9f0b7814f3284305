"""tnt.Model's commonest uses, on 3 ranks. Batches of 5 do not divide, and the last has 1 row."""

import logging.handlers
import shutil
import tempfile
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import callbacks
from serial import assert_close, assert_same_fit, assert_same_model, dense, pair, samples

import tntcomm as tnt

X, Y = samples(11)
PLAIN = {"batch_size": 5, "shuffle": False}


def shared_folder():
    return Path(tnt.broadcast(tempfile.mkdtemp() if tnt.is_master_rank() else None))


def remove(folder):
    tnt.barrier()
    if tnt.is_master_rank():
        shutil.rmtree(folder)


def batched(x, y, size=5):
    return tf.data.Dataset.from_tensor_slices((x, y)).batch(size)


def check_xla():
    assert_same_fit(*pair(dense, "xla"), X, Y, **PLAIN)


@pytest.mark.exhaustive
def check_merged_metrics_with_class_weights():
    def metrics():
        return [keras.metrics.AUC(name="auc"), keras.metrics.F1Score(threshold=0.5), "accuracy"]

    def make():
        return keras.Sequential([dense(outputs=1), keras.layers.Activation("sigmoid")])

    x, y = samples(30, 5, 1)
    serial, model = pair(make, loss="binary_crossentropy", metrics=metrics)
    options = {"class_weight": {0: 0.5, 1: 3}, "validation_split": 0.3} | PLAIN
    assert_same_fit(serial, model, x, (y > 0).astype("f4"), **options)


def check_sync_batch_normalization():
    serial, _ = pair(lambda: dense(keras.layers.BatchNormalization()))
    _, model = pair(lambda: dense(tnt.keras.layers.SyncBatchNormalization()))
    x, y = samples(16)
    assert_same_fit(serial, model, x, y, batch_size=7, shuffle=False)
    if tnt.is_master_rank():
        model.local(x, training=True)  # would wait for the others if it communicated


def check_uneven_shards():
    """Rank 0 has three batches, rank 1 two, and rank 2 none."""
    rows = [[[0, 1], [4, 5, 6], [9, 10]], [[2, 3], [7, 8]], []]
    own = ((X[batch], Y[batch]) for batch in rows[tnt.get_rank()])
    whole = ((X[start:stop], Y[start:stop]) for start, stop in ((0, 4), (4, 9), (9, 11)))
    serial, model = pair(dense)
    own_options = {"x": own, "tnt_distribute_dataset": False}
    assert_same_fit(serial, model, whole, epochs=1, shuffle=False, own=own_options)
    shard = np.split(X, [7, 10])[tnt.get_rank()]
    outputs = model.predict(shard, batch_size=6, tnt_distribute_dataset=False, verbose=0)
    assert_close(outputs, serial.predict(X, verbose=0))


def check_ranks_that_shuffle_differently_follow_rank_0():
    def shuffled(seed):
        keras.utils.set_random_seed(0)
        return tf.data.Dataset.from_tensor_slices((X, Y)).shuffle(11, seed).batch(5)

    serial, model = pair(dense)
    handler = logging.handlers.BufferingHandler(10)
    logging.getLogger("tntcomm").addHandler(handler)
    own = {"x": shuffled(1 + (tnt.get_rank() == 2))}
    assert_same_fit(serial, model, shuffled(1), shuffle=False, own=own)
    logging.getLogger("tntcomm").removeHandler(handler)
    warned = ["batches of rank 2 differ" in record.getMessage() for record in handler.buffer]
    assert warned == [True] * tnt.is_master_rank()


@pytest.mark.slow
def check_validation_a_logger_and_early_stopping_on_rank_0_alone():
    folder = shared_folder()

    def options(name):
        stopping = callbacks.EarlyStopping(patience=2, restore_best_weights=True)
        slowing = callbacks.ReduceLROnPlateau(patience=1)
        logger = callbacks.CSVLogger(folder / f"{name}.csv")
        return {"validation_data": (X, -Y), "callbacks": [slowing, stopping, logger]}

    own = options("ours") if tnt.is_master_rank() else {"validation_data": None, "callbacks": None}
    serial, model = pair(dense)
    history = assert_same_fit(
        serial, model, X, Y, epochs=30, own=own, **options(tnt.get_rank()), **PLAIN
    )
    assert 3 <= len(history["val_loss"]) < 30
    assert history["learning_rate"][-1] < history["learning_rate"][0]
    assert len((folder / "ours.csv").read_text().splitlines()) == len(history["loss"]) + 1
    remove(folder)


@pytest.mark.slow
def check_saving_and_resuming_on_fewer_ranks():
    folder = shared_folder()
    serial, model = pair(dense, optimizer=lambda: keras.optimizers.Adam(0.01))
    serial.fit(X, Y, epochs=2, verbose=0, **PLAIN)
    model.fit(X, Y, verbose=0, **PLAIN)
    model.save(folder / "model.keras")
    assert [path.name for path in folder.iterdir()] == ["model.keras"]
    if tnt.get_rank() < 2:
        with tnt.Group([0, 1]) as group:
            resumed = tnt.Model(keras.saving.load_model(folder / "model.keras"), group=group)
            resumed.fit(X, Y, verbose=0, **PLAIN)
            assert_same_model(serial, resumed, group)
    remove(folder)


def check_a_failed_write_raises_everywhere_and_keeps_the_old_file():
    class Failing(keras.layers.Dense):
        fails = False

        def save_own_variables(self, store):
            super().save_own_variables(store)
            if self.fails:
                raise OSError("the disk is full")

    folder = shared_folder()
    _, model = pair(lambda: dense(Failing(3)))
    path = folder / "model.weights.h5"
    model.save_weights(path)
    old, Failing.fails = path.read_bytes(), True
    with pytest.raises(OSError, match="the disk is full"):
        model.save_weights(path)
    checkpoint = callbacks.ModelCheckpoint(path, save_weights_only=True)
    with pytest.raises(OSError, match="the disk is full"):
        model.fit(X, Y, callbacks=[checkpoint], verbose=0)
    with pytest.raises(FileExistsError):
        model.save_weights(path, overwrite=False)
    assert (list(folder.iterdir()), path.read_bytes()) == ([path], old)
    remove(folder)


def check_bad_arguments_raise_on_every_rank():
    rank = tnt.get_rank()
    _, model = pair(dense)
    unbatched = tf.data.Dataset.from_tensor_slices((X, Y[:, 0]))
    for arguments, options, cause in [
        ((X, Y), {"epochs": 1 + (rank == 2)}, "epochs must be .* 1 on ranks 0-1 and 2 on rank 2"),
        ((X, Y[: 11 - (rank == 1)]), {}, "cardinality"),
        ((X, Y), {"tnt_distribute_dataset": rank == 0}, "sharded"),
        ((X, Y), {"tnt_micro_batch_size": 2, "batch_size": 5}, "batch of 6"),
        ((X, Y), {"tnt_distribute_dataset": False, "batch_size": 2}, "shards unread"),
        ((batched(X, Y, 9),), {"tnt_micro_batch_size": 2}, r"\[3, 3, 3\] samples"),
        ((unbatched,), {}, "batch the dataset"),
        ((), {}, "no rank was given any data"),
    ]:
        with pytest.raises(ValueError, match=cause):
            model.fit(*arguments, shuffle=False, verbose=0, **options)
    with pytest.raises(TypeError, match="plain Keras callback"):
        model.fit(X, Y, callbacks=[print] * (rank == 1))
    with pytest.raises(TypeError, match="Keras 3 model"):
        tnt.Model(dense() if rank else None)
    with pytest.raises(ValueError, match="call compile"):
        tnt.Model(dense()).evaluate(X, Y)
    assert tnt.allreduce(1) == 3


def check_a_tensorflow_checkpoint_is_that_of_the_plain_model():
    serial, model = pair(dense, "eager")
    for each in (serial, model):
        each.train_on_batch(X, Y)
    with tempfile.TemporaryDirectory() as folder:
        ours = tf.train.Checkpoint(model=model).save(f"{folder}/ours")
        plain = tf.train.Checkpoint(model=serial).save(f"{folder}/plain")
        as_root = tf.train.Checkpoint(model).save(f"{folder}/root")
        assert tf.train.list_variables(ours) == tf.train.list_variables(plain)
        unbuilt = keras.Sequential([keras.layers.Dense(4, "tanh"), keras.layers.Dense(2)])
        restored, late, root, local = (
            tnt.Model(dense()),
            tnt.Model(unbuilt),
            pair(dense)[1],
            dense(),
        )
        tf.train.Checkpoint(model=restored).restore(plain).expect_partial()
        tf.train.Checkpoint(model=late).restore(ours).expect_partial()
        late.build((None, 5))
        tf.train.Checkpoint(root).restore(as_root).expect_partial()
        tf.train.Checkpoint(model=local).restore(ours).expect_partial()
    for each in (restored, late, root, local):
        assert_same_model(serial, each)

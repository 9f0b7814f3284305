"""Tarantella's Keras and dataset names, on 3 ranks."""

import copy
import logging
import re
import tempfile
from pathlib import Path
from unittest import mock

import keras
import numpy as np
import pytest
import serial
import tensorflow as tf

import tntcomm.compat.tarantella as tnt
from tntcomm._bootstrap import shutdown
from tntcomm.compat.tarantella import _comparing

RANK = tnt.get_rank()


def before_each_check():
    tnt.init()  # as the import does for a program


def check_sequential_fits_as_one_process():
    def wrap(plain):
        model = tnt.Sequential(name="digits")
        for layer in (keras.Input((5,)), *plain.layers):
            model.add(layer)
        return model

    plain, model = serial.pair(serial.dense, wrap=wrap)
    own = {"batch_size": None, "tnt_micro_batch_size": 2, "tnt_validation_micro_batch_size": 2}
    options = {"batch_size": 6, "shuffle": False, "validation_split": 0.2}
    serial.assert_same_fit(plain, model, *serial.samples(14), own=own, **options)
    assert isinstance(model, tnt.Model)


def check_pipeline_stages_are_micro_batches():
    cut = serial.dense(
        tnt.keras.layers.SplitLayer(), keras.layers.Dense(3), tnt.keras.layers.SplitLayer()
    )
    model = tnt.Model(cut, tnt.ParallelStrategy.PIPELINING, num_pipeline_stages=4)
    assert model._replica._micro_batches == 4
    with pytest.raises(ValueError, match="give one"):
        tnt.Model(cut, num_pipeline_stages=4, micro_batches=2)


def check_models():
    inputs = keras.Input((5,))
    functional = tnt.Model(keras.Model(inputs, keras.layers.Dense(2)(inputs)))
    model = tnt.Model(serial.dense())
    with tempfile.TemporaryDirectory() as own:
        path = Path(tnt.broadcast(own), "model.keras")
        tnt.models.save_model(model, path)
        serial.assert_same_model(model, tnt.models.load_model(path, compile=False))
        tnt.models.save_model(model, Path(own, "own.keras"), tnt_save_all_devices=True)
        assert Path(own, "own.keras").exists()
        with pytest.raises(ValueError, match="File not found"):
            tnt.models.load_model(Path(own, "model.keras"))
    for original in (model, functional):
        for made in (
            tnt.models.clone_model(original),
            tnt.models.model_from_json(original.to_json()),
            tnt.models.model_from_config(original.get_config()),
            (tnt.Sequential if original is model else tnt.Model).from_config(original.get_config()),
            tnt.models.model_from_config(keras.saving.serialize_keras_object(original.local)),
        ):
            assert made.predict_on_batch(np.ones((3, 5))).shape == (3, 2)
            assert (type(made), made.count_params()) == (tnt.Model, original.count_params())
            tnt.assert_identical(made.get_weights())
    with pytest.raises(TypeError, match=r"must be a tnt\.Model"):
        tnt.models.save_model(model.local, "unwritten.keras")


def check_optimizer():
    model = tnt.Model(serial.dense())
    assert model.dist_optimizer is None
    model.compile(keras.optimizers.SGD(1.0), "mse")
    wrapped = tnt.optimizers.Optimizer(keras.optimizers.SGD(1.0))
    for optimizer in (copy.deepcopy(wrapped), wrapped, model.dist_optimizer):
        weight = keras.Variable(0.0)
        optimizer.apply([tf.constant(1.0 * RANK)], [weight])
        assert float(weight) == -1


def check_one_rank_may_read_the_optimizer():
    plain, model = serial.pair(serial.dense, "eager", wrap=tnt.Model)
    if RANK == 0:
        assert model.dist_optimizer is model.optimizer
    serial.assert_same_fit(plain, model, *serial.samples(4), epochs=1, shuffle=False)


def check_other_names():
    model = tnt.Model(serial.dense())
    assert (model.model, model.rank, model.group.size) == (model.local, RANK, 3)
    assert (tnt.keras.models, tnt.keras.model.Model) == (tnt.models, tnt.Model)
    assert tnt.callbacks.Callback is tnt.keras.callbacks.Callback
    assert tnt.Optimizer is tnt.optimizers.Optimizer
    with tnt.Group([2, 0, 1]) as group:
        assert group.to_group_rank(RANK) == group.rank
        with pytest.raises(ValueError, match="rank 3 is not among"):
            group.to_group_rank(3)
    lacking = [(tnt, "global_tnt_config"), (tnt.keras, "losses"), (tnt.models, "model_from_yaml")]
    for module, name in lacking:
        with pytest.raises(NotImplementedError, match=f"does not provide {name}; "):
            getattr(module, name)


def parts(dataset, seed=42, **options):
    own = tnt.data.Dataset(dataset, 3, RANK, seed).distribute_dataset_across_ranks(**options)
    return [[tf.nest.flatten(batch)[0].numpy().tolist() for batch in own] for _ in range(2)]


def check_datasets_are_cut():
    numbers = tf.data.Dataset.range(7)
    expected = [[2 * RANK, 2 * RANK + 1], [6] * (RANK == 0)]
    assert parts(numbers.batch(6).map(lambda x: (x, {"y": x})).prefetch(1))[0] == expected
    assert parts(numbers.batch(4).unbatch(), user_micro_batch_size=2)[0] == expected
    assert parts(numbers.padded_batch(6), user_micro_batch_size=2)[0] == expected
    assert parts(numbers.batch(6), is_training=False)[0] == list(filter(None, expected))
    for batched in (
        numbers.batch(2).rebatch(6),
        numbers.take(1).flat_map(lambda _: numbers.batch(6)),
    ):
        assert parts(batched, user_micro_batch_size=2)[0] == parts(batched)[0] == expected
    with pytest.raises(ValueError, match="not batched"):
        parts(numbers)
    with pytest.raises(ValueError, match="make a batch of 9, but the dataset's have 6"):
        parts(numbers.batch(6), user_micro_batch_size=3)


def check_unseeded_shuffles_agree():
    tf.random.set_seed(None)
    generated = tf.data.Dataset.from_generator(lambda: range(30), tf.int64, [])
    for source in (tf.data.Dataset.range(30), generated):
        dataset = source.shuffle(30).map(lambda x: x + 1).batch(6)
        epochs = [np.ravel(tnt.allgather(np.array(epoch), 1)).tolist() for epoch in parts(dataset)]
        assert [sorted(epoch) for epoch in epochs] == [list(range(1, 31))] * 2
        assert len({*map(tuple, epochs), tuple(range(1, 31))}) == 3
        assert parts(dataset) == parts(dataset) != parts(dataset, seed=7)


def check_hidden_randomness_is_seeded_or_refused():
    tf.random.set_seed(None)
    halves = [tf.data.Dataset.range(15), tf.data.Dataset.range(15, 30)]
    with tempfile.TemporaryDirectory() as folder:
        for number in range(30):
            Path(folder, str(number)).write_text(str(number))
        lines = tf.data.TextLineDataset(tf.data.Dataset.list_files(f"{folder}/*"))
        for dataset in (
            lines.map(tf.strings.to_number),
            tf.data.Dataset.sample_from_datasets(halves),
        ):
            assert sorted(tnt.allgather(np.ravel(parts(dataset.batch(6))[0]))) == list(range(30))
    with pytest.raises(ValueError, match="inside one of the dataset's functions has no seed"):
        parts(halves[0].flat_map(lambda _: tf.data.Dataset.range(4).shuffle(4)).batch(6))


def cut(order, size=3, rank=RANK):
    whole = tf.data.Dataset.from_tensor_slices(np.array(order)).batch(6)
    return tnt.data.Dataset(whole, size, rank).distribute_dataset_across_ranks()


def check_ranks_whose_batches_differ_are_refused():
    own = np.random.default_rng(RANK).permutation(60)
    for first, order in [(0, own), (2, [*range(12), *own])]:
        message = ""
        try:
            with mock.patch.object(_comparing, "_FIRST_BATCH_SECONDS", 60):  # for a busy machine
                list(cut(order))
        except tf.errors.OpError as error:
            message = error.message
        pattern = f"batch {first} of pass 0 .* differs .* same seeds"
        has_raised = tnt.allgather(bool(re.search(pattern, message)))
        # After the first batch, a rank that is ahead may finish before it hears of the difference.
        assert has_raised.any() if first else has_raised.all()
    assert len(list(cut(own, 4))) == len(list(cut(own, 3, (RANK + 1) % 3))) == 10


def check_leaving_after_unequal_reads_is_quiet():
    batches = iter(cut(range(60)).repeat().prefetch(50))
    with mock.patch.object(logging.getLogger("tntcomm"), "handle") as log:
        for _ in range(1 + 400 * RANK):
            next(batches)
        tnt.finalize()
        shutdown.linger()
    assert len([next(batches) for _ in range(100)]) == 100
    log.assert_not_called()


def check_ranks_may_read_unequal_numbers_of_batches():
    numbers = tf.data.Dataset.range(60).shuffle(60).batch(6)
    data = tnt.data.Dataset(numbers, 3, RANK)
    own = data.distribute_dataset_across_ranks()
    assert own.cardinality() == 10
    with mock.patch.object(_comparing, "_FIRST_BATCH_SECONDS", 0.05):
        if RANK == 0:
            next(iter(own))
            next(iter(data.distribute_dataset_across_ranks()))
        tnt.barrier()
        for _ in range(3):
            assert len(list(own.repeat().prefetch(1 + 7 * RANK).take(5 + 200 * RANK))) > 4
            assert len(list(tf.data.Dataset.zip(own, own.skip(RANK)))) == 10 - RANK
            tnt.barrier()
    batches = iter(own)
    next(batches)
    with tempfile.TemporaryDirectory() as folder:
        tf.train.Checkpoint(batches=batches).save(f"{folder}/saved")

"""tntcomm.compat.horovod.tensorflow, on 3 ranks. Figures are those that Horovod 0.28.1 gives."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_allclose, assert_array_equal
from tf_jobs import MODES, compiled

import tntcomm.compat.horovod.tensorflow as hvd

before_each_check = hvd.init
RANK = hvd.rank()


def listed(value):
    return tf.nest.map_structure(lambda x: x.numpy().tolist(), value)


def check_queries():
    assert (hvd.size(), hvd.local_size(), hvd.local_rank()) == (3, 3, RANK)
    assert (hvd.cross_size(), hvd.cross_rank(), hvd.is_homogeneous()) == (1, 0, True)
    assert all([hvd.is_initialized(), hvd.mpi_built(), hvd.mpi_enabled()])
    assert hvd.mpi_threads_supported()
    absent = [
        "gloo_enabled",
        *(f"{x}_built" for x in ("gloo", "nccl", "ddl", "ccl", "cuda", "rocm")),
    ]
    assert not any(getattr(hvd, name)() for name in absent)
    ops = tf.function(
        lambda: [hvd.rank_op(), hvd.size_op(), hvd.local_rank_op(), hvd.local_size_op()]
    )
    assert listed(ops()) == [RANK, 3, RANK, 3]
    assert {op.dtype for op in ops()} == {tf.int32}


def check_reductions():
    def reduce(x):
        ops = (hvd.Average, hvd.Sum, hvd.Min, hvd.Max, hvd.Product)
        return [
            hvd.allreduce(x),
            hvd.allreduce(x, average=False, name="total"),
            hvd.allreduce(x, op=hvd.Min, prescale_factor=2, postscale_factor=0.25),
            *(hvd.allreduce(x, op=op) for op in ops),
            *hvd.grouped_allreduce([x, 2 * x], name="both"),
        ]

    for mode in MODES:
        assert listed(compiled(reduce, mode)(tf.constant(2.0 + RANK))) == [
            3,
            9,
            1,
            3,
            9,
            2,
            4,
            24,
            3,
            6,
        ]
    narrowed = hvd.allreduce(tf.constant(1.0001), compression=hvd.Compression.fp16)
    assert (narrowed.dtype, float(narrowed)) == (tf.float32, 1)
    assert hvd.allreduce(1.0).dtype == tf.float32


def check_integers_keep_their_dtype():
    own = tf.constant([2, -2, 2**30]) + tf.constant([2, -2, 0]) * (RANK == 2)
    for mode in MODES[:2]:
        mean, other = compiled(hvd.grouped_allreduce, mode)([own, tf.constant(RANK / 2)])
        assert (mean.dtype, listed(mean), float(other)) == (tf.int32, [2, -2, 2**30], 0.5)
    scaled = hvd.allreduce([3, -3, 10], op=hvd.Sum, prescale_factor=0.5, postscale_factor=0.9)
    assert listed(scaled) == [2, -2, 13]
    share = hvd.reducescatter(tf.constant([2, -2, 4, -4, 6, 10, 14]) * (RANK == 0))
    assert (share.dtype, listed(share)) == (tf.int32, [[0, 0, 1], [-1, 2], [3, 4]][RANK])


def check_indexed_slices_are_gathered():
    own = tf.IndexedSlices(tf.fill([RANK, 1], 3.0), tf.range(RANK), tf.constant([5, 1]))
    for mode in MODES[:2]:
        slices, dense = compiled(lambda: hvd.grouped_allreduce([own, 1.0 * RANK]), mode)()
        assert listed([slices.indices, slices.values, dense]) == [[0, 0, 1], [[1]] * 3, 1]
    assert listed(hvd.allreduce(own, op=hvd.Sum).values) == [[3]] * 3
    assert listed(hvd.allreduce(own, prescale_factor=2).values) == [[2]] * 3  # Horovod raises
    with pytest.raises(NotImplementedError, match="make them dense"):
        hvd.allreduce(own, op=hvd.Max)


def check_moving_data():
    def move(rows):
        return [
            hvd.allgather(rows[:RANK], name="rows"),
            hvd.grouped_allgather([rows[:1], rows[1:2]]),
            hvd.broadcast(rows, 2, "root's"),
            hvd.alltoall(rows, name="even"),
            hvd.alltoall(rows, splits=[2, 0, 1]),
        ]

    for mode in MODES[:2]:
        results = compiled(move, mode)(tf.range(3) + 10 * RANK)
        assert results[-1][1].dtype == tf.int32
        assert listed(results) == [
            [10, 20, 21],
            [[0, 10, 20], [1, 11, 21]],
            [20, 21, 22],
            [RANK, 10 + RANK, 20 + RANK],
            [([0, 1, 10, 11, 20, 21], [2] * 3), ([], [0] * 3), ([2, 12, 22], [1] * 3)][RANK],
        ]
    assert hvd.broadcast_object({"from": RANK}, 1, name="settings") == {"from": 1}
    assert hvd.allgather_object({RANK}) == [{0}, {1}, {2}]


def check_reducescatter():
    own = tf.range(4.0) * (RANK + 1) + 1e-4
    assert_allclose(hvd.reducescatter(own), [[0, 2], [4], [6]][RANK], atol=2e-4)
    first, second = hvd.grouped_reducescatter(
        [own + 1, own + 2], compression=hvd.Compression.fp16, op=hvd.Sum, postscale_factor=2
    )
    assert first.dtype == tf.float32
    assert listed([first, second - 6]) == [[[6, 18], [30], [42]][RANK]] * 2


def check_gradients():
    x = tf.Variable(tf.ones(3) * (RANK + 1))
    cases = [
        (hvd.allreduce, [2, 2, 2]),
        (lambda x: hvd.allreduce(x, op=hvd.Sum, name="sum"), [6, 6, 6]),
        (hvd.allgather, [2, 2, 2]),
        (lambda x: hvd.broadcast(x, 0), [2 * (RANK == 0)] * 3),
        (hvd.reducescatter, [1, 2, 3]),
        (lambda x: hvd.reducescatter(x, op=hvd.Sum, prescale_factor=2), [6, 12, 18]),
        (hvd.alltoall, [1, 2, 3]),
    ]

    def gradients():
        with tf.GradientTape(persistent=True) as tape:
            losses = [tf.reduce_sum(collective(x)) * (RANK + 1) for collective, _ in cases]
        return [tape.gradient(loss, x) for loss in losses]

    for mode in MODES[:2]:
        results = list(map(tf.convert_to_tensor, compiled(gradients, mode)()))
        assert_allclose(results, [expected for _, expected in cases], rtol=1e-6)


def check_broadcasting_variables():
    for mode in MODES[:2]:
        first, second = tf.Variable(1.0 * RANK), tf.Variable([RANK])
        compiled(lambda x=first: hvd.broadcast_variables([x], root_rank=1), mode)()
        returned = compiled(lambda x=second: hvd.broadcast_([x], 2, "counts"), mode)()
        assert listed([first, second, returned]) == [1, [2], [[2]]]


def check_mismatches_and_crossed_names():
    own = "ab"[RANK == 1]
    calls = [
        lambda: hvd.allreduce(tf.ones(2 + RANK)),
        lambda: hvd.allreduce(1.0, name=own),
        lambda: hvd.allgather([1.0], name=own),
        lambda: hvd.broadcast(1.0, 0, name=own),
        lambda: hvd.alltoall(tf.ones(3), name=own),
        lambda: hvd.reducescatter(tf.ones(3), name=own),
    ]
    for call in [*calls, *map(tf.function, calls[:2]), lambda: hvd.allgather_object(1, name=own)]:
        with pytest.raises(tf.errors.FailedPreconditionError, match=r"float32\[4\]|with 'b'"):
            call()
    assert hvd.allreduce(RANK) == 1


def check_a_refused_call_takes_its_turn():
    for error, message, options in [
        (ValueError, "op or average, not both", {"op": hvd.Sum, "average": True}),
        (ValueError, "op must be Average", {"op": "sum"}),
        (NotImplementedError, "use op=Average", {"op": hvd.Adasum}),
        (NotImplementedError, "Compression.fp16", {"compression": object()}),
    ]:
        with pytest.raises(tf.errors.FailedPreconditionError if RANK else error, match=message):
            hvd.allreduce(1.0, **{} if RANK else options)
    assert hvd.allreduce(RANK) == 1
    assert not hasattr(hvd, "elastic")
    with pytest.raises(NotImplementedError, match="same number of steps"):
        hvd.join()


def taped(mode="eager", local=False, **options):
    x, y = tf.Variable(1.0), tf.Variable(1.0)

    def gradients():
        with tf.GradientTape() as tape:
            loss = (x + y) * (RANK + 1)
        tape = hvd.DistributedGradientTape(tape, **options)
        if local:
            tape.register_local_source(y)
        return tape.gradient(loss, [x, y], use_generic_names=True)

    return listed(compiled(gradients, mode)())


def check_process_sets():
    last = hvd.ProcessSet([2, 1])
    assert (last.size(), last.rank(), last.included()) == (None, None, None)
    with pytest.raises(ValueError, match="add_process_set"):
        hvd.allreduce(1.0, process_set=last)
    assert hvd.add_process_set(last) is last
    assert (last.ranks, last.size(), last.included()) == ([1, 2], 2, RANK > 0)
    assert hvd.size_op(last.process_set_id) == 2
    assert taped(process_set=last) == [2.5 if RANK else 1] * 2
    if RANK:
        assert (last.rank(), hvd.allreduce(1.0 * RANK, process_set=last)) == (RANK - 1, 1.5)
        assert hvd.broadcast(RANK, 1, process_set=last) == 1
        assert hvd.broadcast_object(RANK, 2, process_set=last) == 2
        with pytest.raises(ValueError, match=r"root_rank must be one of \[1, 2\], not 0"):
            hvd.broadcast(RANK, 0, process_set=last)
    else:
        with pytest.raises(ValueError, match="rank 0 is not part of"):
            hvd.allreduce(1.0, process_set=last)
    for ranks, message in [
        ([1, 2], "already have"),
        ([0, 3], "distinct ranks from 0 to 2"),
        ([0, 1] if RANK else [0, 2], "the same sets in the same order"),
    ]:
        with pytest.raises(ValueError, match=message):
            hvd.add_process_set(ranks)
    removed = [hvd.remove_process_set(each) for each in (last, last, hvd.global_process_set)]
    assert (removed, last.process_set_id) == ([True, False, False], None)


def check_tape():
    for mode in MODES:
        assert taped(mode, num_groups=2, device_dense="/cpu:0") == [2, 2]
        assert_allclose(taped(mode, local=True, op=hvd.Sum), [6, (RANK + 1) / 3])
    assert taped(local=True, scale_local_gradients=False) == [2, RANK + 1]
    with pytest.raises(ValueError, match="needs op=Average"):
        taped(op=hvd.Sum, gradient_predivide_factor=2)


def check_tape_predivides_and_densifies():
    table = tf.Variable(tf.ones([4, 1]))

    def gradient(**options):
        with hvd.DistributedGradientTape(tf.GradientTape(), **options) as tape:
            loss = tf.gather(table, [RANK]) * 3 * 2**15
        return tape.gradient(loss, table)

    assert isinstance(gradient(), tf.IndexedSlices)
    options = {"sparse_as_dense": True, "compression": hvd.Compression.fp16}
    assert np.isinf(gradient(**options)[0])
    assert_array_equal(gradient(gradient_predivide_factor=4, **options)[:, 0], [2**15] * 3 + [0])


def check_sync_batch_normalization():
    layer = hvd.SyncBatchNormalization(fused=False, epsilon=0)
    saved = keras.saving.serialize_keras_object(layer)
    assert (saved["module"], saved["class_name"]) == ("keras.layers", "BatchNormalization")
    for each in (layer, keras.saving.deserialize_keras_object(saved)):
        assert isinstance(each, hvd.SyncBatchNormalization)
        normalized = each(tf.constant([[1.0 * RANK]]), training=True)
        assert_allclose(normalized, [[(RANK - 1) * 1.5**0.5]], atol=1e-6)


def check_a_tf1_session():
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        weight = tf.Variable(1.0 + RANK)
        copy = hvd.broadcast_variables([weight], 2)
        (gradient,) = tf.gradients(hvd.allreduce(weight**2) * (RANK + 1), weight)
        session.run(weight.initializer)
        assert session.run(gradient) == 4 * (1 + RANK)
        session.run(copy)
        assert session.run(weight) == 3


def check_the_optimizer_takes_its_arguments_in_this_modules_order():
    weight, none = keras.Variable(0.0), hvd.Compression.none
    optimizer = hvd.DistributedOptimizer(
        keras.optimizers.SGD(1.0), "", True, "", "", none, False, 2
    )
    for expected in (0, -2):
        optimizer.apply([tf.constant(1.0 * RANK)], [weight])
        assert weight.numpy() == expected
    with pytest.raises(NotImplementedError, match="optimizer of TF1"):
        hvd.DistributedOptimizer(tf.compat.v1.train.GradientDescentOptimizer(0.1))


def check_a_partial_tape():
    shared, own = (keras.layers.Dense(1, use_bias=False, kernel_initializer="ones") for _ in "ab")
    with pytest.raises(ValueError, match="build it first"):
        hvd.PartialDistributedGradientTape(tf.GradientTape(), local_layers=own)
    with tf.GradientTape(persistent=True) as tape:
        loss = own(shared(tf.constant([[3.0 * RANK]])))
    for given, scales, expected in [(own, True, RANK), ([own], False, 3 * RANK)]:
        partial = hvd.PartialDistributedGradientTape(
            tape, local_layers=given, scale_local_gradients=scales
        )
        [local], [other] = partial.get_local_and_global_gradients(
            loss, own.weights + shared.weights
        )
        assert (local[0] is own.weights[0], other[0] is shared.weights[0]) == (True, True)
        assert_allclose([local[1], other[1]], [[[expected]], [[3]]], rtol=1e-6)
    with pytest.raises(ValueError, match="must be Keras layers"):
        hvd.PartialDistributedGradientTape(tape, local_layers=own.weights)


def check_a_rank_outside_the_process_set():
    pair = hvd.add_process_set([0, 1])

    @tf.function
    def reduce_if(condition):
        x = tf.constant(1.0 * RANK)
        return tf.cond(condition > 0, lambda: hvd.allreduce(x, process_set=pair), lambda: x)

    included = hvd.process_set_included_op(pair.process_set_id)
    assert (included.dtype, int(hvd.process_set_included_op())) == (tf.int32, 1)
    assert reduce_if(included) == [0.5, 0.5, 2][RANK]
    if RANK == 2:
        for call in (hvd.allreduce, hvd.allgather, hvd.alltoall, hvd.reducescatter):
            for mode in MODES[:2]:
                with pytest.raises(tf.errors.InvalidArgumentError, match="not part of") as raised:
                    compiled(lambda x, call=call: call(x, process_set=pair), mode)(tf.ones(2))
                assert isinstance(raised.value, ValueError)
        with pytest.raises(tf.errors.InvalidArgumentError, match="rank 2 is not part of"):
            reduce_if(tf.constant(1))
    else:
        layer = hvd.SyncBatchNormalization(epsilon=0, process_set=pair)
        clone = hvd.SyncBatchNormalization.from_config(layer.get_config())
        assert_allclose(clone(tf.constant([[1.0 * RANK]]), training=True), [[2 * RANK - 1]])
    hvd.remove_process_set(pair)


def check_names_that_are_lacking_give_the_alternative():
    for name in ("LocalGradientAggregationHelper", "mpi_ops", "data", "check_num_rank_power_of_2"):
        with pytest.raises(NotImplementedError, match=f"does not provide {name}; "):
            getattr(hvd, name)

"""The custom ops, eagerly, in graphs and under XLA."""

import gc
import itertools
import operator
import sys
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import keras
import numpy as np
import pytest
import tensorflow as tf
from jobs import allocated_mib, open_group, wait_until
from numpy.testing import assert_allclose, assert_array_equal
from tensorflow.python.framework import kernels
from tf_jobs import MODES, compiled

import tntcomm as tnt
import tntcomm.tf as ttf

RANK = tnt.get_rank()


def busy_work(x, length):
    return tf.reduce_sum(tf.sin(tf.range(length, dtype=tf.float32) * x) ** 2)


def check_they_are_native_ops_with_gpu_kernels():
    def everything(x):
        request = tnt.TensorAllgatherer(x).start(x)
        tnt.barrier()
        return tnt.allreduce(x), tnt.broadcast(x), tnt.allgather(x), request.wait()

    graph = tf.function(everything).get_concrete_function(tf.ones(2)).graph
    names = [
        op.type for op in graph.get_operations() if "Tntcomm" in op.type or "PyFunc" in op.type
    ]
    expected = ["StartAllgather", "Barrier", "Allreduce", "Broadcast", "Allgather", "Finish"]
    assert names == [f"Tntcomm{name}" for name in expected]
    for name in names:
        registered = kernels.get_registered_kernels_for_op(name).kernel
        assert {kernel.device_type for kernel in registered} == {"CPU", "GPU"}
        assert all("outputs" in kernel.host_memory_arg for kernel in registered)


def check_tracing_sends_nothing():
    def step(x):
        tnt.barrier()
        with pytest.raises(TypeError, match="is bool, which has no sum"):
            tnt.allreduce(x > 0)
        return tnt.allreduce(x)

    for mode in MODES[1:]:
        if RANK:
            compiled(step, mode).get_concrete_function(tf.ones(7))
        assert compiled(step, mode)(tf.ones(())) == 2


def check_independent_reductions_keep_their_order():
    def step(x):
        results = []
        for i in range(20):
            # Each rank's inputs become ready in another order.
            delay = busy_work(x, 1 + 10_000 * (i * (3 + 2 * RANK) % 7))
            results.append(ttf.allreduce(x * i + tf.minimum(delay, 0)))
        return results if RANK else results[:7] + results[8:]

    for mode in MODES[1:]:
        function = compiled(step, mode)
        for _ in range(30):
            assert_array_equal(function(tf.ones(())), [2 * i for i in range(20) if RANK or i != 7])


def check_control_flow_and_nested_functions_keep_their_order():
    variable = tf.Variable(1.0)

    def step(x, steps):
        slow = tf.minimum(busy_work(x, 200_000), 0)
        late, early = (x + slow, x) if RANK else (x, x + slow)
        first = tf.function(lambda y: ttf.allreduce(y * variable))(late)
        second = ttf.allreduce(10 * early)
        third = tf.cond(steps > 0, lambda: ttf.allreduce(100 * late * variable), lambda: x)
        history = tf.TensorArray(tf.float32, 8, element_shape=[])
        for i in tf.range(steps):
            history = history.write(i, ttf.allreduce(tf.cast(i, tf.float32)))
        return tf.concat([[first, second, third], history.stack()], 0)

    for mode in MODES:
        function = compiled(step, mode)
        for _ in range(30):
            assert_array_equal(
                function(tf.ones(()), tf.constant(8)), [2, 20, 200, *range(0, 16, 2)]
            )


def check_dynamic_shapes():
    for shape in (None, [None, None]):
        signature = [tf.TensorSpec(shape, tf.int32)]
        reduce = tf.function(lambda x: tnt.allreduce(x), input_signature=signature)
        gather = tf.function(
            lambda x: tnt.TensorAllgatherer(x, axis=0).allgather(x), input_signature=signature
        )
        for rows in (0, 3, 3_000_000):
            assert_array_equal(reduce(tf.ones((rows, 2), tf.int32)), np.full((rows, 2), 2))
            joined = gather(tf.fill((rows + RANK, 2), RANK))
            assert_array_equal(joined[:, 0], np.repeat([0, 1], [rows, rows + 1]))
    static = tf.function(lambda x: [ttf.allreduce(x), ttf.allgather(x, 1)])
    outputs = static.get_concrete_function(tf.ones((2, 3))).outputs
    assert [output.shape.as_list() for output in outputs] == [[2, 3], [2, None]]


def check_ops_pair_with_numpy_calls():
    x = {"b": np.ones((2, 3), "f4"), "a": [np.int32(1), None]}
    for mode, name in itertools.product(MODES, ("allreduce", "broadcast", "allgather")):
        expected = getattr(tnt, name)(x, *[-1] * (name == "allgather"))
        function = compiled(
            lambda x, name=name: getattr(ttf, name)(x, *[-1] * (name == "allgather")), mode
        )
        result = function(x) if RANK else getattr(tnt, name)(x, *[-1] * (name == "allgather"))
        assert_array_equal(result["b"], expected["b"])
        assert_array_equal(result["a"][0], expected["a"][0])
    sent = (
        tf.function(lambda: tnt.broadcast({"z": tf.ones(2), "a": 1}, 1))()
        if RANK
        else tnt.broadcast(None, 1)
    )
    assert (sent["z"].shape, sent["a"]) == ([2], 1)


def check_groups_plans_and_compression():
    for path, mode in itertools.product(("shared", "mpi"), MODES):
        group, alone = open_group(path, [1, 0]), tnt.Group([RANK])
        x = tf.fill([70_000], 1.001 + RANK)
        plans = (
            tnt.TensorAllreducer(x, group, compression="bf16"),
            tnt.TensorBroadcaster(x, 0, group),
        )

        def step(x, plans=plans, alone=alone, group=group):
            requests = plans[0].start(x), plans[1].start(None if RANK == 0 else x)
            tnt.Barrier(group, algorithm="tree").execute()
            return requests[1].wait(), requests[0].wait(), ttf.allreduce(x, group=alone)

        assert_allclose(
            [leaf[-1] for leaf in compiled(step, mode)(x)], [2.001, 3, 1.001 + RANK], 1e-6
        )
        assert_allclose(x[-1], 1.001 + RANK, 1e-6)


def check_a_mismatch_raises_and_the_group_works_on():
    for mode in MODES:
        function = compiled(lambda x: ttf.allreduce({"bias": x}), mode)
        error = tf.errors.OpError if mode == "xla" else tf.errors.FailedPreconditionError
        with pytest.raises(error, match=r"rank 1: allreduce\(sum\), \['bias'\] is float32\[2\]"):
            function(tf.ones(1 + RANK))
        assert function(tf.ones(1))["bias"] == 2
    with pytest.raises(TypeError if RANK else tf.errors.FailedPreconditionError, match="no sum"):
        ttf.allreduce(tf.constant(True) if RANK else 1.0)
    with pytest.raises(
        tf.errors.OpError, match="Under XLA an allgather or alltoall needs them equal"
    ):
        compiled(lambda x: ttf.allgather(x), "xla")(tf.ones(1 + RANK))
    assert ttf.allreduce(1) == 2


def check_a_timeout_and_a_lost_peer_raise():
    for mode in MODES[1:]:
        late, lost = tnt.Group([0, 1]), tnt.Group([0, 1])
        late.timeout = 0.1
        if RANK:
            lost.close()
        for group, message in () if RANK else ((late, "did not arrive"), (lost, "left the group")):
            with pytest.raises(tf.errors.OpError, match=f"rank 1 .*{message}"):
                compiled(lambda group=group: ttf.allreduce(tf.ones(1), group=group), mode)()
        tnt.barrier()


def check_start_returns_before_the_peers_arrive():
    group = tnt.Group([0, 1])

    @tf.function
    def crossed(x):
        request = tnt.TensorAllreducer(x, group).start(x) if RANK else None
        first = tnt.allreduce(10 * x)
        return first, request.wait() if RANK else tnt.allreduce(x, group=group)

    time.sleep(0.05 * RANK)
    assert_array_equal(crossed(tf.ones(())), [20, 2])


def check_misuse_is_explained():
    x = tf.ones(2)
    for function, options, error, message in [
        (
            lambda x: tnt.allreduce(x, out=x),
            {},
            TypeError,
            "out= cannot be used inside tf.function",
        ),
        (lambda x: tnt.TensorAllreducer(np.ones(3)).allreduce(x), {}, ValueError, "plan's example"),
        (lambda x: tnt.Barrier().start().done(), {}, TypeError, "call wait"),
        (lambda x: ttf.allreduce([x, "text"]), {}, TypeError, r"x\[1\] is a str"),
        (lambda x: ttf.allgather(x, 1), {}, ValueError, "no axis 1"),
        (lambda x: tnt.broadcast(None, 1 - RANK), {}, TypeError, "must pass a value"),
        (lambda x: ttf.broadcast_variables([x]), {}, TypeError, "not a variable"),
        (
            lambda x: ttf.allreduce(x),
            {"jit_compile": True, "input_signature": [tf.TensorSpec([None])]},
            ValueError,
            "pass jit_compile=False",
        ),
    ]:
        with pytest.raises(error, match=message):
            tf.function(function, **options)(x)
    with (
        mock.patch("tensorflow.config.get_visible_devices", return_value=["a GPU"]),
        pytest.raises(ValueError, match="on the CPU alone; pass jit_compile=False"),
    ):
        compiled(lambda x: ttf.allreduce(x), "xla")(x)
    assert tnt.allreduce(1) == 2


def check_broadcast_variables():
    def broadcaster(variables):
        return lambda: ttf.broadcast_variables(iter(variables), 1)

    for mode in MODES:
        seeds = keras.random.SeedGenerator(RANK).state, tf.random.Generator.from_seed(RANK).state
        states = [seed.numpy() for seed in seeds]
        variables = [tf.Variable([RANK] * 3), keras.Variable(float(RANK)), tf.Variable(RANK > 0)]
        compiled(broadcaster([*variables, *seeds]), mode)()
        assert [variable.numpy().tolist() for variable in variables] == [[1, 1, 1], 1, True]
        assert all((seed.numpy() == state).all() for seed, state in zip(seeds, states, strict=True))


def check_an_alltoall_under_xla_refuses_a_peers_splits_even_if_its_rows_would_fit():
    if RANK:
        with pytest.raises(tf.errors.OpError, match="Under XLA an allgather or alltoall"):
            compiled(ttf.alltoall, "xla")(tf.ones(4))
    else:
        with pytest.raises(tnt.MismatchError, match="Under XLA an allgather or alltoall"):
            tnt.alltoall(np.ones(3, np.float32), [1, 2])


def check_calls_without_ops_take_eager_tensors_alone():
    x = tf.constant([1.0, 2.0]) + RANK
    assert_array_equal(tnt.scatter(None if RANK else x).numpy(), [1 + RANK])
    assert_array_equal(tnt.sendrecv(x, 1 - RANK, 1 - RANK).numpy(), [2 - RANK, 3 - RANK])
    assert tf.is_tensor(tnt.gather(x, 1)) == tf.is_tensor(tnt.reduce(x, root=1)) == bool(RANK)
    tnt.assert_identical(tf.Variable(x - RANK))
    for call in (
        tnt.reduce,
        tnt.gather,
        tnt.scatter,
        tnt.assert_identical,
        lambda x: tnt.send(x, 0),
    ):
        with pytest.raises(TypeError, match=r"cannot be used inside tf\.function"):
            tf.function(lambda x, call=call: call(x))(x)


def check_names_pair_ops_and_a_mismatch_shows_the_users_line():
    line = sys._getframe().f_lineno + 4

    def step(x, name):
        if x > 0:  # which AutoGraph moves into a function of its own
            x = tnt.allreduce(x, name=name)
        return x

    for mode in MODES:
        function = tnt.allreduce if RANK else compiled(step, mode)
        assert function(tf.ones(()), name="loss") == 2
        with pytest.raises((tnt.MismatchError, tf.errors.OpError)) as caught:
            function(tf.ones(()), name=["loss", "accuracy"][RANK])
        assert f"rank 0: allreduce(sum, name='loss'), at {__file__}:{line}\n" in str(caught.value)

    x = tf.ones(2)
    for op in (ttf.allreduce, ttf.broadcast, ttf.allgather, ttf.reduce_scatter, ttf.alltoall):
        with tf.GradientTape() as tape:
            tape.watch(x)
            results = [tf.nest.flatten(op(x, name=name))[0] for name in "ab"]
        with pytest.raises(tf.errors.FailedPreconditionError, match="name='gradient of b'"):
            tape.gradient(results[RANK], x)
    with pytest.raises(tf.errors.FailedPreconditionError, match=r"barrier\(name='1'\)"):
        ttf.barrier(name=str(RANK))


def check_a_recorded_request_is_polled():
    x = tf.ones(3)
    with tf.GradientTape() as tape:
        tape.watch(x)
        plan = tnt.TensorAllreducer(x, tnt.Group([0, 1]))
        if RANK == 0:
            request = plan.start(x)
            assert not request.done()
        tnt.barrier()
        if RANK == 1:
            request = plan.start(x)
        wait_until(request.done)
        total = request.wait()
    assert request.done()
    assert_array_equal(tape.gradient(total, x), [2, 2, 2])


def gradient_in(group, mode):
    def step(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = ttf.allreduce(x * x, group=weak_group())
        return tape.gradient(y, x)

    weak_group = weakref.ref(group)
    return compiled(step, mode)


def check_a_dropped_group_is_freed_with_the_graph():
    # TensorFlow 2.17 never frees a graph that has a custom gradient.
    for mode in ["eager"] if tf.__version__.startswith("2.17.") else MODES:
        group = tnt.Group([0, 1])
        step, communicator = gradient_in(group, mode), weakref.ref(group._communicator)
        assert step(tf.ones(())) == step(tf.ones(())) == 4
        del group
        if mode != "eager":
            gc.collect()
            assert communicator() is not None
        del step
        gc.collect()
        assert communicator() is None


def check_a_graph_keeps_its_group_and_a_copy_of_it_does_not():
    groups = [tnt.Group([0, 1])]
    step = tf.function(lambda: ttf.allreduce(1, group=groups.pop())).get_concrete_function()
    gc.collect()
    assert step() == 2
    (op,) = [op for op in step.graph.get_operations() if op.type == "TntcommAllreduce"]
    site = op.get_attr("site")
    del step, op
    gc.collect()
    with pytest.raises(tf.errors.AbortedError, match="this op's group is gone"):
        ttf._ops.run("allreduce", site, [tf.constant(1, tf.int64)], [tf.int64])


def check_a_failed_ops_tensors_are_released():
    before = allocated_mib()
    for _ in range(10):
        with open_group("mpi") as group:
            if RANK:
                with pytest.raises(tf.errors.AbortedError):
                    ttf.allreduce(tf.ones(4 << 20), group=group)
    tnt.Group([0, 1]).close()
    assert allocated_mib() - before < 64


def check_calls_on_constants_are_part_of_the_graph():
    array = np.arange(4, dtype=">f4")
    plans = tnt.TensorAllreducer(array), tnt.TensorBroadcaster({"n": 0, "a": array}, 1)

    def step(rows):
        count = rows.shape[0]
        return [
            tnt.allreduce(tf.reduce_sum(rows)) / tnt.allreduce(count),
            tnt.allreduce(count / 3, "max"),
            tnt.allgather({"n": np.int8(count), "flag": count > 2}),
            tnt.reduce_scatter(count * np.ones(4)),
            tnt.alltoall(count * np.ones(4)),
            tnt.start(tnt.broadcast, count * np.ones(2), 1).wait(),
            plans[0].allreduce((count * array).astype(">f4")),
            plans[1].broadcast({"n": count, "a": array} if RANK else None),
        ]

    for mode in MODES[1:]:
        function = compiled(step, mode)
        for counts in [(4, 4), (2, 2), (4, 2)]:  # neither rank traces the last
            rows = tf.ones(counts[RANK])
            tf.nest.map_structure(assert_array_equal, function(rows), step(rows))


def check_a_traced_number_works_as_pythons():
    @tf.function
    def nested(x):
        return x + 1

    def step(x):
        n, f = tnt.allreduce((3, 0.25))
        count = tf.size(x)
        for _ in range(n):
            count += 1
        if n > 5 and f < 1:
            count *= n
        return [
            *(x / n, n / x, x * f, f - x, x**f, tf.maximum(x, f), tf.cast(x, tf.float16) * n),
            *(x * (1 / n), x * (n * f + 1), x * (-n // 4 % 5), x * n**-1, x * operator.abs(2 - n)),
            *(x * tnt.allreduce(n + 1, "mean"), count, n == 6, f != 0.5, np.ones(2, "f4") * n),
            *(tf.zeros([n, 2]), tf.range(8)[:n], keras.ops.divide(x, n), x * float32(nested(n))),
        ]

    def float32(x):
        return tf.cast(x, tf.float32)

    x = tf.constant([1.0, 2.0])
    for result, expected in zip(tf.function(step)(x), step(x), strict=True):
        assert result.dtype == tf.convert_to_tensor(expected).dtype
        assert_allclose(result, expected, 1e-6)
    assert tf.function(lambda: tnt.allreduce(2**40 + 1))() == 2**41 + 2
    with pytest.raises(tf.errors.OpError, match="OverflowError"):
        tf.function(lambda: tnt.allreduce(2**40, "prod"))()
    with pytest.raises(TypeError, match="int32"):
        tf.function(lambda: tf.range(2) * tnt.allreduce(0.5))()
    with pytest.raises(tf.errors.InvalidArgumentError, match="does not fit in int32"):
        tf.function(lambda: tf.range(2) * tnt.allreduce(2**40))()


def check_calls_without_ops_are_traced_only_under_init_scope():
    x, peer = np.ones(2), 1 - RANK
    calls = [
        *(lambda call=call: call(x) for call in (tnt.gather, tnt.reduce, tnt.scan)),
        *(lambda call=call: call(x) for call in (tnt.assert_identical, tnt.empty_like, tnt.share)),
        *(lambda call=call: call(x) for call in (tnt.broadcast_object, tnt.allgather_object)),
        lambda: tnt.gather_object(x),
        lambda: tnt.empty(1),
        lambda: tnt.scatter(None if RANK else x),
        lambda: tnt.start(tnt.gather, 1).wait(),
        lambda: tnt.broadcast({"n": 1, "text": "a"}),
        lambda: tnt.allgather(np.array(["a"])),
        lambda: tnt.allreduce(x, "max", out=x),
        lambda: tnt.TensorBroadcaster(x).broadcast(None if RANK else x, out=x),
        lambda: tnt.sendrecv(x, peer, peer),
        lambda: tnt.recv(0) if RANK else tnt.send(x, 1),
        lambda: tnt.recv_any() if RANK else tnt.send(x, 1),
        lambda: (tnt.start_recv(0) if RANK else tnt.start_send(x, 1)).wait(),
    ]

    @tf.function(autograph=False)
    def step():
        for call in calls:
            with pytest.raises(TypeError, match=r"tf\.init_scope\(\)"):
                call()
            with tf.init_scope():
                call()
        with tf.init_scope():
            assert (tnt.allreduce(1), tnt.broadcast(None if RANK else "a")) == (2, "a")
        with tnt.Group([0, 1]) as group, ThreadPoolExecutor() as untraced:
            assert untraced.submit(tnt.allreduce, 1, group=group.split(0)).result() == 2

    step.get_concrete_function()
    with tf.Graph().as_default():
        assert (tnt.allreduce(1), tnt.allgather_object(RANK)) == (2, [0, 1])

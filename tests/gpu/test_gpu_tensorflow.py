"""TensorFlow with its data on a GPU."""

import os

import numpy as np
import pytest
from gpu_jobs import calls_during, on_gpus, real_gpu_only, stand_in_only, start, to_gpu
from jobs import needs, on_ranks

import tntcomm as tnt
from tntcomm._frameworks import tensors

pytestmark = needs("tensorflow")


def check_tensorflow(goes_by_nccl):
    import tensorflow as tf

    rank = tnt.get_rank()
    x = [tf.fill([3, 2], rank + 1.0), tf.constant([rank + 1], tf.bfloat16)]
    rows = tf.fill([rank, 2], rank + 1.0)
    plan = tnt.TensorAllreducer(x)
    for compiled in (lambda function: function, tf.function):
        for call, leaf, expected in [
            (lambda x: tnt.allreduce(x)[0], x, [[3, 3]] * 3),
            (lambda x: plan.start(x).wait()[1], x, [3]),
            (lambda x: tnt.broadcast(x, 1)[1], x, [2]),
            (tnt.allgather, rows, [[2, 2]]),
        ]:
            result = goes_by_nccl(lambda call=call, leaf=leaf, c=compiled: c(call)(leaf))
            assert isinstance(result, tf.Tensor)
            assert result.numpy().tolist() == expected

    with tf.GradientTape() as tape:
        tape.watch(x[0])
        loss = tf.reduce_sum(tnt.allreduce(x[0]))
    assert tape.gradient(loss, x[0]).numpy().tolist() == [[2, 2]] * 3

    # An op pairs with CuPy's arrays and with NumPy's.
    for other in (to_gpu, np.asarray):
        ones = np.ones(2, np.float32)
        total = (
            tf.function(tnt.allreduce)(tf.constant(ones)) if rank else tnt.allreduce(other(ones))
        )
        assert np.asarray(total.get() if hasattr(total, "get") else total).tolist() == [2, 2]
    with pytest.raises(tf.errors.FailedPreconditionError, match="ranks disagree"):
        tf.function(tnt.allreduce)(rows)


@real_gpu_only
@on_gpus(2, timeout=300)
def test_tensorflow(cupy):
    os.environ.update(TNTCOMM_TF_NCCL="1", TF_FORCE_GPU_ALLOW_GROWTH="true")
    check_tensorflow(lambda call: call())


@pytest.mark.exhaustive
@stand_in_only
@on_ranks(2, 300, new_processes=True)
def test_tensorflow_with_its_cpu_standing_in_for_a_gpu():
    def goes_by_nccl(call):
        results = []
        assert calls_during(lambda: results.append(call()), "ncclGroupEnd") == [1]
        return results[0]

    os.environ.update(TNTCOMM_TF_NCCL="1", STAND_IN_UNPROTECTED="1", STAND_IN_GPUS="1")
    os.environ.update(TF_CPP_MIN_LOG_LEVEL="2")
    tensors.GPU = "CPU"
    tensors.KIND.shortcut = lambda value: None  # it would read the tensors as the host's
    start("nccl")
    check_tensorflow(goes_by_nccl)

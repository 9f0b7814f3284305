"""PyTorch, JAX and TensorFlow with their data on a GPU."""

import importlib.util
import os

import numpy as np
import pytest
from gpu_jobs import IS_REAL, calls_during, on_gpus, stand_in_only, start, to_gpu
from jobs import on_ranks

import tntcomm as tnt
from tntcomm._frameworks import tensors


def needs(library, *, on_gpu):
    is_met = importlib.util.find_spec(library) and (IS_REAL or not on_gpu)
    return pytest.mark.skipif(not is_met, reason=f"needs {library}" + " on a GPU" * on_gpu)


@needs("torch", on_gpu=True)
@on_gpus(2)
def test_pytorch(cupy):
    import torch

    device = torch.device("cuda", cupy.cuda.runtime.getDevice())
    with torch.cuda.device(device), torch.cuda.stream(torch.cuda.Stream()):
        x = [torch.zeros(99, 2, dtype=t, device=device) for t in (torch.float32, torch.bfloat16)]
        torch.cuda._sleep(300_000_000)
        for leaf in x:
            leaf += tnt.get_rank() + 1
        for leaf, total in zip(x, tnt.allreduce([leaf.T for leaf in x]), strict=True):
            assert (total.dtype, total.device, total.shape) == (leaf.dtype, device, (2, 99))
            assert bool((total == 3).all())
        assert tnt.allreduce(x[0], out=x[0]) is x[0]
        assert bool((x[0] == 3).all())


@needs("torch", on_gpu=True)
@on_gpus(1)
def test_the_pytorch_backend_pairs_with_nccl(cupy):
    import torch
    import torch.distributed as dist

    assert tnt.torch
    dist.init_process_group("cpu:tntcomm,cuda:nccl", rank=0, world_size=1, store=dist.HashStore())
    for device in ("cpu", "cuda"):
        x = torch.arange(3.0, device=device)
        dist.all_gather_single(joined := torch.zeros_like(x), x)
        assert joined.equal(x)
    assert dist.group.WORLD._get_backend(torch.device("cuda"))._get_sequence_number_for_group() == 1
    dist.destroy_process_group()


@needs("jax", on_gpu=True)
@on_gpus(2)
def test_jax(cupy):
    import jax

    device = jax.devices("gpu")[cupy.cuda.runtime.getDevice()]
    for dtype in ("float32", "bfloat16"):
        x = jax.numpy.full(99, tnt.get_rank() + 1, dtype, device=device)
        total = tnt.allreduce(x)
        assert (total.dtype, total.device, total.tolist()) == (x.dtype, device, [3] * 99)


@on_gpus(2)
def test_ties_and_columns_in_out(cupy):
    tied = to_gpu(np.ones(3))
    tnt.allreduce([tied, tied], out=[tied, tied])
    assert tnt.sendrecv([tied, tied], *[1 - tnt.get_rank()] * 2, out=[tied, tied])[1] is tied
    with pytest.raises(ValueError, match="are one place"):
        tnt.allreduce([tied, to_gpu(np.zeros(3))], out=[tied, tied])
    assert tied.get().tolist() == [2, 2, 2]

    grid = to_gpu(np.ones((2, 9)))
    columns = [grid[:, index] for index in range(9)]
    tnt.allreduce(columns, out=columns)
    assert grid.get().tolist() == [[2] * 9] * 2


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


@needs("tensorflow", on_gpu=True)
@on_gpus(2, timeout=300)
def test_tensorflow(cupy):
    os.environ.update(TNTCOMM_TF_NCCL="1", TF_FORCE_GPU_ALLOW_GROWTH="true")
    check_tensorflow(lambda call: call())


@pytest.mark.exhaustive
@stand_in_only
@needs("tensorflow", on_gpu=False)
@on_ranks(2, 300)
def test_tensorflow_with_its_cpu_standing_in_for_a_gpu():
    def goes_by_nccl(call):
        results = []
        assert calls_during(lambda: results.append(call()), "ncclGroupEnd") == [1]
        return results[0]

    os.environ.update(TNTCOMM_TF_NCCL="1", STAND_IN_UNPROTECTED="1", STAND_IN_GPUS="1")
    os.environ.update(TF_CPP_MIN_LOG_LEVEL="2")
    tensors.GPU = "CPU"
    start("nccl")
    check_tensorflow(goes_by_nccl)

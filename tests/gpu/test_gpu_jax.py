"""JAX with its data on a GPU."""

import ml_dtypes
import numpy as np
import pytest
from gpu_jobs import on_gpus, real_gpu_only
from gpu_values import OnGpu, check_properties
from jobs import ROOT, needs, run_examples
from values import check_that_it_moves

import tntcomm as tnt

pytestmark = [real_gpu_only, needs("jax")]


def jax_on_gpu_of(cupy):
    import jax

    jax.config.update("jax_default_device", jax.devices("gpu")[cupy.cuda.runtime.getDevice()])
    return jax


class InJax(OnGpu):
    def __init__(self, jax):
        self.jax = jax

    def on_gpu(self, array, seed, writable):
        if writable:
            return super().on_gpu(array, seed, writable)
        with self.jax.enable_x64(True):
            return self.jax.device_put(array)

    def to_numpy(self, value):
        if not isinstance(value, self.jax.Array):
            return super().to_numpy(value)
        assert value.device.platform == "gpu"
        return np.asarray(value)

    def share_memory(self, one, other):
        if not isinstance(one, self.jax.Array):
            return super().share_memory(one, other)
        return one.size and one.unsafe_buffer_pointer() == other.unsafe_buffer_pointer()


@on_gpus(2)
def test_result_is_numpys(cupy):
    jax = jax_on_gpu_of(cupy)
    check_properties(InJax(jax))
    check_that_it_moves(
        lambda bits: jax.device_put(bits.view(ml_dtypes.float8_e4m3fn)),
        ml_dtypes.float8_e4m3fn,
        lambda array: np.asarray(array).view(np.uint8),
    )


@on_gpus(2)
def test_an_input_may_be_late_and_then_donated(cupy):
    jax = jax_on_gpu_of(cupy)

    @jax.jit
    def late(number, identity):
        power = jax.lax.fori_loop(0, 40, lambda _, x: x @ identity, identity)
        return number * power.sum(axis=0)

    clear, identity = jax.jit(lambda x: x * 0, donate_argnums=0), jax.numpy.eye(4096)
    for step in range(1, 4):
        x = late(step * (tnt.get_rank() + 1), identity)
        total = tnt.allreduce(x)
        clear(x)
        assert x.is_deleted()
        assert (total.device, set((total + 0).tolist())) == (identity.device, {3 * step})


@on_gpus(2, ["nccl"])
def test_traced_calls(cupy):
    jax = jax_on_gpu_of(cupy)
    run_examples(ROOT / "docs" / "jax.md")
    x = jax.numpy.full(3, tnt.get_rank() + 1.0)

    def loss(x):
        total, _ = jax.lax.scan(lambda x, _: (tnt.allreduce(x), None), x, length=2)
        return tnt.allgather(total).sum()

    for transform in (jax.jit, lambda function: function):
        value, gradient = transform(jax.value_and_grad(loss))(x)
        assert (value, gradient.tolist(), gradient.device) == (36, [8] * 3, x.device)
    call = jax.jit(tnt.allreduce) if tnt.get_rank() else tnt.allreduce
    assert call(x).tolist() == [3] * 3


@on_gpus(2)
def test_every_traced_call_stays_on_the_gpu_and_pairs_with_eager_ones(cupy):
    jax, rank = jax_on_gpu_of(cupy), tnt.get_rank()

    def calls(x):
        tnt.barrier()
        return [
            tnt.allreduce(x),
            tnt.broadcast(x, 1),
            tnt.allgather(x),
            tnt.reduce_scatter(x),
            tnt.alltoall(x)[0],
            tnt.scan(x),
            tnt.scan(x, exclusive=True),
            tnt.sendrecv(x, 1 - rank, 1 - rank),
            tnt.sendrecv(x, rank, rank),
        ]

    for columns in (3, 2**18):  # a message of the first size goes through the host
        on_host = np.arange(4 * columns, dtype=np.float32).reshape(4, -1) + rank
        expected, x = calls(on_host), jax.device_put(on_host)
        for peers_calls, peers_x in [(jax.jit(calls), x), (calls, x), (calls, on_host)]:
            results = peers_calls(peers_x) if rank else jax.jit(calls)(x)
            for result, wanted in zip(results, expected, strict=True):
                assert rank or result.device == x.device
                np.testing.assert_array_equal(result, wanted)


@on_gpus(2, ["nccl"])
def test_a_traced_call_takes_nccl_on_a_gpu_and_refuses_it_on_the_host(cupy):
    jax = jax_on_gpu_of(cupy)
    call, x = jax.jit(lambda x: tnt.allreduce(x, algorithm="nccl")), jax.numpy.ones(3)
    assert call(x).tolist() == [2] * 3
    with pytest.raises((ValueError, jax.errors.JaxRuntimeError), match="needs a GPU"):
        call(jax.device_put(x, jax.devices("cpu")[0])).block_until_ready()


@on_gpus(2, ["nccl"])
def test_arrays_in_host_memory_stay_there(cupy):
    jax = jax_on_gpu_of(cupy)
    on_gpu = jax.numpy.ones(3)
    on_cpu = jax.device_put(on_gpu, jax.devices("cpu")[0])
    pinned = jax.device_put(on_gpu, on_gpu.sharding.with_memory_kind("pinned_host"))
    x = [on_gpu, on_cpu, pinned]
    for leaf, total in zip(x, tnt.allreduce(x), strict=True):
        assert (total.sharding, total.tolist()) == (leaf.sharding, [2] * 3)

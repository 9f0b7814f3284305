"""JAX's kinds of array. The checks share a job, as each job spends seconds on the import."""

import os
from unittest import mock

import ml_dtypes
import numpy as np
import pytest
from jobs import needs, on_ranks
from values import check_that_it_moves

import tntcomm as tnt
from tntcomm._frameworks import jax_arrays, jax_placement


def check_arrays_that_are_not_one_block(jax):
    from jax.experimental import sparse
    from jax.sharding import Mesh, NamedSharding, PartitionSpec

    x, donated, mesh = jax.numpy.ones(2), jax.numpy.zeros(2), Mesh(jax.devices(), "a")
    jax.jit(lambda x: x + 1, donate_argnums=0)(donated)
    for array, remedy in [
        (jax.device_put(x, NamedSharding(mesh, PartitionSpec("a"))), "2 devices.*device_get"),
        (jax.device_put(x, NamedSharding(mesh, PartitionSpec())), "2 devices.*device_get"),
        (donated, "deleted or donated"),
        (jax.new_ref(x), r"ref\[\.\.\.\]"),
        (sparse.BCOO.fromdense(x), "todense"),
        (x.astype("int4"), "numpy.asarray"),
        (x.astype("float4_e2m1fn"), "numpy.asarray"),
    ]:
        for call in (tnt.broadcast, tnt.assert_identical, lambda out: tnt.allreduce([x], out=out)):
            with pytest.raises(TypeError, match=rf"\[0\] is a .*{remedy}"):
                call([array])


def check_layouts_and_devices(jax):
    from jax.experimental.layout import Format, Layout

    grid = np.arange(6, dtype=np.float32).reshape(2, 3)
    x = jax.device_put(grid, jax.devices()[1])
    for array in (x, jax.device_put(x, Format(Layout((1, 0)), x.sharding))):
        total = tnt.allreduce(array)
        assert (total.tolist(), total.devices()) == ((2 * grid).tolist(), x.devices())


def place_of(array):
    return array.sharding.device_set, array.committed, array.sharding.memory_kind


def placed_arrays(jax):
    """Yield arrays for the shortcut and for DLPack, in each place that one can have."""
    second = jax.devices()[1]
    on_mesh = jax.NamedSharding(jax.make_mesh((1,), ("a",), devices=[second]), jax.P(None, "a"))
    with jax.default_device(second):
        arrays = [jax.numpy.ones((2, 2), dtype) for dtype in ("float32", "int32", "bfloat16")]
        arrays += [jax.numpy.ones((2, 0)), jax.random.split(jax.random.key(0), (2, 2))]
    for x in arrays:
        pinned = x.sharding.with_memory_kind("pinned_host")
        yield from (x, *[jax.device_put(x, place) for place in (second, pinned, on_mesh)])
    yield jax.numpy.ones((2, 2))


def check_results_are_placed_as_inputs(jax):
    rank, other = tnt.get_rank(), 1 - tnt.get_rank()
    for x in placed_arrays(jax):
        results = [
            tnt.broadcast(x),
            tnt.broadcast(None if rank else x, out=x),
            tnt.allgather(x, 1),
            tnt.TensorAllgatherer(x).start(x).wait(),
            tnt.alltoall(x)[0],
            tnt.scatter(x),
            tnt.scatter(None if rank else x, out=x),
            tnt.sendrecv(x, other, other, out=x),
        ]
        if not jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key):
            results += [tnt.allreduce(x), tnt.allreduce(x, "mean"), tnt.reduce_scatter(x)]
        with jax.transfer_guard("disallow_explicit"):
            results.append(tnt.allgather(x))
        for result in results:
            assert place_of(result) == place_of(x)
            assert jax.typeof(result).memory_space == jax.typeof(x).memory_space
        for device in jax.devices():
            with jax.default_device(device):
                assert place_of(tnt.sendrecv(x, other, other)) == ({device}, False, "device")
                assert place_of(tnt.broadcast(x)) == place_of(x)


def check_a_constant_inside_jit_stays_concrete(jax):
    constants, results = [jax.numpy.ones(2, "bfloat16"), jax.random.key(0)], []

    @jax.jit
    def at_once():
        with jax.ensure_compile_time_eval():
            results.extend(tnt.broadcast(constants))

    at_once()
    assert list(map(type, results)) == list(map(type, constants))


def check_64_bits_are_not_narrowed(jax):
    mean = tnt.allreduce(jax.numpy.array([2**24 + 1]), "mean")
    assert (isinstance(mean, jax.Array), mean.tolist()) == (True, [2**24 + 1])
    with jax.enable_x64(True):
        wide = jax.numpy.array([2**40 + 1])
    assert tnt.broadcast(None if tnt.get_rank() else wide).tolist() == [2**40 + 1]
    assert tnt.sendrecv(wide, *[1 - tnt.get_rank()] * 2).tolist() == [2**40 + 1]
    assert not jax.config.jax_enable_x64


def check_plain_arrays_take_the_shortcut(jax):
    leaves = [jax.numpy.ones((2, 3)), jax.numpy.array([True]), jax.numpy.full(2, 1.0)]
    tnt.allgather(leaves)
    with mock.patch.multiple(jax_arrays.Jax, view=None, wrap=None):
        joined = tnt.allgather(leaves)
    for leaf, result in zip(leaves, joined, strict=True):
        assert (result.dtype, result.weak_type) == (leaf.dtype, False)
        # From JAX 0.11 on, `tolist` itself keeps an array from being donated.
        assert (result + 0).tolist() == 2 * (leaf + 0).tolist()
    with jax.transfer_guard("disallow"):
        assert tnt.allreduce(leaves[0]).shape == (2, 3)
    jax.jit(lambda x: x + 1, donate_argnums=0)(leaves[0])
    assert leaves[0].is_deleted()


def check_float8(jax):
    names = [name for name in dir(jax.numpy) if name.startswith("float8_")]
    names = set(names) - {"float8_e5m3fnu"}  # DLPack has no code for it
    assert "float8_e4m3fn" in names
    for dtype in (getattr(ml_dtypes, name) for name in sorted(names)):
        check_that_it_moves(
            lambda bits, dtype=dtype: jax.device_put(bits.view(dtype)),
            dtype,
            lambda array: np.asarray(array).view(np.uint8),
        )


def check_the_copy_that_a_gpus_result_gets(jax):
    shared = jax_arrays.Jax().importer(None)(np.array([2**40]))
    copied = jax_arrays.Jax().copier(None)(shared)
    assert copied.tolist() == [2**40]
    assert copied.unsafe_buffer_pointer() != shared.unsafe_buffer_pointer()
    placed = jax_placement.place(copied, None)
    assert (placed.committed, placed.tolist()) == (False, [2**40])


def check_shared_arrays_are_numpys(jax):
    x = jax.numpy.arange(5.0)
    assert type(tnt.empty_like(x)) is type(tnt.share(x)) is np.ndarray
    assert tnt.share(x).tolist() == x.tolist()


@needs("jax")
@on_ranks(2, 180, new_processes=True)  # JAX reads its variables once
def test_jaxs_kinds():
    os.environ.update(JAX_PLATFORMS="cpu", XLA_FLAGS="--xla_force_host_platform_device_count=2")
    import jax

    check_plain_arrays_take_the_shortcut(jax)
    check_arrays_that_are_not_one_block(jax)
    check_layouts_and_devices(jax)
    check_results_are_placed_as_inputs(jax)
    check_a_constant_inside_jit_stays_concrete(jax)
    check_64_bits_are_not_narrowed(jax)
    check_float8(jax)
    check_shared_arrays_are_numpys(jax)
    check_the_copy_that_a_gpus_result_gets(jax)

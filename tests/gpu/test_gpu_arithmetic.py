"""The kernels give the host's bits, and NCCL is used only where it keeps the rules."""

import itertools

import ml_dtypes
import numpy as np
import pytest
import values
from gpu_jobs import IS_REAL, on_gpus, to_gpu, to_host

import tntcomm as tnt
from tntcomm._names import OPS

# Beyond one tile of every kind, with a tail that no 16-byte access covers.
LENGTH = 16384 + 4096 + 7


def any_bits(dtype, length=LENGTH):
    """Half of any pattern, NaNs and subnormals too; a quarter of zeros; and small numbers."""
    random = np.random.default_rng([tnt.get_rank(), dtype.num])
    if dtype.kind == "b":
        return random.random(length) < 0.5
    array = np.frombuffer(random.bytes(length * dtype.itemsize), dtype).copy()
    array[random.random(length) < 0.3] = 0
    array[::4] = (random.normal(size=array[::4].size) * 9).astype(dtype)
    return array


def assert_hosts_bits(arrays, op, skip=0, **options):
    expected = tnt.allreduce([array[skip:] for array in arrays], op, **options)
    results = tnt.allreduce([to_gpu(array)[skip:] for array in arrays], op, **options)
    for array, result, wanted in zip(arrays, results, expected, strict=True):
        assert result.dtype == wanted.dtype
        assert to_host(result).tobytes() == wanted.tobytes(), (array.dtype, op, skip, options)


def check_every_dtype_and_op():
    arrays = [any_bits(dtype) for dtype in values.NUMERIC]
    for op, skip in itertools.product(OPS, (0, 1)):
        legal = [array for array in arrays if array.dtype in values.dtypes_for(op)]
        assert_hosts_bits(legal, op, skip, algorithm="ring")
        for array in legal if skip else ():  # alone, it is reduced in place, where it is unaligned
            assert_hosts_bits([array], op, skip, algorithm="ring")


def check_compression():
    arrays = [any_bits(np.dtype(name)) for name in ("float32", "float64", "int32")]
    for compression, op, skip in itertools.product(("fp16", "bf16"), ("sum", "mean"), (0, 1)):
        assert_hosts_bits(arrays, op, skip, algorithm="tree", compression=compression)


@on_gpus(2, ["nccl", "staging"])
def test_every_dtype_and_op_gives_the_hosts_bits(cupy):
    check_every_dtype_and_op()


@on_gpus(2, ["nccl", "staging"])
def test_compression_gives_the_hosts_bits(cupy):
    check_compression()


@on_gpus(3)
def test_auto_keeps_the_rules_that_nccl_would_break(cupy):
    def reduced(number, dtype, op, **options):
        return to_host(tnt.allreduce(to_gpu(np.full(5, number, dtype)), op, **options))[0]

    rank = tnt.get_rank()
    for op, dtype in itertools.product(("min", "max"), ("float16", "float32", "float64")):
        assert np.isnan(reduced(np.nan if rank == 1 else rank, dtype, op))
    assert reduced(65504, "float16", "mean") == 65504
    assert reduced(60000, "float32", "mean", compression="fp16") == pytest.approx(60000, rel=2e-3)
    assert float(reduced(2**rank, ml_dtypes.bfloat16, "mean")) == pytest.approx(7 / 3, rel=2**-7)
    assert reduced(30000, "int16", "sum") == 90000 - 65536
    assert (reduced(rank, "bool", "and"), reduced(rank, "bool", "or")) == (False, True)
    assert reduced(1 + 1j, "complex64", "prod") == -2 + 2j
    assert reduced(rank * 1j, "complex64", "sum") == 3j
    assert reduced(rank**2, "int32", "mean") == 5 / 3


@on_gpus(3, ["nccl"])
def test_a_mean_is_a_sum_that_is_then_divided(cupy):
    # The sums are exact, so the division is the only rounding.
    for dtype in map(np.dtype, (ml_dtypes.bfloat16, "float32", "float64", "complex64")):
        terms = [(np.arange(5) * 7 + rank**2).astype(dtype) for rank in range(3)]
        expected = tnt.allreduce(terms[tnt.get_rank()], "mean", algorithm="ordered")
        x = to_gpu(terms[tnt.get_rank()])
        # Only a lone leaf travels where it lies.
        for result in (tnt.allreduce(x, "mean"), tnt.allreduce([x, x], "mean")[0]):
            assert to_host(result).tobytes() == expected.tobytes(), dtype
    most = to_gpu(np.full(5, 60000, np.float16))
    assert to_host(tnt.allreduce(most, "mean", algorithm="nccl")) == pytest.approx(60000, rel=2e-3)


@on_gpus(3, ["nccl"])
def test_nccls_own_collectives(cupy):
    rank = tnt.get_rank()
    large, small = np.arange(1_200_000, dtype=np.float32) % 251, np.arange(5.0)

    def value(rank):
        return {"large": large * (rank + 1), "small": small + rank, "int": np.int8([rank, 100])}

    x = {key: to_gpu(array) for key, array in value(rank).items()} | {"host": float(rank)}
    for op in ("sum", "mean", "prod", "min", "max"):
        result = tnt.allreduce(x, op, algorithm="nccl")
        assert result.pop("host") == getattr(np, op)([0.0, 1.0, 2.0])
        for key, leaf in result.items():
            expected = values.reduced([value(each)[key] for each in range(3)], op)
            np.testing.assert_allclose(to_host(leaf), expected, rtol=1e-6)

    assert np.array_equal(to_host(tnt.broadcast(x, 2, algorithm="nccl")["large"]), large * 3)
    for lengths in ([1_100_000] * 3, [0, 1_200_000, 5], [1_200_000, 1_100_000, 1_150_000]):
        pieces = [x["large"][: lengths[rank]], x["small"][:rank]]
        gathered = list(map(to_host, tnt.allgather(pieces, algorithm="nccl")))
        expected = np.concatenate([value(each)["large"][:n] for each, n in enumerate(lengths)])
        assert np.array_equal(gathered[0], expected)
        assert gathered[1].tolist() == [1, 2, 3]


@pytest.mark.slow
@on_gpus(2)
def test_a_value_of_many_windows_and_fragments(cupy):
    # A fragment has 64 MiB. The stand-in is slow, so on it the ring's chunks have only one.
    rank, ramp = tnt.get_rank(), np.arange(35_000_001 if IS_REAL else 17_000_011, dtype=np.int32)
    x = [to_gpu(ramp + rank), ramp[:1_500_000] * rank, to_gpu(np.int8([1, 2, 3]))]
    for algorithm in ("auto", "ring", "tree"):
        on_gpu, on_host, last = map(to_host, tnt.allreduce(x, algorithm=algorithm))
        assert np.array_equal(on_gpu, 2 * ramp + 1)
        assert np.array_equal(on_host, ramp[:1_500_000])
        assert last.tolist() == [2, 4, 6]
        assert np.array_equal(to_host(tnt.broadcast(x, 1, algorithm=algorithm)[0]), ramp + 1)
        gathered = to_host(tnt.allgather(x[0][: 17_000_000 * rank + 9], algorithm=algorithm))
        assert np.array_equal(gathered, np.concatenate([ramp[:9], ramp[:17_000_009] + 1]))


@on_gpus(2)
def test_more_leaves_than_one_upload_holds(cupy):
    whole = to_gpu(np.arange(9000) + tnt.get_rank())
    out = cupy.empty(whole.shape, whole.dtype)
    starts = range(0, 9000, 3)
    tnt.allreduce([whole[i : i + 3] for i in starts], out=[out[i : i + 3] for i in starts])
    assert np.array_equal(to_host(out), 2 * np.arange(9000) + 1)

"""Nested values, and NumPy's answers for them.

A value has a *form*, which is the same on every rank. From it any rank can work out every rank's
data, and dress its own in strides, byte order, kinds and key order of its own.
"""

import collections
import dataclasses
import warnings

import ml_dtypes
import numpy as np

import tntcomm as tnt
from tntcomm._native.codes import TYPE_NAMES

Pair = collections.namedtuple("Pair", "left right")

NUMERIC = [np.dtype(ml_dtypes.bfloat16 if name == "bfloat16" else name) for name in TYPE_NAMES]
MOVED_ONLY = [
    np.dtype(spelled)
    for spelled in ("M8[s]", "m8[ns]", "S3", "U2", [("id", "i2"), ("at", "f8", (2,))])
]
PYTHON_TYPES = [np.dtype(name) for name in ("bool", "int64", "float64", "complex128")]


@dataclasses.dataclass(frozen=True)
class Leaf:
    dtype: np.dtype
    shape: tuple
    seed: int


def map_leaves(function, form, reverse_keys=False):
    def visit(child):
        return map_leaves(function, child, reverse_keys)

    if isinstance(form, dict):
        return {key: visit(form[key]) for key in (reversed(form) if reverse_keys else form)}
    if isinstance(form, Pair):
        return Pair(*map(visit, form))
    if isinstance(form, list | tuple):
        return type(form)(map(visit, form))
    return None if form is None else function(form)


def pair_leaves(form, value):
    """Yield (leaf of the form, leaf of the value), asserting that the structures are the same."""
    if isinstance(form, dict | list | tuple):
        assert type(value) is type(form)
        assert len(value) == len(form)
        for key in form if isinstance(form, dict) else range(len(form)):
            yield from pair_leaves(form[key], value[key])
    elif form is None:
        assert value is None
    else:
        yield form, value


def dtypes_for(op):
    if op.startswith("bit"):
        return [dtype for dtype in NUMERIC if dtype.kind in "biu"]
    return NUMERIC[1:] if op in ("sum", "prod") else NUMERIC


def is_inexact(dtype):
    return dtype.kind in "fc" or dtype == ml_dtypes.bfloat16


def data(leaf, rank, shape=None):
    """Floats are ones whose sums and products are exact in any order, with a few NaNs and infs."""
    random = np.random.default_rng([leaf.seed, rank])
    shape = leaf.shape if shape is None else shape
    if leaf.dtype.kind == "c":
        parts = random.choice([-1, 0, 1], (2, *shape))
        return np.array(parts[0] + 1j * parts[1], leaf.dtype)
    if is_inexact(leaf.dtype):
        pool = [-2, -1, -0.5, 0, 0.5, 1, 2] * 8 + [np.nan, np.inf, -np.inf]
        return np.array(random.choice(pool, shape)).astype(leaf.dtype)
    if leaf.dtype.kind in "bSU" or leaf.dtype.names:
        return np.array(random.integers(0, 2 if leaf.dtype.kind == "b" else 99, shape)).astype(
            leaf.dtype
        )
    raw = np.frombuffer(random.bytes(int(np.prod(shape)) * leaf.dtype.itemsize), np.int8)
    integers = raw.view(f"i{leaf.dtype.itemsize}") * (
        random.random(raw.size // leaf.dtype.itemsize) > 0.2
    )
    return integers.view(leaf.dtype).reshape(shape)


def dress(array, seed, writable=False):
    """Return the same data in one of the many ways that users hold it."""
    style = np.random.default_rng(seed).integers(10)
    array = array.copy()
    if style == 0 and array.ndim:
        return np.asfortranarray(array)
    if style == 1 and array.ndim:
        return np.repeat(array, 2, axis=-1)[..., ::2]
    if style == 2 and array.ndim:
        return array[::-1].copy()[::-1]
    if style == 3 and array.dtype != ml_dtypes.bfloat16:
        return array.astype(array.dtype.newbyteorder())
    if style == 4:
        unaligned = np.ndarray(array.shape, array.dtype, bytearray(array.nbytes + 1), offset=1)
        unaligned[...] = array
        return unaligned
    if style in (5, 6) and not array.ndim and array.dtype in NUMERIC and not writable:
        return array.item() if style == 5 and array.dtype in PYTHON_TYPES else array[()]
    array.flags.writeable = writable or style != 7
    return array


class Holder:
    """Where a test's leaves live: here, on the host."""

    def dress(self, array, leaf, seed, rank, writable):
        return dress(array, [seed, leaf.seed, rank, writable], writable)

    def to_numpy(self, value):
        return value

    def share_memory(self, one, other):
        return np.shares_memory(one, other)


def reduced(arrays, op):
    stack = np.stack(arrays)
    dtype = stack.dtype
    wide = stack.astype(np.float32) if is_inexact(dtype) and dtype.itemsize == 2 else stack
    with warnings.catch_warnings(action="ignore"):
        if op == "mean" and not is_inexact(dtype):
            return np.array(stack.astype(np.float64).mean(axis=0))
        if op in ("sum", "prod"):
            return np.array(getattr(wide, op)(axis=0, dtype=wide.dtype)).astype(dtype)
        if op.startswith("bit"):
            return np.array(getattr(np, f"bitwise_{op[3:]}").reduce(stack, dtype=dtype))
        method = {"and": "all", "or": "any"}.get(op, op)
        return np.array(getattr(wide, method)(axis=0)).astype(dtype)


def identity(array, op):
    dtype = array.dtype
    if op == "bitand":
        return np.asarray(~np.zeros_like(array))
    if op not in ("min", "max"):
        return np.full_like(array, op in ("prod", "and"))
    if dtype.kind in "iu":
        return np.full_like(array, np.iinfo(dtype).max if op == "min" else np.iinfo(dtype).min)
    extreme = np.inf if op == "min" else -np.inf
    return np.full_like(
        array, {"b": op == "min", "c": complex(extreme, extreme)}.get(dtype.kind, extreme)
    )


def tolerance(leaf, op, size):
    if op != "mean":
        return 0
    if is_inexact(leaf.dtype):
        return 2 * size * float(ml_dtypes.finfo(leaf.dtype).eps)
    return 2.0 ** (8 * leaf.dtype.itemsize) * 1e-15


def usable(algorithm, op, form):
    """MPI's own has fewer ops and its own rules for NaN; `test_algorithms.py` goes through them."""
    dtypes = {leaf.dtype for leaf, _ in pair_leaves(form, form)}
    is_plain = op in ("sum", "mean") and all(dtype.itemsize > 2 for dtype in dtypes)
    return algorithm if algorithm != "mpi" or is_plain else "auto"


def shortened(leaf, rank, axis):
    """Give a rank all, half or none of the leaf's length on the axis."""
    shape = list(leaf.shape)
    if shape:
        shape[axis or 0] = shape[axis or 0] * ((leaf.seed + rank) % 3) // 2
    return dataclasses.replace(leaf, shape=tuple(shape))


def piece(leaf, rank, axis, uneven):
    """Return one rank's data for an allgather."""
    return data(shortened(leaf, rank, axis) if uneven else leaf, rank)


def split(members, colors, keys, color):
    """Return the members that `Group.split` puts in the group of a color."""
    alike = [rank for rank, each in enumerate(colors) if each == color]
    return tuple(members[rank] for rank in sorted(alike, key=keys.__getitem__))


def native(value):
    array = np.asarray(value)
    return (
        array
        if array.dtype.isnative and not array.dtype.names
        else array.astype(array.dtype.newbyteorder("="))
    )


def assert_same(result, expected, tolerance=0):
    result = native(result)
    assert (result.dtype, result.shape) == (expected.dtype, expected.shape)
    if not is_inexact(expected.dtype):
        assert result.tobytes() == expected.tobytes()
        return
    wide = np.complex128 if expected.dtype.kind == "c" else np.float64
    np.testing.assert_allclose(result.astype(wide), expected.astype(wide), rtol=0, atol=tolerance)


def check_that_it_moves(from_bits, dtype, to_bits):
    """On 2 ranks: a library's array of a one-byte dtype keeps its bits, and pairs with NumPy's."""
    bits, rank = np.arange(256, dtype=np.uint8).reshape(2, 128), tnt.get_rank()
    own = from_bits(bits)
    x = bits.view(dtype) if rank else own
    tnt.assert_identical(x)
    for result, like, expected in [
        (tnt.allgather(x, 1), x, np.hstack([bits, bits])),
        (tnt.broadcast(x, 1), x, bits),
        (tnt.alltoall(x)[0], x, bits[[rank, rank]]),
        (tnt.broadcast(None if rank else x), own, bits),
        (tnt.scatter(None if rank else x), own, bits[[rank]]),
        (tnt.sendrecv(own, 1 - rank, 1 - rank), own, bits),
    ]:
        assert (type(result), result.dtype) == (type(like), like.dtype)
        got = to_bits(result) if like is own else result.view(np.uint8)
        np.testing.assert_array_equal(got, expected)

"""No result depends on the way in which its data moves, nor on the trials that choose a way."""

import contextlib

import numpy as np
from jobs import forced_way, on_ranks

import tntcomm as tnt

WAYS = [*[None] * 20, *[0, 1, 2, 3, 4] * 3]  # the first trials, and then each way at each shift


def shifted(length, shift):
    """A zeroed array that starts so many elements past a cache line."""
    memory = np.zeros(length + 32, np.float32)
    return memory[-memory.ctypes.data % 64 // 4 + shift :][:length]


@on_ranks(2, 120)
def test_every_way_gives_the_same_bits():
    rank, other = tnt.get_rank(), 1 - tnt.get_rank()
    for length in (3002, 40_002, 1_100_002):
        both, half = np.random.default_rng(0).random((2, length), np.float32), length // 2
        total, own = both[0] + both[1], slice(rank * half, (rank + 1) * half)
        calls = [
            (tnt.allreduce, total),
            (lambda x, out: tnt.allreduce(x, "max", out=out), both.max(axis=0)),
            (lambda x, out: tnt.reduce(x, root=1, out=out), total if rank else None),
            (tnt.reduce_scatter, total[own]),
            (tnt.scan, total if rank else both[0]),
            (lambda x, out: tnt.broadcast(x if rank else None, 1), both[1]),
            (tnt.allgather, both.ravel()),
            (lambda x, out: tnt.scatter(None if rank else x, out=out), both[0, own]),
            (lambda x, out: tnt.alltoall(x, out=out)[0], both[:, own].ravel()),
            (lambda x, out: tnt.sendrecv(x, other, other, out=out), both[other]),
        ]
        for call, expected in calls:
            for turn, way in enumerate(WAYS):
                out = None if expected is None else shifted(len(expected), (4, 0, 1)[turn % 3])
                with contextlib.nullcontext() if way is None else forced_way(way):
                    result = call(both[rank] * 2**turn, out=out)
                assert result is None if out is None else np.array_equal(result, expected * 2**turn)

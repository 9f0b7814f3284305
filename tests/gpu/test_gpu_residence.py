"""Every call keeps large leaves on the GPU, and gives what the same call gives on the host."""

import numpy as np
from gpu_jobs import IS_REAL, on_gpus, running_count, to_gpu, to_host
from jobs import open_group

import tntcomm as tnt

ROWS = 12_001
# Tables of moves, and the ids with which IPC is tested.
MOST_BYTES_BY_HOST = 32 * 1024


def calls(group):
    """Each takes a value, and returns its result with nothing but arrays in a list."""
    rank, size = group.rank, group.size
    right, left, last = (rank + 1) % size, (rank - 1) % size, size - 1
    splits = [ROWS - 7 * last, *[7] * last]

    def relay(x, **options):
        if rank == 0:
            return tnt.send(x, last, group=group)
        return tnt.recv(0, group=group, **options) if rank == last else None

    def scatter_into(x):
        out = [leaf[: len(np.array_split(range(ROWS), size)[rank])] for leaf in x]
        return tnt.scatter(None, out=out, group=group) if rank else tnt.scatter(x, group=group)

    return {
        "broadcast to None": lambda x: tnt.broadcast(x if rank == 1 else None, 1, group=group),
        "started": lambda x: tnt.start(tnt.broadcast, None if rank else x, group=group).wait(),
        "allreduce": lambda x: tnt.allreduce(x, group=group),
        "allgather": lambda x: tnt.allgather([leaf[rank:] for leaf in x], group=group),
        "reduce": lambda x: tnt.reduce(x, "mean", 1, group=group),
        "reduce by max": lambda x: tnt.reduce(x, "max", last, group=group),
        "reduce_scatter": lambda x: tnt.reduce_scatter(x, group=group),
        "even reduce_scatter": lambda x: tnt.reduce_scatter(x[0][1:], "mean", group=group),
        "reduce_scatter by min": lambda x: tnt.reduce_scatter(x, "min", group=group),
        "gather": lambda x: tnt.gather([leaf[rank:] for leaf in x], 1, group=group),
        "scatter": lambda x: tnt.scatter(x, last, group=group),
        "scatter to None": lambda x: tnt.scatter(None if rank else x, 0, 1, group=group),
        "splits": lambda x: tnt.scatter(x, splits=None if rank else splits, group=group),
        "alltoall": lambda x: tnt.alltoall(x, group=group)[0],
        "uneven alltoall": lambda x: tnt.alltoall(x, np.roll(splits, rank), group=group)[0],
        "scan": lambda x: tnt.scan(x, group=group),
        "exclusive scan": lambda x: tnt.scan(x, "max", exclusive=True, group=group),
        "send": relay,
        "sendrecv": lambda x: tnt.sendrecv(x, right, left, group=group),
        "sendrecv in place": lambda x: tnt.sendrecv(x, right, left, out=x, group=group),
        "send into out": lambda x: relay(x, out=x),
        "scatter into out": scatter_into,
    }


def leaves_of(result):
    return [] if result is None else result if isinstance(result, list) else [result]


def bytes_by_host():
    return (
        0 if IS_REAL else running_count("bytes through the host") + running_count("bytes uploaded")
    )


def check_calls(cupy, group, dress=to_gpu):
    random = np.random.default_rng(group.rank)
    for name, call in calls(group).items():
        # Multiples of 6 have exact means on 2 and 3 ranks.
        x = [6 * random.integers(-99, 99, (ROWS, n)).astype(t) for n, t in ((99, "f4"), (3, "i8"))]
        on_gpu = [to_gpu(x[0]), dress(x[1])]
        before = bytes_by_host()
        results = leaves_of(call(on_gpu))
        cupy.cuda.get_current_stream().synchronize()
        assert bytes_by_host() - before < MOST_BYTES_BY_HOST, name
        for result, given, wanted in zip(results, on_gpu, leaves_of(call(x)), strict=False):
            assert type(result) is type(given), name
            np.testing.assert_array_equal(to_host(result), wanted, name, strict=True)
        assert len(results) == len(leaves_of(call(x))), name


@on_gpus(3, ["nccl", "ipc"], timeout=240)
def test_no_call_goes_through_the_host(cupy):
    check_calls(cupy, open_group("shared"))


@on_gpus(2, ["nccl", "shared"], timeout=240)
def test_nor_does_one_with_leaves_on_the_host_too_or_without_shared_memory(cupy):
    check_calls(cupy, open_group("mpi"), dress=np.copy)

"""Collectives on shared arrays keep their promises, though ranks write to each other's memory."""

import ctypes
import mmap
import os
import signal
from pathlib import Path

import numpy as np
import pytest
import shared_rank
from jobs import distinct, on_ranks, open_group, wait_until

import tntcomm as tnt

pytestmark = pytest.mark.no_mpi

LENGTH = 3 << 20  # of float32, which takes three steps
UNTOUCHED = -7
_libc = ctypes.CDLL(None)
_handlers = []


def stop_on_touching(element):
    """Stop this process when it next touches that page, as a debugger or a scheduler might."""
    page = ctypes.c_void_p(element.ctypes.data // mmap.PAGESIZE * mmap.PAGESIZE)

    @ctypes.CFUNCTYPE(None, ctypes.c_int)
    def stop(number):
        _libc.mprotect(page, mmap.PAGESIZE, mmap.PROT_READ | mmap.PROT_WRITE)
        signal.raise_signal(signal.SIGSTOP)

    shared_rank.spoil()
    _handlers.append(stop)
    _libc.signal(signal.SIGSEGV, stop)
    assert _libc.mprotect(page, mmap.PAGESIZE, 0) == 0


def await_stop(process):
    wait_until(lambda: Path(f"/proc/{process}/stat").read_text().rpartition(") ")[2][0] == "T")


def resume(process):
    await_stop(process)
    os.kill(process, signal.SIGCONT)


def filled(value, length=LENGTH):
    array = tnt.empty(length, np.float32)
    array[:] = value
    return array


@on_ranks(3)
def test_a_mismatch_touches_no_output():
    rank, x, out = tnt.get_rank(), filled(1, 300_000), filled(UNTOUCHED, 900_000)
    end = 300_000 - 3 * (rank == 2)
    for call in (
        lambda: tnt.allreduce(x[:end], out=out[:end]),
        lambda: tnt.allreduce(x, "max" if rank else "sum", out=x),
        lambda: tnt.reduce(x, root=rank % 2, out=out[:300_000]),
        lambda: tnt.reduce_scatter(x[:end], out=out[: end // 3]),
        lambda: tnt.broadcast(x[:end], out=out[:end]),
        lambda: tnt.allgather(x.copy(), out=out, name=str(end)),
        lambda: tnt.alltoall(x.copy(), out=out[:300_000], name=str(end)),
    ):
        with pytest.raises(tnt.MismatchError):
            call()
        tnt.barrier()
        assert ((x == 1).all(), (out == UNTOUCHED).all()) == (True, True)
    assert distinct(tnt.allreduce(x, out=x)) == {3}


# Each gives a collective, its input and its output, with which rank 1 writes to rank 0's memory.
PUSHES = {
    "allreduce": lambda x, out: (tnt.allreduce, x, out),
    "allreduce in place": lambda x, out: (tnt.allreduce, x, x),
    "reduce": lambda x, out: (tnt.reduce, x, out),
    "allgather": lambda x, out: (tnt.allgather, x[: LENGTH // 2].copy(), out),
    "alltoall": lambda x, out: (tnt.alltoall, x.copy(), out),
}


@on_ranks(2, 120)
def test_a_rank_that_resumes_writes_nothing_to_one_that_has_raised():
    rank, processes = tnt.get_rank(), tnt.allgather(os.getpid()).tolist()
    for name, stops_at in [*((name, 900_000) for name in PUSHES), ("allreduce", 2_000_000)]:
        group, x, memory = open_group("shared"), filled(1), filled(UNTOUCHED, LENGTH + 200)
        collective, x, out = PUSHES[name](x, memory[100:-100])
        group.timeout = 30 if rank else 0.3
        if rank:
            stop_on_touching(x[stops_at:])
        tnt.barrier()
        with pytest.raises(tnt.PeerLostError if rank else tnt.CommTimeoutError):
            collective(x, out=out, group=group)
        kept = out.copy()
        if rank == 0:
            resume(processes[1])
        tnt.barrier()
        assert np.array_equal(out, kept), name
        assert set(memory[:100]) == set(memory[-100:]) == {UNTOUCHED}
        # The arrays still serve, and the peer must not read what the file holds of them now.
        out[:] = rank + 5
        assert set(tnt.allreduce(out, out=out)[::100]) == {11}


@on_ranks(2)
def test_a_rank_that_arrives_after_its_peer_has_raised_writes_nothing():
    group, x, out = open_group("shared"), filled(1), filled(UNTOUCHED)
    group.timeout = 0.1
    for turn, error in enumerate([tnt.CommTimeoutError, tnt.PeerLostError]):
        if turn == tnt.get_rank():
            with pytest.raises(error):
                tnt.allreduce(x, out=out, group=group)
        tnt.barrier()
    assert set(out[::100]) == {UNTOUCHED}
    assert set(tnt.allreduce(x, out=out)[::100]) == {2}
    assert tnt.Group()._communicator.direct_transfers == 1


@pytest.mark.parametrize("path", ["shared", "blocks"])
@on_ranks(3)
def test_a_rank_that_resumes_reading_raises(path):
    rank, processes = tnt.get_rank(), tnt.allgather(os.getpid()).tolist()
    group, x, out = open_group(path), filled(1, 200_000), np.zeros(200_000, np.float32)
    group.timeout = 0.3 if rank == 0 else 30
    if rank == 1:
        stop_on_touching(out[100_000:])
    tnt.barrier()
    if rank == 2 and path == "blocks":  # another host may have had all its data in time
        tnt.start(tnt.broadcast, x, out=out, group=group)
    else:
        with pytest.raises(tnt.CommError):
            tnt.broadcast(x, out=out, group=group)
    if rank == 0:
        x[:] = 2
        resume(processes[1])
    tnt.barrier()


@on_ranks(3)
def test_a_failure_loses_no_write_of_another_group_to_the_same_memory():
    rank, processes = tnt.get_rank(), tnt.allgather(os.getpid()).tolist()
    failing, healthy = (tnt.Group().split(None if rank == absent else 0) for absent in (2, 1))
    x, out = filled(1, 200_000), filled(UNTOUCHED, 400_001)
    if rank:
        stop_on_touching(x[150_000:])
    tnt.barrier()
    if rank == 2:
        tnt.allreduce(x, out=out[:200_000], group=healthy)
    elif rank == 0:
        request = tnt.start(tnt.allreduce, x, out=out[:200_000], group=healthy)
        await_stop(processes[2])
        failing.timeout = 0.3
    if rank < 2:
        with pytest.raises(tnt.CommError):
            tnt.allreduce(x, out=out[200_000:-1], group=failing)
    if rank == 0:
        out[200_000:] = UNTOUCHED
        resume(processes[1])
        resume(processes[2])
        request.wait()
    tnt.barrier()
    assert rank == 1 or (set(out[:200_000]), set(out[200_000:])) == ({2}, {UNTOUCHED})

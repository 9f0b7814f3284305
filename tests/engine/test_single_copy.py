"""Large transfers read a peer's memory, where the host lets them."""

import ctypes
import platform
import signal
import struct

import numpy as np
import pytest
from jobs import BY_CMA, forced_way, on_ranks

import tntcomm as tnt
from tntcomm import testing

READ_CALL = {"x86_64": 310, "aarch64": 270}.get(platform.machine())


@forced_way(BY_CMA)
def trade(rank, size):
    """One leaf, several with gaps between them, too many to be worth it, and unequal ones."""
    ramp = np.arange(700_001, dtype=np.int32)
    for make in (
        lambda r: [ramp + r],
        lambda r: [np.int8(r), (ramp + r).astype(float), ramp[:0], ramp[:50_000] - r],
        lambda r: [ramp[:100] + r + index for index in range(300)],
    ):
        for x in (make(rank), make(rank) if rank == 1 else None):
            assert all(map(np.array_equal, tnt.broadcast(x, 1), make(1)))
    pieces = [ramp[: 300_000 * r] - r for r in range(size)]
    assert np.array_equal(tnt.allgather(pieces[rank]), np.concatenate(pieces))
    assert np.array_equal(
        tnt.allgather(ramp + rank), np.concatenate([ramp + r for r in range(size)])
    )
    gathered = tnt.gather(pieces[rank], 1)
    assert gathered is None if rank != 1 else np.array_equal(gathered, np.concatenate(pieces))
    share = np.array_split(ramp, size)[rank]
    assert np.array_equal(tnt.scatter(ramp if rank == 1 else None, 1), share)
    received, _ = tnt.alltoall(pieces[rank])
    assert np.array_equal(received, np.concatenate([np.array_split(p, size)[rank] for p in pieces]))


def forbid_reading_others():
    """Have the kernel refuse this thread's process_vm_readv. Return a list of the attempts."""
    attempts = []
    signal.signal(signal.SIGSYS, lambda *_: attempts.append(1))
    load_call, jump_if_equal, give, trap, allow = 0x20, 0x15, 0x06, 0x00030000, 0x7FFF0000
    steps = [
        (load_call, 0, 0, 0),
        (jump_if_equal, 0, 1, READ_CALL),
        (give, 0, 0, trap),
        (give, 0, 0, allow),
    ]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    prctl, no_new_privileges, set_seccomp, by_filter = ctypes.CDLL(None).prctl, 38, 22, 2
    assert prctl(no_new_privileges, 1, 0, 0, 0) == 0
    assert prctl(set_seccomp, by_filter, struct.pack("HP", len(steps), ctypes.addressof(code))) == 0
    return attempts


@on_ranks(3)
def test_results():
    trade(tnt.get_rank(), 3)


@pytest.mark.skipif(READ_CALL is None, reason="needs the system call's number")
@pytest.mark.parametrize(("setting", "expected"), [("1", [1, 0]), ("0", [0, 0])])
def test_after_one_refusal_all_ranks_copy_twice(monkeypatch, setting, expected):
    def job():
        rank = tnt.get_rank()
        attempts = forbid_reading_others() if rank == 0 else []
        trade(rank, 2)
        return len(attempts)

    monkeypatch.setenv("TNTCOMM_SINGLE_COPY", setting)
    assert testing.run(job, 2) == expected


@pytest.mark.skipif(READ_CALL is None, reason="needs the system call's number")
@pytest.mark.parametrize(("setting", "expected"), [("1", [1, 0]), ("0", [0, 0])])
def test_after_one_refusal_a_receiver_has_messages_streamed(monkeypatch, setting, expected):
    @forced_way(BY_CMA)
    def job():
        rank, ramp = tnt.get_rank(), np.arange(100_000)
        attempts = forbid_reading_others() if rank == 0 else []
        for _ in range(5):
            received = tnt.sendrecv([ramp + rank, ramp], 1 - rank, 1 - rank)
            assert np.array_equal(received, [ramp + 1 - rank, ramp])
        return len(attempts)

    monkeypatch.setenv("TNTCOMM_SINGLE_COPY", setting)
    assert testing.run(job, 2) == expected


@on_ranks(2)
@forced_way(BY_CMA)
def test_a_root_that_has_given_up_hands_out_no_changed_data():
    group, x = tnt.Group([0, 1]), np.ones(100_000)
    group.timeout = 0.2
    if group.rank == 0:
        with pytest.raises(tnt.CommTimeoutError):
            tnt.broadcast(x, out=x, group=group)
        x[:] = 2
    tnt.barrier()
    if group.rank == 1:
        with pytest.raises(tnt.PeerLostError):
            tnt.broadcast(x, group=group)
    tnt.barrier()

import concurrent.futures
import ctypes
import gc
import sys
import time
import warnings

import numpy as np
import pytest
from jobs import (
    PATHS,
    algorithms,
    distinct,
    needs_mpi,
    on_all_paths,
    on_ranks,
    open_group,
    wait_until,
    warnings_logged,
)

import tntcomm as tnt


@on_all_paths(2)
def test_requests_proceed_while_python_holds_the_gil(group):
    sys.setswitchinterval(1000)  # no other thread can take the GIL from this one
    sleep_with_the_gil = ctypes.PyDLL(None).usleep
    x = np.ones(1_000_000)
    out = np.zeros_like(x)
    for algorithm in algorithms(group):
        out[:] = 0
        requests = [
            tnt.TensorAllgatherer(x, group, algorithm=algorithm).start(x[: group.rank + 5]),
            tnt.TensorBroadcaster(None, 0, group, algorithm=algorithm).start(
                None if group.rank else x
            ),
            tnt.TensorAllreducer(x, group, algorithm=algorithm).start(x, out),
        ]
        deadline = time.monotonic() + 30
        while out[-1] != 2:
            assert time.monotonic() < deadline
            sleep_with_the_gil(10_000)
        assert [request.wait().sum() for request in requests] == [11, 1e6, 2e6]


@on_all_paths(3)
def test_calls_pair_in_the_order_they_were_started(group):
    plan = tnt.TensorAllreducer(np.ones(50_000), group)
    first = [plan.start(np.full(50_000, float(i))) for i in range(20)]
    between = tnt.allreduce(-1, group=group)
    last = [tnt.Barrier(group).start(), plan.start(np.full(50_000, 20.0))]
    order = np.random.default_rng(group.rank).permutation(20)
    assert [set(first[i].wait()) for i in order] == [{3 * i} for i in order]
    assert (between, set(last[1].wait()), last[0].done(), last[0].wait()) == (-3, {60}, True, None)
    assert last[1].wait() is last[1].wait()


@on_all_paths(2)
def test_a_request_is_not_done_until_all_have_started_it(group):
    for algorithm in algorithms(group):
        barrier = tnt.Barrier(group, algorithm=algorithm)
        if group.rank == 0:
            request = barrier.start()
            time.sleep(0.05)
            assert not request.done()
        tnt.barrier()
        if group.rank == 1:
            request = barrier.start()
        wait_until(request.done)


@on_all_paths(2)
def test_an_error_belongs_to_its_own_request(group):
    values = [1, np.ones(group.rank), 3]
    requests = [tnt.TensorAllreducer(x, group).start(x) for x in values]
    assert (requests[2].wait(), requests[0].wait()) == (6, 2)
    for _ in range(2):
        with pytest.raises(tnt.MismatchError):
            requests[1].wait()


@on_all_paths(2)
def test_a_dropped_request_still_takes_its_turn(group):
    own = open_group("mpi")
    if group.rank == 0:
        tnt.TensorAllreducer(np.ones(500_000), own).start(np.ones(500_000))
        del own
        gc.collect()
        clutter = [np.full(500_000, 7.0) for _ in range(4)]
    tnt.barrier(group=group)
    if group.rank == 1:
        assert distinct(tnt.allreduce(np.ones(500_000), group=own)) == {2}
    tnt.barrier(group=group)
    assert group.rank or distinct(np.concatenate(clutter)) == {7}


def cross_two_groups():
    for path in PATHS:
        groups = [open_group(path), open_group(path)]
        started, blocking = groups[:: 1 if tnt.get_rank() else -1]
        x = np.ones(300_000)
        request = tnt.TensorAllreducer(x, started).start(x)
        assert distinct(tnt.allreduce(x, group=blocking)) == distinct(request.wait()) == {2}


@on_ranks(2)
def test_no_group_waits_behind_another():
    cross_two_groups()


@needs_mpi
@on_ranks(2, new_processes=True)
def test_requests_advance_below_mpi_thread_multiple():
    import mpi4py

    mpi4py.rc.thread_level = "single"
    group = open_group("mpi")
    with warnings.catch_warnings(action="error"):
        with pytest.raises(TypeError):
            tnt.allreduce("text", group=group)
        if tnt.get_rank() == 0:
            with pytest.raises(RuntimeWarning, match="MPI_THREAD_MULTIPLE"):
                tnt.TensorAllreducer(1, group).start(1)
        else:
            assert tnt.allreduce(10, group=group) == 11
        assert tnt.allreduce(100, group=group) == 200
    with warnings.catch_warnings(record=True) as caught:
        cross_two_groups()
    request = tnt.Barrier(algorithm="ring").start()
    wait_until(request.done)
    assert len(caught) == tnt.get_rank()


@on_ranks(2)
def test_threads_work_at_once():
    groups = [open_group(path) for path in PATHS * 2]

    def alone(number):
        x = np.full(3000, number)
        plan = tnt.TensorAllreducer(x, groups[number])
        return {int((plan.start(x).wait() + plan.allreduce(x))[-1]) for _ in range(300)}

    def on_one_group(_):
        return {tnt.allreduce(1) for _ in range(2000)}

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert list(pool.map(alone, range(4))) == [{0}, {4}, {8}, {12}]
        assert list(pool.map(on_one_group, range(4))) == [{2}] * 4


@on_ranks(2)
def test_threads_may_wait_for_one_request():
    x = [np.ones((100, 100))[::2]] * 20
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        for _ in range(50):
            time.sleep(0.002 * tnt.get_rank())
            request = tnt.TensorAllreducer(x).start(x)
            results = list(pool.map(tnt.Request.wait, [request] * 4))
            assert all(result is results[0] for result in results)


@on_ranks(2)
def test_threads_may_split_their_groups_at_once():
    def split(parent):
        return {tnt.allreduce(1, group=parent.split(0)) for _ in range(20)}

    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        assert list(pool.map(split, [open_group("shared") for _ in range(3)])) == [{2}] * 3


@on_ranks(2, new_processes=True)
def test_requests_advance_where_no_thread_can_be_started():
    groups = [open_group(path) for path in PATHS]
    libc, attributes = ctypes.CDLL(None), ctypes.create_string_buffer(256)
    libc.pthread_attr_init(attributes)
    libc.pthread_attr_setstacksize(attributes, ctypes.c_size_t(1 << 60))
    assert libc.pthread_setattr_default_np(attributes) == 0
    with warnings.catch_warnings(record=True) as caught:
        for group in groups:
            request = tnt.TensorAllreducer(np.ones(300_000), group).start(np.ones(300_000))
            wait_until(request.done)
            assert distinct(request.wait()) == {2}
        cross_two_groups()
    assert ["refused to start" in str(each.message) for each in caught] == [True]


@on_ranks(2)
def test_the_most_requests_may_fail_at_once():
    """Work that grew with the square of their number would outlast the deadline."""
    for receives in (False, True):
        group, requests = tnt.Group([0, 1]), []
        for tag in range(100_000 * (group.rank == 0)):
            requests.append(
                tnt.start_recv(1, tag=tag, group=group) if receives else tnt.Barrier(group).start()
            )
        tnt.barrier()
        for request in requests[:1] + requests[-1:]:
            with pytest.raises(tnt.PeerLostError):
                request.wait()
        with warnings_logged() as messages:
            group.close()
        assert ["nobody waited for" in each for each in messages] == [True] * bool(requests)


@on_ranks(2)
def test_open_receives_are_cancelled_without_complaint():
    requests = [tnt.start_recv(1, tag=tag) for tag in range(100_000 * (tnt.get_rank() == 0))]
    with warnings_logged() as messages:
        tnt.finalize()
    assert not messages
    assert all(request.done() for request in requests)

"""Calls pair by `name=` too, and a mismatch shows where each rank made its call."""

import re
import signal
import sys
import time
from unittest import mock

import numpy as np
import pytest
from jobs import on_all_paths, on_ranks

import tntcomm as tnt


def all_calls(group):
    """Each takes a name. Receivers pass None where they may."""
    x = np.ones(2 * group.size)
    own = None if group.rank else x
    functions = [
        *[(call, [x]) for call in (tnt.allreduce, tnt.allgather, tnt.broadcast, tnt.reduce)],
        *[(call, [x]) for call in (tnt.gather, tnt.reduce_scatter, tnt.alltoall)],
        *[(call, [x]) for call in (tnt.allgather_object, tnt.assert_identical)],
        *[(call, [own]) for call in (tnt.broadcast, tnt.scatter, tnt.broadcast_object)],
        (tnt.allreduce, [{"nested": x}]),
        (tnt.barrier, []),
    ]
    for function, arguments in functions:
        yield lambda name, f=function, given=arguments: f(*given, group=group, name=name)
    yield lambda name: tnt.TensorAllreducer(x, group, name=name).allreduce(x)
    yield lambda name: tnt.TensorAllgatherer(x, group, name=name).start(x).wait()
    yield lambda name: tnt.TensorBroadcaster(own, 0, group, name=name).start(own).wait()
    yield lambda name: tnt.Barrier(group, name=name).execute()


@on_all_paths(3)
def test_names_must_agree(group):
    pairs = [("loss", "accuracy"), ("", None), ("a", "a\0"), ("é\n'", "e"), ("x" * 9999, "x")]
    for call in all_calls(group):
        for usual, odd in pairs:
            assert repr(call(usual)) == repr(call(None))
            with pytest.raises(tnt.MismatchError) as caught:
                call(odd if group.rank == 1 else usual)
            lines = str(caught.value).splitlines()[1:-1]
            assert [line.partition(":")[0] for line in lines] == ["  ranks 0, 2", "  rank 1"]
            assert f"name={usual!r}), at " in lines[0]
            assert f"name={odd!r}), at " in lines[1] if odd else "name=" not in lines[1]


@on_ranks(2)
def test_a_loss_that_one_rank_alone_reduces_is_not_added_to_the_accuracy():
    with pytest.raises(tnt.MismatchError):
        tnt.allreduce(0.5, name="accuracy" if tnt.get_rank() else "loss")


@on_ranks(2)
def test_a_bad_name_is_refused_and_takes_its_turn():
    for name, error, text in [(7, TypeError, "a str or None"), ("\ud800", ValueError, "valid Uni")]:
        with pytest.raises(error, match=f"name must be {text}"):
            tnt.Barrier(name=name)
        for call in (tnt.allreduce, tnt.allgather_object):
            with pytest.raises(error if tnt.get_rank() else tnt.MismatchError, match="name must"):
                call(np.ones(1), name=name if tnt.get_rank() else None)
    assert tnt.allreduce(1) == 2


def locations(error):
    return [int(line) for line in re.findall(rf"{re.escape(__file__)}:(\d+)", str(error))]


@on_all_paths(4)
def test_a_mismatch_shows_each_ranks_line(group):
    line = sys._getframe().f_lineno + 2
    calls = [
        lambda: tnt.allreduce(np.ones(1), group=group),
        lambda: tnt.allreduce([1], group=group),
        lambda: tnt.TensorAllreducer(1, group).start(1),
        lambda: tnt.allreduce("text", group=group),
    ]
    for _ in range(2):
        with pytest.raises(TypeError if group.rank == 3 else tnt.MismatchError) as caught:
            calls[group.rank]().wait()
        assert group.rank == 3 or locations(caught.value) == list(range(line, line + 4))


@on_ranks(2)
def test_lines_are_shown_and_never_compared():
    rank, line = tnt.get_rank(), sys._getframe().f_lineno + 2
    here_or_there = [
        lambda function, *arguments, **options: function(*arguments, **options),
        lambda function, *arguments, **options: function(*arguments, **options),
    ][rank]
    assert here_or_there(tnt.allreduce, 1) == 2
    for function, x in [(tnt.assert_identical, rank), (tnt.Group, [rank, 1 - rank])]:
        with pytest.raises(tnt.MismatchError) as caught:
            here_or_there(function, x)
        assert locations(caught.value) == [line, line + 1]
    with pytest.raises(ValueError if rank else tnt.MismatchError) as caught:
        here_or_there(tnt.allgather, np.ones(1), out=np.ones(2 + rank))
    assert rank or locations(caught.value) == [line, line + 1]


@on_ranks(2)
def test_a_blocking_call_looks_up_its_line_only_after_a_mismatch():
    tnt.init()
    module = mock.MagicMock()
    calls = {"__name__": module, "tnt": tnt, "rank": tnt.get_rank()}
    time.sleep(0.2 * tnt.get_rank())
    exec("tnt.allreduce([1]); tnt.barrier(name='a')", calls)
    assert not module.__str__.called
    with pytest.raises(tnt.MismatchError):
        exec("tnt.barrier(name=str(rank))", calls)
    assert module.__str__.called


@on_ranks(2)
def test_a_signal_handler_that_waits_behind_a_mismatch_does_not_hang():
    tnt.init()
    totals = []
    if tnt.get_rank() == 0:
        signal.signal(signal.SIGALRM, lambda *_: totals.append(tnt.allreduce(1)))
        signal.setitimer(signal.ITIMER_REAL, 0.1)
    time.sleep(0.5 * tnt.get_rank())
    with pytest.raises(tnt.MismatchError):
        tnt.barrier(name=str(tnt.get_rank()))
    assert (totals or [tnt.allreduce(1)]) == [2]


@on_ranks(3)
def test_a_mismatch_in_a_helper_shows_the_first_caller_that_differs():
    def global_sum(x, is_started):
        return tnt.start(tnt.allreduce, x).wait() if is_started else tnt.allreduce(x)

    def norm(x, is_started):
        return global_sum(x, is_started)

    line = sys._getframe().f_lineno
    for is_started in (False, True, True):
        with pytest.raises(tnt.MismatchError, match="called from") as caught:  # noqa: PT012
            if tnt.get_rank() == 1:
                norm(1.0, is_started)
            else:
                norm(1, is_started)
        assert locations(caught.value) == [line - 5, line + 6, line - 5, line + 4]
        with pytest.raises(tnt.MismatchError) as caught:
            norm([1, 1.0, 1][tnt.get_rank()], is_started)
        assert locations(caught.value) == [line - 5] * 2

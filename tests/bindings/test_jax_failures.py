"""Errors, timeouts, signals and lost ranks, while a compiled call waits."""

import contextlib
import functools
import os
import signal
import threading
import time

import numpy as np
import pytest

import tntcomm as tnt

jax = pytest.importorskip("jax")
jnp = jax.numpy

from jax_jobs import run_checks  # noqa: E402


def in_this_thread(group):
    """JAX runs a small function at once."""
    step = jax.jit(functools.partial(tnt.allreduce, group=group))
    step(1.0).block_until_ready()
    return lambda: step(1.0)


def without_jit(group):
    return lambda: jax.grad(functools.partial(tnt.allreduce, group=group))(1.0)


def in_another_thread(group):
    x = jnp.ones((500, 500))
    step = jax.jit(lambda x: tnt.allreduce((x @ x)[0, 0], group=group))
    step(x).block_until_ready()
    return lambda: step(x)


def check_a_mismatch_names_the_line_and_the_group_goes_on(rank, size):
    x, compiled_barrier = jnp.ones((500, 500)), jax.jit(lambda: tnt.barrier())
    compiled_barrier()
    for function, words in [
        (lambda x: tnt.allreduce((x @ x)[: 1 + rank]), r"(?s)disagree.*test_jax_failures.py:\d+"),
        (lambda x: tnt.allgather((x @ x)[: 1 + rank]), "needs them equal"),
        (lambda x: tnt.alltoall((x @ x)[: 2 + rank])[0], "needs them equal"),
        (lambda x: tnt.sendrecv((x @ x)[: 100 + rank], 1 - rank, 1 - rank), "float32"),
    ]:
        for next_call in (tnt.barrier, compiled_barrier):
            with pytest.raises(jax.errors.JaxRuntimeError, match=words):
                jax.jit(function)(x).block_until_ready()
            with pytest.raises(tnt.MismatchError, match=words):
                next_call()
            if words == "float32":  # a message that does not fit stays
                assert len(tnt.recv(1 - rank)) == 101 - rank
            assert jax.jit(tnt.allreduce)(1.0) == size


def check_timeouts(rank, size):
    for way in (in_this_thread, in_another_thread):
        group = tnt.Group(range(size))
        call, group.timeout = way(group), 0.3
        if rank == 0:
            with pytest.raises(jax.errors.JaxRuntimeError, match="CommTimeoutError: rank 1 did"):
                float(call())
            with pytest.raises(tnt.CommTimeoutError) as caught:
                tnt.barrier(group=group)
            assert caught.value.ranks == (1,)
        tnt.barrier()


class SignalledError(Exception):
    pass


def raise_on_signal(number, frame):
    raise SignalledError


def check_signals_end_each_kind_of_wait(rank, size):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGUSR1, raise_on_signal)
    interrupt, other = (signal.SIGINT, KeyboardInterrupt), (signal.SIGUSR1, SignalledError)
    for way, wait, (number, error) in [
        (in_this_thread, float, interrupt),
        (in_this_thread, float, other),
        (without_jit, float, interrupt),
        (in_another_thread, float, interrupt),
        (in_another_thread, float, other),
        (in_another_thread, np.asarray, interrupt),
        (in_another_thread, lambda x: x.block_until_ready(), interrupt),
        (in_another_thread, lambda x: time.sleep(30), interrupt),
    ]:
        group = tnt.Group(range(size))
        call, began = way(group), time.monotonic()
        if rank == 0:
            threading.Timer(0.6, os.kill, (os.getpid(), number)).start()
            with pytest.raises(error):
                wait(call())
            with pytest.raises(tnt.CommError, match="interrupt"):
                tnt.barrier(group=group)
            assert time.monotonic() - began < 20
        tnt.barrier()


def check_a_child_that_is_forked_meanwhile_has_its_signals(rank, size):
    call = in_another_thread(tnt.Group())
    if rank == 0:
        result = call()
        time.sleep(0.6)
        with pytest.warns(RuntimeWarning, match="fork"):
            child = os.fork()
        if not child:
            with contextlib.suppress(SignalledError):
                os.kill(os.getpid(), signal.SIGUSR1)
                time.sleep(5)
                os._exit(1)
            os._exit(0)
        status = os.waitpid(child, 0)[1]
        assert status == 0
    else:
        time.sleep(2)
        result = call()
    assert result == 500 * size


def test_errors_and_signals():
    run_checks(globals(), 2)


def lose_a_rank():
    group = tnt.Group()
    group.timeout = 30
    call = in_another_thread(group)
    if tnt.get_rank() == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    with pytest.raises(jax.errors.JaxRuntimeError, match="PeerLostError: rank 1"):
        float(call())
    return float(in_another_thread(group.shrink())())


def test_survivors_go_on():
    results = tnt.spawn(lose_a_rank, 3, survive=True, timeout=120)
    assert [results[0], results[2]] == [1000, 1000]

"""The handlers for XLA on a GPU, and with them the table's calls on a stream."""

import contextlib
import gc
import importlib.util
import subprocess
import threading
import time
import weakref
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from gpu_jobs import (
    calls_during,
    count,
    delay,
    on_gpus,
    plant,
    stand_in_only,
    stream_held,
    to_gpu,
    to_host,
)
from jobs import ROOT, allocated_mib, distinct, needs, open_group, wait_until, warnings_logged
from xla_calls import FAILED_PRECONDITION, UNIMPLEMENTED, Compiled, XlaError, traits_of, zeros_like

import tntcomm as tnt
from tntcomm._api.ffi import table
from tntcomm._cuda import compiler

SMALL, LARGE = 3, 2500  # columns, with which a message travels with its RTS, and does not
IN_PLACE = ("allreduce", "broadcast", "scan", "exclusive_scan")


def leaves_of(rank, columns):
    """The first leaf's length is odd, so that padding follows it."""
    random = np.random.default_rng(rank)
    shapes = {"i1": (5,), "f4": (5, columns), "i8": (5, 1), "f8": (5, 0)}
    return [random.integers(-9, 9, shape).astype(dtype) for dtype, shape in shapes.items()]


def calls_with_results(rank, size):
    """Yield each call's name and options, and its result for one leaf of every rank."""
    before, after = (rank - 1) % size, (rank + 1) % size

    def total(leaves, like):
        return sum(leaves, np.zeros_like(like))

    def share(leaf):
        return np.array_split(leaf, size)[rank]

    yield "allreduce", {}, lambda x: total(x, x[0])
    yield "allreduce", {"op": "max", "algorithm": "ring"}, lambda x: np.max(x, axis=0)
    yield "broadcast", {}, lambda x: x[0]
    yield "allgather", {}, np.concatenate
    yield "reduce_scatter", {}, lambda x: share(total(x, x[0]))
    yield "alltoall", {}, lambda x: np.concatenate([*map(share, x)])
    yield "scan", {}, lambda x: total(x[: rank + 1], x[0])
    yield "exclusive_scan", {}, lambda x: total(x[:rank], x[0])
    yield "sendrecv", {"dest": after, "source": before}, lambda x: x[before]
    yield "sendrecv", {"dest": rank, "source": rank}, lambda x: x[rank]


def call_eagerly(name, x, group, options, on_host):
    """A receiver on a GPU passes no value, and so follows the sender's description."""
    if name == "sendrecv" and on_host:
        options = options | {"out": [*map(np.zeros_like, x)]}
    if name == "broadcast" and group.rank and not on_host:
        x = None
    if name == "exclusive_scan":
        return tnt.scan(x, exclusive=True, group=group)
    result = getattr(tnt, name)(x, group=group, **options)
    return result[0] if name == "alltoall" else result


def check_every_call(cupy, group, last_rank, columns):
    """The last rank's calls are "traced" too, or are eager on the "gpu" or on the "host"."""
    how = last_rank if group.rank == group.size - 1 else "traced"
    everyones = [leaves_of(rank, columns) for rank in range(group.size)]
    with cupy.cuda.Stream(non_blocking=True):
        for name, options, result_of in calls_with_results(group.rank, group.size):
            expected = [result_of(leaves) for leaves in zip(*everyones, strict=True)]
            x = [leaf if how == "host" else to_gpu(leaf) for leaf in everyones[group.rank]]
            if how == "traced":
                out = x if name in IN_PLACE else zeros_like(expected)
                results = Compiled(name, x, group, **options)(x, out)
            else:
                results = call_eagerly(name, x, group, options, how == "host")
            for result, wanted in zip(results, expected, strict=True):
                np.testing.assert_array_equal(to_host(result), wanted, f"{name} {options} {how}")
        if how == "traced":
            Compiled("barrier", None, group)([], [])
        else:
            tnt.barrier(group=group)


@on_gpus(2, timeout=60)
def test_every_call(cupy):
    group = open_group("shared")
    for last_rank, columns in [("traced", SMALL), ("gpu", LARGE), ("host", LARGE)]:
        check_every_call(cupy, group, last_rank, columns)


@pytest.mark.slow
@stand_in_only
@on_gpus(3)
def test_every_call_with_every_peer(cupy):
    for group in (open_group("shared"), open_group("mpi"), tnt.Group().split(tnt.get_rank())):
        for last_rank in ("traced", "gpu", "host"):
            for columns in (SMALL, LARGE):
                check_every_call(cupy, group, last_rank, columns)


def filled(number, length=10_000):
    return [to_gpu(np.full(length, float(number)))]


def ring(x, group=None):
    return Compiled("sendrecv", x, group, dest=1 - tnt.get_rank(), source=1 - tnt.get_rank())


@on_gpus(2, timeout=60)
def test_an_input_may_be_late_and_all_memory_reused_at_once(cupy):
    rank = tnt.get_rank()
    with cupy.cuda.Stream(non_blocking=True):
        for make, length, expected in [
            (lambda x: Compiled("allreduce", x), 10_000, 3),
            (ring, 10_000, 2 - rank),
            (ring, 10, 2 - rank),
        ]:
            x, late, out, kept, junk = (filled(each, length) for each in (0, rank + 1, 0, 0, 7))
            call = make(x)
            call(x, out)  # so that no delay is spent on making connections
            delay(0.04 * rank)
            cupy.copyto(x[0], late[0])
            call(x, out)
            for target, source in ((kept, out), (x, junk), (out, junk)):
                cupy.copyto(target[0], source[0])
            assert [distinct(each[0].get()) for each in (kept, out)] == [{expected}, {7}]


@stand_in_only
@on_gpus(2, ["nccl"], timeout=60)
def test_a_call_over_nccl_returns_before_its_stream_has_reached_it(cupy):
    def run_held():
        for call, out in calls:
            call(x, out)

    with cupy.cuda.Stream(non_blocking=True):
        x = filled(tnt.get_rank() + 1)
        calls = [(Compiled("allreduce", x, algorithm="nccl"), filled(0)), (ring(x), filled(0))]
        run_held()
        x = filled(tnt.get_rank() + 10)
        with stream_held():
            waits = ("cuCtxSynchronize", "cuStreamSynchronize", "bytes through the host")
            assert calls_during(run_held, *waits) == [0, 0, 0]
        assert [distinct(out[0].get()) for _, out in calls] == [{21}, {11 - tnt.get_rank()}]
        barrier = Compiled("barrier", None, algorithm="nccl")
        assert calls_during(lambda: barrier([], []), "ncclGroupEnd") == [1]


@contextlib.contextmanager
def failing_with(kind, match):
    with pytest.raises(XlaError, match=match) as raised:
        yield raised
    assert isinstance(table.error_quoted_in(raised.value.args[0]), kind)


@on_gpus(2, ["nccl"], timeout=60)
def test_a_mismatch_touches_no_result_and_the_group_works_on(cupy):
    rank, group = tnt.get_rank(), open_group("shared")
    for length in (10, 10_000):
        x, out = filled(1, length + rank), filled(7, length + rank)
        with failing_with(tnt.MismatchError, "ranks disagree") as raised:
            Compiled("allreduce", x, group)(x, out)
        assert raised.value.args[1] == FAILED_PRECONDITION
        with failing_with(tnt.MismatchError, "float64"):
            ring(x, group)(x, out)
        assert distinct(out[0].get()) == {7}
        # The message has stayed, in host memory.
        other = filled(0, length + 1 - rank)
        Compiled("sendrecv", other, group, source=1 - rank)([], other)
        assert distinct(other[0].get()) == {1}


@on_gpus(2, ["nccl"], timeout=60)
def test_an_alltoall_refuses_a_peer_with_other_rows_or_with_splits(cupy):
    x = filled(1, 4)
    for rows, splits in [(3, None), (4, [2, 2])]:
        if tnt.get_rank():
            with pytest.raises(tnt.MismatchError):
                tnt.alltoall([np.ones(rows)], splits=splits)
        else:
            with failing_with(tnt.MismatchError, "XLA"):
                Compiled("alltoall", x)(x, filled(0, 4))


@stand_in_only
@on_gpus(2, ["nccl"], timeout=60)
def test_a_refusal_reaches_the_peer_and_keeps_the_calls_paired(cupy):
    def captured():
        with cupy.cuda.Stream(non_blocking=True) as stream:
            stream.begin_capture()
            try:
                call(x, x)
            finally:
                stream.end_capture()

    x, on_host = filled(1), [np.ones(10_000)]
    call = Compiled("allreduce", x, algorithm="nccl")
    call(x, x)
    for refused, reason in [
        (lambda: call(x, x, ordinal=3), "on GPU 3, but this rank has used GPU 0"),
        (lambda: call(on_host, on_host, platform="cpu"), "needs a GPU, but this function runs on"),
        (captured, "cannot be captured"),
    ]:
        with failing_with(tnt.MismatchError if tnt.get_rank() else ValueError, reason):
            call(x, x) if tnt.get_rank() else refused()
    with failing_with(ValueError, "on GPU 3"):
        ring(x)(x, filled(0), ordinal=3)
    with pytest.raises(XlaError, match="no stream") as raised:
        call(x, x, has_stream=False)
    assert raised.value.args[1] == UNIMPLEMENTED
    assert distinct(call(x, x)[0].get()) == {4}

    either = Compiled("allreduce", x)
    for _ in range(2):
        either(on_host, on_host, platform="cpu")
        either(x, x)
    assert (distinct(on_host[0]), distinct(x[0].get())) == ({4}, {16})


def test_no_handler_is_fit_for_a_command_buffer():
    assert [traits_of(f"tnt_{name}_cuda") for name in ("collective", "sendrecv")] == [0, 0]


@needs("jaxlib")
def test_the_functions_for_a_gpu_are_where_xlas_header_has_them():
    places = [
        ("xla_api, get_stream", "XLA_FFI_Api, XLA_FFI_Stream_Get"),
        ("xla_api, get_ordinal", "XLA_FFI_Api, XLA_FFI_DeviceOrdinal_Get"),
        ("xla_stream_arguments, stream", "XLA_FFI_Stream_Get_Args, stream"),
        ("xla_ordinal_arguments, ordinal", "XLA_FFI_DeviceOrdinal_Get_Args, device_ordinal"),
    ]
    source = '#include "xla_ffi.h"\n#include "xla/ffi/api/c_api.h"\n' + "".join(
        f"static_assert(offsetof({ours}) == offsetof({theirs}));" for ours, theirs in places
    )
    headers = Path(importlib.util.find_spec("jaxlib").origin).with_name("include")
    command = ["c++", "-fsyntax-only", f"-I{headers}", f"-I{ROOT}/bindings/jax", "-xc++", "-"]
    subprocess.run(command, input=source, text=True, check=True, timeout=60)


@pytest.mark.slow
@on_gpus(1, ["nccl"], new_processes=True)
def test_a_site_needs_nvrtc_only_once_it_meets_a_gpu(cupy):
    x = filled(1)
    with mock.patch.object(compiler, "cached_kernels", side_effect=tnt.CommError("no NVRTC")):
        call = Compiled("allreduce", x, algorithm="nccl")
        with failing_with(tnt.CommError, "no NVRTC"):
            call(x, x)
    assert distinct(call(x, filled(0))[0].get()) == {1}


@pytest.mark.slow
@stand_in_only
@on_gpus(2, ["nccl"], new_processes=True)
def test_a_failure_after_the_return_spoils_the_result_and_is_reported(cupy):
    for make, place in [
        (lambda x, group: Compiled("allreduce", x, group), "collective 3 of"),
        (ring, "tag=0) of"),
    ]:
        for is_raised_by_close in (False, True):
            group, x, out = open_group("shared"), filled(1), filled(0)
            call = make(x, group)
            call(x, out)[0].get()
            group.timeout = 0.3
            tnt.barrier(group=group)
            plant("NCCL stalls")
            with warnings_logged() as logged:
                call(x, out)
                assert np.isnan(out[0].get()).all()
                wait_until(lambda: logged)
            assert place in logged[0]
            assert "results are not valid" in logged[0]
            plant("NCCL stalls", -1)
            if is_raised_by_close:
                with pytest.raises(tnt.CommError, match="results are not valid"):
                    group.close()
            else:
                with failing_with(tnt.CommError, "refuses further calls"):
                    call(x, out)
                group.close()


@pytest.mark.slow
@on_gpus(2, ["nccl"])
def test_a_group_that_is_closed_or_dropped_lets_its_work_finish(cupy):
    for closes in (True, False):
        group, x = open_group("shared"), filled(1)
        call, communicator = Compiled("allreduce", x, group), weakref.ref(group._communicator)
        call(x, x)
        delay(2.5)  # longer than a group that ends waits for unknown work
        call(x, x)
        if closes:
            group.close()
        del group, call
        gc.collect()
        assert distinct(x[0].get()) == {4}
        wait_until(lambda dropped=communicator: dropped() is None)


@pytest.mark.slow
@stand_in_only
@on_gpus(2, ["nccl"], new_processes=True)
def test_a_batch_that_nccl_launches_after_a_failure_spares_reused_memory(cupy):
    group, x, junk = open_group("shared"), filled(1), filled(7)
    Compiled("broadcast", x, group)(x, x)[0].get()
    group.timeout = 0.3
    plant("NCCL does not connect")
    with failing_with(tnt.CommError, "refuses further calls"):
        Compiled("allreduce", x, group)(x, x)
    cupy.copyto(x[0], junk[0])
    wait_until(lambda: count("ncclCommAbort"))
    time.sleep(0.3)
    assert distinct(x[0].get()) == {7}


@pytest.mark.slow
@stand_in_only
@on_gpus(2, ["nccl"], new_processes=True)
def test_after_a_failure_the_stream_waits_for_the_work_that_was_cut_off(cupy):
    group, x, own = open_group("shared"), filled(1), cupy.cuda.Stream(non_blocking=True)
    by_nccl, staged = (Compiled("allreduce", x, group, algorithm=a) for a in ("nccl", "shared"))
    by_nccl(x, x)[0].get()
    group.timeout = 0.3
    waiter = threading.Thread(target=own.synchronize)
    with stream_held():
        by_nccl(x, x)  # which holds up the engine's stream, and so the next call's copies
        with own, failing_with(tnt.CommError, "refuses further calls"):
            staged(x, x)
        waiter.start()
        waiter.join(0.3)
        assert waiter.is_alive()
    waiter.join()

    def is_freed():
        tnt.start(tnt.barrier, group=alone).wait()
        return count("cuMemHostAlloc") == count("cuMemFreeHost")

    alone = tnt.Group().split(tnt.get_rank())
    wait_until(is_freed)


@pytest.mark.slow
@stand_in_only
@on_gpus(2, new_processes=True)
def test_calls_leak_nothing(cupy):
    def held_after(repeats):
        for _ in range(repeats):
            for call, x, out in calls:
                call(x, out)
            with contextlib.suppress(XlaError):
                calls[0][0](large, large, ordinal=3)
        large[0].get()
        events = count("cuEventCreate") - count("cuEventDestroy_v2")
        return allocated_mib(), events, count("bytes")

    small, large = filled(0, 1000), filled(0, 5000)
    calls = [(Compiled(name, large), large, filled(0, 5000)) for name in ("allreduce", "alltoall")]
    calls += [(ring(x), x, zeros_like(x)) for x in (small, large)]
    before, after = held_after(100), held_after(400)
    assert after[0] - before[0] < 0.1
    assert after[1:] == before[1:]


@on_gpus(2, timeout=60)
def test_a_receive_takes_a_message_in_fortran_order(cupy):
    group = open_group("shared")
    for rows in (3, 9000):
        sent = [np.arange(rows * columns * 1.0).reshape(columns, rows).T for columns in (2, 5)]
        if group.rank == 0:
            tnt.send(sent, 1, group=group)
            continue
        out = [to_gpu(np.zeros(leaf.shape)) for leaf in sent]
        Compiled("sendrecv", out, group, source=0)([], out)
        assert all(map(np.array_equal, map(to_host, out), sent))

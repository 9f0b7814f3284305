"""The backend's handles, futures, errors and groups."""

import datetime
import gc
import threading
import time
import types
from fractions import Fraction
from unittest import mock

import pytest
from jobs import wait_until, warnings_logged
from torch_jobs import checks_in, run_checks

import tntcomm as tnt
from tntcomm._runtime import state

torch = pytest.importorskip("torch")
dist = torch.distributed
SHORT = datetime.timedelta(seconds=0.3)


def check_a_call_ends_in_the_background_and_completes_its_future(gloo):
    x, has_ended = torch.ones(3_000_000), threading.Event()
    if dist.get_rank() == 1:
        dist.barrier(gloo)
    work = dist.all_reduce(x, async_op=True)
    future = work.get_future().then(lambda future: has_ended.set() or future.value()[0])
    if dist.get_rank() == 0:
        assert (work.is_completed(), future.done()) == (False, False)
        with pytest.raises(TimeoutError, match="still under way"):
            work.wait(SHORT / 10)
        dist.barrier(gloo)
    assert has_ended.wait(20)
    assert (future.wait() is x, x.min(), x.max(), work.is_success()) == (True, 2, 2, True)

    x = torch.ones(4, 6).T  # is filled only by the binding's own copy
    wait_until(dist.all_reduce(x, async_op=True).is_completed)
    assert x.min() == 2


def check_a_barrier_ends_the_calls_before_it(gloo):
    work = dist.all_gather(
        outputs := [torch.zeros(1), torch.zeros(1)], torch.ones(1), async_op=True
    )
    dist.barrier()
    assert outputs == [1, 1]
    outputs[0] += 1
    work.wait()
    assert outputs == [2, 1]


def check_a_call_sees_what_an_earlier_one_writes(gloo):
    rank = dist.get_rank()

    def late(call, *arguments):
        dist.barrier()
        time.sleep(0.02 * rank)
        call(*arguments, async_op=True)

    for x in (torch.ones(2), torch.ones(2, 2).T, torch.ones(2).to_sparse()):
        late(dist.all_reduce, x)
        dist.all_reduce(x, async_op=True).wait()
        assert x.to_dense().unique().tolist() == [4]
    late(dist.all_gather, outputs := [torch.zeros(1), torch.zeros(1)], torch.ones(1))
    dist.all_reduce(outputs[0])
    assert outputs == [2, 1]
    late(dist.all_reduce, x := torch.ones(2))
    dist.reduce_scatter(share := torch.zeros(1), list(x.split(1)))
    assert share == 4
    late(dist.all_reduce, x := torch.tensor([2 + 4 * rank]), dist.ReduceOp.AVG)
    dist.all_reduce(x, dist.ReduceOp.MIN)
    assert x == 4
    late(dist.all_reduce, x := torch.ones(2, 2))
    dist.recv(got := torch.zeros(2), 0) if rank else dist.send(got := x[:, 0], 1)
    assert got.tolist() == [2, 2]


def check_calls_on_other_parts_of_a_tensor_do_not_wait(gloo):
    for parts in (torch.ones(2, 2), torch.ones(2, 2).T):
        if dist.get_rank() == 1:
            dist.barrier(gloo)
        works = [dist.all_reduce(part, async_op=True) for part in parts]
        if dist.get_rank() == 0:
            dist.barrier(gloo)
        assert [work.result()[0].tolist() for work in works] == [[2, 2]] * 2


def check_a_call_that_nobody_waits_for_lets_go_of_its_tensor(gloo):
    dist.all_reduce(x := torch.ones(2), async_op=True)
    storage = torch.multiprocessing.reductions.StorageWeakRef(x.untyped_storage())
    del x
    dist.barrier()
    gc.collect()
    assert storage.expired()


def check_collectives_in_callbacks_keep_their_order(gloo):
    """The calls have one form, so a wrong order would give wrong sums and no error."""

    def add(value):
        return dist.all_reduce(torch.tensor([value]), async_op=True).get_future()

    for late in (0, 1) * 10:
        futures = []
        for value in (1, 100, 10_000):
            time.sleep(0.002 * (dist.get_rank() == late))
            futures.append(add(value).then(lambda done: add(int(done.value()[0]) + 1).wait()[0]))
        dist.all_reduce(last := torch.tensor([7]))
        assert [int(each.wait()) for each in futures] + [last] == [6, 402, 40_002, 14]


def check_futures_of_messages_end_in_any_order(gloo):
    if dist.get_rank() == 0:
        first, second = (dist.irecv(torch.zeros(1), tag=tag).get_future() for tag in (1, 2))
        assert (second.wait()[0], first.done()) == (2, False)
        dist.barrier()
        assert first.wait()[0] == 1
    else:
        dist.send(torch.tensor([2.0]), 0, tag=2)
        dist.barrier()
        dist.send(torch.tensor([1.0]), 0, tag=1)


def check_mismatches_name_the_users_line(gloo):
    rank, shown = dist.get_rank(), r"(?s)float32\[2\].*test_torch_work.py:\d+.*float32\[3\]"
    with pytest.raises(tnt.MismatchError, match=shown):
        dist.all_reduce(torch.ones(2 + rank))
    with pytest.raises(tnt.MismatchError, match=shown):
        dist.all_reduce(torch.ones(2 + rank), async_op=True).wait()
    with pytest.raises(RuntimeError, match=shown):
        dist.all_reduce(torch.ones(2 + rank), async_op=True).get_future().wait()
    with pytest.raises((tnt.MismatchError, ValueError), match="has 3 elements, but needs 2"):
        dist.all_gather_single(torch.ones(2 + rank), torch.ones(1))
    with pytest.raises(tnt.MismatchError):
        dist.all_gather([torch.ones(1 + rank), torch.ones(2 - rank)], torch.ones(1))
    with pytest.raises(ValueError, match=r"sent this one \[1, 1\] elements"):
        dist.all_to_all_single(torch.ones(2), torch.ones(2), [2, 0], [1, 1])
    dist.all_reduce(x := torch.ones(()) if rank else torch.ones(1))
    assert x == 2


def check_a_mismatch_reaches_the_user_of_ddp(gloo):
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
    with pytest.raises(RuntimeError, match="barrier"):
        dist.barrier() if dist.get_rank() else model(torch.ones(2)).sum().backward()


def check_what_gloo_lacks(gloo):
    rank, lengths = dist.get_rank(), (1, 3)
    outputs = [torch.zeros(length) for length in lengths]
    dist.all_gather(outputs, torch.full([lengths[rank]], rank + 1.0))
    assert torch.cat(outputs).tolist() == [1, 2, 2, 2]
    dist.reduce_scatter(piece := torch.zeros(lengths[rank]), outputs)
    assert piece.tolist() == [[2], [4, 4, 4]][rank]
    dist.all_reduce(x := torch.ones(2, 2).T, dist._make_nccl_premul_sum(0.25))
    assert x.tolist() == [[0.5, 0.5]] * 2
    dist.all_reduce(flags := torch.tensor([rank == 0, False, True]))
    assert flags.tolist() == [True, False, True]
    whole = torch.arange(4.0) + 10 * rank
    dist.all_gather_single(whole, whole[2 * rank :][:2])
    assert whole.tolist() == [0, 1, 12, 13]
    dist.gather_single(whole[:2] + rank, None if rank else whole)
    assert rank or whole.tolist() == [0, 1, 1, 2]
    dist.monitored_barrier()


def check_the_short_forms_of_the_methods(gloo):
    group, x = dist.group.WORLD, torch.tensor([dist.get_rank() + 1.0])
    group.allgather(outputs := [x.clone(), x.clone()], x).wait()
    group.broadcast(y := x.clone(), root=1).wait()
    group.allreduce(x, dist.ReduceOp.MIN).wait()
    group.allreduce([x]).wait()
    group.allreduce(x, op=dist.ReduceOp.MAX).wait()
    group.barrier(timeout=100 * SHORT).wait()
    assert [*outputs, x, y] == [1, 2, 2, 2]


def check_the_mean_of_integers_is_truncated(gloo):
    rank = dist.get_rank()
    for dtype in (torch.int8, torch.uint8, torch.int32, torch.int64):
        least, most = torch.iinfo(dtype).min, torch.iinfo(dtype).max
        pairs = [(least, least), (most, most - 1), (least, most), (least + 1, 0), (3, 4), (5, 5)]
        means = [int(Fraction(sum(pair), 2)) for pair in pairs]
        x = torch.tensor(pairs, dtype=dtype)[:, rank]
        dist.reduce_scatter_single(share := x[:3].clone(), x, dist.ReduceOp.AVG)
        pieces = list(x.split([1, 5]))
        dist.reduce_scatter(piece := pieces[rank].clone(), pieces, dist.ReduceOp.AVG)
        dist.reduce(rooted := x.clone(), 1, dist.ReduceOp.AVG)
        assert rooted.tolist() == (means if rank else x.tolist())
        with dist._coalescing_manager():
            for each in (both := [x.clone(), x[:1].clone()]):
                dist.all_reduce(each, dist.ReduceOp.AVG)
        dist.all_reduce(x, dist.ReduceOp.AVG, async_op=True).wait()
        assert [each.tolist() for each in (x, *both)] == [means, means, means[:1]]
        assert share.tolist() == means[3 * rank :][:3]
        assert piece.tolist() == (means[1:] if rank else means[:1])


def check_autograd_and_storage_are_left_as_gloo_leaves_them(gloo):
    x = torch.zeros(2, requires_grad=True)
    dist.all_reduce(y := x.exp())
    with pytest.warns(UserWarning, match="an autograd kernel was not registered"):
        y.sum().backward()
    assert x.grad.tolist() == [2, 2]
    y.untyped_storage().resize_(0)


def check_the_profiler_and_hooks_see_the_calls(gloo):
    seen, group = [], dist.group.WORLD
    group.register_pre_hook(1, lambda call: seen.append(call.name.name))
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        dist.all_reduce(torch.ones(1))
    group.unregister_pre_hook(1)
    assert (seen, "c10d::allreduce_" in [event.name for event in profile.events()]) == (
        ["ALLREDUCE"],
        True,
    )


def check_a_work_answers_through_pytorchs_holder(gloo):
    rank, x = dist.get_rank(), torch.ones(1)
    for group in (None, gloo):
        work = dist.all_reduce(torch.ones(1), group=group, async_op=True)
        wait_until(work.is_completed)
        assert work.result() == [2]
        assert dist.send(x, 0, group) is None if rank else dist.recv(x, group=group) == 1
    failed = dist.all_reduce(torch.ones(1 + rank), async_op=True)
    wait_until(failed.is_completed)
    assert (failed.is_success(), type(failed.exception())) == (False, tnt.MismatchError)


def check_what_cannot_be_served_raises_by_name(gloo):
    backend = dist.group.WORLD._get_backend(torch.device("cuda"))
    with pytest.raises(TypeError, match="for CPU tensors, but was given one on meta"):
        backend.allreduce([torch.ones(1, device="meta")], dist.AllreduceOptions())
    with pytest.raises(TypeError, match=r"ReduceOp\.AVG takes no bools"):
        dist.all_reduce(torch.ones(1, dtype=torch.bool), dist.ReduceOp.AVG)
    with pytest.raises(TypeError, match=r"only the COO layout and ReduceOp\.SUM"):
        dist.all_reduce(torch.ones(2).to_sparse(), dist.ReduceOp.MAX)


def check_tensors_that_need_different_ops_are_not_coalesced(gloo):
    for dtype, op in [(torch.bool, dist.ReduceOp.SUM), (torch.int64, dist.ReduceOp.AVG)]:
        (options := dist.AllreduceCoalescedOptions()).reduceOp = op
        with pytest.raises(TypeError, match="must have one dtype"):
            dist.group.WORLD.allreduce_coalesced(
                [torch.ones(1, dtype=dtype), torch.ones(1)], options
            )


def check_a_callback_cannot_wait_for_a_later_call(gloo):
    if dist.get_rank() == 1:
        dist.barrier(gloo)
    later, first = [], dist.all_reduce(torch.ones(1), async_op=True).get_future()
    waiting = first.then(lambda _: [work.wait() for work in later])
    if dist.get_rank() == 1:
        dist.all_reduce(torch.ones(1))
    else:
        later.append(dist.all_reduce(torch.ones(1), async_op=True))
        dist.barrier(gloo)
        with pytest.raises(RuntimeError, match="cannot wait for a later call"):
            waiting.wait()
        assert later[0].result() == [2]


def check_pytorchs_own_checks_of_each_call(gloo):
    dist.set_debug_level(dist.DebugLevel.DETAIL)
    group = dist.new_group()
    dist.set_debug_level(dist.DebugLevel.OFF)
    gc.collect()
    dist.all_reduce(x := torch.ones(1), group=group)
    assert x == 2
    dist.destroy_process_group(group)


def check_pytorch_pairs_it_with_a_backend_for_gpus(gloo):
    """A backend that batches its messages stands in for NCCL."""

    class Batching(torch._C._distributed_c10d.Backend):
        supports_coalescing = True

        def __init__(self, store, rank, size, timeout):
            super().__init__(rank, size)

        def getBackendName(self):
            return "batching"

        def start_coalescing(self):
            batches.append("started")

    batches, cuda = [], torch.device("cuda")
    dist.Backend.register_backend("batching", Batching, devices=["cuda"])
    dist.Backend.backend_type_map["batching"] = dist.ProcessGroup.BackendType.NCCL
    for backend in ("cpu:tntcomm,cuda:batching", "cuda:batching,cpu:tntcomm"):
        group = dist.new_group(backend=backend)
        dist.all_reduce(x := torch.ones(1), group=group)
        group._start_coalescing(cuda)
        assert (x, batches.pop(), group._get_backend(cuda).supports_coalescing) == (
            2,
            "started",
            True,
        )
        dist.destroy_process_group(group)
    # This is what a start with `device_id` passes on to each later group.
    bound = dist.new_group(backend="tntcomm", device_id=torch.device("cuda", 0))
    dist.all_reduce(x, group=bound)
    assert (x, bound._get_backend(cuda).options.backend) == (4, "tntcomm")


def check_a_release_that_lacks_something_gets_a_clear_error(gloo):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch, "__version__", type(torch.__version__)("2.13.0"))
        with pytest.raises(RuntimeError, match=r"this is 2\.13\.0; run `pip install 'torch>=2.14'"):
            dist.new_group()
    with pytest.MonkeyPatch.context() as patch:
        patch.delattr(torch._C, "_increment_version")
        with pytest.raises(RuntimeError, match=r"lacks torch\._C\._increment_version"):
            dist.new_group()


def check_groups_of_some_ranks(gloo):
    rank, alone = dist.get_rank(), [dist.new_group([rank]) for rank in range(2)]
    backwards = dist.new_group([1, 0], sort_ranks=False, group_desc="backwards")
    dist.all_reduce(x := torch.tensor([rank + 1]), group=alone[rank])
    dist.all_gather_single(joined := torch.zeros(2, dtype=x.dtype), x, backwards)
    assert (joined.tolist(), backwards.group_desc, dist.get_backend(backwards)) == (
        [2, 1],
        "backwards",
        "tntcomm",
    )
    dist.destroy_process_group(backwards)
    with pytest.raises(ValueError, match="closed"):
        backwards.allreduce([x])


def check_timeouts_and_stalls_name_the_missing_rank(gloo):
    factory = state.current().factory
    settings = factory._context.settings._replace(stall_warning=0.1)
    with mock.patch.object(factory, "_context", factory._context._replace(settings=settings)):
        groups = types.SimpleNamespace(
            short=dist.new_group(timeout=SHORT * 3), usual=dist.new_group()
        )
    others, x = [dist.new_group() for _ in range(4)], torch.ones(1)
    patient = dist.new_group(timeout=3 * SHORT)
    time.sleep(4 * SHORT.total_seconds() * dist.get_rank())
    patient.allreduce(x, timeout=100 * SHORT).wait()
    assert x == 2
    if dist.get_rank() == 0:
        others[0].set_timeout(0 * SHORT)
        for call in (
            lambda: dist.all_reduce(x, group=others[0]),
            lambda: dist.barrier(others[1], timeout=0 * SHORT),
            lambda: others[2].broadcast(x, 1, timeout=SHORT).wait(),
            lambda: others[3].allreduce(x, timeout=SHORT).get_future().wait(),
        ):
            with pytest.raises((tnt.CommTimeoutError, RuntimeError), match="rank 1 did not arrive"):
                call()
        with warnings_logged() as messages, pytest.raises(tnt.CommTimeoutError, match="rank 1"):
            dist.all_reduce(torch.ones(1), group=groups.short)
        assert "rank 1" in messages[0]
        with pytest.raises(tnt.CommTimeoutError, match="rank 1"):
            dist.barrier(groups.usual, timeout=SHORT)
        with pytest.raises(tnt.CommTimeoutError, match="rank 1"):
            dist.new_group(timeout=SHORT)
    dist.barrier(gloo)


def test_handles_errors_and_groups():
    run_checks(checks_in(globals()), 2)

"""PyTorch with its data on a GPU."""

import copy

import ml_dtypes
import numpy as np
import pytest
from gpu_jobs import TRANSPORTS, on_gpus, real_gpu_only
from gpu_values import OnGpu, check_properties
from jobs import needs, on_ranks
from values import check_that_it_moves

import tntcomm as tnt
from tntcomm._arrays import gpu

pytestmark = [real_gpu_only, needs("torch")]

SLEEP_CYCLES = 300_000_000


class InPyTorch(OnGpu):
    def __init__(self, torch):
        self.torch = torch

    def on_gpu(self, array, seed, writable):
        torch, style = self.torch, int(np.random.default_rng(seed).integers(6))
        if style == 0:
            return super().on_gpu(array, seed, writable)
        bits = torch.tensor(np.frombuffer(array.tobytes(), np.uint8), device="cuda")
        dtype = getattr(torch, array.dtype.name)
        if style == 1 and array.size:  # contiguous, but off a 16-byte boundary
            bits = torch.cat([bits[: array.itemsize], bits])[array.itemsize :]
        tensor = (bits.view(dtype) if array.size else bits.to(dtype)).reshape(array.shape)
        if style == 2 and array.ndim > 1:
            return tensor.mT.contiguous().mT
        return tensor.requires_grad_(style == 3 and tensor.is_floating_point())

    def to_numpy(self, value):
        if not isinstance(value, self.torch.Tensor):
            return super().to_numpy(value)
        assert value.is_cuda
        if value.dtype == self.torch.bfloat16:
            return value.detach().view(self.torch.int16).cpu().numpy().view(ml_dtypes.bfloat16)
        return value.detach().cpu().numpy()

    def share_memory(self, one, other):
        if not isinstance(one, self.torch.Tensor):
            return super().share_memory(one, other)
        return one.numel() and one.data_ptr() == other.data_ptr()


def with_torch(ranks, transports=TRANSPORTS):
    """Run the decorated test, which takes PyTorch, on the GPU that tntcomm has chosen."""

    def decorate(body):
        def test(cupy):
            import torch

            torch.cuda.set_device(cupy.cuda.runtime.getDevice())
            body(torch)

        return on_gpus(ranks, transports)(test)

    return decorate


@with_torch(2)
def test_result_is_numpys(torch):
    check_properties(InPyTorch(torch))
    check_that_it_moves(
        lambda bits: torch.tensor(bits, device="cuda").view(torch.float8_e4m3fn),
        ml_dtypes.float8_e4m3fn,
        lambda tensor: tensor.view(torch.uint8).cpu().numpy(),
    )


@with_torch(2)
def test_its_current_stream_is_followed(torch):
    def late(number, dtype=torch.float32):
        tensor = torch.zeros(99, 2, dtype=dtype, device="cuda")
        torch.cuda._sleep(SLEEP_CYCLES // 10)
        return tensor.add_(number)

    calls = [
        lambda x: tnt.allreduce(x),
        lambda x: tnt.allreduce([x, x.T])[1],
        lambda x: tnt.allreduce(x, out=x),
        lambda x: tnt.allreduce([x, x], out=[late(0, x.dtype), late(0, x.dtype)])[0],
        lambda x: tnt.allreduce(x.T, out=late(0, x.dtype).T),
        lambda x: tnt.start(tnt.allreduce, x).wait(),
        lambda x: tnt.reduce_scatter(x),
        lambda x: tnt.allgather(x[tnt.get_rank() :] * 0 + 3),
        lambda x: tnt.allgather(x * 0 + 3, 1),
        lambda x: tnt.allreduce([x, x], out=[x, x])[0],
        lambda x: tnt.allreduce(x[1:], out=x[:-1]),
        lambda x: tnt.scan(x * 0 + 3, "max", out=x),
        lambda x: tnt.sendrecv(x * 0 + 3, *[1 - tnt.get_rank()] * 2, out=x),
    ]
    cuda = gpu.cupy().cuda
    for stream, cupys in [
        (torch.cuda.default_stream(), cuda.Stream.null),
        (torch.cuda.default_stream(), cuda.Stream(non_blocking=True)),
        (torch.cuda.Stream(), cuda.Stream.null),
        (torch.cuda.Stream(), cuda.Stream.ptds),
    ]:
        for index, call in enumerate(calls):
            with torch.cuda.stream(stream), cupys:
                x = late(tnt.get_rank() + 1, (torch.float32, torch.bfloat16)[index % 2])
                total = call(x)
                copied = total.clone()
                x.zero_()
                total.zero_()
                assert (copied.dtype, copied.device) == (x.dtype, x.device)
                assert bool((copied == 3).all()), (index, stream, cupys)


@with_torch(2)
def test_a_request_may_be_waited_for_on_another_stream(torch):
    x = torch.ones(1000, device="cuda")
    torch.cuda.synchronize()
    first, second = torch.cuda.Stream(), torch.cuda.Stream()
    with torch.cuda.stream(first):
        request = tnt.start(tnt.allreduce, x)
    with torch.cuda.stream(second):
        total = request.wait()
        torch.cuda._sleep(SLEEP_CYCLES)
        copied = total.clone()
    del total, request
    with torch.cuda.stream(first):
        others = [torch.full_like(x, 7) for _ in range(9)]
    torch.cuda.synchronize()
    assert (set(copied.tolist()), set(others[0].tolist())) == ({2}, {7})


@with_torch(2, ["nccl"])
def test_a_call_does_not_wait_for_the_stream(torch):
    x = [torch.ones(9, device="cuda"), torch.ones(3, 3, device="cuda").T]
    tnt.allreduce(x)[0].tolist()
    torch.cuda._sleep(10 * SLEEP_CYCLES)
    total = tnt.allreduce(x)
    assert not torch.cuda.current_stream().query()
    assert total[0].tolist() == [2] * 9


@with_torch(1, ["nccl"])
def test_a_container_may_compute_its_items(torch):
    class Lazy(dict):
        def __getitem__(self, key):
            item = torch.zeros(9, device="cuda")
            torch.cuda._sleep(SLEEP_CYCLES)
            return item.add_(3)

    with torch.cuda.stream(torch.cuda.Stream()):
        for _ in range(2):  # the first call teaches tntcomm the class of the tensors
            total = tnt.reduce([torch.ones(1, device="cuda"), Lazy(a=None)])
            assert total[1].get("a").tolist() == [3] * 9


@with_torch(2, ["nccl"])
def test_an_uneven_allgather_needs_no_room_for_an_even_one(torch):
    mib, total = 2**20, torch.cuda.get_device_properties(0).total_memory
    tnt.allgather(torch.ones(1, device="cuda"))
    torch.cuda.set_per_process_memory_fraction(150 * mib / total)
    x = torch.ones(1 if tnt.get_rank() else 60 * mib, dtype=torch.int8, device="cuda")
    joined = tnt.allgather(x)
    assert (len(joined), joined.min()) == (60 * mib + 1, 1)


@with_torch(1, ["nccl"])
def test_graph_capture_is_refused(torch):
    x = torch.ones(3, device="cuda")
    for call in (tnt.allreduce, tnt.reduce, tnt.allreduce):
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            doubled = 2 * x
            with pytest.raises(ValueError, match="cannot be captured in a CUDA graph"):
                call(x)
            with pytest.raises(ValueError, match="cannot be captured in a CUDA graph"):
                call(x[::2])
        graph.replay()
        assert call(doubled).tolist() == [2] * 3


@with_torch(2, ["nccl"])
def test_tensors_in_pinned_memory_are_on_the_host(torch):
    x = torch.ones(3, 2).pin_memory()
    for leaf in (x, x.T, x):
        total = tnt.allreduce(leaf)
        assert (total.device, total.sum()) == (x.device, 12)
    assert tnt.allreduce(x.T, out=x.T).sum() == x.sum() == 12


@on_ranks(2, 120, new_processes=True)
def test_training_needs_no_word_of_cupy():
    import torch

    torch.set_default_dtype(torch.float64)
    torch.manual_seed(0)
    rows = torch.randn(8, 4).cuda()
    torch.manual_seed(tnt.get_rank())
    model = torch.nn.Sequential(torch.nn.Linear(4, 9), torch.nn.Tanh(), torch.nn.Linear(9, 1))
    with torch.device("cuda"):  # under such a mode, tensors go by DLPack
        tnt.broadcast(model.cuda().state_dict(), out=model.state_dict())
    hooked, serial, requests = copy.deepcopy(model), copy.deepcopy(model), []
    for parameter in hooked.parameters():  # on a GPU, these run in a thread of PyTorch's
        parameter.register_post_accumulate_grad_hook(
            lambda x: requests.append(tnt.start(tnt.allreduce, x.grad, "mean", out=x.grad))
        )

    def train(model, rows, average):
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for _ in range(5):
            optimizer.zero_grad()
            model(rows).square().mean().backward()
            average([each.grad for each in model.parameters()])
            optimizer.step()

    train(model, rows[tnt.get_rank() :: 2], lambda x: tnt.allreduce(x, "mean", out=x))
    train(hooked, rows[tnt.get_rank() :: 2], lambda _: [each.wait() for each in requests])
    train(serial, rows, lambda _: None)
    for trained in (model, hooked):
        torch.testing.assert_close(trained.state_dict(), serial.state_dict())
        tnt.assert_identical(trained.state_dict())


@with_torch(2)
def test_gradients_eagerly_and_compiled(torch):
    def loss(x):
        return (tnt.allgather(x) * tnt.allreduce(x, "max").sum()).sum() + tnt.scan(x).sum()

    on_host = (torch.arange(3.0) * (1 - 2 * tnt.get_rank())).requires_grad_()
    (right,) = torch.autograd.grad(loss(on_host), on_host)
    for function in (loss, torch.compile(loss, backend="aot_eager")):
        x = on_host.detach().cuda().requires_grad_()
        function(x).backward()
        torch.testing.assert_close(x.grad, right.cuda())


def start_backend(name, folder):
    import torch.distributed as dist

    import tntcomm.torch  # noqa: F401

    place = {"rank": tnt.get_rank(), "world_size": tnt.get_size()}
    dist.init_process_group(name, f"file://{folder}/store-{len(name)}", **place)
    return dist


def test_the_backend_pairs_with_nccl(tmp_path):
    pytest.importorskip("torch", "2.14")

    @with_torch(2, ["nccl"])
    def job(torch):
        dist = start_backend("cpu:tntcomm,cuda:nccl", tmp_path)
        for group in (dist.group.WORLD, dist.new_group([0, 1])):
            for device in ("cpu", "cuda"):
                dist.all_reduce(x := torch.arange(3.0, device=device), group=group)
                assert x.tolist() == [0, 2, 4]
            assert group._get_backend(torch.device("cuda"))._get_sequence_number_for_group() == 1

        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1, device="cuda"))
        for _ in range(3):
            model(torch.full((1, 2), 2.0 * tnt.get_rank(), device="cuda")).sum().backward()
        assert model.module.weight.grad.tolist() == [[3, 3]]
        sent, peer = torch.full([2**20], tnt.get_rank(), device="cuda"), 1 - tnt.get_rank()
        ring = [dist.P2POp(dist.isend, sent, peer), dist.P2POp(dist.irecv, x := sent * 0, peer)]
        for work in dist.batch_isend_irecv(ring):
            work.wait()
        assert x.unique() == peer
        dist.all_gather_object(ranks := [None, None], tnt.get_rank())
        assert ranks == [0, 1]
        dist.barrier()
        dist.destroy_process_group()

        start_backend("tntcomm", tmp_path)
        dist.barrier()
        with pytest.raises(TypeError, match='start the group with "cpu:tntcomm,cuda:nccl"'):
            dist.all_reduce(torch.ones(1, device="cuda"))
        dist.destroy_process_group()

    job("nccl")


@with_torch(2)
def test_large_tensors_reach_a_rank_that_has_none(torch):
    def value():
        ramp = torch.arange(2**19, device="cuda")
        return {"long": ramp, "half": ramp[:99].to(torch.bfloat16), "host": torch.ones(2)}

    is_root = tnt.get_rank() == 0
    with torch.cuda.stream(torch.cuda.Stream()):
        results = [tnt.broadcast(value() if is_root else None)]
        for out in (None, {key: torch.zeros_like(leaf) for key, leaf in value().items()}):
            results.append(tnt.send(value(), 1) or value() if is_root else tnt.recv(0, out=out))
        for result in results:
            torch.testing.assert_close(result, value(), rtol=0, atol=0)

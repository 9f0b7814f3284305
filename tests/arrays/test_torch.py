"""PyTorch's kinds of tensor. The checks share a job, as each job spends seconds on the import."""

import os
import warnings
from unittest import mock

import ml_dtypes
import numpy as np
import pytest
from jobs import needs, on_ranks
from values import check_that_it_moves

import tntcomm as tnt
from tntcomm._arrays.dlpack import ML_TYPES
from tntcomm._frameworks import pytorch


def assert_refused(tensor, remedy):
    rank, good = tnt.get_rank(), np.ones(2, np.float32)
    for call in (
        tnt.allreduce,
        tnt.broadcast,
        tnt.allgather,
        tnt.assert_identical,
        tnt.TensorAllreducer,
        lambda x: tnt.send(x, rank),
        lambda x: tnt.recv(rank, out=x),
        lambda x: tnt.allreduce([good], out=x),
    ):
        with pytest.raises(TypeError, match=rf"\[0\] is a \w+ that cannot be read: .*{remedy}"):
            call([tensor])


def check_distributed_tensors(torch, store):
    from torch import distributed
    from torch.distributed import _functional_collectives, fsdp
    from torch.distributed._shard import sharded_tensor, sharding_spec

    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    distributed.init_process_group("gloo", f"file://{store}", rank=tnt.get_rank(), world_size=2)
    model = torch.nn.Linear(2, 2)
    fsdp.fully_shard(model, mesh=distributed.device_mesh.init_device_mesh("cpu", (2,)))
    state = model.state_dict()
    assert_refused(state["bias"], r"to_local\(\)")
    assert torch.equal(tnt.allgather(state["weight"].to_local()), state["weight"].full_tensor())

    spec = sharding_spec.ChunkShardingSpec(0, ["rank:0/cpu", "rank:1/cpu"])
    assert_refused(sharded_tensor.ones(spec, 2), r"local_tensor\(\)")
    pending = _functional_collectives.all_reduce(torch.ones(2), "sum", distributed.group.WORLD)
    assert_refused(pending, r"wait\(\)")
    assert tnt.allreduce(pending.wait()).tolist() == [4, 4]
    distributed.destroy_process_group()


def check_tensors_whose_memory_is_not_their_values(torch):
    from torch._subclasses import FakeTensorMode

    class Doubled(torch.Tensor):
        @classmethod
        def __torch_dispatch__(cls, function, types, arguments=(), keywords=None):
            raise NotImplementedError

    x, freed, shrunk = torch.ones(2), torch.ones(4)[2:], torch.ones(4)[::3]
    freed.untyped_storage().resize_(0)
    shrunk.untyped_storage().resize_(12)
    length = x.as_subclass(type("Length", (torch.Tensor,), {}))
    length.unit = "km"
    for tensor, remedy in [
        (torch.Tensor._make_wrapper_subclass(Doubled, (2,)), "pass the plain tensor"),
        (length, "attribute unit would be ignored"),
        (FakeTensorMode().from_tensor(x), "outside of FakeTensorMode"),
        (torch.masked.masked_tensor(x, x > 0), r"get_mask\(\)"),
        (torch.nn.LazyLinear(2).weight, "run its lazy module"),
        (torch._efficientzerotensor(2), r"clone\(\)"),
        (torch._to_functional_tensor(x)[1:], "functionalize"),
        (x.to("meta"), r"to_empty\(\)"),
        (x.to_sparse(), r"to_dense\(\)"),
        (x.to_mkldnn(), r"to_dense\(\)"),
        (torch.eye(2).to_sparse_csr(), r"to_dense\(\)"),
        (torch.nested.nested_tensor([x, x]), r"unbind\(\)"),
        (torch.nested.nested_tensor([x, x], layout=torch.jagged), r"unbind\(\)"),
        (torch.quantize_per_tensor(x, 0.1, 0, torch.qint8), r"dequantize\(\)"),
        (torch.empty(2, dtype=torch.uint4), r"view\(torch.uint8\)"),
        (torch.empty(2, dtype=torch.complex32), r"view\(torch.uint8\)"),
        (freed, "storage was freed"),
        (shrunk, "storage was freed or shrunk"),
    ]:
        assert_refused(tensor, remedy)
    for transform in (torch.vmap, torch.func.grad, torch.func.functionalize):
        transform(lambda inner: assert_refused(inner, "outside of vmap") or inner.sum())(x)
    torch.func.grad(lambda inner: assert_refused(x, "outside of vmap") or inner.sum())(x)
    with FakeTensorMode(allow_non_fake_inputs=True):
        assert_refused(x, "outside of FakeTensorMode")


def check_tracers_record_no_result_as_a_constant(torch):
    from torch.fx.experimental.proxy_tensor import make_fx

    tracers = getattr(torch.jit, "trace", None), lambda function, x: make_fx(function)(x)
    for trace in filter(None, tracers):
        with warnings.catch_warnings(action="ignore"), pytest.raises(TypeError, match="is being"):
            trace(lambda x: tnt.allreduce(x), torch.ones(2))


def check_out_is_filled_or_refused(torch):
    class Tagged(torch.Tensor):
        pass

    other = 1 - tnt.get_rank()
    with torch.inference_mode():
        inferred = torch.ones(2)
    for x in (
        torch.tensor([1 + 2j]).conj(),
        torch.tensor([[1 + 2j, 3j], [4, 5j]]).mH,
        torch.tensor([1 + 2j, 3j]).conj().imag,
        torch.tensor(2j).conj().imag,
        torch.ones(2).as_subclass(Tagged),
        torch.nn.Parameter(torch.ones(2)),
        inferred,
    ):
        before = np.array(x.tolist())
        assert tnt.allreduce(x, out=x) is x
        tnt.allreduce([x, x], out=[x, x])
        tnt.sendrecv(x, other, other, out=x)
        assert x.tolist() == (4 * before).tolist()

    x = torch.tensor([1 + 2j, 3j])
    with pytest.raises(ValueError, match="share memory"):
        tnt.allreduce([x, x], out=[x, x.conj()])
    for expanded in (x[:1].expand(2), x[:1].expand(2).conj()):
        with pytest.raises(ValueError, match="elements that share memory"):
            tnt.allreduce(x, out=expanded)
    with torch.autograd.forward_ad.dual_level():
        dual = torch.autograd.forward_ad.make_dual(torch.ones(2), torch.ones(2))
        assert tnt.allreduce(dual).tolist() == [2, 2]
        with pytest.raises(TypeError, match="out is a dual tensor"):
            tnt.allreduce(dual, out=dual)


def check_autograd_sees_a_write(torch):
    other = 1 - tnt.get_rank()
    for write in (
        lambda x: tnt.allreduce(x, out=x),
        lambda x: tnt.broadcast([x.detach()], out=[x.detach()]),
        lambda x: tnt.allgather(np.ones(1, np.float32), out=x),
        lambda x: tnt.sendrecv(x, other, other, out=x),
        lambda x: tnt.TensorAllreducer(x[:1]).start(x[:1], x[:1]).wait(),
    ):
        weight = torch.nn.Parameter(torch.ones(2))
        loss = (weight * weight).sum()
        tnt.allreduce(weight)
        loss.backward(retain_graph=True)
        write(weight)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


def check_one_tensor_in_each_call(torch):
    """A lone tensor takes a path of its own."""
    rank = tnt.get_rank()
    for name in ("float32", "bfloat16", "complex64", "uint8", "int64"):
        x = (torch.arange(6).reshape(2, 3) + rank).to(getattr(torch, name))
        tnt.allreduce(x)
        for call in (tnt.allreduce, tnt.allgather, tnt.broadcast, tnt.scan, tnt.reduce_scatter):
            (right,) = call([x])
            out = torch.zeros_like(right)
            assert call(x, out=out) is out
            torch.testing.assert_close([call(x), out], [right] * 2, rtol=0, atol=0)
        torch.testing.assert_close(tnt.alltoall(x), tuple(tnt.start(tnt.alltoall, x).wait()))
        torch.testing.assert_close(tnt.gather(x, 1), tnt.start(tnt.gather, x, 1).wait())
        assert tnt.allgather(x[rank:]).shape == (3, 3)
        assert tnt.reduce(x, out=x) is (None if rank else x)
    assert tnt.allreduce(x * 0 + rank, "mean").dtype == torch.float64
    lazy = torch._lazy_clone(original := torch.ones(2))
    assert (tnt.allreduce(lazy, out=lazy).tolist(), original.tolist()) == ([2, 2], [1, 1])
    with pytest.raises(tnt.MismatchError):
        tnt.allreduce(torch.ones(1 + rank))


def check_what_needs_no_recent_release(torch, store):
    x = torch.tensor([1.0], requires_grad=True)
    torch.compile(lambda x: tnt.allgather(3 * x).sum(), backend="eager")(x).backward()
    assert x.grad == 6
    if torch.__version__ < "2.14":
        with pytest.raises(RuntimeError, match=r"pip install 'torch>=2\.14'"):
            torch.distributed.init_process_group("tntcomm", f"file://{store}", None, 1, 0)


def check_tied_weights(torch):
    torch.manual_seed(tnt.get_rank())
    model = torch.nn.Sequential(torch.nn.Embedding(3, 2), torch.nn.Linear(2, 3))
    model[1].weight = model[0].weight
    state = model.state_dict()
    expected = tnt.broadcast(model[0].weight)
    assert tnt.broadcast(state, out=state) is state
    assert torch.equal(model[1].weight, expected)


def check_plain_tensors_take_the_shortcut(torch):
    leaves = [torch.ones(2, 3), torch.tensor(1j), torch.ones(5, dtype=torch.bfloat16)[1:]]
    leaves.append(torch.nn.Parameter(torch.ones(2)))
    tnt.allreduce(leaves)
    with mock.patch.multiple(pytorch.PyTorch, view=None, wrap=None):
        request = tnt.start(tnt.allreduce, leaves)
        expected = [2 * leaf for leaf in leaves]
        leaves[-1].data = torch.zeros(2)  # its old memory must stay
        for total, right in zip(request.wait(), expected, strict=True):
            assert (type(total), total.dtype) == (torch.Tensor, right.dtype)
            assert torch.equal(total, right)


def check_float8(torch):
    names = [name for name in dir(torch) if name.startswith("float8_") and name in ML_TYPES]
    assert "float8_e4m3fn" in names
    for name in names:
        dtype = getattr(torch, name)
        check_that_it_moves(
            lambda bits, dtype=dtype: torch.from_numpy(bits).view(dtype),
            getattr(ml_dtypes, name),
            lambda tensor: tensor.view(torch.uint8).numpy(),
        )
    out = torch.zeros(2, dtype=torch.float8_e5m2)
    assert tnt.allgather(np.ones(1, ml_dtypes.float8_e5m2), out=out).tolist() == [1, 1]


def check_shared_tensors(torch):
    rank, model = tnt.get_rank(), torch.nn.Linear(100, 100).to(torch.bfloat16)
    gradients = tnt.empty_like(dict(model.named_parameters()))
    for gradient in gradients.values():
        assert (type(gradient), gradient.dtype) == (torch.Tensor, torch.bfloat16)
        gradient.fill_(rank + 1)
    before = tnt.Group()._communicator.direct_transfers
    assert tnt.allreduce(gradients, out=gradients)["weight"].unique().tolist() == [3]
    assert tnt.Group()._communicator.direct_transfers == before + 1

    state = tnt.share(None if rank else model.state_dict() | {"count": np.arange(3)})
    assert not state.pop("count").flags.writeable
    model.load_state_dict(state, assign=True)
    tnt.assert_identical(model.state_dict())
    for fill in (tnt.allreduce, tnt.broadcast):
        with pytest.raises(ValueError, match=r"out\['bias'\] is read-only"):
            fill(state, out=state)
    original = state["bias"].clone()
    if rank:
        state["bias"].fill_(9)
    tnt.barrier()
    assert rank or torch.equal(state["bias"], original)


@needs("torch")
@on_ranks(2, 180)
def test_pytorchs_kinds(tmp_path):
    import torch

    warnings.simplefilter("ignore")  # many of these kinds are prototypes, and say so
    check_plain_tensors_take_the_shortcut(torch)
    check_distributed_tensors(torch, tmp_path / "store")
    check_tensors_whose_memory_is_not_their_values(torch)
    check_tracers_record_no_result_as_a_constant(torch)
    check_out_is_filled_or_refused(torch)
    check_autograd_sees_a_write(torch)
    check_one_tensor_in_each_call(torch)
    check_what_needs_no_recent_release(torch, tmp_path / f"store-{tnt.get_rank()}")
    check_tied_weights(torch)
    check_float8(torch)
    check_shared_tensors(torch)

"""Derivatives through tntcomm's own calls equal those of one process that has all inputs."""

import gc
import weakref

import numpy as np
import pytest
from jobs import wait_until
from torch_jobs import checks_in, run_checks

import tntcomm as tnt

torch = pytest.importorskip("torch")
from torch_oracle import expected, for_each_case, loss_of  # noqa: E402

forward_ad = torch.autograd.forward_ad


def weight(value=1.0):
    return torch.full([2], value + tnt.get_rank(), requires_grad=True)


def check_first_and_second_derivatives(gloo):
    def check(case, rank, size):
        right, gradient, xs, gradients = expected(case, rank, size)
        x = case.input_of(rank, size).requires_grad_()
        plain = torch.ones_like(x)
        result = case.call({"x": (x,), "label": plain, "count": plain.real.long()}, rank, size)
        assert not result["label"].requires_grad
        torch.testing.assert_close(result["x"][0], right)
        (ours,) = torch.autograd.grad(loss_of(case, result["x"][0], rank), x, create_graph=True)
        torch.testing.assert_close(ours, gradient)
        total = sum(loss_of(case, each, i) for i, each in enumerate(gradients))
        loss_of(case, ours, rank).backward()
        torch.testing.assert_close(x.grad, torch.autograd.grad(total, xs[rank])[0])

    for_each_case(check)


def check_tangents(gloo):
    def check(case, rank, size):
        with forward_ad.dual_level():
            pairs = [[case.input_of(i, size, salt) for salt in (0, 2)] for i in range(size)]
            xs = [forward_ad.make_dual(*pair) for pair in pairs]
            ours, right = case.call(xs[rank], rank, size), case.serial(xs, rank)
            torch.testing.assert_close(forward_ad.unpack_dual(ours), forward_ad.unpack_dual(right))

    for_each_case(check)


def check_every_way_to_call(gloo):
    from torch.utils.checkpoint import checkpoint

    size, x = tnt.get_size(), weight()
    with tnt.Group(range(size)[::-1]) as group:
        with torch.no_grad():
            assert not tnt.allreduce(x).requires_grad
        request = tnt.start(tnt.allreduce, x)
        with torch.no_grad():
            started = request.wait()
        results = [
            started,
            tnt.TensorAllreducer(x).start(x).wait(),
            tnt.allreduce(x, group=group, algorithm="ring", name="named"),
            tnt.allreduce(x, compression="bf16"),
            tnt.allreduce(x.bfloat16()),
            tnt.allreduce(x.as_subclass(type("Tagged", (torch.Tensor,), {}))),
            tnt.allreduce([np.ones(2), 1, x[:, None].expand(2, 2).T])[2][0],
            checkpoint(lambda x: tnt.allreduce(x).clamp(max=99), x, use_reentrant=False),
        ]
        with torch.device("cpu"), torch.autocast("cpu"):
            results.append(tnt.allreduce(x))
        for result in results:
            assert torch.autograd.grad(result.sum(), x)[0].tolist() == [size] * 2
    tnt.broadcast({"text": "a", "x": x})["x"].sum().backward()
    assert x.grad.tolist() == [size * (tnt.get_rank() == 0)] * 2
    assert not tnt.allreduce(x, "or").requires_grad


def check_a_sparse_gradient(gloo):
    table = torch.ones(2, 1, requires_grad=True)
    torch.nn.functional.embedding(torch.tensor([0]), tnt.allgather(table), sparse=True).backward()
    assert table.grad.tolist() == [[tnt.get_size() * (tnt.get_rank() == 0)], [0]]


def check_a_call_without_a_gradient_raises_in_the_backward_pass(gloo):
    rank, size = tnt.get_rank(), tnt.get_size()
    after, before = (rank + 1) % size, (rank - 1) % size

    def fill_in_two_calls(x):
        tnt.allreduce(x[:1], out=(buffer := torch.zeros(2))[:1])
        tnt.allreduce(weight()[:1], out=buffer[1:])
        return [buffer]

    def change_before_the_wait(x):
        wait_until((request := tnt.start(tnt.allreduce, x)).done)
        x *= 10
        return request.wait()

    for call, title in [
        (lambda x: tnt.reduce(x), "reduce"),
        (lambda x: tnt.gather([x]), "gather"),
        (lambda x: tnt.scatter(None if rank else x), "scatter"),
        (lambda x: tnt.allreduce(x, out=x), "allreduce with out="),
        (lambda x: tnt.allreduce(x[:1], out=x[1:]), "allreduce with out="),
        (lambda x: tnt.allreduce(torch.ones(2), out=x), "call with out="),
        (lambda x: tnt.send(x, rank) or tnt.recv(rank, out=x), "call with out="),
        (fill_in_two_calls, "allreduce with out="),
        (change_before_the_wait, "started call whose x was changed"),
        (lambda x: tnt.start(tnt.scan, x, out=torch.zeros(2)).wait(), "scan with out="),
        (lambda x: tnt.allreduce([x, x], out=list(torch.zeros(2, 2))), "allreduce with out="),
        (lambda x: tnt.sendrecv(x, after, before, out=x), "sendrecv with out="),
        (lambda x: tnt.sendrecv(x if rank else [1, x], after, before), "sendrecv of values that"),
        (lambda x: tnt.sendrecv(x, rank - 1 if rank else None, after), "sendrecv without a dest")
        if rank < size - 1
        else (lambda x: tnt.sendrecv(x, rank - 1, None), ""),
    ]:
        x = weight()
        result = call(2 * x)
        if rank == 0:
            with pytest.raises(RuntimeError, match=f"derivative of tntcomm's {title}|multiple vie"):
                torch.autograd.grad(x.sum() + result[-1].sum(), x)


def check_a_parameter_that_is_filled_stays_a_leaf(gloo):
    model = torch.nn.Linear(2, 2)
    parameters = dict(model.named_parameters())
    tnt.broadcast(parameters, out=parameters)
    tnt.allreduce(model.bias[:1], out=model.bias[1:])
    model(torch.ones(2)).sum().backward()
    assert (model.bias.is_leaf, model.bias.grad.tolist()) == (True, [1, 1])


def check_no_tensor_is_kept_longer_than_needed(gloo):
    gc.disable()
    x, buffer = weight(), torch.zeros(2)
    storages = [weakref.ref((y := x + 1).untyped_storage())]
    linear = tnt.allreduce(y)
    storages.append(weakref.ref((y := x + 1).untyped_storage()))
    tnt.allreduce(y * y, out=buffer)
    tnt.allreduce(x, out=buffer)
    storages.append(weakref.ref((y := x + 1).untyped_storage()))
    stats = torch.zeros(4)
    tnt.allreduce(y * y, out=stats[:2])
    tnt.allreduce(x, out=stats[:2])
    storages.append(weakref.ref(tnt.allreduce(x, "max").untyped_storage()))
    del y
    assert ([storage() for storage in storages], linear.requires_grad) == ([None] * 4, True)
    gc.enable()


def check_a_changed_input_is_noticed(gloo):
    result = tnt.allreduce(y := weight() + 1, "max")
    y += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        result.sum().backward()


def check_ranks_that_differentiate_different_things_raise(gloo):
    rank, size, x = tnt.get_rank(), tnt.get_size(), weight()
    results = [tnt.allreduce(x), tnt.allreduce(x)]
    with pytest.raises(tnt.MismatchError, match=r"gradient of allreduce, call \d+") as caught:
        results[rank == 0].sum().backward()
    assert "x.detach()" in caught.value.__notes__[0]
    with pytest.raises(tnt.MismatchError):
        results[0].sum().backward() if rank else tnt.allreduce({0: x})
    with pytest.raises(tnt.MismatchError):
        tnt.allreduce([x, x if rank else x.detach()])[0].sum().backward()
    if size == 2:
        results = [tnt.sendrecv(x, 1 - rank, 1 - rank) for _ in range(2)]
        with pytest.raises(tnt.MismatchError, match="not sent the gradient of this sendrecv"):
            results[rank].sum().backward()
    assert x.grad is None


def check_messages_of_any_size_pair_whatever_came_before(gloo):
    rank, size = tnt.get_rank(), tnt.get_size()
    after, before = (rank + 1) % size, (rank - 1) % size
    for length in (1, 100_000):
        x = torch.ones(length, requires_grad=True)
        with torch.set_grad_enabled(rank == 0):
            tnt.sendrecv(x, after, before)
        result = tnt.sendrecv(2 * tnt.sendrecv(x, after, before), before, after)
        users = tnt.start_recv(after)
        (result * rank).sum().backward()
        tnt.send(7, before)
        assert (x.grad.unique(), users.wait()) == (2 * rank, 7)


def check_a_contrastive_loss_under_ddp(gloo):
    def loss(own, everyones, first):
        return torch.nn.functional.cross_entropy(own @ everyones.T, first + torch.arange(len(own)))

    rank, size = tnt.get_rank(), tnt.get_size()
    torch.manual_seed(0)
    model, x = torch.nn.Linear(3, 4), torch.randn(5 * size, 3)
    right = torch.autograd.grad(loss(model(x), model(x), 0), model.weight)[0]
    own = (ddp := torch.nn.parallel.DistributedDataParallel(model))(x[5 * rank :][:5])
    loss(own, tnt.allgather(own), 5 * rank).backward()
    torch.testing.assert_close(ddp.module.weight.grad, right)


@pytest.mark.parametrize("ranks", [2, pytest.param(3, marks=pytest.mark.exhaustive)])
def test_derivatives(ranks):
    run_checks(checks_in(globals()), ranks)

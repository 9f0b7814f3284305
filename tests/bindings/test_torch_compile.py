"""tntcomm's own calls inside `torch.compile`."""

import collections
import subprocess
import sys
import warnings

import pytest
from torch_jobs import checks_in, run_checks

import tntcomm as tnt

torch = pytest.importorskip("torch")
from torch_oracle import expected, for_each_case, loss_of  # noqa: E402

Pair = collections.namedtuple("Pair", ["first", "second"])


def compiled(function, backend="aot_eager", fullgraph=True, **options):
    torch.compiler.reset()
    return torch.compile(function, backend=backend, fullgraph=fullgraph, **options)


def ramp(*shape):
    return torch.arange(float(torch.Size(shape).numel())).reshape(shape) + tnt.get_rank()


def check_results_and_gradients(gloo):
    """Some ranks do not compile, and pair with those that do."""

    def check(case, rank, size):
        right, gradient, *_ = expected(case, rank, size)
        x = case.input_of(rank, size).requires_grad_()

        def function(x):
            return case.call({"x": Pair(x * 1, None), "label": [x.detach()]}, rank, size)

        is_even = not case.is_uneven or case.kind not in ("allgather", "alltoall", "sendrecv")
        if rank == 0 or case.seed % 2:
            function = compiled(function, fullgraph=is_even)
        result = function(x)
        assert (list(result), result["label"][0].requires_grad) == (["x", "label"], False)
        torch.testing.assert_close(result["x"], Pair(right, None))
        loss_of(case, result["x"].first, rank).backward()
        torch.testing.assert_close(x.grad, gradient)

    for_each_case(check, 6)


def check_calls_keep_their_order_under_inductor(gloo):
    """Unused calls, equal calls and calls on constants all run, and a name shows each one."""
    rank, size = tnt.get_rank(), tnt.get_size()

    def function(x):
        tnt.allreduce(x, name="unused")
        tnt.barrier(name="barrier")
        late = tnt.allreduce(x.exp().cos(), "mean", name="late")
        early = tnt.allreduce(x, tnt.ReductionOp.MAX) + tnt.allreduce(x, "max")
        constant = tnt.allreduce(torch.tensor(1)) + tnt.allreduce(torch.ones(1, dtype=int), "mean")
        everyones = tnt.allgather(x)
        labels = torch.arange(len(x)) + rank * len(x)
        loss = torch.nn.functional.cross_entropy(x @ everyones.T, labels)
        return loss + (early * late).sum() + constant.sum(), tnt.reduce(loss, root=size - 1)

    fast = compiled(function, "inductor") if rank == 0 else function
    for rows in (2, 3):
        x = (ramp(rows, 2) / 7).requires_grad_()
        right, ours = function(x), fast(x)
        torch.testing.assert_close(ours, right)
        torch.testing.assert_close(*(torch.autograd.grad(each[0], x) for each in (right, ours)))


def check_out_and_the_rooted_calls(gloo):
    rank, size = tnt.get_rank(), tnt.get_size()

    def function(x):
        filled = [torch.zeros(size * (size + 1) // 2, 3), torch.zeros(2, 3), torch.zeros(2, 1)]
        tnt.allreduce(x, out=x)
        tnt.allgather(x[:1].expand(rank + 1, 3), out=filled[0])
        tnt.broadcast(None if rank else x * 2, out=filled[1])
        tnt.scatter(None if rank else x[:, :size], axis=1, out=filled[2])
        rows, counts = tnt.alltoall(x.T[:size])
        sent = tnt.sendrecv(x, rank + 1 if rank < size - 1 else None, rank - 1 if rank else None)
        return x, filled, tnt.gather(x, 1, -1), tnt.reduce({"x": x}, "min"), rows, counts, sent

    torch.testing.assert_close(compiled(function)(ramp(2, 3)), function(ramp(2, 3)))


def check_a_graph_follows_its_group_and_arguments(gloo):
    rank, size = tnt.get_rank(), tnt.get_size()
    function = compiled(lambda x, root, group: tnt.broadcast(x, root, group=group))
    for order in (1, -1, 1):
        with tnt.Group(range(size)[::order]) as group:
            for root in (0, 1):
                assert function(torch.tensor(rank), root, group) == group.ranks[root]


def check_the_ranks_place_is_a_constant(gloo):
    function = compiled(lambda x: tnt.allreduce(x + tnt.get_rank()) / tnt.get_size())
    assert function(torch.zeros(())) == (tnt.get_size() - 1) / 2


def check_no_code_of_tntcomms_is_compiled_after_a_break(gloo):
    def function(x):
        with tnt.Group().split(0) as group:
            tnt.alltoall(x[::2], [1] * tnt.get_size(), group=group)[0].sum().backward()
        torch.distributed.all_reduce(x.detach()[::2], async_op=True).wait()

    with warnings.catch_warnings(action="ignore"):
        compiled(function, fullgraph=False)(ramp(2 * tnt.get_size()).requires_grad_())
    files = {code().co_filename for code in torch._dynamo.convert_frame.output_codes.seen if code()}
    assert __file__ in files
    assert not any(file.startswith(tnt.__path__[0]) for file in files), files


def check_a_graph_that_is_run_by_autograd_itself(gloo):
    class Model(torch.nn.Module):
        def forward(self, x):
            return (tnt.allreduce(x * x) * x).sum()

    x, model = ramp(2).requires_grad_(), Model()
    exported = torch.export.export(model, (x.detach(),), strict=True).module()
    torch.testing.assert_close(*(torch.autograd.grad(each(x), x) for each in (model, exported)))
    (gradient,) = torch.autograd.grad(compiled(model, "eager")(x), x, create_graph=True)
    with pytest.raises(RuntimeError, match=r"tntcomm\.gradient.*no autograd formula"):
        gradient.sum().backward()


def check_what_has_no_operator_breaks_the_graph(gloo):
    size = tnt.get_size()

    def function(x):
        total = tnt.allreduce({"number": 1, "x": x + 1})
        joined = tnt.start(tnt.allgather, total["x"] * total["number"]).wait()
        return tnt.allreduce(joined[::2] + 1, out=torch.zeros(size)).detach(), joined.sum()

    x = ramp(2).requires_grad_()
    with warnings.catch_warnings(action="ignore"):  # that Dynamo cannot trace `start`
        ours, right = compiled(function, fullgraph=False)(x), function(x)
    torch.testing.assert_close(ours, right)
    torch.testing.assert_close(*(torch.autograd.grad(each[1], x) for each in (right, ours)))
    for function, reason in [
        (lambda x: tnt.allreduce([x, 1]), "must be dense tensors"),
        (lambda x: tnt.allreduce(x, out=x), "may require a gradient"),
        (lambda x: tnt.allreduce(x.detach(), out=x + 1), "may require a gradient"),
        (lambda x: tnt.allreduce([y := x.detach(), y + 1], out=[y, y]), "a tensor twice"),
        (lambda x: torch.cond(x[0] > 0, tnt.allreduce, torch.sin, (x,)), "outside of .*cond"),
        (lambda x: tnt.allreduce(x, root=0), "not the function's"),
        (lambda x: tnt.allgather(x, 3), "axis is out of range"),
        (lambda x: torch.func.jvp(tnt.allreduce, (x,), (x,)), "outside of vmap"),
    ]:
        with pytest.raises(Exception, match=reason):
            compiled(function)(x)


def check_errors_of_a_running_graph(gloo):
    rank = tnt.get_rank()
    with pytest.raises(tnt.MismatchError, match=r"test_torch_compile.py:\d+"):
        compiled(lambda x: tnt.allreduce(x))(ramp(2 + rank))
    with pytest.raises((ValueError, tnt.MismatchError)) as caught:
        compiled(lambda x: tnt.allgather(x))(ramp(1 + 3 * (rank == 0)))
    assert "Pass out=" in caught.value.__notes__[0]
    result = compiled(lambda x: tnt.reduce(x))(ramp(2).requires_grad_())
    if rank == 0:
        with pytest.raises(RuntimeError, match="derivative of tntcomm's reduce"):
            result.sum().backward()


def check_a_users_own_function_of_autograd(gloo):
    class SumOfGradients(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())
        backward = staticmethod(lambda ctx, gradient: tnt.allreduce(gradient))

    x = ramp(2).requires_grad_()
    compiled(lambda x: SumOfGradients.apply(x).sum())(x).backward()
    assert x.grad.tolist() == [tnt.get_size()] * 2


def check_activation_checkpoints(gloo):
    from torch.utils.checkpoint import checkpoint

    def function(x):
        return checkpoint(lambda x: tnt.allreduce(x.sin()).sin(), x, use_reentrant=False).sum()

    x = ramp(3).requires_grad_()
    for budget in (1, 0):
        with torch._functorch.config.patch(activation_memory_budget=budget):
            results = function(x), compiled(function, fullgraph=False)(x)
            torch.testing.assert_close(*(torch.autograd.grad(each, x) for each in results))


@pytest.mark.parametrize("ranks", [2, pytest.param(3, marks=pytest.mark.exhaustive)])
def test_compiled_calls(ranks):
    run_checks(checks_in(globals()), ranks, timeout=600)


def test_the_compiler_may_be_imported_first_and_the_job_may_change():
    source = """if True:
        import torch._dynamo, tntcomm as tnt
        function = torch.compile(lambda x: tnt.allgather(x), backend="eager", fullgraph=True)
        assert function(torch.ones(1)).tolist() == [1]
        tnt.finalize()
        counters = torch._dynamo.utils.counters["stats"]
        assert (function(torch.ones(1)).tolist(), counters["unique_graphs"]) == ([1], 2)
    """
    subprocess.run([sys.executable, "-c", source], check=True, timeout=90)


def test_a_release_that_lacks_a_name_leaves_the_calls_outside_the_graph():
    source = """if True:
        import torch, tntcomm as tnt
        del torch.compiler.assume_constant_result
        print(torch.compile(lambda x: tnt.allreduce(x + 1), backend="eager")(torch.ones(())).item())
    """
    job = subprocess.run([sys.executable, "-c", source], capture_output=True, text=True, timeout=90)
    assert (job.stdout, "they will break the graph" in job.stderr) == ("2.0\n", True), job.stderr

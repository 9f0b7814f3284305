"""Each call of `torch.distributed` gives what Gloo gives."""

import math
import os
import warnings

import hypothesis
import pytest
from hypothesis import strategies as st
from torch_jobs import checks_in, run_checks

torch = pytest.importorskip("torch")
dist = torch.distributed
EXAMPLES = int(os.environ.get("EXAMPLES", "100"))

ARITHMETIC, BITWISE = ("SUM", "PRODUCT", "MIN", "MAX"), ("BAND", "BOR", "BXOR")
OPS = {
    **dict.fromkeys(["float32", "float64", "float16", "bfloat16"], (*ARITHMETIC, "AVG")),
    **dict.fromkeys(["int8", "uint8", "int32", "int64"], ARITHMETIC + BITWISE),
    "bool": ("MIN", "MAX", "PRODUCT", *BITWISE),
    "complex64": ("SUM",),
}


class Case:
    """One example on one group. Gloo gets contiguous tensors, as it misreads some others."""

    def __init__(self, group, dtype, op, shape, root, seed, is_async, layout):
        self.group, self.dtype, self.shape = group, getattr(torch, dtype), shape
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        self.root, self.seed, self.layout = root % self.size, seed, layout
        self.op = getattr(dist.ReduceOp, OPS[dtype][op % len(OPS[dtype])])
        self.options = {"group": group, "async_op": is_async}
        self.numbers, self.taken = None, 0

    def drawn(self, salt):
        random = torch.Generator().manual_seed(self.seed * 64 + self.rank * 8 + salt)
        return torch.randint(4, [32 * math.prod(self.shape)], generator=random)

    def run(self, call, numbers):
        """Every tensor is cut from `numbers`, so that a graph has that for its only input."""
        self.numbers, self.taken = numbers, 0
        return call(self)

    def new(self, *rows):
        """Small whole numbers, so that no order of adding changes a result."""
        shape = (*rows, *self.shape)
        start, self.taken = self.taken, self.taken + math.prod(shape)
        values = self.numbers[start : self.taken].view(shape) % (
            2 if self.dtype is torch.bool else 4
        )
        values = (values * (1 + 2j) if self.dtype.is_complex else values).to(self.dtype)
        if self.layout == "strided":
            return torch.stack([values, values], -1)[..., 0]
        if self.layout == "negated":  # as `x.conj().imag` is
            return torch._neg_view(-values)
        order = list(range(len(shape)))[:: -1 if self.layout == "transposed" else 1]
        return values.permute(order).contiguous().permute(order)

    def each(self):
        return [self.new() for _ in range(self.size)]

    def call(self, function, *arguments, **keywords):
        work = function(*arguments, **keywords, **self.options)
        assert (work is not None) == self.options["async_op"]
        if work is not None:
            work.wait()

    def rows(self, source, destination):
        return (self.seed + source + 2 * destination) % 3


def all_reduce(case):
    case.call(dist.all_reduce, x := case.new(), case.op)
    return x


def all_reduce_coalesced(case):
    case.call(dist.all_reduce_coalesced, xs := [case.new(), case.new(2)], case.op)
    return xs


def reduce(case):
    case.call(dist.reduce, x := case.new(), case.root, case.op)
    return x if case.rank == case.root else None


def broadcast(case):
    case.call(dist.broadcast, x := case.new(), case.root)
    return x


def all_gather(case):
    case.call(dist.all_gather, outputs := case.each(), x := case.new())
    return outputs, x


def all_gather_single(case):
    case.call(dist.all_gather_single, output := case.new(2 * case.size), x := case.new(2))
    return output, x


def all_gather_coalesced(case):
    outputs = [[case.new(), case.new(2)] for _ in range(case.size)]
    case.call(dist.all_gather_coalesced, outputs, [case.new(), case.new(2)])
    return outputs


def gather(case):
    outputs = case.each() if case.rank == case.root else None
    case.call(dist.gather, x := case.new(), outputs, case.root)
    return outputs, x


def scatter(case):
    inputs = case.each() if case.rank == case.root else None
    case.call(dist.scatter, x := case.new(), inputs, case.root)
    return inputs, x


def reduce_scatter(case):
    case.call(dist.reduce_scatter, x := case.new(), case.each(), case.op)
    return x


def reduce_scatter_single(case):
    case.call(
        dist.reduce_scatter_single, x := case.new(2), whole := case.new(2 * case.size), case.op
    )
    return x, whole


def coalescing_manager(case):
    outputs = [case.new(case.size), case.new(2 * case.size), case.new(1), case.new(2)]
    with dist._coalescing_manager(case.group):
        for rows, output in enumerate(outputs[:2], 1):
            dist.all_gather_single(output, case.new(rows), case.group)
    with dist._coalescing_manager(case.group):
        for rows, output in enumerate(outputs[2:], 1):
            dist.reduce_scatter_single(output, case.new(rows * case.size), case.op, case.group)
    return outputs


def all_to_all_single(case):
    case.call(dist.all_to_all_single, even := case.new(case.size), case.new(case.size))
    sent = [case.rows(case.rank, peer) for peer in range(case.size)]
    received = [case.rows(peer, case.rank) for peer in range(case.size)]
    output = case.new(sum(received))
    case.call(dist.all_to_all_single, output, case.new(sum(sent)), received, sent)
    return even, output


def all_to_all(case):
    outputs, inputs = case.each(), case.each()
    if dist.get_backend(case.group) == "gloo":  # which lacks this form in some releases
        dist.all_to_all_single(
            joined := torch.stack(outputs), torch.stack(inputs), group=case.group
        )
        return list(joined.unbind())
    case.call(dist.all_to_all, outputs, inputs)
    return outputs


def send_and_recv(case):
    x, peer, sources = case.new(), (case.root + 1) % case.size, []
    for source in (case.root, None if x.numel() else case.root):  # Gloo fails on an empty one
        if case.rank == case.root:
            dist.send(case.new(), peer, case.group, case.seed)
        elif case.rank == peer:
            sources.append((dist.recv(x, source, case.group, case.seed), x.clone()))
    dist.barrier(case.group)
    return sources


def batch_isend_irecv(case):
    outputs, ahead = [case.new(), case.new(2)], (case.rank + 1) % case.size
    operations = [dist.P2POp(dist.isend, x, ahead, case.group) for x in (case.new(), case.new(2))]
    behind = (case.rank - 1) % case.size
    operations += [dist.P2POp(dist.irecv, x, behind, case.group) for x in outputs]
    for work in dist.batch_isend_irecv(operations):
        work.wait()
    return outputs


def objects(case):
    own, root, group = (
        {"x": case.new().contiguous(), "n": [case.rank] * case.rank},
        case.root,
        case.group,
    )
    is_root, blank = case.rank == root, [None] * case.size
    dist.all_gather_object(everywhere := blank.copy(), own, group)
    dist.gather_object(own, gathered := blank.copy() if is_root else None, root, group)
    dist.broadcast_object_list(spread := [own, case.rank], root, group)
    dist.scatter_object_list(piece := [None], everywhere[::-1] if is_root else None, root, group)
    message = [own]
    if is_root:
        dist.send_object_list(message, (root + 1) % case.size, group)
    elif case.rank == (root + 1) % case.size:
        assert dist.recv_object_list(message, root, group) == root
    return everywhere, gathered, spread, piece, message


def sparse_all_reduce(case):
    x = case.new(4).contiguous().to_sparse(1)
    case.call(dist.all_reduce, x)
    return x.to_dense()


def gather_single(case):
    output = case.new(2 * case.size) if case.rank == case.root else None
    if dist.get_backend(case.group) == "gloo":  # which lacks this form in some releases
        dist.gather(
            case.new(2), output if output is None else [*output.split(2)], case.root, case.group
        )
    else:
        case.call(dist.gather_single, case.new(2), output, case.root)
    return output


REDUCTIONS = all_reduce, all_reduce_coalesced, reduce, reduce_scatter, reduce_scatter_single
MOVES = (
    broadcast,
    all_gather,
    all_gather_single,
    all_gather_coalesced,
    gather,
    gather_single,
    scatter,
)
OTHERS = (
    coalescing_manager,
    all_to_all_single,
    all_to_all,
    send_and_recv,
    batch_isend_irecv,
    objects,
)
# Gloo itself refuses or garbles these.
LACKS_COMPLEX = (
    gather,
    gather_single,
    reduce_scatter,
    reduce_scatter_single,
    coalescing_manager,
    reduce,
)


def draw_examples(call, count=None):
    """They run afterwards, as hypothesis would repeat a failed one on one rank alone."""
    examples = []
    dtypes = [name for name in OPS if name != "complex64" or call not in LACKS_COMPLEX]

    @hypothesis.seed(dist.get_world_size())
    @hypothesis.settings(
        max_examples=count or EXAMPLES,
        deadline=None,
        database=None,
        phases=["generate"],
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    @hypothesis.given(
        dtype=st.sampled_from(["float32", "int64"] if call is sparse_all_reduce else dtypes),
        op=st.integers(0, 34),
        shape=st.lists(st.sampled_from([1, 2, 3, 0, 7, 200]), max_size=3).filter(
            lambda shape: (
                math.prod(shape) < 50_000 and (all(shape) or call is not sparse_all_reduce)
            )
        ),
        root=st.integers(0, 2),
        seed=st.integers(0, 1000),
        is_async=st.booleans(),
        layout=st.sampled_from(["contiguous", "strided", "transposed"]),
    )
    def draw(**example):
        examples.append(example)

    draw()
    return examples


def eagerly(case, call):
    return case.run(call, case.drawn(0))


def under_autocast(case, call):
    with torch.autocast("cpu", torch.bfloat16):
        return eagerly(case, call)


def in_inference_mode(case, call):
    with torch.inference_mode():
        return eagerly(case, call)


def after_make_fx(case, call):
    """The graph gets other numbers than the trace did, so it must hold the call."""
    from torch.fx.experimental.proxy_tensor import make_fx

    return make_fx(lambda numbers: case.run(call, numbers))(case.drawn(1))(case.drawn(0))


def compiled(case, call):
    torch.compiler.reset()
    return torch.compile(lambda numbers: case.run(call, numbers), backend="aot_eager")(
        case.drawn(0)
    )


def on_fake_tensors(case, call):
    from torch._subclasses import FakeTensorMode
    from torch.utils._pytree import tree_map_only

    numbers = case.drawn(0)
    with FakeTensorMode() as mode:
        result = case.run(call, mode.from_tensor(numbers))
    return tree_map_only(torch.Tensor, lambda x: (*x.shape, x.itemsize), result)


def compare(gloo, call, mode=eagerly, count=None, **fixed):
    dist.broadcast_object_list(drawn := [draw_examples(call, count)], 0, gloo)
    for example in (example | fixed for example in drawn[0]):
        if (mode, call, example["dtype"], example["shape"]) == (
            compiled,
            all_gather,
            "complex64",
            [],
        ):
            continue  # PyTorch's compiler fails on it with any backend
        try:
            ours = mode(Case(dist.group.WORLD, **example), call)
            case = Case(gloo, **example | {"layout": "contiguous"})
            # In a graph of make_fx, Gloo's calls have not ended when their results are read.
            theirs = (mode if mode is on_fake_tensors else eagerly)(case, call)
            tolerance = None if case.op == dist.ReduceOp.AVG else 0
            torch.testing.assert_close([ours], [theirs], rtol=tolerance, atol=tolerance)
        except Exception as error:
            error.add_note(f"in {call.__name__}, {mode.__name__}, with {example}")
            raise


def check_eager_calls(gloo):
    warnings.simplefilter("ignore", FutureWarning)
    for mode in (eagerly, under_autocast, in_inference_mode):
        for call in (*REDUCTIONS, *MOVES, *OTHERS, sparse_all_reduce):
            compare(gloo, call, mode, None if mode is eagerly else EXAMPLES // 3)


def check_lazy_views_get_their_results(gloo):
    warnings.simplefilter("ignore", FutureWarning)
    for call in (*REDUCTIONS, *MOVES, *OTHERS):
        compare(gloo, call, count=5, layout="negated", dtype="float32")
    x, rank = torch.tensor([1 + 2j]), dist.get_rank()
    dist.reduce_scatter_single(own := torch.zeros_like(x).conj(), x.repeat(2).conj())
    assert own.item() == 2 - 4j
    dist.all_gather_single(both := torch.zeros(2), (x * (rank + 1)).conj().imag, gloo)
    assert both.tolist() == [-2, -4]  # Gloo still gets a resolved copy


def check_traced_calls(gloo):
    """PyTorch traces no objects, has no fake form of some calls, and omits `wait` in make_fx."""
    count, calls = max(EXAMPLES // 10, 2), (*REDUCTIONS, *MOVES, all_to_all_single, all_to_all)
    for call in (*calls, coalescing_manager):
        compare(gloo, call, after_make_fx, count, is_async=False)
    for call in (*calls, batch_isend_irecv):
        if "coalesced" not in call.__name__ and call is not gather_single:
            compare(gloo, call, on_fake_tensors, count)
    for call in (*calls, coalescing_manager, send_and_recv, batch_isend_irecv):
        compare(gloo, call, compiled, count)


def check_jit_trace_refuses_as_with_gloo(gloo):
    for group in (None, gloo) if hasattr(torch.jit, "trace") else ():
        with pytest.raises(RuntimeError, match=r"Tried to trace .*ProcessGroup"):
            torch.jit.trace(lambda x, group=group: dist.all_reduce(x, group=group), torch.ones(1))


@pytest.mark.parametrize("ranks", [2, 3])
def test_each_call_equals_gloos(ranks):
    run_checks(checks_in(globals()) if ranks == 2 else [check_eager_calls], ranks, timeout=600)

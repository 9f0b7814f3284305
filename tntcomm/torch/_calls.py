"""Each collective of `torch.distributed` as one call of the core.

PyTorch asks that ranks agree on numbers of elements and not on shapes, so tensors travel flat.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ReduceOp

from tntcomm._api import collectives
from tntcomm._api.group import Group
from tntcomm._frameworks.shortcuts import PyTorchShortcut
from tntcomm.torch._torch_private import without_history

_OPS = {
    ReduceOp.SUM: "sum",
    ReduceOp.AVG: "mean",
    ReduceOp.PRODUCT: "prod",
    ReduceOp.MIN: "min",
    ReduceOp.MAX: "max",
    ReduceOp.BAND: "bitand",
    ReduceOp.BOR: "bitor",
    ReduceOp.BXOR: "bitxor",
    ReduceOp.PREMUL_SUM: "sum",
}
# PyTorch's enums take a microsecond to hash or compare.
_OPS_BY_VALUE, _PREMUL_SUM = (
    {kind.value: op for kind, op in _OPS.items()},
    ReduceOp.PREMUL_SUM.value,
)
_as_array = PyTorchShortcut(torch).as_array  # NumPy's arrays take the core's quickest path
_OPS_ON_BOOLS = {"sum": "or", "prod": "and"}


def flat(tensor: Tensor) -> Tensor:
    tensor = without_history(tensor)
    return tensor if tensor.dim() == 1 else tensor.reshape(-1)


def _fill(targets: Sequence[Tensor], joined: Tensor) -> None:
    counts = [target.numel() for target in targets]
    for target, piece in zip(targets, joined.split(counts), strict=True):
        without_history(target).copy_(piece.view(target.shape))


class Call:
    """A call of the core, and what is left to do once it has ended."""

    __slots__ = ("arguments", "function", "keywords", "result", "steps")

    def __init__(self, result: Sequence[Tensor]) -> None:
        self.result = list(result)  # the future's value
        self.steps: list[Callable[[Any], None]] = []  # each is given the core's result

    def of(self, function: Callable[..., Any], x: Any, *arguments: Any, **keywords: Any) -> "Call":
        array = _as_array(x)
        if (out := keywords.get("out")) is not None:
            keywords["out"] = array if out is x else _as_array(out)
        self.function, self.arguments, self.keywords = function, (array, *arguments), keywords
        return self

    def into(self, target: Tensor, buffer: Tensor | None = None) -> Tensor:
        """Return a flat tensor for the core to fill. It is `buffer`, if that is given."""
        buffer = flat(target) if buffer is None else buffer
        if buffer.data_ptr() != target.data_ptr():
            self.steps.append(lambda _: _fill([target], buffer))
        return buffer

    def into_each(self, targets: Sequence[Tensor]) -> Tensor:
        joined = targets[0].new_empty(sum(target.numel() for target in targets))
        self.steps.append(lambda _: _fill(targets, joined))
        return joined

    def finish(self, outcome: Any) -> None:
        for step in self.steps:
            step(outcome)


def only(tensors: Sequence[Any]) -> Any:
    if len(tensors) != 1:
        raise ValueError(f"the call takes one tensor from each rank, not {len(tensors)}")
    return tensors[0]


def _operands(tensors: Sequence[Tensor], reduce_op: Any) -> tuple[list[Tensor], str]:
    kind = reduce_op.op.value
    op, operands = _OPS_BY_VALUE[kind], list(map(flat, tensors))
    if op == "mean" and not all(each.is_floating_point() or each.is_complex() for each in operands):
        raise TypeError(f"ReduceOp.AVG needs floating-point tensors, not {operands[0].dtype}")
    if kind == _PREMUL_SUM:
        operands = [(each * reduce_op.factor).to(each.dtype) for each in operands]
    if operands and operands[0].dtype is torch.bool:
        op = _OPS_ON_BOOLS.get(op, op)
    return operands, op


def _unwrapped(tensors: list[Tensor]) -> Any:
    """Errors then speak of one tensor and not of a list, and the call is quicker."""
    return tensors[0] if len(tensors) == 1 else tensors


def _check_count(what: str, tensor: Tensor, count: int) -> None:
    if tensor.numel() != count:
        raise ValueError(f"{what} has {tensor.numel()} elements, but needs {count}")


def _counts(group: Group, what: str, tensors: Sequence[Tensor]) -> list[int]:
    if len(tensors) != group.size:
        raise ValueError(
            f"{what} needs a tensor for each of {group.size} ranks, but has {len(tensors)}"
        )
    return [tensor.numel() for tensor in tensors]


def _name_uneven(counts: list[int]) -> str | None:
    """Ranks that have other counts then raise, though the totals may be equal."""
    return f"counts {counts}" if len(set(counts)) > 1 else None


def _allreduce_sparse(tensor: Tensor, options: Any) -> Call:
    if options.reduceOp.op != ReduceOp.SUM or tensor.layout != torch.sparse_coo:
        raise TypeError("of sparse tensors, all_reduce takes only the COO layout and ReduceOp.SUM")
    own, call = tensor.detach().coalesce(), Call([tensor])

    def add_up(gathered: Any) -> None:
        total = torch.sparse_coo_tensor(
            gathered[0].T, gathered[1], own.shape, check_invariants=True
        )
        with torch.no_grad():
            tensor.copy_(total.coalesce())

    call.steps.append(add_up)
    name = f"sparse all_reduce of shape {list(own.shape)}"
    return call.of(collectives.allgather, (own.indices().T, own.values()), name=name)


def allreduce(group: Group, tensors: Sequence[Tensor], options: Any) -> Call:
    if len(tensors) == 1 and tensors[0].layout is not torch.strided:
        return _allreduce_sparse(tensors[0], options)
    call, (operands, op) = Call(tensors), _operands(tensors, options.reduceOp)
    x = _unwrapped(list(map(call.into, tensors, operands)))
    return call.of(collectives.allreduce, x, op, out=x)


def reduce(group: Group, tensors: Sequence[Tensor], options: Any) -> Call:
    call, root = Call(tensors), options.rootRank
    (operand,), op = _operands([only(tensors)], options.reduceOp)
    out = call.into(tensors[0]) if group.rank == root else None
    return call.of(collectives.reduce, operand, op, root, out=out)


def broadcast(group: Group, tensors: Sequence[Tensor], options: Any) -> Call:
    call = Call(tensors)
    out = call.into(only(tensors))
    return call.of(collectives.broadcast, out, options.rootRank, out=out)


def allgather(
    group: Group, outputs: Sequence[Sequence[Tensor]], inputs: Sequence[Tensor], options: Any
) -> Call:
    """`outputs` has, for each input, a tensor from each rank."""
    call, all_counts = Call([tensor for tensors in outputs for tensor in tensors]), []
    for tensors, own in zip(outputs, inputs, strict=True):
        all_counts.append(_counts(group, "the list of outputs", tensors))
        _check_count("this rank's tensor in the list of outputs", tensors[group.rank], own.numel())
    return call.of(
        collectives.allgather,
        _unwrapped(list(map(flat, inputs))),
        out=_unwrapped(list(map(call.into_each, outputs))),
        name=", ".join(filter(None, map(_name_uneven, all_counts))) or None,
    )


def allgather_by_rank(
    group: Group, outputs: Sequence[Sequence[Tensor]], inputs: Sequence[Tensor], options: Any
) -> Call:
    """`outputs` has, for each rank, a tensor for each input."""
    if any(len(tensors) != len(inputs) for tensors in outputs):
        raise ValueError(f"each list of outputs needs a tensor for each of {len(inputs)} inputs")
    return allgather(group, list(zip(*outputs, strict=True)), inputs, options)


def allgather_single(
    group: Group, outputs: Sequence[Tensor], inputs: Sequence[Tensor], options: Any
) -> Call:
    call = Call(outputs)
    for output, own in zip(outputs, inputs, strict=True):
        _check_count("the output", output, group.size * own.numel())
    out = _unwrapped(list(map(call.into, outputs)))
    return call.of(collectives.allgather, _unwrapped(list(map(flat, inputs))), out=out)


def gather(
    group: Group, outputs: Sequence[Sequence[Tensor]], inputs: Sequence[Tensor], options: Any
) -> Call:
    own, root = only(inputs), options.rootRank
    targets = only(outputs) if group.rank == root else []
    call = Call(targets)
    if group.rank == root and set(_counts(group, "gather_list", targets)) != {own.numel()}:
        raise ValueError(f"each tensor of gather_list needs {own.numel()} elements")
    # In one row each, ranks that have other counts raise.
    out = call.into_each(targets).view(group.size, own.numel()) if targets else None
    return call.of(collectives.gather, flat(own)[None], root, out=out)


def gather_single(group: Group, output: Tensor, own: Tensor, options: Any) -> Call:
    call, root, out = Call([output]), options.rootRank, None
    if group.rank == root:
        _check_count("gather_tensor", output, group.size * own.numel())
        out = call.into(output).view(group.size, own.numel())
    return call.of(collectives.gather, flat(own)[None], root, out=out)


def scatter(
    group: Group, outputs: Sequence[Tensor], inputs: Sequence[Sequence[Tensor]], options: Any
) -> Call:
    call, root, joined, counts = Call(outputs), options.rootRank, None, None
    if group.rank == root:
        counts = _counts(group, "scatter_list", only(inputs))
        joined = torch.cat(list(map(flat, inputs[0])))
    return call.of(collectives.scatter, joined, root, 0, counts, out=call.into(only(outputs)))


def reduce_scatter(
    group: Group, outputs: Sequence[Tensor], inputs: Sequence[Sequence[Tensor]], options: Any
) -> Call:
    output, counts = only(outputs), _counts(group, "input_list", only(inputs))
    _check_count("the output", output, counts[group.rank])
    joined = torch.cat(list(map(flat, inputs[0])))
    if (name := _name_uneven(counts)) is None:
        return reduce_scatter_single(group, outputs, [joined], options)
    call, ((operand,), op) = Call(outputs), _operands([joined], options.reduceOp)
    call.steps.append(lambda _: _fill(outputs, operand.split(counts)[group.rank]))
    return call.of(collectives.allreduce, operand, op, out=operand, name=name)


def reduce_scatter_single(
    group: Group, outputs: Sequence[Tensor], inputs: Sequence[Tensor], options: Any
) -> Call:
    call = Call(outputs)
    for output, whole in zip(outputs, inputs, strict=True):
        _check_count("the input", whole, group.size * output.numel())
    operands, op = _operands(inputs, options.reduceOp)
    out = _unwrapped(list(map(call.into, outputs)))
    return call.of(collectives.reduce_scatter, _unwrapped(operands), op, out=out)


def _check_received(expected: list[int], outcome: tuple[Any, Any]) -> None:
    if (received := outcome[1].tolist()) != expected:
        raise ValueError(
            f"the ranks sent this one {received} elements, but its output is split as {expected}"
        )


def _split(group: Group, what: str, tensor: Tensor, rows: Sequence[int]) -> list[int]:
    """Return each rank's count of elements."""
    total = len(tensor) if tensor.dim() else 1
    if not rows and total % group.size:
        raise ValueError(f"{what} has {total} rows, which {group.size} ranks cannot share equally")
    rows = list(rows) or [total // group.size] * group.size
    if len(rows) != group.size or sum(rows) != total or min(rows) < 0:
        raise ValueError(f"{what} has {total} rows, which {rows} does not split among the ranks")
    return [int(count) * math.prod(tensor.shape[1:]) for count in rows]


def alltoall_single(
    group: Group,
    output: Tensor,
    own: Tensor,
    output_rows: Sequence[int],
    input_rows: Sequence[int],
    options: Any,
) -> Call:
    call, expected = Call([output]), _split(group, "the output", output, output_rows)
    call.steps.append(functools.partial(_check_received, expected))
    counts = _split(group, "the input", own, input_rows)
    return call.of(collectives.alltoall, flat(own), counts, out=call.into(output))


def alltoall(
    group: Group, outputs: Sequence[Tensor], inputs: Sequence[Tensor], options: Any
) -> Call:
    call, expected = Call(outputs), _counts(group, "output_tensor_list", outputs)
    call.steps.append(functools.partial(_check_received, expected))
    counts = _counts(group, "input_tensor_list", inputs)
    joined = torch.cat(list(map(flat, inputs)))
    return call.of(collectives.alltoall, joined, counts, out=call.into_each(outputs))


def barrier(group: Group, options: Any) -> Call:
    call = Call([])
    call.function, call.arguments, call.keywords = collectives.barrier, (), {}
    return call

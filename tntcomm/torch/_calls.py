"""Each collective of `torch.distributed` as one call of the core, which it describes in `call`."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.distributed import ReduceOp

from tntcomm._api import collectives
from tntcomm.torch._tensors import Call, Vector, check_device, flat, only

Tensors = Sequence[Tensor]

_OPS = {
    ReduceOp.SUM: "sum",
    ReduceOp.AVG: "mean",
    ReduceOp.PRODUCT: "prod",
    ReduceOp.MIN: "min",
    ReduceOp.MAX: "max",
    ReduceOp.BAND: "bitand",
    ReduceOp.BOR: "bitor",
    ReduceOp.BXOR: "bitxor",
    ReduceOp.PREMUL_SUM: "premul",
}
_OPS_BY_HASH = {hash(ReduceOp(kind)): op for kind, op in _OPS.items() if op != "premul"}
_OPS_ON_BOOLS = {"sum": "or", "prod": "and"}


def _one_or_all(vectors: list[Vector]) -> Any:
    """Errors then speak of one tensor and not of a list, and the call is quicker."""
    return vectors[0] if len(vectors) == 1 else vectors


def _check_count(what: str, vector: Vector, count: int) -> None:
    if len(vector) != count:
        raise ValueError(f"{what} has {len(vector)} elements, but needs {count}")


def _counts(call: Call, what: str, vectors: list[Vector]) -> list[int]:
    if len(vectors) != call.group.size:
        raise ValueError(
            f"{what} needs a tensor for each of {call.group.size} ranks, but has {len(vectors)}"
        )
    return list(map(len, vectors))


def _is_even(counts: list[int]) -> bool:
    return counts.count(counts[0]) == len(counts)


def _fill(targets: list[Vector], joined: Vector) -> None:
    start = 0
    for target in targets:
        target[:] = joined[start : (start := start + len(target))]


def _truncated_mean(call: Call, operands: list[Vector], targets: list[Vector]) -> list[Vector]:
    """Return what to sum for the mean of integers: quotients and remainders, which cannot overflow."""
    size = call.group.size

    def divide(outcome: Any) -> None:
        for target, sums in zip(targets, outcome or (), strict=False):
            carried, left = np.divmod(sums[:, 1], size)
            floor = sums[:, 0] + carried
            target[:] = floor + ((floor < 0) & (left != 0))

    call.steps.append(divide)
    widest = np.uint64 if operands[0].dtype.kind == "u" else np.int64
    return [np.stack(np.divmod(operand.astype(widest), size), 1) for operand in operands]


def _reduction(call: Call, operands: list[Vector], targets: list[Vector], options: Any) -> None:
    reduce_op = options.reduceOp
    # PyTorch's enums are slow to read and to compare.
    op = _OPS_BY_HASH.get(hash(reduce_op)) or _OPS[reduce_op.op]
    kind = operands[0].dtype.kind if operands else "f"
    if op == "mean" and kind in "iu":
        call.arguments = _truncated_mean(call, operands, targets), "sum"
        return
    if op == "premul":
        op, factor = "sum", float(reduce_op.factor)
        operands = [(operand * factor).astype(operand.dtype) for operand in operands]
    if kind == "b":
        if op == "mean":
            raise TypeError("ReduceOp.AVG takes no bools; convert them to a number's dtype")
        op = _OPS_ON_BOOLS.get(op, op)
    if len(operands) == 1:
        call.arguments, call.out = (operands[0], op), targets[0] if targets else None
    else:
        call.arguments, call.out = (operands, op), targets


def _allreduce_sparse(call: Call, tensor: Tensor, options: Any) -> None:
    check_device(tensor)
    if options.reduceOp.op != ReduceOp.SUM or tensor.layout != torch.sparse_coo:
        raise TypeError("of sparse tensors, all_reduce takes only the COO layout and ReduceOp.SUM")
    own = tensor.detach().coalesce()

    def add_up(gathered: Any) -> None:
        # This thread's mode may not be the caller's.
        with torch.inference_mode(tensor.is_inference()), torch.no_grad():
            indices, values = gathered[0].T.clone(), gathered[1].clone()
            total = torch.sparse_coo_tensor(indices, values, own.shape, check_invariants=True)
            tensor.copy_(total.coalesce())

    call.steps.append(add_up)
    call.function, call.arguments = collectives.allgather, ((own.indices().T, own.values()),)
    call.name = f"sparse all_reduce of shape {list(own.shape)}"


def allreduce(call: Call, tensors: Tensors, options: Any) -> None:
    call.result = tensors
    if len(tensors) == 1 and tensors[0].layout is not torch.strided:
        _allreduce_sparse(call, tensors[0], options)
    else:
        vectors = list(map(call.into, tensors))
        _reduction(call, vectors, vectors, options)


def reduce(call: Call, tensors: Tensors, options: Any) -> None:
    call.result, root = tensors, options.rootRank
    is_root = call.group.rank == root
    vectors = [call.into(only(tensors)) if is_root else flat(only(tensors))]
    _reduction(call, vectors, vectors if is_root else [], options)
    call.arguments += (root,)


def broadcast(call: Call, tensors: Tensors, options: Any) -> None:
    call.result, call.out = tensors, call.into(only(tensors))
    call.arguments = call.out, options.rootRank


def _gather_lists(call: Call, outputs: Sequence[Tensors], inputs: Tensors) -> None:
    """`outputs` has, for each input, a tensor from each rank."""
    lists, sent, uneven = [], [], []
    for tensors, own in zip(outputs, map(flat, inputs), strict=True):
        lists.append(targets := list(map(call.into, tensors)))
        counts = _counts(call, "the list of outputs", targets)
        _check_count("this rank's input", own, counts[call.group.rank])
        # Ranks that have other counts must raise, though the totals may be equal.
        if _is_even(counts):
            sent.append(own[None])
        else:
            sent.append(own)
            uneven.append(f"counts {counts}")

    def fill(outcome: Any) -> None:
        for index, joined in enumerate([outcome] if len(lists) == 1 else outcome):
            _fill(lists[index], joined.ravel())

    call.steps.append(fill)
    call.arguments, call.name = (_one_or_all(sent),), ", ".join(uneven) or None


def allgather(call: Call, outputs: Sequence[Tensors], inputs: Tensors, options: Any) -> None:
    call.result = only(outputs)
    _gather_lists(call, outputs, inputs)


def allgather_coalesced(
    call: Call, outputs: Sequence[Tensors], inputs: Tensors, options: Any
) -> None:
    """`outputs` has, for each rank, a tensor for each input."""
    if any(len(tensors) != len(inputs) for tensors in outputs):
        raise ValueError(f"each list of outputs needs a tensor for each of {len(inputs)} inputs")
    call.result = [tensor for tensors in outputs for tensor in tensors]
    _gather_lists(call, list(zip(*outputs, strict=True)), inputs)


def _in_rows(call: Call, output: Tensor, own: Vector) -> Vector:
    """With one row from each, ranks that have other counts raise."""
    size, target = call.group.size, call.into(output)
    _check_count("the output", target, size * len(own))
    return target.reshape(size, len(own))


def allgather_single(call: Call, output: Tensor, tensor: Tensor, options: Any) -> None:
    own = flat(tensor)
    call.result, call.arguments, call.out = [output], (own[None],), _in_rows(call, output, own)


def allgather_single_coalesced(call: Call, outputs: Tensors, inputs: Tensors, options: Any) -> None:
    vectors = list(map(flat, inputs))
    rows = [_in_rows(call, *pair) for pair in zip(outputs, vectors, strict=True)]
    call.result, call.out = outputs, _one_or_all(rows)
    call.arguments = (_one_or_all([own[None] for own in vectors]),)


def gather(call: Call, outputs: Sequence[Tensors], inputs: Tensors, options: Any) -> None:
    own, root = flat(only(inputs)), options.rootRank
    call.arguments = own[None], root
    if call.group.rank == root:
        call.result = only(outputs)
        targets = list(map(call.into, call.result))
        if _counts(call, "gather_list", targets).count(len(own)) < len(targets):
            raise ValueError(f"each tensor of gather_list needs {len(own)} elements")
        call.steps.append(lambda rows: _fill(targets, rows.ravel()))


def gather_single(call: Call, output: Tensor, tensor: Tensor, options: Any) -> None:
    own, root = flat(tensor), options.rootRank
    call.result, call.arguments = [output], (own[None], root)
    if call.group.rank == root:
        call.out = _in_rows(call, output, own)


def _joined(call: Call, what: str, tensors: Tensors) -> tuple[Vector, list[int]]:
    vectors = list(map(flat, tensors))
    counts = _counts(call, what, vectors)
    return np.concatenate(vectors, casting="no"), counts


def _splits(counts: list[int]) -> list[int] | None:
    """The core is quicker if it cuts by itself."""
    return None if _is_even(counts) else counts


def scatter(call: Call, outputs: Tensors, inputs: Sequence[Tensors], options: Any) -> None:
    call.result, call.out, root = outputs, call.into(only(outputs)), options.rootRank
    if call.group.rank == root:
        joined, counts = _joined(call, "scatter_list", only(inputs))
        call.arguments = joined, root, 0, _splits(counts)
    else:
        call.arguments = None, root


def reduce_scatter(call: Call, outputs: Tensors, inputs: Sequence[Tensors], options: Any) -> None:
    call.result, target, rank = outputs, call.into(only(outputs)), call.group.rank
    joined, counts = _joined(call, "input_list", only(inputs))
    _check_count("the output", target, counts[rank])
    if _is_even(counts):
        _reduction(call, [joined], [target], options)
        return
    call.function, call.name = collectives.allreduce, f"counts {counts}"
    call.steps.append(lambda _: _fill([target], joined[sum(counts[:rank]) :]))
    _reduction(call, [joined], [joined], options)


def reduce_scatter_coalesced(call: Call, outputs: Tensors, inputs: Tensors, options: Any) -> None:
    call.result, size = outputs, call.group.size
    operands, targets = list(map(flat, inputs)), list(map(call.into, outputs))
    for whole, target in zip(operands, targets, strict=True):
        _check_count("the input", whole, size * len(target))
    _reduction(call, operands, targets, options)


def reduce_scatter_single(call: Call, output: Tensor, tensor: Tensor, options: Any) -> None:
    call.result, whole, target = [output], flat(tensor), call.into(output)
    _check_count("the input", whole, call.group.size * len(target))
    _reduction(call, [whole], [target], options)


def _check_received(expected: list[int], counts: Vector) -> None:
    if (received := counts.tolist()) != expected:
        raise ValueError(
            f"the ranks sent this one {received} elements, but its output is split as {expected}"
        )


def _split(size: int, what: str, tensor: Tensor, rows: list[int]) -> list[int]:
    """Return each rank's count of elements."""
    total, *rest = tensor.shape or (1,)
    if not rows and total % size:
        raise ValueError(f"{what} has {total} rows, which {size} ranks cannot share equally")
    if not rows:
        return [total // size * math.prod(rest)] * size
    if len(rows) != size or sum(rows) != total or min(rows) < 0:
        raise ValueError(f"{what} has {total} rows, which {rows} does not split among the ranks")
    return [count * math.prod(rest) for count in rows] if rest else rows


def alltoall_single(
    call: Call,
    output: Tensor,
    tensor: Tensor,
    output_rows: list[int],
    input_rows: list[int],
    options: Any,
) -> None:
    call.result, call.out, size = [output], call.into(output), call.group.size
    expected = _split(size, "the output", output, output_rows)
    call.steps.append(lambda outcome: _check_received(expected, outcome[1]))
    call.arguments = flat(tensor), _splits(_split(size, "the input", tensor, input_rows))


def alltoall(call: Call, outputs: Tensors, inputs: Tensors, options: Any) -> None:
    call.result, targets = outputs, list(map(call.into, outputs))
    expected = _counts(call, "output_tensor_list", targets)
    joined, counts = _joined(call, "input_tensor_list", inputs)

    def fill(outcome: tuple[Vector, Vector]) -> None:
        _check_received(expected, outcome[1])
        _fill(targets, outcome[0])

    call.steps.append(fill)
    call.arguments = joined, _splits(counts)


def barrier(call: Call, options: Any) -> None:
    call.arguments = ()

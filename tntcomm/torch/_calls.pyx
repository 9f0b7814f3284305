"""Each call of `torch.distributed` as one call of the core, which it describes in a `Call`."""

cimport cython
cimport numpy as cnp
from libc.string cimport memcpy

from tntcomm._arrays.leaf cimport new_array, view_at

import threading

import numpy as np
import torch
from torch.distributed import ReduceOp

from tntcomm._api import collectives
from tntcomm._api.p2p import start_recv, start_recv_any, start_send
from tntcomm._frameworks.pytorch_shortcut import PyTorchShortcut
from tntcomm.torch import _tensors

cnp.import_array()

cdef object start_collective = collectives.start, STRIDED = torch.strided
cdef dict OPS = {
    ReduceOp.SUM: "sum", ReduceOp.AVG: "mean", ReduceOp.PRODUCT: "prod", ReduceOp.MIN: "min",
    ReduceOp.MAX: "max", ReduceOp.BAND: "bitand", ReduceOp.BOR: "bitor", ReduceOp.BXOR: "bitxor",
}
# PyTorch's enums are slow to read and to compare.
cdef dict OPS_BY_HASH = {hash(ReduceOp(kind)): op for kind, op in OPS.items()}
cdef dict OPS_ON_BOOLS = {"sum": "or", "prod": "and"}

include "call.pxi"


cdef object _one_or_all(list vectors):
    """Errors then speak of one tensor and not of a list, and the call is quicker."""
    return vectors[0] if len(vectors) == 1 else vectors


cdef int _check_count(str what, cnp.ndarray vector, Py_ssize_t count) except -1:
    if cnp.PyArray_DIM(vector, 0) != count:
        raise ValueError(f"{what} has {len(vector)} elements, but needs {count}")
    return 0


cdef list _counts(Call call, str what, list vectors):
    if len(vectors) != call.size:
        raise ValueError(
            f"{what} needs a tensor for each of {call.size} ranks, but has {len(vectors)}"
        )
    return [cnp.PyArray_DIM(<cnp.ndarray>vector, 0) for vector in vectors]


cdef bint _is_even(list counts) except -1:
    return counts.count(counts[0]) == len(counts)


cdef object _splits(list counts):
    """The core is quicker if it cuts by itself."""
    return None if _is_even(counts) else counts


cdef cnp.ndarray _in_rows(cnp.ndarray vector, cnp.npy_intp rows):
    """If each rank gives one row, ranks that have other counts raise."""
    cdef cnp.npy_intp[2] shape = [rows, cnp.PyArray_DIM(vector, 0) // rows]
    return view_at(vector, cnp.PyArray_BYTES(vector), vector.descr, 2, shape)


cdef char _kind_for(object op, cnp.ndarray operand) noexcept:
    """Bools need another op in the core, and so do integers for a mean. Any other is "f"."""
    cdef char kind = operand.descr.kind
    if kind == b"b":
        return kind
    return b"i" if op is "mean" and kind in b"iu" else b"f"


cdef int _reduction(Call call, list operands, list targets, object options) except -1:
    reduce_op = options.reduceOp
    op = OPS_BY_HASH.get(hash(reduce_op))
    cdef char kind = _kind_for(op, operands[0]) if operands else b"f"
    for operand in operands:
        if _kind_for(op, operand) != kind:
            check_dtypes([operand], operands[0])
    if op is None and reduce_op.op == ReduceOp.PREMUL_SUM:
        factor = float(reduce_op.factor)
        op, operands = "sum", [(operand * factor).astype(operand.dtype) for operand in operands]
    elif op is None:
        raise ValueError(f"the tntcomm backend has no {reduce_op.op}")
    if kind == b"i":
        operands, divide = _tensors.truncated_mean(operands, targets, call.size)
        call.arguments = operands, "sum"
        return call.then(divide)
    if kind == b"b":
        if op is "mean":
            raise TypeError("ReduceOp.AVG takes no bools; convert them to a number's dtype")
        op = OPS_ON_BOOLS.get(op, op)
    call.arguments = _one_or_all(operands), op
    call.out = _one_or_all(targets) if targets else None
    return 0


def allreduce(Call call, tensors, options):
    call.function, call.result = collectives.allreduce, tensors
    if len(tensors) == 1 and tensors[0].layout is not STRIDED:
        call.use(_tensors.memory_of(tensors[0]), True)
        gathered, add_up = _tensors.sparse_sum(tensors[0], options.reduceOp)
        call.function, call.arguments = collectives.allgather, (gathered,)
        call.name = f"sparse all_reduce of shape {list(tensors[0].shape)}"
        call.then(add_up)
    else:
        vectors = call.into_each(tensors)
        _reduction(call, vectors, vectors, options)


def reduce(Call call, tensors, options):
    call.function, call.result, root = collectives.reduce, tensors, options.rootRank
    vectors = [call.into(only(tensors)) if call.rank == root else call.flat(only(tensors))]
    _reduction(call, vectors, vectors if call.rank == root else [], options)
    call.arguments += (root,)


def broadcast(Call call, tensors, options):
    call.function, call.result, call.out = collectives.broadcast, tensors, call.into(only(tensors))
    call.arguments = call.out, options.rootRank


cdef int _gather_lists(Call call, object outputs, object inputs) except -1:
    """`outputs` has, for each input, a tensor from each rank."""
    cdef list sent = [], uneven = []
    call.function, call.lists = collectives.allgather, []
    for index in range(len(inputs)):
        own, targets = call.flat(inputs[index]), call.into_each(outputs[index])
        counts = _counts(call, "the list of outputs", targets)
        _check_count("this rank's input", own, counts[call.rank])
        check_dtypes(targets, own)
        call.lists.append(targets)
        if _is_even(counts):
            sent.append(_in_rows(own, 1))
        else:  # ranks that have other counts must raise, though the totals may be equal
            sent.append(own)
            uneven.append(f"counts {counts} of input {index}")
    call.arguments, call.name = (_one_or_all(sent),), ", ".join(uneven) if uneven else None
    return 0


def allgather(Call call, outputs, inputs, options):
    call.result = only(outputs)
    _gather_lists(call, outputs, [only(inputs)])


def allgather_coalesced(Call call, outputs, inputs, options):
    """`outputs` has, for each rank, a tensor for each input."""
    if not outputs or any([len(tensors) != len(inputs) for tensors in outputs]):
        raise ValueError(f"each list of outputs needs a tensor for each of {len(inputs)} inputs")
    call.result = [tensor for tensors in outputs for tensor in tensors]
    _gather_lists(call, list(zip(*outputs)), inputs)


cdef cnp.ndarray _into_rows(Call call, object output, cnp.ndarray own):
    target = call.into(output)
    _check_count("the output", target, call.size * cnp.PyArray_DIM(own, 0))
    return _in_rows(target, call.size)


def allgather_single(Call call, output, tensor, options):
    allgather_single_coalesced(call, [output], [tensor], options)


cpdef allgather_single_coalesced(Call call, list outputs, list inputs, options):
    if len(outputs) != len(inputs):
        raise ValueError(f"the call has {len(inputs)} inputs, but {len(outputs)} outputs")
    vectors = [call.flat(tensor) for tensor in inputs]
    call.function, call.result = collectives.allgather, outputs
    call.out = _one_or_all([_into_rows(call, outputs[i], own) for i, own in enumerate(vectors)])
    call.arguments = (_one_or_all([_in_rows(own, 1) for own in vectors]),)


def gather(Call call, outputs, inputs, options):
    own, root = call.flat(only(inputs)), options.rootRank
    call.function, call.arguments = collectives.gather, (_in_rows(own, 1), root)
    if call.rank == root:
        call.result = only(outputs)
        call.lists = [call.into_each(call.result)]
        check_dtypes(call.lists[0], own)
        if _counts(call, "gather_list", call.lists[0]).count(len(own)) < call.size:
            raise ValueError(f"each tensor of gather_list needs {len(own)} elements")


def gather_single(Call call, output, tensor, options):
    own, root = call.flat(tensor), options.rootRank
    call.function, call.result = collectives.gather, [output]
    call.arguments = _in_rows(own, 1), root
    if call.rank == root:
        call.out = _into_rows(call, output, own)


def scatter(Call call, outputs, inputs, options):
    call.function, call.result, call.out = collectives.scatter, outputs, call.into(only(outputs))
    call.arguments = None, (root := options.rootRank)
    if call.rank == root:
        vectors = [call.flat(tensor) for tensor in only(inputs)]
        counts = _counts(call, "scatter_list", vectors)
        call.arguments = join(vectors), root, 0, _splits(counts)


cdef int _reduce_unevenly(Call call, joined, target, list counts, options) except -1:
    cdef Py_ssize_t start = sum(counts[:call.rank])
    call.function, call.name = collectives.allreduce, f"counts {counts}"
    call.then(lambda _: _fill([target], joined[start:]))
    return _reduction(call, [joined], [joined], options)


def reduce_scatter(Call call, outputs, inputs, options):
    call.function, call.result = collectives.reduce_scatter, outputs
    vectors, target = [call.flat(tensor) for tensor in only(inputs)], call.into(only(outputs))
    counts = _counts(call, "input_list", vectors)
    _check_count("the output", target, counts[call.rank])
    check_dtypes(vectors, target)
    if _is_even(counts):
        _reduction(call, [join(vectors)], [target], options)
    else:
        _reduce_unevenly(call, join(vectors), target, counts, options)


def reduce_scatter_single(Call call, output, tensor, options):
    reduce_scatter_coalesced(call, [output], [tensor], options)


cpdef reduce_scatter_coalesced(Call call, list outputs, list inputs, options):
    if len(outputs) != len(inputs):
        raise ValueError(f"the call has {len(inputs)} inputs, but {len(outputs)} outputs")
    call.function, call.result = collectives.reduce_scatter, outputs
    operands, targets = [call.flat(tensor) for tensor in inputs], call.into_each(outputs)
    for index, target in enumerate(targets):
        _check_count("the input", operands[index], call.size * len(target))
    _reduction(call, operands, targets, options)


cdef list _split(int size, str what, object tensor, Py_ssize_t count, list rows):
    """Return each rank's count of elements. The tensor has `count` in all."""
    shape = tensor.shape
    cdef Py_ssize_t total = shape[0] if len(shape) else 1
    if not rows and total % size:
        raise ValueError(f"{what} has {total} rows, which {size} ranks cannot share equally")
    if not rows:
        return [count // size] * size
    if len(rows) != size or sum(rows) != total or min(rows) < 0:
        raise ValueError(f"{what} has {total} rows, which {rows} does not split among the ranks")
    return [each * (count // total if total else 0) for each in rows]


def alltoall_single(Call call, output, tensor, output_rows, input_rows, options):
    call.function, call.result, call.out = collectives.alltoall, [output], call.into(output)
    own = call.flat(tensor)
    call.expected = _split(call.size, "the output", output, len(call.out), output_rows)
    call.arguments = own, _splits(_split(call.size, "the input", tensor, len(own), input_rows))


def alltoall(Call call, outputs, inputs, options):
    call.function, call.result = collectives.alltoall, outputs
    vectors, targets = [call.flat(tensor) for tensor in inputs], call.into_each(outputs)
    counts = _counts(call, "input_tensor_list", vectors)
    call.expected, call.lists = _counts(call, "output_tensor_list", targets), [targets]
    check_dtypes(targets, vectors[0])
    call.arguments = join(vectors), _splits(counts)


def barrier(Call call, options):
    call.function, call.arguments = collectives.barrier, ()


# A message has no turn among the collectives, so these start it too.

def send(Call call, tensors, destination, tag):
    call.result = tensors
    call.request = start_send(call.flat(only(tensors)), destination, tag=tag, group=call.group)
    return call


def recv(Call call, tensors, source, tag):
    call.result, out = tensors, call.into(only(tensors))
    if source is None:
        call.request = start_recv_any(out, tag, call.group)
    else:
        call.request = start_recv(source, out=out, tag=tag, group=call.group)
    return call

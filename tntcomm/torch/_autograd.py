"""Gives the results of tntcomm's own calls their place in autograd's graph, once they are there."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from tntcomm import _derivatives
from tntcomm._api import collectives
from tntcomm._api.p2p import sendrecv
from tntcomm._arrays.kinds import Ended
from tntcomm._derivatives import Arrays, ByLeaf
from tntcomm._errors import MismatchError
from tntcomm._names import Call, public_name
from tntcomm.torch._no_gradient import refusal, refuse

_ADVICE = (
    "This is the backward pass of a call of tntcomm. Every rank must take the gradient through "
    "the same calls, for the same leaves. To leave a call out, pass it x.detach()."
)
_OWN_TAGS = 0x5A << 56  # so that no receive of the user's takes a gradient

ARRAYS = Arrays(
    arange=torch.arange,
    astype=Tensor.to,
    concatenate=lambda parts, axis: torch.cat(list(map(torch.as_tensor, parts)), axis),
    conj=torch.conj,
    prod=torch.prod,
    reshape=lambda x, shape: x.reshape(list(map(int, shape))),
    shape=lambda x: torch.tensor(x.shape, dtype=torch.int64),
    size=lambda x: torch.tensor(x.numel()),
    sum=torch.sum,
    take=lambda x, rows, axis: x.index_select(axis, torch.as_tensor(rows, device=x.device)),
    where=lambda mask, x, y: torch.where(torch.as_tensor(mask, device=x.device), x, y),
    zeros=None,  # type: ignore[arg-type]  # only fixed shapes need it
    zeros_like=torch.zeros_like,
    widen=lambda x: x.to(torch.complex128 if x.is_complex() else torch.float64),
)


class Form(NamedTuple):
    """All that a linear call's derivative needs of a tensor, whose memory can then be freed."""

    shape: Any
    dtype: Any

    def numel(self) -> int:
        return int(self.shape.numel())


def run(call: Call, x: Any, splits: Any = None, out: Any = None) -> Any:
    """Make the call through the function that users call."""
    common, kind = {"out": out, "group": call.group}, public_name(call.collective)
    if kind == "sendrecv":
        return sendrecv(x, call.dest, call.source, tag=call.tag, **common)
    if kind == "barrier":
        return collectives.barrier(group=call.group, algorithm=call.algorithm, name=call.name)
    own: Any = {
        "allreduce": {"op": call.op, "algorithm": call.algorithm, "compression": call.compression},
        "broadcast": {"root": call.root, "algorithm": call.algorithm},
        "allgather": {"axis": call.axis, "algorithm": call.algorithm},
        "reduce": {"op": call.op, "root": call.root},
        "reduce_scatter": {"op": call.op},
        "scan": {"op": call.op, "exclusive": call.collective != "scan"},
        "gather": {"root": call.root, "axis": call.axis},
        "scatter": {"root": call.root, "axis": call.axis, "splits": splits},
        "alltoall": {"splits": splits},
    }[kind]
    return getattr(collectives, kind)(x, name=call.name, **common, **own)


class Derivative(NamedTuple):
    call: Call
    rank: int
    size: int
    numbers: Sequence[int]  # a collective's sequence number, or the serials of two messages
    axes: Sequence[int]
    counts: Any

    def _collective(self, kind: str, call: Call, x: ByLeaf, splits: Any) -> ByLeaf:
        """The name keeps it from pairing with a call of the same form."""
        name = f"{kind} of {self.call.name or public_name(self.call.collective)}"
        result = run(call._replace(name=f"{name}, call {self.numbers[0]}"), x, splits)
        return result[0] if call.collective == "alltoall" else result  # type: ignore[no-any-return]

    def _message(self, kind: str, call: Call, x: ByLeaf, likes: ByLeaf) -> ByLeaf:
        """A message has no name, so a key does that work."""
        sent, expected = self.numbers[:: -1 if kind == "gradient" else 1]
        result = run(call._replace(tag=call.tag | _OWN_TAGS), {f"{kind} {sent}": x})
        leaves = result.get(f"{kind} {expected}") if isinstance(result, dict) else None
        if leaves is None or _forms(leaves) != _forms(likes):
            raise MismatchError(
                f"rank {call.source} has not sent the {kind} of this sendrecv, but another message"
            )
        return leaves  # type: ignore[no-any-return]

    def _has_gathered_evenly(self, inputs: ByLeaf) -> bool:
        """Its gradient is then a reduce_scatter, which moves far less."""
        if self.call.collective != "allgather" or any(self.axes[i] > 0 for i in inputs):
            return False
        own = {i: np.array([x.numel()]) for i, x in inputs.items()}
        counts = self._collective("gradient", Call("allgather", self.call.group), own, None)
        return all(len(set(each.tolist())) == 1 for each in counts.values())

    def apply(self, kind: str, inputs: ByLeaf, results: ByLeaf, given: ByLeaf) -> ByLeaf:
        """`kind` is "gradient" or "tangent"."""

        def run_another(call: Call, x: ByLeaf, splits: Any = None) -> ByLeaf:
            if call.collective == "sendrecv":
                return self._message(kind, call, x, inputs if kind == "gradient" else results)
            if call.collective == "alltoall" and kind == "tangent":  # each sends what it had
                splits = self._collective(kind, call, {0: self.counts}, None)[0]
            return self._collective(kind, call, x, splits)

        forward = _derivatives.Forward(
            self.call, self.rank, self.size, ARRAYS, run_another, inputs, results,  # type: ignore[arg-type]
            False, self.axes, self.counts,
        )  # fmt: skip
        try:
            if kind == "tangent":
                return _derivatives.jvp(forward, given)
            is_even = self._has_gathered_evenly(inputs)
            return _derivatives.vjp(forward._replace(axes=None) if is_even else forward, given)
        except MismatchError as error:
            error.add_note(_ADVICE)
            raise


def _forms(leaves: ByLeaf) -> dict[int, Form]:
    return {index: Form(leaf.shape, leaf.dtype) for index, leaf in leaves.items()}


class Collective(torch.autograd.Function):  # type: ignore[misc]
    """Its results are there already, and autograd gives those very tensors their history."""

    @staticmethod
    def forward(ctx: Any, derivative: Derivative, results: ByLeaf, *inputs: Tensor) -> Any:
        ctx.derivative, ctx.leaves = derivative, list(results)
        tensors = (*inputs, *results.values())
        if _derivatives.is_linear(derivative.call):
            ctx.forms = [Form(tensor.shape, tensor.dtype) for tensor in tensors]
        else:
            ctx.forms = None
            ctx.save_for_backward(*tensors)
            ctx.save_for_forward(*tensors)
        return tuple(results.values())

    @staticmethod
    def _derive(ctx: Any, kind: str, given: Sequence[Tensor]) -> list[Tensor]:
        saved, count = ctx.forms or ctx.saved_tensors, len(ctx.leaves)
        by_leaf = [
            dict(zip(ctx.leaves, each, strict=True))
            for each in (saved[:count], saved[count:], [x.to_dense() for x in given])
        ]
        derived = ctx.derivative.apply(kind, *by_leaf)
        return [derived[leaf] for leaf in ctx.leaves]

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        return None, None, *Collective._derive(ctx, "gradient", gradients)

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor) -> Any:
        return tuple(Collective._derive(ctx, "tangent", tangents[2:]))


def _returns_alike(inputs: ByLeaf, results: list[Any]) -> bool:
    """Whether the message of a sendrecv has a tensor in the place of each recorded one."""
    return all(
        index < len(results)
        and isinstance(results[index], Tensor)
        and results[index].dtype == x.dtype
        for index, x in inputs.items()
    )


def recorder(
    call: Call, communicator: Any, inputs: ByLeaf, has_out: bool
) -> Callable[[Ended], None]:
    sequence, was_enabled = communicator.sequence + 1, torch.is_grad_enabled()
    tensors, versions = list(inputs.values()), [x._version for x in inputs.values()]

    def attach(ended: Ended) -> None:
        title, is_message = refusal(call, has_out), call.collective == "sendrecv"
        if not title and versions != [x._version for x in tensors]:
            title = "started call whose x was changed before its wait"
        if is_message and (title or not _returns_alike(inputs, ended.results)):
            for result in ended.results:
                refuse(title or "sendrecv of values that differ in structure", result, tensors)
        elif title:
            for index, given in inputs.items():
                refuse(title, ended.results[index], [given])
        elif _derivatives.has_derivative(call):
            place, numbers = (communicator.rank, communicator.size), ended.serials or [sequence]
            derivative = Derivative(call, *place, numbers, ended.axes, ended.counts)
            Collective.apply(derivative, {i: ended.results[i] for i in inputs}, *tensors)

    def record(ended: Ended) -> None:
        with torch.set_grad_enabled(was_enabled):  # a request may be waited for in another mode
            attach(ended)

    return record

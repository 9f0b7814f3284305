"""Makes a backward pass raise when it reaches the result of a call that has no gradient."""

from typing import Any

import torch
from torch import Tensor

from tntcomm._names import Call, public_name

_WITH_GRADIENT = (
    *("allreduce", "broadcast", "allgather", "reduce_scatter"),
    *("alltoall", "scan", "sendrecv"),
)


def refusal(call: Call, has_out: bool) -> str | None:
    """Return what an error calls a call that has no gradient, or None if it has one."""
    title = public_name(call.collective)
    if title not in _WITH_GRADIENT:
        return title
    if title == "sendrecv" and call.dest is None:
        return "sendrecv without a dest"
    return f"{title} with out=" if has_out else None


def error_for(title: str) -> RuntimeError:
    return RuntimeError(
        f"autograd needs the derivative of tntcomm's {title}, which has none. "
        f"{', '.join(_WITH_GRADIENT)} have one, without out=. To drop the gradient on purpose, "
        "pass x.detach() to the call, and an out that has no history"
    )


class NoGradient(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, result: Tensor, title: str, *inputs: Tensor) -> Tensor:
        ctx.title = title
        ctx.mark_dirty(result)
        return result

    @staticmethod
    def backward(ctx: Any, *_: Any) -> Any:
        raise error_for(ctx.title)

    jvp = backward


def refuse(title: str, result: Any, inputs: list[Tensor]) -> None:
    """Autograd visits only the paths to what it is asked for, so the inputs must be *linked*.

    A buffer that is filled at each step keeps only the latest link for each of its parts.
    """
    if not isinstance(result, Tensor) or not (result.is_floating_point() or result.is_complex()):
        return
    whole = result if result._base is None else result._base
    # A parameter that is filled stays a starting point of gradients.
    if whole.is_inference() or (whole.is_leaf and (whole.requires_grad or result.requires_grad)):
        return

    def link(*sources: Tensor) -> Tensor:
        return NoGradient.apply(torch.empty(0), title, *sources)

    links = getattr(whole.grad_fn, "links", None) or {None: link(whole)}
    if inputs:
        part = result.storage_offset(), result.shape, result.stride()
        links = ({} if whole is result else links) | {part: link(*inputs)}
    NoGradient.apply(whole.detach_(), title, *links.values()).grad_fn.links = links

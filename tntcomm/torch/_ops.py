"""The two operators that stand for tntcomm's calls and their gradients in a compiled graph.

A graph is cached on disk, and may serve another process. So a call is a text that spells out its
arguments, and each result takes its shape and dtype from a tensor, its *like*.
"""

import ast
import collections
import functools
import itertools
import weakref
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tntcomm import _derivatives
from tntcomm._api.group import Group
from tntcomm._api.p2p import sendrecv_for_gradient
from tntcomm._names import Call
from tntcomm.torch import _autograd, _compiler_private, _no_gradient

NUMBERS = 2  # a call's *ticket* has `Derivative.numbers`, and then an alltoall's counts
_UNEVEN = (
    "Under torch.compile(fullgraph=True), a result's shape must be known beforehand. Pass out=, or "
    "equal shapes on all ranks, or compile without fullgraph."
)
_groups: "weakref.WeakValueDictionary[int, Group]" = weakref.WeakValueDictionary()
_numbers: "weakref.WeakKeyDictionary[Group, int]" = weakref.WeakKeyDictionary()
_counter = itertools.count(1)


class Site(NamedTuple):
    call: tuple[Any, ...]  # the fields of a `Call`, with a number for its group
    splits: tuple[int, ...] | None
    skeleton: Any  # see `_compiler.flatten`
    out_skeleton: Any
    axes: tuple[int, ...]
    has_out: bool
    is_guess: bool  # the likes assume that all ranks pass the same shapes


def number_group(group: Group) -> int:
    if group not in _numbers:
        _numbers[group] = next(_counter)
        _groups[_numbers[group]] = group
    return _numbers[group]


@functools.cache
def _parse(text: str) -> Site:
    return Site(*ast.literal_eval(text))


@functools.cache
def _named_tuple(name: str, fields: tuple[str, ...]) -> Any:
    return collections.namedtuple(name, fields)


def _call_of(site: Site) -> Call:
    collective, number, *rest = site.call
    if number and number not in _groups:
        raise ValueError(f"the group of a compiled {collective} is gone; keep it for its gradient")
    return Call(collective, _groups[number] if number else None, *rest)


def _nest(skeleton: Any, leaves: Iterator[Tensor]) -> Any:
    """The value has the user's form, so that it pairs with that of a rank that does not compile."""
    if skeleton == "tensor":
        return next(leaves)
    if skeleton is None:
        return None
    kind, keys, children = skeleton
    items = [_nest(child, leaves) for child in children]
    if kind == "dict":
        by_key = dict(zip(sorted(keys), items, strict=True))
        return {key: by_key[key] for key in keys}  # a receiver may get this order
    if keys:
        return _named_tuple(kind, keys)(*items)
    return items if kind == "list" else tuple(items)


def _fresh(likes: Sequence[Tensor]) -> list[Tensor]:
    return [like.new_empty(like.shape) for like in likes]


@torch.library.custom_op("tntcomm::call", mutates_args=(), tags=[torch.Tag.cudagraph_unsafe])
def call_op(text: str, leaves: list[Tensor], likes: list[Tensor]) -> list[Tensor]:
    """The last like is the ticket's. As it is no constant, PyTorch never folds the call."""
    site, results = _parse(text), _fresh(likes)
    call = _call_of(site)
    ticket, sequence = results[-1].numpy(), (call.group or Group())._communicator.sequence + 1
    x = _nest(site.skeleton, iter(leaves))
    out = _nest(site.out_skeleton, iter(results)) if len(results) > 1 else None
    try:
        if call.collective == "sendrecv":
            ends = call.dest, call.source
            ticket[:NUMBERS] = sendrecv_for_gradient(x, *ends, out, call.tag, call.group)
        else:
            ticket[0], outcome = sequence, _autograd.run(call, x, site.splits, out)
    except ValueError as error:
        if site.is_guess:
            error.add_note(_UNEVEN)
        raise
    if call.collective == "alltoall":
        ticket[NUMBERS:] = outcome[1]
    return results


@torch.library.custom_op("tntcomm::gradient", mutates_args=(), tags=[torch.Tag.cudagraph_unsafe])
def gradient_op(
    text: str,
    ticket: Tensor,
    recorded: list[int],
    inputs: list[Tensor],
    results: list[Tensor],
    gradients: list[Tensor],
) -> list[Tensor]:
    """Each list has an item for each recorded leaf. A linear call reads only the gradients."""
    site = _parse(text)
    call = _call_of(site)
    if title := _no_gradient.refusal(call, site.has_out):
        # The compiler takes the gradient of every result, and passes zeros for one that is unused.
        if any(gradient.any() for gradient in gradients):
            raise _no_gradient.error_for(title)
        return [like.new_zeros(like.shape) for like in inputs]
    group, words = call.group or Group(), ticket.tolist()
    derivative = _autograd.Derivative(
        call, group.rank, group.size, words[:NUMBERS], site.axes, words[NUMBERS:]
    )
    by_leaf = (dict(zip(recorded, each, strict=True)) for each in (inputs, results, gradients))
    derived = derivative.apply("gradient", *by_leaf)
    return [derived[leaf].contiguous() for leaf in recorded]


def _save(ctx: Any, inputs: Any, output: list[Tensor]) -> None:
    ctx.text, leaves, likes = inputs
    call, results = _call_of(_parse(ctx.text)), output[:-1]
    is_derived = results and _derivatives.has_derivative(call)
    ctx.recorded = [i for i, leaf in enumerate(leaves) if is_derived and leaf.requires_grad]
    ctx.counts = len(leaves), len(likes)
    kept = [each[i] for each in (leaves, results) for i in ctx.recorded]
    ctx.shapes = [tensor.shape for tensor in kept] if _derivatives.is_linear(call) else None
    ctx.save_for_backward(output[-1], *(kept if ctx.shapes is None else ()))
    ctx.mark_non_differentiable(*(x for i, x in enumerate(output) if i not in ctx.recorded))


def _backward(ctx: Any, upstream: list[Tensor]) -> Any:
    ticket, *kept = ctx.saved_tensors
    gradients, count = [upstream[i] for i in ctx.recorded], len(ctx.recorded)
    if ctx.shapes is not None:
        kept = [gradients[i % count].new_empty(shape) for i, shape in enumerate(ctx.shapes)]
    derived = gradient_op(ctx.text, ticket, ctx.recorded, kept[:count], kept[count:], gradients)
    by_leaf = dict(zip(ctx.recorded, derived, strict=True))
    return None, list(map(by_leaf.get, range(ctx.counts[0]))), [None] * ctx.counts[1]


call_op.register_autograd(_backward, setup_context=_save)
call_op.register_fake(lambda text, leaves, likes: _fresh(likes))
gradient_op.register_fake(lambda text, ticket, recorded, inputs, results, gradients: _fresh(inputs))
_compiler_private.keep_in_order(call_op, gradient_op)

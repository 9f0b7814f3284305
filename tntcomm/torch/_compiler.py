"""What `torch.compile` traces in place of tntcomm's functions, which it cannot look into.

All but the constant functions are traced, so they keep to the Python that Dynamo understands. A
call that no operator can stand for breaks the graph, and then runs eagerly.
"""

import collections
import inspect
import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from tntcomm._api import collectives
from tntcomm._api.group import Group
from tntcomm._api.p2p import sendrecv
from tntcomm._names import COLLECTIVES, Call, public_name
from tntcomm._runtime import state
from tntcomm.torch import _compiler_private, _ops

_SAME_SHAPE = ("allreduce", "broadcast", "reduce", "scan", "exclusive_scan", "sendrecv")
_GATHERS = ("allgather", "gather")
_traced_for_job: list[bool] = []


class _Unfit(Exception):
    """No operator can stand for the call."""


def forget_job() -> None:
    """A graph holds the rank and the size of the default group."""
    if _traced_for_job:
        _traced_for_job.clear()
        torch.compiler.reset()


@torch.compiler.assume_constant_result
def _place(group: Group | None) -> tuple[int, int, int, bool]:
    """Return the group's number, rank and size, and whether a break of the graph is an error."""
    if group is None:
        _traced_for_job[:] = [True]
    number, group = (0, Group()) if group is None else (_ops.number_group(group), group)
    return number, group.rank, group.size, _compiler_private.is_compiling_full_graph()


@torch.compiler.assume_constant_result
def _obstacle() -> str | None:
    return _compiler_private.obstacle_to_effects()


def flatten(value: Any, leaves: list[Tensor]) -> Any:
    """Add its leaves in the core's order, and return its *skeleton*, which is a literal."""
    if value is None:
        return None
    if type(value) in (Tensor, torch.nn.Parameter):
        leaves.append(value)
        return "tensor"
    if type(value) in (dict, collections.OrderedDict):
        if not any(all(type(key) is cls for key in value) for cls in (str, int)):
            raise _Unfit("a dict's keys must be all str or all int")
        return "dict", tuple(value), tuple([flatten(value[key], leaves) for key in sorted(value)])
    if type(value) in (list, tuple) or (isinstance(value, tuple) and hasattr(value, "_fields")):
        fields = () if type(value) in (list, tuple) else tuple(value._fields)
        return type(value).__name__, fields, tuple([flatten(item, leaves) for item in value])
    raise _Unfit("a value must be dense tensors, nested in dicts, lists and tuples")


def _rebuild(value: Any, results: Iterator[Tensor]) -> Any:
    if value is None or isinstance(value, Tensor):
        return None if value is None else next(results)
    if isinstance(value, dict):
        made = {key: _rebuild(value[key], results) for key in sorted(value)}
        return type(value)([(key, made[key]) for key in value])
    items = [_rebuild(item, results) for item in value]
    return type(value)(items) if type(value) in (list, tuple) else type(value)(*items)


def _axis_of(call: Call, leaf: Tensor) -> int:
    """As the core has it: -1 for a leaf that is flattened."""
    if call.axis is None or leaf.dim() == 0:
        if call.collective not in (*_GATHERS, *_SAME_SHAPE):
            raise _Unfit("there must be an axis to cut")
        return -1
    if not -leaf.dim() <= call.axis < leaf.dim():
        raise _Unfit("the axis is out of range")
    return int(call.axis % leaf.dim())


def _like(call: Call, splits: Any, leaf: Tensor, rank: int, size: int) -> Tensor:
    """Return a tensor of the result's shape and dtype, if all ranks pass the same shapes."""
    shape, axis = list(leaf.shape), _axis_of(call, leaf)
    is_exact = not (leaf.is_floating_point() or leaf.is_complex())
    dtype = torch.float64 if call.op == "mean" and is_exact else leaf.dtype
    if call.collective in _GATHERS and axis < 0:
        shape = [size * leaf.numel()]
    elif call.collective in _GATHERS:
        shape[axis] *= size
    elif call.collective not in _SAME_SHAPE:
        if splits is not None and len(splits) != size:
            raise _Unfit("splits must have a count for each rank")
        share = (shape[axis] + size - 1 - rank) // size if splits is None else splits[rank]
        shape[axis] = share * size if call.collective == "alltoall" else share
    elif dtype == leaf.dtype:
        return leaf
    return leaf.new_empty(shape, dtype=dtype)


def _constant(number: Any) -> int | None:
    """Dynamo would make a symbol of a number that has changed once."""
    return None if number is None else operator.index(number)


def _has_result(call: Call, rank: int) -> bool:
    if call.collective == "sendrecv":
        return call.source is not None
    return call.collective not in ("reduce", "gather") or rank == call.root


def _trace(call: Call, x: Any, out: Any, splits: Any) -> Any:
    if _compiler_private.is_transforming():
        raise _Unfit("it must be outside of vmap, grad, jvp and forward-mode AD")
    if obstacle := _obstacle():
        raise _Unfit(obstacle)
    if call.group is not None and not (isinstance(call.group, Group) and id(call.group)):
        raise _Unfit("group must be a Group")  # `id` has the graph check which group it is
    number, rank, size, is_full_graph = _place(call.group)
    has_result = _has_result(call, rank)
    if call.collective == "scatter" and rank != call.root:
        x = None
    if x is None and call.collective == "broadcast" and rank != call.root:
        x = out
    leaves: list[Tensor] = []
    targets: list[Tensor] = []
    skeleton = flatten(x, leaves)
    out_skeleton = flatten(out, targets) if out is not None and has_result else skeleton
    if not (leaves or targets or call.collective == "barrier"):
        raise _Unfit("it needs a tensor in x or in out")
    is_guess = call.collective in (*_GATHERS, "alltoall", "sendrecv") and has_result and not targets
    if is_guess and not is_full_graph:
        raise _Unfit("the shape of its result depends on the other ranks")
    if splits is not None and type(splits) not in (list, tuple):
        raise _Unfit("splits must be a list or a tuple of ints")
    splits = None if splits is None else tuple([_constant(count) for count in splits])
    if targets and torch.is_grad_enabled() and any(x.requires_grad for x in leaves + targets):
        raise _Unfit("with out=, no tensor may require a gradient")
    if len(set(targets)) < len(targets):
        raise _Unfit("out must not hold a tensor twice")
    likes = targets or [_like(call, splits, leaf, rank, size) for leaf in leaves if has_result]
    likes = [like.detach() for like in likes]
    likes.append(torch.empty(_ops.NUMBERS + size, dtype=torch.int64, device="cpu"))
    axes = tuple([_axis_of(call, leaf) for leaf in leaves])
    fields = call.collective, number, *call[2:]
    text = repr((fields, splits, skeleton, out_skeleton, axes, bool(targets), is_guess))
    *results, ticket = _ops.call_op(text, leaves, likes)
    for index, target in enumerate(targets):
        target.copy_(results[index])
    result = out if targets else _rebuild(x, iter(results)) if has_result else None
    if call.collective == "alltoall":
        return result, ticket[_ops.NUMBERS :].numpy()
    return result


def _trace_named(collective: str, given: dict[str, Any]) -> Any:
    x, out, splits = given.pop("x", None), given.pop("out", None), given.pop("splits", None)
    collective = "exclusive_scan" if given.pop("exclusive", False) else collective
    for option, value in given.items():
        if option in ("root", "axis", "dest", "source", "tag"):
            given[option] = _constant(value)
        elif option != "group" and value is not None:
            if not isinstance(value, str):
                raise _Unfit(f"{option} must be a str")
            given[option] = str(value)
    return _trace(Call(collective, **given), x, out, splits)


def _substitute(function: Any) -> None:
    name, parameters = function.__name__, inspect.signature(function).parameters.values()
    positional = tuple(each.name for each in parameters if each.kind != each.KEYWORD_ONLY)
    defaults = {each.name: each.default for each in parameters if each.default is not each.empty}
    names = tuple(sorted(each.name for each in parameters))

    def traced(*arguments: Any, **keywords: Any) -> Any:
        given = dict(zip(positional, arguments, strict=False)) | keywords
        is_each_once = len(given) == len(arguments) + len(keywords)
        try:
            if not is_each_once or tuple(sorted(defaults | given)) != names:
                raise _Unfit("its arguments are not the function's")
            return _trace_named(name, defaults | given)
        except _Unfit as error:
            reason = error.args[0]
        return _compiler_private.break_graph(f"tntcomm cannot compile this {name}: {reason}")

    torch.compiler.substitute_in_graph(function)(traced)


def _make_constant(function: Any) -> None:
    @torch.compiler.assume_constant_result
    def constant() -> Any:
        _traced_for_job[:] = [True]
        return function()

    torch.compiler.substitute_in_graph(function)(lambda: constant())


for _query in (state.get_rank, state.get_size, state.get_local_rank, state.get_local_size):
    _make_constant(_query)
for _function in {sendrecv, *(getattr(collectives, public_name(each)) for each in COLLECTIVES)}:
    _substitute(_function)

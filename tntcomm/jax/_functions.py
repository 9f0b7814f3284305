"""The collectives as JAX functions."""

from typing import Any

from tntcomm._api.group import Group
from tntcomm._frameworks.jax_arrays import KIND
from tntcomm._names import Call


def _run(call: Call, x: Any) -> Any:
    return KIND.trace(call, x, splits=None, is_blocking=True)


def allreduce(
    x: Any,
    op: str = "sum",
    *,
    group: Group | None = None,
    algorithm: str = "auto",
    compression: str | None = None,
    name: str | None = None,
) -> Any:
    """`tntcomm.allreduce` as a differentiable function. Every leaf returns as a JAX array."""
    return _run(Call("allreduce", group, algorithm, op, compression, name=name), x)


def broadcast(
    x: Any,
    root: int = 0,
    *,
    group: Group | None = None,
    algorithm: str = "auto",
    name: str | None = None,
) -> Any:
    """`tntcomm.broadcast` as a differentiable function. Receivers pass a value like the root's."""
    return _run(Call("broadcast", group, algorithm, root=root, name=name), x)


def allgather(
    x: Any,
    axis: int | None = 0,
    *,
    group: Group | None = None,
    algorithm: str = "auto",
    name: str | None = None,
) -> Any:
    """`tntcomm.allgather` as a differentiable function. The ranks' shapes must be equal."""
    return _run(Call("allgather", group, algorithm, axis=axis, name=name), x)


def barrier(
    *, group: Group | None = None, algorithm: str = "auto", name: str | None = None
) -> None:
    """`tntcomm.barrier` at each run of a traced function, in its place among the collectives."""
    _run(Call("barrier", group, algorithm, name=name), None)

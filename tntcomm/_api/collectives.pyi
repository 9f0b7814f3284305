from collections.abc import Callable
from typing import Any

from tntcomm._api.group import Group
from tntcomm._calls.request import Request

def allreduce(
    x: Any,
    op: str = "sum",
    *,
    out: Any = None,
    group: Group | None = None,
    algorithm: str = "auto",
    compression: str | None = None,
    name: str | None = None,
) -> Any: ...
def broadcast(
    x: Any,
    root: int = 0,
    *,
    out: Any = None,
    group: Group | None = None,
    algorithm: str = "auto",
    name: str | None = None,
) -> Any: ...
def allgather(
    x: Any,
    axis: int | None = 0,
    *,
    out: Any = None,
    group: Group | None = None,
    algorithm: str = "auto",
    name: str | None = None,
) -> Any: ...
def barrier(
    *, group: Group | None = None, algorithm: str = "auto", name: str | None = None
) -> None: ...
def reduce(
    x: Any,
    op: str = "sum",
    root: int = 0,
    *,
    out: Any = None,
    group: Group | None = None,
    name: str | None = None,
) -> Any: ...
def reduce_scatter(
    x: Any, op: str = "sum", *, out: Any = None, group: Group | None = None, name: str | None = None
) -> Any: ...
def scan(
    x: Any,
    op: str = "sum",
    *,
    exclusive: bool = False,
    out: Any = None,
    group: Group | None = None,
    name: str | None = None,
) -> Any: ...
def gather(
    x: Any,
    root: int = 0,
    axis: int | None = 0,
    *,
    out: Any = None,
    group: Group | None = None,
    name: str | None = None,
) -> Any: ...
def scatter(
    x: Any,
    root: int = 0,
    axis: int = 0,
    splits: Any = None,
    *,
    out: Any = None,
    group: Group | None = None,
    name: str | None = None,
) -> Any: ...
def alltoall(
    x: Any,
    splits: Any = None,
    *,
    out: Any = None,
    group: Group | None = None,
    name: str | None = None,
) -> tuple[Any, Any]: ...
def start(collective: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Request: ...

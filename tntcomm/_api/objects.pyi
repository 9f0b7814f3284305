from typing import Any

from tntcomm._api.group import Group

def broadcast_object(
    obj: Any, root: int = 0, *, group: Group | None = None, name: str | None = None
) -> Any: ...
def allgather_object(
    obj: Any, *, group: Group | None = None, name: str | None = None
) -> list[Any]: ...
def gather_object(
    obj: Any, root: int = 0, *, group: Group | None = None, name: str | None = None
) -> list[Any] | None: ...
def assert_identical(x: Any, *, group: Group | None = None, name: str | None = None) -> None: ...

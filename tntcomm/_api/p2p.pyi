from typing import Any

from tntcomm._api.group import Group
from tntcomm._calls.request import Request

def send(x: Any, dest: int, *, tag: int = 0, group: Group | None = None) -> None: ...
def recv(source: int, *, out: Any = None, tag: int = 0, group: Group | None = None) -> Any: ...
def start_send(x: Any, dest: int, *, tag: int = 0, group: Group | None = None) -> Request: ...
def start_recv(
    source: int, *, out: Any = None, tag: int = 0, group: Group | None = None
) -> Request: ...
def sendrecv(
    x: Any,
    dest: int | None,
    source: int | None,
    *,
    out: Any = None,
    tag: int = 0,
    group: Group | None = None,
) -> Any: ...
def recv_any(*, tag: int = 0, group: Group | None = None) -> tuple[Any, int]: ...

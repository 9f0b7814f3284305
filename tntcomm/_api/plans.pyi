from typing import Any

from tntcomm._api.dispatch import Plan
from tntcomm._api.group import Group
from tntcomm._calls.request import Request

class TensorAllreducer(Plan):
    def __init__(
        self,
        x: Any,
        group: Group | None = None,
        *,
        op: str = "sum",
        algorithm: str = "auto",
        compression: str | None = None,
        name: str | None = None,
    ) -> None: ...
    def allreduce(self, x: Any, out: Any = None) -> Any: ...
    def start(self, x: Any, out: Any = None) -> Request: ...

class TensorBroadcaster(Plan):
    def __init__(
        self,
        x: Any,
        root_rank: int = 0,
        group: Group | None = None,
        *,
        algorithm: str = "auto",
        name: str | None = None,
    ) -> None: ...
    def broadcast(self, x: Any = None, out: Any = None) -> Any: ...
    def start(self, x: Any = None, out: Any = None) -> Request: ...

class TensorAllgatherer(Plan):
    def __init__(
        self,
        x: Any,
        group: Group | None = None,
        *,
        axis: int | None = None,
        algorithm: str = "auto",
        name: str | None = None,
    ) -> None: ...
    def allgather(self, x: Any, out: Any = None) -> Any: ...
    def start(self, x: Any, out: Any = None) -> Request: ...

class Barrier(Plan):
    def __init__(
        self, group: Group | None = None, *, algorithm: str = "auto", name: str | None = None
    ) -> None: ...
    def execute(self) -> None: ...
    def start(self) -> Request: ...

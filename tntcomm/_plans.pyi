from typing import Any

from typing_extensions import disjoint_base

from tntcomm._core import Request
from tntcomm._group import Group

@disjoint_base
class _Plan: ...

class TensorAllreducer(_Plan):
    def __init__(
        self,
        x: Any,
        group: Group | None = None,
        *,
        op: str = "sum",
        algorithm: str = "auto",
        compression: str | None = None,
    ) -> None: ...
    def allreduce(self, x: Any, out: Any = None) -> Any: ...
    def start(self, x: Any, out: Any = None) -> Request: ...

class TensorBroadcaster(_Plan):
    def __init__(
        self, x: Any, root_rank: int = 0, group: Group | None = None, *, algorithm: str = "auto"
    ) -> None: ...
    def broadcast(self, x: Any = None, out: Any = None) -> Any: ...
    def start(self, x: Any = None, out: Any = None) -> Request: ...

class TensorAllgatherer(_Plan):
    def __init__(
        self,
        x: Any,
        group: Group | None = None,
        *,
        axis: int | None = None,
        algorithm: str = "auto",
    ) -> None: ...
    def allgather(self, x: Any, out: Any = None) -> Any: ...
    def start(self, x: Any, out: Any = None) -> Request: ...

class Barrier(_Plan):
    def __init__(self, group: Group | None = None, *, algorithm: str = "auto") -> None: ...
    def execute(self) -> None: ...
    def start(self) -> Request: ...

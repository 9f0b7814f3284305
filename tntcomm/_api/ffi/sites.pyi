from collections.abc import Callable, Sequence
from typing import Any, final

from numpy import dtype, ndarray

from tntcomm._api.group import Group
from tntcomm._arrays.kinds import Kind
from tntcomm._core import Communicator
from tntcomm._names import Call

ON_ANY_GPU: int

def refuse_call(call: Call, error: BaseException) -> None: ...

@final
class Traced:
    def __init__(
        self,
        kind: Kind,
        call: Call,
        x: Any,
        stand_in: Callable[[Any], ndarray[Any, Any]],
        gpu: int | None = None,
        address: tuple[bool, int, int] | None = None,
        location: str | None = None,
        structure: int = 0,
    ) -> None: ...
    @property
    def communicator(self) -> Communicator: ...
    @property
    def structure(self) -> int: ...
    @property
    def location(self) -> str: ...
    @property
    def names(self) -> tuple[str, ...]: ...
    def keep_with(self, group: Group | None) -> None: ...
    @property
    def handle(self) -> object: ...
    @property
    def site(self) -> int: ...
    @property
    def rank(self) -> int: ...
    @property
    def size(self) -> int: ...
    @property
    def axes(self) -> list[int]: ...
    @property
    def dtypes(self) -> list[dtype[Any]]: ...
    def assemble(self, results: Sequence[Any]) -> Any: ...

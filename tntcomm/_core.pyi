from collections.abc import Iterable
from mmap import mmap
from typing import Any, Never, final

from typing_extensions import disjoint_base

from tntcomm._settings import Settings

SIMD: str
abandoned: list[object]

def reap_all() -> None: ...
def segment_bytes(size: int) -> int: ...

@final
class Communicator:
    timeout: float
    def __init__(
        self,
        name: str,
        ranks: Iterable[int],
        rank: int,
        tags: Iterable[int],
        segment: mmap | None,
        settings: Settings,
        crowded: bool,
    ) -> None: ...
    @property
    def name(self) -> str: ...
    @property
    def ranks(self) -> tuple[int, ...]: ...
    @property
    def rank(self) -> int: ...
    @property
    def size(self) -> int: ...
    @property
    def is_busy(self) -> bool: ...
    @property
    def closed(self) -> bool: ...
    @property
    def shares_memory(self) -> bool: ...
    def close(self) -> None: ...

@disjoint_base
class Request:
    def __init__(self, *args: Never, **kwargs: Never) -> None: ...
    def done(self) -> bool: ...
    def wait(self) -> Any: ...

from collections.abc import Iterable
from typing import Any, final

from tntcomm._algorithms.hierarchical import Hosts
from tntcomm._timeline import Timeline
from tntcomm._transport.mapping import Mapping

SIMD: str
ORDERLY_DEPARTURE: int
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
        hosts: Hosts,
        segment: Mapping | None,
        identity: int,
        surroundings: Any,
        *,
        meeting_tag: int,
        is_meeting: bool = False,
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
    def has_open_requests(self) -> bool: ...
    @property
    def closed(self) -> bool: ...
    @property
    def shares_memory(self) -> bool: ...
    def record_into(self, timeline: Timeline) -> None: ...
    def stop(self) -> None: ...
    def close(self) -> None: ...
    def abandon(self) -> None: ...

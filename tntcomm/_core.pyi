from collections.abc import Iterable, Sequence
from typing import Any, final

from tntcomm._algorithms.topology import Hosts
from tntcomm._diagnostics.timeline import Timeline
from tntcomm._transport.mapping import Mapping

SIMD: str

def reap_all() -> None: ...

@final
class Communicator:
    timeout: float
    def __init__(
        self,
        name: str,
        ranks: Iterable[int],
        rank: int,
        blocks: Sequence[int] | None,
        hosts: Hosts,
        segment: Mapping | None,
        identity: int,
        context: Any,
        offload: object = None,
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

"""Gives each rank a GPU of its own in the libraries that need one, without importing them."""

import functools

from tntcomm._arrays import kinds
from tntcomm._runtime.imports import once_imported


def _choose(local_rank: int, devices_per_node: int | None, visible: int) -> int | None:
    """A rank that sees one GPU has had it chosen, by the user or by the scheduler."""
    if visible < 2 or devices_per_node == 0:
        return None
    if (devices_per_node or 0) > visible:
        raise ValueError(f"devices_per_node is {devices_per_node}, but {visible} GPUs are visible")
    return local_rank % (devices_per_node or visible)


class Selection:
    """Making one notes whether the user has chosen a GPU."""

    def __init__(self) -> None:
        self._selectors = [(kind, kind.gpu_selector()) for kind in kinds.REGISTERED.values()]

    def make(self, local_rank: int, devices_per_node: int | None) -> None:
        choose = functools.partial(_choose, local_rank, devices_per_node)
        for kind, select in self._selectors:
            if select:
                bound = functools.partial(select, choose=choose, hides_all=devices_per_node == 0)
                once_imported(kind.packages[0], bound)

"""Has the members of a group that is being opened agree on its tags."""

import random
import time
from typing import Self

import numpy as np

from tntcomm._calls.prepare import run_own
from tntcomm._core import Communicator
from tntcomm._engine.control import ControlPlane
from tntcomm._names import Call

NO_BLOCK = -1
_ATTEMPTS = 16
_DRAIN_SECONDS, _NAP_SECONDS = 2, 0.001


class Lease:
    """One member's tags for a group. It gives them back if its `with` block raises.

    Each member picks the block on which it receives alone. An offload needs one more to create its
    communicator, which must be the same on all members and in use on none. A group of one rank
    sends nothing, and passes no `control`.
    """

    def __init__(self, control: ControlPlane | None, group: int, *, may_open: bool) -> None:
        self.group, self.creation_tag = group, 0
        self.is_refused = False  # by all members alike, so that none has opened the group
        self._control = control if may_open else None
        self._block = 0 if may_open and control is None else NO_BLOCK

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        if kind and self._control and self._block != NO_BLOCK:
            self._control.give_back(self._block, may_be_in_use=not self.is_refused)

    def propose(self) -> tuple[int, int]:
        """Return a creation tag or 0, and a block or NO_BLOCK, for a caller that compares them."""
        self._take_block(0)
        self.creation_tag = self._take_creation_tag(self.group % 2**32 / 2**32)
        return self.creation_tag, self._block

    def withdraw(self) -> None:
        """For a proposal on which no member has opened the group."""
        if self._control and self._block != NO_BLOCK:
            self._control.give_back(self._block)
        self._block = NO_BLOCK

    def agree(self, setup: Communicator, *numbers: int) -> list[list[int]]:
        """Return every member's block or NO_BLOCK, and then every member's of each of `numbers`."""
        draws = random.Random(self.group)
        for attempt in range(_ATTEMPTS):
            # By the second attempt all members have closed what they will, and blocks may drain.
            self._take_block(_DRAIN_SECONDS if attempt else 0)
            tag = self._take_creation_tag(draws.random())
            own = np.array([[tag, self._block, *numbers]])
            tags, *columns = run_own(setup, Call("allgather"), own).T.tolist()
            self.creation_tag = min(tags) if len(set(tags)) == 1 else 0
            if self.creation_tag or setup.size == 1 or (attempt and NO_BLOCK in columns[0]):
                break
        return list(columns)

    def _take_block(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while self._control and self._block == NO_BLOCK:
            self._block = self._control.lease(self.group) or NO_BLOCK
            if self._block != NO_BLOCK or time.monotonic() >= deadline:
                return
            time.sleep(_NAP_SECONDS)

    def _take_creation_tag(self, fraction: float) -> int:
        """Return 0 if this rank cannot have the one that all members try."""
        if not self._control or self._block == NO_BLOCK:
            return 0
        tags = self._control.creation_tags
        tag = tags[int(fraction * len(tags))]
        return tag if self._control.lease_creation_tag(self._block, tag) else 0

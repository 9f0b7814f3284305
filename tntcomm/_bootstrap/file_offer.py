"""One rank on each host offers a file of shared memory to the others there."""

import contextlib
from collections.abc import Callable, Sequence
from typing import TypeVar

from tntcomm._transport import shm_segment

Opened = TypeVar("Opened")


def offer(
    gather: Callable[[bytes], Sequence[bytes]],
    rank: int,
    seekers: Sequence[int],
    make_file: shm_segment.FileMaker,
    sizes: tuple[int, int],
    attach: Callable[[bytes], Opened | None],
) -> tuple[Opened | None, set[int]]:
    """Collective. The first of this host's `seekers`, if it has any, exports a file to them all.

    Return what `attach` has made of it, and the seekers of all hosts that could not attach theirs.
    """
    with contextlib.ExitStack() as stack:
        own = b""
        if seekers and seekers[0] == rank:
            own = stack.enter_context(shm_segment.export(make_file, *sizes))
        handles = gather(own)
        opened = attach(handles[seekers[0]]) if seekers else None
        failures = gather(b"failed" if seekers and opened is None else b"")
    return opened, {other for other, failure in enumerate(failures) if failure}

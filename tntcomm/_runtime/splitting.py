"""Splits a group. With a spare segment, the opening needs only the parent's one allgather."""

import functools
import operator
import os

import numpy as np

from tntcomm._algorithms.topology import Hosts
from tntcomm._calls.prepare import decline, run_own
from tntcomm._core import Communicator
from tntcomm._diagnostics.wording import name_group
from tntcomm._errors import MismatchError
from tntcomm._names import Call
from tntcomm._runtime.comm_factory import CommFactory, digest
from tntcomm._runtime.tag_lease import NO_BLOCK

_SPLIT = Call("split")
# The columns of a member's row. The identities of its spares follow.
_JOINS, _COLOR, _KEY, _SALT, _IDENTITY, _TAG, _BLOCK, _SPARES = range(8)


@functools.lru_cache(maxsize=16)
def _on_one_host(ranks: tuple[int, ...]) -> tuple[str, Hosts]:
    return name_group(ranks), Hosts([0] * len(ranks))


def _check(parent: Communicator, color: int | None, key: int) -> list[int]:
    try:
        numbers = [0 if color is None else operator.index(color), operator.index(key)]
        if min(numbers) >= -(2**63) and max(numbers) < 2**63:
            return numbers
    except TypeError:
        pass
    error = TypeError(f"color and key must be 64-bit integers, not {color!r} and {key!r}")
    decline(parent, "split", error)
    raise error


def split(
    factory: CommFactory, parent: Communicator, number: int, color: int | None, key: int
) -> Communicator | None:
    """Collective over `parent`. `number` is from its `count_split`."""
    own = [color is not None, *_check(parent, color, key), int.from_bytes(os.urandom(7))]
    # A peer may send to the new group as soon as it has the rows, so the lease must name it now.
    identity = digest([parent.identity, number, own[_COLOR]])
    offer = factory.spares.offer()
    with factory.new_lease(identity, parent.size) as lease:
        own += [identity, *lease.propose(), *offer.identities]
        try:
            rows = run_own(parent, _SPLIT, np.array([own], np.int64)).tolist()
        except MismatchError:
            lease.is_refused = True
            raise
        alike = [rank for rank, row in enumerate(rows) if row[:_KEY] == own[:_KEY]]
        alike.sort(key=lambda rank: rows[rank][_KEY])
        ranks, rows = tuple(parent.ranks[rank] for rank in alike), [rows[rank] for rank in alike]
        blocks = [row[_BLOCK] for row in rows]
        is_ready = color is not None and own[_TAG] and NO_BLOCK not in blocks
        is_ready = is_ready and all(row[_IDENTITY:_BLOCK] == own[_IDENTITY:_BLOCK] for row in rows)
        if segment := offer.choose(ranks if is_ready else (), [row[_SPARES:] for row in rows]):
            name, hosts = _on_one_host(ranks)
            return factory.assemble(name, ranks, blocks, hosts, segment, lease)
        lease.withdraw()
    # A random salt keeps this opening apart from one that another thread has under way.
    return None if color is None else factory.open(name_group(ranks), ranks, rows[0][_SALT])

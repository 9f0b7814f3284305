"""Ranks exchange small values through a store, before they have any other way to talk.

A launcher's store outlives a job, as under torchrun's restarts. So rank 0 opens a *session* with a
random name, which prefixes all keys. Each rank puts its value there, and rank 0 puts the list of
them all. A rank that has found an old session sees that the list lacks its own random number, and
goes on looking.
"""

import itertools
import json
import os
from typing import Any, NoReturn

from tntcomm._bootstrap.polling import poll
from tntcomm._bootstrap.stores import Store
from tntcomm._diagnostics.wording import format_ranks
from tntcomm._errors import LaunchError, PeerLostError
from tntcomm._settings import Settings

# These keys belong to no session. They are set only in stores that serve one launch.
ENDED = "ended"  # by our launcher: the first rank whose process has ended, and its status
_REFUSED = "refused"


class StoreSession:
    def __init__(self, store: Store, rank: int, size: int, settings: Settings) -> None:
        self.rank, self.size = rank, size
        self._store, self._settings = store, settings
        self._own_number = os.urandom(8).hex()
        self._name = ""
        self._is_store_its_own = False
        self._rounds = itertools.count()

    def claim_rank(self) -> None:
        """For a store that the user has made for this job alone."""
        self._is_store_its_own = True
        fresh = "Give each job a new, empty one."
        if not self._store.claim(f"rank.{self.rank}"):
            self.refuse(
                f"rank {self.rank} has been taken already in {self._store}: two processes gave "
                f"that rank, or an earlier job has used the store. {fresh}"
            )
        if self._store.claim(f"size.{self.size}") and not self._store.claim("size"):
            self.refuse(
                f"rank {self.rank} gave size={self.size}, but another process has given another "
                f"size in {self._store}. All must give the same, and each job needs a new store."
            )

    def refuse(self, reason: str) -> NoReturn:
        """Have the waiting ranks raise too, unless the store may serve a later job."""
        if self._is_store_its_own:
            self._store.put(_REFUSED, reason.encode())
        raise LaunchError(reason)

    def gather(self, value: Any) -> list[Any]:
        """Collective. Return every rank's value, which must suit JSON."""
        number = next(self._rounds)
        own = json.dumps([self._own_number, value]).encode()
        collected: list[bytes] = []
        if self.rank == 0 and not number:
            self._store.put("session", self._own_number.encode())
        elif number:
            self._store.put(self._key(number, self.rank), own)

        def look() -> list[Any] | None:
            if not number:
                self._follow_session(own)
            # Read first, as a rank may complete the round and then end.
            refusal, ended = None if number else self._store.get(_REFUSED), self._store.get(ENDED)
            if self.rank == 0:
                self._collect(number, collected)
            entries = json.loads(self._store.get(self._key(number, "all")) or "[]")
            if len(entries) == self.size and entries[self.rank][0] == self._own_number:
                return [entry for _, entry in entries]
            if refusal:
                raise LaunchError(refusal.decode())
            if ended:
                raise PeerLostError(f"{ended.decode()} before it had started the job")
            return None

        return poll(look, self.rank, self._settings, lambda seconds: self._explain(number, seconds))

    def _key(self, number: int, whose: int | str) -> str:
        return f"{self._name}.{number}.{whose}"

    def _follow_session(self, own: bytes) -> None:
        name = (self._store.get("session") or b"").decode()
        if name != self._name:
            self._name = name
            self._store.put(self._key(0, self.rank), own)

    def _collect(self, number: int, collected: list[bytes]) -> None:
        while len(collected) < self.size:
            if not (entry := self._store.get(self._key(number, len(collected)))):
                return
            collected.append(entry)
        self._store.put(self._key(number, "all"), b"[" + b",".join(collected) + b"]")

    def _explain(self, number: int, seconds: float) -> str:
        missing = [
            rank for rank in range(self.size) if not self._store.get(self._key(number, rank))
        ]
        who = format_ranks(missing if missing and self._name else [0])
        if number:
            return f"{who} began to start the job, but then took no part for {seconds:g} s"
        return (
            f"{who} did not arrive at the start of the job within {seconds:g} s. Every rank must "
            "call tntcomm.init(), or make a first call that needs the job, such as get_rank()."
        )

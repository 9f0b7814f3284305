"""The primitive's one parameter: everything about a call but its leaves' shapes and data."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, Self

import jax
import numpy as np

from tntcomm._api.ffi.sites import ON_ANY_GPU, Traced
from tntcomm._derivatives import ByLeaf
from tntcomm._frameworks.jax_arrays import KIND
from tntcomm._names import Call
from tntcomm.jax import _order

NO_SITE = -1


def stand_in(leaf: Any) -> np.ndarray[Any, Any]:
    form = jax.typeof(leaf)
    return np.empty((0,) * form.ndim, form.dtype)


def _trace(call: Call, x: Any, take: Callable[[Any], Any], **options: Any) -> list[Traced | None]:
    """Return what sends the inputs, if the call is a sendrecv, and what fills the results."""
    if call.collective != "sendrecv":
        return [None, Traced(KIND, call, x, take, **options)]
    message = Call("broadcast", call.group)
    return [
        None
        if peer is None
        else Traced(KIND, message, x, take, address=(sends, peer, call.tag), **options)
        for sends, peer in ((True, call.dest), (False, call.source))
    ]


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Site:
    """It holds no tracer, as JAX's caches keep it."""

    call: Call
    send: int  # these two are the numbers that the handler passes to the table
    number: int
    traced: Traced
    handles: list[object]
    names: tuple[str, ...]  # what errors call each leaf of the user's value
    dtypes: list[np.dtype[Any]]  # of the inputs
    transform: str = ""  # that has derived it from another call, if any has

    @classmethod
    def of(cls, call: Call, x: Any, take: Callable[[Any], Any] = stand_in, **options: Any) -> Self:
        """`take` returns each leaf's stand-in. `traced.assemble` must follow."""
        dtypes: list[np.dtype[Any]] = []

        def note(leaf: Any) -> Any:
            dtypes.append((taken := take(leaf)).dtype)
            return taken

        halves = _trace(call, x, note, gpu=ON_ANY_GPU, **options)
        send, number = (half.site if half else NO_SITE for half in halves)
        *others, traced = filter(None, halves)
        traced.communicator.await_traced_calls = _order.await_calls
        handles, names = [each.handle for each in (*others, traced)], traced.names
        return cls(call, send, number, traced, handles, names, dtypes[: len(names)])

    def derive(self, transform: str, call: Call, leaves: ByLeaf) -> Self:
        """Return the site for a call that a transform makes on some leaves, or on their like.

        Its name tells how it was derived, and its value from which leaves. So it pairs only with a
        call that the other ranks have derived in the same way.
        """
        # The leaves' axes have been moved by now, but the ranks must still agree on the user's.
        name = f"{transform} of {self}" + f" on axis {self.call.axis}" * (self.call.axis != 0)
        # A message has no name, so the value holds it too.
        x = {name: [{self.names[i]: leaf} for i, leaf in leaves.items()]}
        call = call._replace(name=name, axis=0)
        site = self.of(call, x, location=self.traced.location, structure=self.traced.structure)
        site.traced.assemble([None] * len(leaves))
        names = tuple(self.names[i] for i in leaves)
        return dataclasses.replace(site, names=names, transform=transform)

    def part(self, operands: Sequence[Any]) -> tuple[Sequence[Any], Sequence[Any]]:
        """Return the leaves, and the anchors that may follow them, which do not travel."""
        return operands[: len(self.names)], operands[len(self.names) :]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Site) and (self.send, self.number) == (other.send, other.number)

    def __hash__(self) -> int:
        return hash((self.send, self.number))

    def __repr__(self) -> str:
        return self.call.name or self.call.collective

"""Gradients of the collectives: those of the sum of all ranks' losses."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from tntcomm._api.traced import TracedCall
from tntcomm._names import Call

ByLeaf = dict[int, jax.Array]
NEED_VALUES = ("min", "max", "prod")


class Forward(NamedTuple):
    call: Call
    traced: TracedCall
    inputs: list[jax.Array]  # these two are empty unless the op needs them
    results: list[jax.Array]
    run: Callable[[Call, Any], Any]

    def allreduce(self, x: Any, op: str = "sum", compression: str | None = None) -> Any:
        return self.run(Call("allreduce", self.call.group, self.call.algorithm, op, compression), x)


def _extreme(forward: Forward, totals: ByLeaf) -> ByLeaf:
    """Ranks that tie for the minimum or maximum share the gradient, as in `jnp.max`."""
    won = {i: (forward.inputs[i] == forward.results[i]).astype(totals[i].dtype) for i in totals}
    winners = forward.allreduce(won)
    return {i: totals[i] * won[i] / winners[i] for i in totals}


def _product(forward: Forward, totals: ByLeaf) -> ByLeaf:
    """Multiplying the other ranks' factors needs no division, so a zero does no harm."""
    traced = forward.traced
    stacked = {i: forward.inputs[i][None] for i in totals}
    factors = forward.run(Call("allgather", forward.call.group), stacked)
    return {i: totals[i] * jnp.delete(factors[i], traced.rank, axis=0).prod(axis=0) for i in totals}


def _own_part(forward: Forward, totals: ByLeaf) -> ByLeaf:
    traced, parts = forward.traced, {}
    for i, total in totals.items():
        axis = max(traced.axes[i], 0)
        length = total.shape[axis] // traced.size
        own = jax.lax.slice_in_dim(total, traced.rank * length, (traced.rank + 1) * length, 1, axis)
        parts[i] = own.reshape(traced.inputs[i].shape)
    return parts


def adjoint(forward: Forward, upstream: list[jax.Array]) -> list[jax.Array | None]:
    call, traced = forward.call, forward.traced
    given = {
        i: upstream[i]
        for i, blank in enumerate(traced.inputs)
        if jnp.issubdtype(blank.dtype, jnp.inexact)
    }
    if not given or call.op in ("and", "or"):
        return [None] * len(upstream)
    totals = forward.allreduce(given, "mean" if call.op == "mean" else "sum", call.compression)
    if call.collective == "allgather":
        totals = _own_part(forward, totals)
    elif call.collective == "broadcast" and traced.rank != call.root:
        totals = {i: jnp.zeros_like(total) for i, total in totals.items()}
    elif call.op in ("min", "max"):
        totals = _extreme(forward, totals)
    elif call.op == "prod":
        totals = _product(forward, totals)
    return [totals.get(i) for i in range(len(upstream))]

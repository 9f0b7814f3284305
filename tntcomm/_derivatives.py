"""The derivative of each collective, for every framework.

The ranks' calls together are one function, from all their inputs to all their results. So a rank's
gradient is that of the sum of all ranks' losses, and computing it is itself a collective.

A call is linear unless its op is "min", "max" or "prod". A linear call is its own derivative, and
`transpose` gives its gradient. Any other has the derivative of a sum whose terms have *slopes*.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from tntcomm._names import Call

ByLeaf = dict[int, Any]  # arrays for some of a value's leaves, by their positions
_SCANS = ("scan", "exclusive_scan")


class Arrays(NamedTuple):
    """A framework's functions, with the names and arguments that NumPy gives them."""

    arange: Callable[..., Any]
    astype: Callable[..., Any]
    concatenate: Callable[..., Any]
    conj: Callable[..., Any]
    prod: Callable[..., Any]
    reshape: Callable[..., Any]
    shape: Callable[..., Any]
    size: Callable[..., Any]
    sum: Callable[..., Any]
    take: Callable[..., Any]
    where: Callable[..., Any]
    zeros: Callable[..., Any]
    zeros_like: Callable[..., Any]
    widen: Callable[[Any], Any]  # to the widest real or complex dtype that it has


class Forward(NamedTuple):
    """The call that is being differentiated."""

    call: Call
    rank: int
    size: int
    xp: Arrays
    run: Callable[..., ByLeaf]  # takes a call, its value and, for an alltoall, the splits
    inputs: Sequence[Any]  # a linear call needs only their shapes and dtypes
    results: Sequence[Any]
    # A compiler needs the shape of every result, so all ranks must then pass equal lengths.
    has_fixed_shapes: bool
    # The axis on which each leaf was gathered. With None, all ranks gathered equally many rows.
    axes: Sequence[int] | None = None
    counts: Any = None  # what an alltoall returned; needed unless the shapes are fixed

    def allreduce(self, x: ByLeaf, op: str = "sum", compression: str | None = None) -> ByLeaf:
        return self.run(Call("allreduce", self.call.group, self.call.algorithm, op, compression), x)

    def allgather(self, x: ByLeaf) -> ByLeaf:
        return self.run(Call("allgather", self.call.group), x)

    def stack(self, x: ByLeaf) -> ByLeaf:
        """Return a row from each rank."""
        return self.allgather({i: leaf[None] for i, leaf in x.items()})

    def reduce_scatter(self, x: ByLeaf) -> ByLeaf:
        """Undo an allgather of equal lengths."""
        shares = self.run(Call("reduce_scatter", self.call.group), x)
        return {i: self.xp.reshape(share, self.inputs[i].shape) for i, share in shares.items()}

    def keep(self, is_kept: Any, x: Any, other: int = 0) -> Any:
        """Keep all of `x`, or some rows. Unlike after a slice, what is left depends on `x`.

        So every rank goes on to differentiate the same calls.
        """
        mask = np.reshape(is_kept, [-1, *[1] * (len(x.shape) - 1)]) if np.ndim(is_kept) else is_kept
        return self.xp.where(mask, x, self.xp.zeros_like(x) + other)

    @property
    def scanned_ranks(self) -> Any:
        """Whether each rank's input counts in this rank's result of a scan."""
        return np.arange(self.size) < self.rank + (self.call.collective == "scan")


def has_derivative(call: Call) -> bool:
    return call.op not in ("and", "or")


def is_linear(call: Call) -> bool:
    return call.op in ("sum", "mean")


def jvp(forward: Forward, tangents: ByLeaf) -> ByLeaf:
    """Return the results' tangents."""
    if is_linear(forward.call):
        return forward.run(forward.call, tangents)
    slopes = _slopes(forward, tangents)
    if forward.call.collective not in _SCANS:
        return forward.run(forward.call._replace(op="sum"), _times(forward, tangents, slopes))
    stacked = forward.stack(tangents)
    scanned = {i: forward.keep(forward.scanned_ranks, rows) for i, rows in stacked.items()}
    return {i: forward.xp.sum(terms, 0) for i, terms in _times(forward, scanned, slopes).items()}


def vjp(forward: Forward, gradients: ByLeaf) -> ByLeaf:
    """Return the inputs' gradients. Complex slopes are conjugated, as in TensorFlow and PyTorch."""
    if is_linear(forward.call):
        return transpose(forward, gradients)
    slopes = {i: forward.xp.conj(slope) for i, slope in _slopes(forward, gradients).items()}
    if forward.call.collective not in _SCANS:
        totals = transpose(forward._replace(call=forward.call._replace(op="sum")), gradients)
        return _times(forward, totals, slopes)
    terms = _times(forward, gradients, slopes)
    return forward.reduce_scatter(
        {i: forward.keep(forward.scanned_ranks, rows) for i, rows in terms.items()}
    )


def transpose(forward: Forward, gradients: ByLeaf) -> ByLeaf:
    """Return the gradients of a linear call's inputs."""
    return _TRANSPOSES[forward.call.collective](forward, gradients)


def _times(forward: Forward, x: ByLeaf, slopes: ByLeaf) -> ByLeaf:
    astype = forward.xp.astype
    return {i: astype(astype(x[i], slopes[i].dtype) * slopes[i], x[i].dtype) for i in x}


def _slopes(forward: Forward, leaves: Iterable[int]) -> ByLeaf:
    """Return the slopes of this rank's terms; for a scan, those of each rank's, in a row each."""
    inputs = {i: forward.inputs[i] for i in leaves}
    return (_of_product if forward.call.op == "prod" else _of_extreme)(forward, inputs)


def _of_extreme(forward: Forward, inputs: ByLeaf) -> ByLeaf:
    """Ranks that tie for the minimum or maximum share its slope."""
    xp, results = forward.xp, {i: forward.results[i] for i in inputs}
    is_scan = forward.call.collective in _SCANS
    if is_scan:
        inputs = forward.stack(inputs)
    elif forward.call.collective == "reduce_scatter":
        results = _join_shares(forward, results)
    won = {i: xp.astype(x == results[i], x.dtype) for i, x in inputs.items()}
    if not is_scan:
        return {i: won[i] / winners for i, winners in forward.allreduce(won).items()}
    won = {i: forward.keep(forward.scanned_ranks, rows) for i, rows in won.items()}
    return {i: forward.keep(forward.scanned_ranks, x / xp.sum(x, 0)) for i, x in won.items()}


def _of_product(forward: Forward, inputs: ByLeaf) -> ByLeaf:
    """A factor's slope is the product of the others, which the whole product may have lost."""
    xp = forward.xp

    def without(rank: int, factors: Any) -> Any:
        return xp.prod(xp.concatenate([factors[:rank], factors[rank + 1 :]], 0), 0)

    slopes = {}
    for i, stacked in forward.stack(inputs).items():
        factors = xp.widen(stacked)  # or a partial product could overflow where the slope does not
        if forward.call.collective not in _SCANS:
            slopes[i] = without(forward.rank, factors)
            continue
        factors = forward.keep(forward.scanned_ranks, factors, other=1)
        rows = [without(rank, factors)[None] for rank in range(forward.size)]
        slopes[i] = forward.keep(forward.scanned_ranks, xp.concatenate(rows, 0))
    return slopes


def _allreduce(forward: Forward, gradients: ByLeaf) -> ByLeaf:
    return forward.allreduce(gradients, forward.call.op, forward.call.compression)


def _broadcast(forward: Forward, gradients: ByLeaf) -> ByLeaf:
    is_root = forward.rank == forward.call.root
    return {i: forward.keep(is_root, total) for i, total in forward.allreduce(gradients).items()}


def _allgather(forward: Forward, gradients: ByLeaf) -> ByLeaf:
    if forward.axes is None:
        return forward.reduce_scatter(gradients)
    xp, totals = forward.xp, forward.allreduce(gradients)
    axes = {i: max(forward.axes[i], 0) for i in totals}
    shapes = {i: xp.shape(forward.inputs[i]) for i in totals}
    lengths = {
        i: xp.size(forward.inputs[i])
        if forward.call.axis is None
        else xp.concatenate([shapes[i], [1]], 0)[axes[i]]  # a scalar gives one row
        for i in totals
    }
    own = {}
    for i, everyones in forward.allgather(lengths).items():
        rows = xp.arange(lengths[i]) + xp.sum(everyones[: forward.rank])
        own[i] = xp.reshape(xp.take(totals[i], rows, axis=axes[i]), shapes[i])
    return own


def _reduce_scatter(forward: Forward, gradients: ByLeaf) -> ByLeaf:
    if forward.call.op == "mean":
        gradients = {i: gradient / forward.size for i, gradient in gradients.items()}
    return _join_shares(forward, gradients)


def _alltoall(forward: Forward, gradients: ByLeaf) -> ByLeaf:
    """Each row's gradient goes back the way that the row came."""
    if forward.has_fixed_shapes:
        return _return_shares(forward, forward.call, gradients, blocks=forward.size)
    return forward.run(forward.call, gradients, forward.counts)


def _scan(forward: Forward, gradients: ByLeaf) -> ByLeaf:
    """The total less a scan would cancel, so each rank adds the later ranks' gradients itself."""
    if forward.call.op == "mean":
        gradients = {i: gradient / (forward.rank + 1) for i, gradient in gradients.items()}
    is_later = np.arange(forward.size) + (forward.call.collective == "scan") > forward.rank
    stacked = forward.stack(gradients)
    return {i: forward.xp.sum(forward.keep(is_later, rows), 0) for i, rows in stacked.items()}


def _sendrecv(forward: Forward, gradients: ByLeaf) -> ByLeaf:
    call = forward.call
    returned = forward.run(call._replace(dest=call.source, source=call.dest), gradients)
    if call.dest is not None:
        return returned
    return {i: forward.keep(False, gradient) for i, gradient in gradients.items()}


def _join_shares(forward: Forward, shares: ByLeaf) -> ByLeaf:
    """Undo a reduce_scatter's cut."""
    if forward.has_fixed_shapes:
        return _return_shares(forward, Call("allgather", forward.call.group), shares, blocks=1)
    return forward.allgather(shares)


def _return_shares(forward: Forward, call: Call, x: ByLeaf, blocks: int) -> ByLeaf:
    """Put the inputs' rows together again. Each leaf has this rank's share of them, `blocks` times.

    The first ranks' shares may be one row longer, so the others' are padded on the way.
    """
    xp, padded, kept = forward.xp, dict(x), {}
    for i, leaf in x.items():
        share, longer = divmod(forward.inputs[i].shape[0], forward.size)
        if longer:
            lengths = share + (np.arange(forward.size) < longer)
            kept[i] = np.flatnonzero(np.arange(share + 1) < lengths[:, None])
        if longer and forward.rank >= longer:
            rest = list(leaf.shape[1:])
            parts = (
                xp.reshape(leaf, [blocks, share, *rest]),
                xp.zeros([blocks, 1, *rest], leaf.dtype),
            )
            padded[i] = xp.reshape(xp.concatenate(parts, 1), [blocks * (share + 1), *rest])
    joined = forward.run(call, padded)
    return joined | {i: xp.take(joined[i], rows, axis=0) for i, rows in kept.items()}


_TRANSPOSES = {
    "allreduce": _allreduce,
    "broadcast": _broadcast,
    "allgather": _allgather,
    "reduce_scatter": _reduce_scatter,
    "alltoall": _alltoall,
    "scan": _scan,
    "exclusive_scan": _scan,
    "sendrecv": _sendrecv,
}

"""Prices allreduce's real schedules with the cost model, and prints the manual's predictions."""

import functools

from tntcomm import _algorithms
from tntcomm._algorithms import cost
from tntcomm._algorithms.cost import Network
from tntcomm._engine.router import PIGGYBACKS_UP_TO
from tntcomm._names import MESSAGE_BYTES

RANKS = (8, 64, 512, 4096, 8192)
RANKS_PER_HOST = 8
SIZES = {"8 B": 8, "1 MiB": 1 << 20, "256 MiB": 256 << 20}
NAMED = ("ring", "tree", "recursive_doubling", "halving_doubling", "ordered")


@functools.cache
def _loads(algorithm: str, ranks: int, per_host: int) -> list[cost.Load]:
    return _algorithms.loads("allreduce", algorithm, range(0, ranks + 1, per_host))


def _between(hosts: int, size: int, network: Network, algorithm: str | None = None) -> float:
    if hosts == 1:
        return 0
    choices = _algorithms.choose("allreduce", range(hosts + 1))
    algorithm = algorithm or next(name for limit, name in choices if size <= limit)
    return cost.seconds(_loads(algorithm, hosts, 1), size, network)


def predict(algorithm: str, ranks: int, per_host: int, size: int, network: Network) -> float:
    """Return the seconds for a whole call, with its agreement."""
    hosts, piggybacks = ranks // per_host, algorithm == "auto" and size <= PIGGYBACKS_UP_TO
    agreement = (
        _between(hosts, size * piggybacks, network, "recursive_doubling") + 2 * network.message
    )
    if piggybacks:
        return agreement
    if algorithm not in ("auto", "hierarchical"):
        return agreement + cost.seconds(_loads(algorithm, ranks, per_host), size, network)
    # Within a host, a rank passes over each byte about three times. All but a window is hidden.
    within = 3 * size * network.reduction
    exposed = within * min(per_host * MESSAGE_BYTES / size, 1)
    return agreement + max(within, exposed + _between(hosts, size, network))


def main() -> None:
    print("| ms | ranks |", " | ".join(("auto", *NAMED)), "|")
    print("|---" * (3 + len(NAMED)) + "|")
    for label, size in SIZES.items():
        for ranks in RANKS:
            per_host = min(RANKS_PER_HOST, ranks // 2)
            times = [predict(name, ranks, per_host, size, Network()) for name in ("auto", *NAMED)]
            cells = [f"{1e3 * t:,.0f}" if t >= 0.01 else f"{1e3 * t:.2g}" for t in times]
            print(f"| {label * (ranks == RANKS[0])} | {ranks:,} |", " | ".join(cells), "|")


if __name__ == "__main__":
    main()

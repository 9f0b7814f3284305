"""Stands in for `tarantella.optimizers`."""

from typing import Any

from tntcomm.keras import DistributedOptimizer

__all__ = ["Optimizer"]


def Optimizer(optimizer: Any) -> Any:
    """Make a Keras 3 optimizer apply the ranks' average gradient, and return it."""
    return DistributedOptimizer(optimizer)

"""Stands in for `ml_comm`, of the Cray PE ML plugin. It is modelled on programs that call it."""

from tntcomm import barrier, get_rank
from tntcomm import get_size as get_nranks
from tntcomm.compat.ml_comm._calls import (
    average,
    broadcast,
    check_buffers_match,
    config_team,
    finalize,
    gradients,
    init,
    init_mpi,
)

__all__ = [
    "average",
    "barrier",
    "broadcast",
    "check_buffers_match",
    "config_team",
    "finalize",
    "get_nranks",
    "get_rank",
    "gradients",
    "init",
    "init_mpi",
]

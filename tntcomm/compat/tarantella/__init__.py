"""Stands in for Tarantella 0.8. Every name of `tntcomm` is here too."""

import importlib as _importlib
from typing import Any as _Any

import tntcomm as _tnt
from tntcomm._bootstrap.launch_env import launched_size as _launched_size
from tntcomm.compat import _support
from tntcomm.compat.tarantella._flat import Allgatherv, Allreduce, Broadcast
from tntcomm.compat.tarantella._plans import (
    Barrier,
    TensorAllgatherer,
    TensorAllreducer,
    TensorBroadcaster,
)
from tntcomm.compat.tarantella._ranks import (
    Group,
    get_group_master_rank,
    get_master_rank,
    is_group_master_rank,
)

__all__ = [
    "Allgatherv",
    "Allreduce",
    "Barrier",
    "Broadcast",
    "Group",
    "TensorAllgatherer",
    "TensorAllreducer",
    "TensorBroadcaster",
    "get_group_master_rank",
    "get_master_rank",
    "is_group_master_rank",
]
__all__ += [name for name in _tnt.__all__ if name not in __all__]

_ALTERNATIVES = {
    "global_context": "use get_rank, get_size and Group",
    "global_tnt_config": "set the variables whose names begin with TNTCOMM_",
    "tnt_initializer": "use init",
    "logger": 'use logging.getLogger("tntcomm")',
    "collectives": "its classes, such as TensorAllreducer, are in this module itself",
    "distributed_optimizers": "use Optimizer",
    "utilities": "they serve only Tarantella itself",
    "PipelineCommunicator": "cut the model with keras.layers.SplitLayer, or use send and recv",
    "SynchCommunicator": "use optimizers.Optimizer, or allreduce",
    "strategy": "cut the model with keras.layers.SplitLayer, and let Model partition it",
}

# Its programs count on the import to give each rank a GPU, before TensorFlow takes them all.
if _launched_size() > 1:
    _tnt.init()


def __getattr__(name: str) -> _Any:
    if name in ("data", "keras", "models", "optimizers"):
        return _importlib.import_module(f"{__name__}.{name}")
    if name in ("Model", "Sequential"):
        return getattr(__getattr__("models"), name)
    if name == "Optimizer":
        return __getattr__("optimizers").Optimizer
    if name == "callbacks":
        return _tnt.keras.callbacks
    if name in (*_tnt.__all__, "ParallelStrategy", "testing", "tf", "__version__"):
        return getattr(_tnt, name)
    raise _support.missing(__name__, name, _ALTERNATIVES)

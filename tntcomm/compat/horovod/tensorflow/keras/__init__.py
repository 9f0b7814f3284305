"""Stands in for `horovod.tensorflow.keras`, on Keras 3."""

from typing import NoReturn as _NoReturn

import tntcomm.keras as _keras  # noqa: F401  # it explains a missing or unsuitable Keras
from tntcomm.compat import _support
from tntcomm.compat.horovod import _basics
from tntcomm.compat.horovod._basics import *  # noqa: F403
from tntcomm.compat.horovod.tensorflow import (
    Adasum,
    Average,
    Compression,
    ProcessSet,
    Sum,
    _lacking,
    add_process_set,
    global_process_set,
    remove_process_set,
)
from tntcomm.compat.horovod.tensorflow.keras import callbacks
from tntcomm.compat.horovod.tensorflow.keras._optimizer import (
    DistributedOptimizer,
    PartialDistributedOptimizer,
    load_model,
)
from tntcomm.compat.horovod.tensorflow.keras._values import (
    allgather,
    allreduce,
    broadcast,
    reducescatter,
)

__all__ = [
    "Adasum",
    "Average",
    "Compression",
    "DistributedOptimizer",
    "PartialDistributedOptimizer",
    "ProcessSet",
    "Sum",
    "add_process_set",
    "allgather",
    "allreduce",
    "broadcast",
    "callbacks",
    "global_process_set",
    "load_model",
    "reducescatter",
    "remove_process_set",
]
__all__ += _basics.__all__


def __getattr__(name: str) -> _NoReturn:
    raise _support.missing(__name__, name, _lacking.ALTERNATIVES)

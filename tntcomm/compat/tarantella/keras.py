"""Stands in for `tarantella.keras`. Every name of `tntcomm.keras` is here too."""

from typing import NoReturn as _NoReturn

import tntcomm.keras as _keras
from tntcomm.compat import _support
from tntcomm.compat.tarantella import models
from tntcomm.keras import *  # noqa: F403

# Tarantella has a module for each of `Model` and `Sequential`.
model = sequential = models

__all__ = ["model", "models", "sequential"]
__all__ += _keras.__all__

_ALTERNATIVES = dict.fromkeys(
    ("losses", "metrics", "utilities"), "Model cuts a model at its SplitLayers without them"
)


def __getattr__(name: str) -> _NoReturn:
    raise _support.missing(__name__, name, _ALTERNATIVES)

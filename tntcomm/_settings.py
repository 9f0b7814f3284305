"""Settings from the environment, checked when the job starts."""

import math
import os
from typing import NamedTuple

from tntcomm._names import ALGORITHMS, one_of


class Settings(NamedTuple):
    timeout: float
    algorithm: str
    fusion_bytes: int


def _seconds(variable: str, default: float) -> float:
    text = os.environ.get(variable, "").strip()
    try:
        seconds = float(text or default)
    except ValueError:
        seconds = math.nan
    if not seconds >= 0:
        raise ValueError(f"{variable} must be a number of seconds, or 0 for none, not {text!r}")
    return seconds


def _algorithm(variable: str) -> str:
    name = os.environ.get(variable, "").strip() or "auto"
    if name not in ALGORITHMS:
        raise ValueError(f"{variable} must be {one_of(ALGORITHMS)}, not {name!r}")
    return name


def _bytes(variable: str, default: int) -> int:
    text = os.environ.get(variable, "").strip()
    if text and not text.isdecimal():
        raise ValueError(f"{variable} must be a whole number of bytes, not {text!r}")
    return int(text or default)


def tensorflow_uses_nccl() -> bool:
    text = os.environ.get("TNTCOMM_TF_NCCL", "").strip()
    if text not in ("", "0", "1"):
        raise ValueError(f"TNTCOMM_TF_NCCL must be 0 or 1, not {text!r}")
    return text == "1"


def read_settings() -> Settings:
    tensorflow_uses_nccl()
    return Settings(
        _seconds("TNTCOMM_TIMEOUT", 1800),
        _algorithm("TNTCOMM_ALGORITHM"),
        _bytes("TNTCOMM_FUSION_BYTES", 16 << 20),
    )

"""Settings from the environment, checked when the job starts."""

import logging
import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from tntcomm._names import ALGORITHMS, one_of

_PREFIX = "TNTCOMM_"
_LOG_LEVELS = ("debug", "info", "warning", "error")


class Settings(NamedTuple):
    """Each is read from the variable of its name, as `timeout` is from TNTCOMM_TIMEOUT."""

    timeout: float
    stall_warning: float
    algorithm: str
    fusion_bytes: int
    trace: Path | None
    log_level: str
    tf_nccl: bool
    single_copy: bool
    exit_grace: float

    def to_agree_on(self) -> dict[str, str]:
        return {
            "TNTCOMM_ALGORITHM": self.algorithm,
            "TNTCOMM_FUSION_BYTES": str(self.fusion_bytes),
            "TNTCOMM_SINGLE_COPY": str(int(self.single_copy)),
            "TNTCOMM_TRACE": "set" if self.trace else "unset",
        }


def _text(variable: str) -> str:
    return os.environ.get(variable, "").strip()


def _seconds(variable: str, default: float) -> float:
    text = _text(variable)
    try:
        seconds = float(text or default)
    except ValueError:
        seconds = math.nan
    if not seconds >= 0:
        raise ValueError(f"{variable} must be a number of seconds, or 0 for none, not {text!r}")
    return seconds


def _choice(variable: str, choices: Sequence[str], default: str) -> str:
    text = _text(variable)
    if text and text.lower() not in choices:
        raise ValueError(f"{variable} must be {one_of(choices)}, not {text!r}")
    return text.lower() or default


def _bytes(variable: str, default: int) -> int:
    text = _text(variable)
    if text and not text.isdecimal():
        raise ValueError(f"{variable} must be a whole number of bytes, not {text!r}")
    return int(text or default)


def writable_file(name: str, text: str) -> Path:
    path = Path(text).expanduser().absolute()
    if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
        raise ValueError(f"{name} must name a file that can be written, not {text!r}")
    return path


def _file(variable: str) -> Path | None:
    return writable_file(variable, text) if (text := _text(variable)) else None


def tensorflow_uses_nccl() -> bool:
    return _choice("TNTCOMM_TF_NCCL", ("0", "1"), "0") == "1"


def read_settings() -> Settings:
    return Settings(
        _seconds("TNTCOMM_TIMEOUT", 1800),
        _seconds("TNTCOMM_STALL_WARNING", 60),
        _choice("TNTCOMM_ALGORITHM", ALGORITHMS, "auto"),
        _bytes("TNTCOMM_FUSION_BYTES", 16 << 20),
        _file("TNTCOMM_TRACE"),
        _choice("TNTCOMM_LOG_LEVEL", _LOG_LEVELS, ""),
        tensorflow_uses_nccl(),
        _choice("TNTCOMM_SINGLE_COPY", ("0", "1"), "1") == "1",
        _seconds("TNTCOMM_EXIT_GRACE", 600),
    )


def variables_in_environment() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if name.startswith(_PREFIX)}


def unknown_variables() -> list[str]:
    """Return a complaint for each. They are no errors, as a later release may know them."""
    import difflib

    known = [field.upper() for field in Settings._fields]
    complaints = []
    for name in sorted(variables_in_environment()):
        suffix = name.removeprefix(_PREFIX)
        if suffix not in known:
            likely = difflib.get_close_matches(suffix.upper(), known, 1) or known
            hint = one_of([_PREFIX + each for each in likely])
            complaints.append(f"{name} is not a setting, and is ignored; did you mean {hint}?")
    return complaints


def apply_log_level(level: str) -> None:
    """Without one, the program's own configuration of `logging` stands."""
    log = logging.getLogger("tntcomm")
    if level:
        log.setLevel(level.upper())
        if not log.hasHandlers():  # Python's last resort shows nothing below a warning
            log.addHandler(logging.StreamHandler())

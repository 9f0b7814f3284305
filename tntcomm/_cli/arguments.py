"""Kinds of command-line argument."""

import argparse
import re

_UNITS = {"": 1, "K": 1 << 10, "M": 1 << 20, "G": 1 << 30}


def rank_count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected 1 or more ranks, not {text!r}")
    return int(text)


def byte_count(text: str) -> int:
    match = re.fullmatch(r"([1-9]\d*) ?(?:([KMG])I?)?B?", text.strip().upper())
    if not match:
        raise argparse.ArgumentTypeError(f"expected a size such as 8, 4K or 64MiB, not {text!r}")
    return int(match[1]) * _UNITS[match[2] or ""]


def format_bytes(count: int) -> str:
    unit = max((unit for unit, size in _UNITS.items() if count % size == 0), key=_UNITS.__getitem__)
    return f"{count // _UNITS[unit]} {unit}iB" if unit and count else f"{count} B"

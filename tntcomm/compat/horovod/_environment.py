"""Maps Horovod's variables onto tntcomm's."""

import contextlib
import os
from collections.abc import Iterator

_NAMESAKES = {
    "HOROVOD_FUSION_THRESHOLD": "TNTCOMM_FUSION_BYTES",
    "HOROVOD_HIERARCHICAL_ALLREDUCE": "TNTCOMM_ALGORITHM",
    "HOROVOD_TIMELINE": "TNTCOMM_TRACE",
}


def _translated(variable: str) -> str:
    """Return "" where our default does the same."""
    text = os.environ.get(variable, "").strip()
    if variable == "HOROVOD_HIERARCHICAL_ALLREDUCE" and text:
        if not text.isdecimal():
            raise ValueError(f"{variable} must be 0 or 1, not {text!r}")
        return "hierarchical" if int(text) else ""
    return "" if (variable, text) == ("HOROVOD_TIMELINE", "DYNAMIC") else text


@contextlib.contextmanager
def mapped() -> Iterator[None]:
    """While the job starts, each of Horovod's stands in for its namesake, unless that is set."""
    taken = {
        theirs: text
        for theirs, ours in _NAMESAKES.items()
        if not os.environ.get(ours) and (text := _translated(theirs))
    }
    os.environ.update({_NAMESAKES[theirs]: text for theirs, text in taken.items()})
    try:
        yield
    except Exception as error:
        for theirs in taken:
            if _NAMESAKES[theirs] in str(error):
                error.add_note(f"{_NAMESAKES[theirs]} was taken from {theirs}.")
        raise
    finally:
        for theirs in taken:
            del os.environ[_NAMESAKES[theirs]]

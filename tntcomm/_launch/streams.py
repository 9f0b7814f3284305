"""The standard streams of a job that `tntcomm run` starts on this host."""

import contextlib
import errno
import functools
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import IO

from tntcomm._launch.processes import CHUNK_BYTES

_BACKGROUND_NAP_SECONDS = 0.2


def tag_lines(rank: int, pipe: IO[bytes], is_stderr: bool) -> Iterator[Callable[[], None]]:
    def show(line: bytes) -> None:
        stream = (sys.stderr if is_stderr else sys.stdout).buffer
        stream.write(b"[%d] %b\n" % (rank, line.removesuffix(b"\n")))
        stream.flush()

    return (functools.partial(show, line) for line in pipe)


def _copy_input(writing: int) -> None:
    # A job in the background then gets EIO from its terminal, and is not stopped.
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTTIN])
    with contextlib.suppress(OSError), open(writing, "wb") as pipe:
        while True:
            try:
                chunk = os.read(0, CHUNK_BYTES)
            except OSError as error:
                if error.errno not in (errno.EIO, errno.EAGAIN):
                    return
                time.sleep(_BACKGROUND_NAP_SECONDS)
                continue
            if not chunk:
                return
            pipe.write(chunk)
            pipe.flush()


def share_input() -> str:
    """Return the path of a pipe that gives this process's standard input, of whatever kind."""
    reading, writing = os.pipe()
    if sys.stdin is None:  # it is closed, so the pipe may have taken its descriptor
        os.close(writing)
    else:
        threading.Thread(target=_copy_input, args=[writing], daemon=True).start()
    return f"/proc/{os.getpid()}/fd/{reading}"

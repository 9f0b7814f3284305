"""One rank of a job from `spawner.py`. Its arguments are the job's folder, and its parent's number.

Where an MPI launcher has started it, the second is missing.
"""

import faulthandler
import io
import linecache
import os
import pickle
import signal
import sys
import time
import traceback
from pathlib import Path

import cloudpickle

from tntcomm._bootstrap.abort import kill_self
from tntcomm._bootstrap.launch_env import launched_rank
from tntcomm._bootstrap.stores import Folder
from tntcomm._launch.processes import STACK_SIGNAL
from tntcomm._launch.starter import die_with_parent, reset_signals


def _prepare(folder: Path, rank: int) -> None:
    for stream in (sys.stdout, sys.stderr):
        assert isinstance(stream, io.TextIOWrapper)
        stream.reconfigure(line_buffering=True, write_through=False)  # so no two ranks' lines mix
    stack = os.open(folder / f"stack-{rank}", os.O_WRONLY | os.O_CREAT)
    reset_signals()
    faulthandler.enable(stack)
    faulthandler.register(STACK_SIGNAL, stack)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [STACK_SIGNAL])
    (folder / f"pid-{os.getpid()}").touch()


def main(folder: Path) -> None:
    # The function may start the job in its own way, so the rank comes from the launcher.
    rank, store, process = launched_rank(), Folder(folder), os.getpid()
    _prepare(folder, rank)
    try:
        with (folder / "call").open("rb") as file:
            sys.path[:], sys.argv[:], cells = pickle.load(file)
            linecache.cache.update(cells)
            function, args = pickle.load(file)
        store.put(f"result.{rank}", cloudpickle.dumps(function(*args)))
    except BaseException as error:
        if os.getpid() != process:  # a forked child's exit is no failure of the rank
            raise
        trace = error.__traceback__ and (error.__traceback__.tb_next or error.__traceback__)
        report = f"rank {rank} raised:\n{''.join(traceback.format_exception(None, error, trace))}"
        store.put(f"failure.{rank}", f"{time.monotonic_ns():020} {report}".encode(errors="replace"))
        kill_self()  # which makes the launcher end the other ranks, wherever they wait


if __name__ == "__main__":
    # Open MPI's launcher leaves its ranks behind if it is told more than once to end.
    die_with_parent(int(sys.argv[2]) if sys.argv[2:] else os.getppid())
    main(Path(sys.argv[1]))

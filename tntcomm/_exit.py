"""Has a rank leave the job when Python exits or MPI ends, or else end the job as a failure."""

import atexit
import functools
import logging
import os
from collections.abc import Callable
from typing import Any

from tntcomm import _abort

Action = Callable[[], None]


def _report(error: BaseException) -> None:
    logging.getLogger("tntcomm").error("tntcomm: %s", str(error) or type(error).__name__)


@functools.cache
def hook(mpi: Any, leave: Action, before_abort: Action) -> None:
    process, has_peers = os.getpid(), mpi is not None and mpi.COMM_WORLD.size > 1

    def at_exit() -> None:
        if os.getpid() != process:
            return
        if has_peers and (uncaught := _abort.uncaught_error()):
            _abort.abort_at_exit(uncaught)
            before_abort()
            return
        try:
            leave()
        except BaseException as error:
            _report(error)
            _abort.abort_at_exit(error)

    def at_mpi_finalize(*_: object) -> None:
        try:
            leave()
        except BaseException as error:
            _report(error)
            mpi.COMM_WORLD.Abort(1)

    atexit.register(at_exit)
    if mpi is not None:
        # MPI_Finalize, should the user call it, first deletes the attributes of COMM_SELF.
        mpi.COMM_SELF.Set_attr(mpi.Comm.Create_keyval(delete_fn=at_mpi_finalize), None)

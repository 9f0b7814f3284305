"""One rank of a `tntcomm.testing.run` job. It reports through files in the folder it is given."""

import faulthandler
import os
import pickle
import resource
import signal
import sys
import time
import traceback
from pathlib import Path

import cloudpickle

from tntcomm._bootstrap.launch_env import launched_rank


def _publish(path: Path, data: bytes) -> None:
    """The job may be killed at any moment, and half a file would mislead."""
    draft = path.with_name(f"draft-{path.name}")
    draft.write_bytes(data)
    draft.rename(path)


def main(folder: Path) -> None:
    # The function may start the job in its own way, so the rank comes from the launcher.
    rank = launched_rank()
    stack = os.open(folder / f"stack-{rank}", os.O_WRONLY | os.O_CREAT)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    signal.signal(signal.SIGQUIT, signal.SIG_DFL)
    faulthandler.enable(stack)
    faulthandler.register(signal.SIGQUIT, stack, chain=True)
    (folder / f"pid-{os.getpid()}").touch()
    try:
        sys.path[:], function = pickle.loads((folder / "call").read_bytes())
        _publish(folder / f"result-{rank}", cloudpickle.dumps(pickle.loads(function)()))
    except BaseException:
        report = f"rank {rank} raised:\n{traceback.format_exc()}"
        _publish(
            folder / f"failure-{time.monotonic_ns():020}-{rank}", report.encode(errors="replace")
        )
        # Dying makes the launcher end the other ranks, wherever they wait.
        os.kill(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    main(Path(sys.argv[1]))

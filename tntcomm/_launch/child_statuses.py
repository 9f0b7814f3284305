"""Keeps the exit statuses of child processes, in a program that would lose them.

Linux drops them while SIGCHLD is ignored, and a program's own handler may take them. `subprocess`
then reports 0. The `signal` module serves only the main thread, so this one calls `sigaction`.
"""

import contextlib
import ctypes
import os
import signal
import threading
from collections.abc import Iterator

_SA_NOCLDWAIT = 2
_sigaction = ctypes.CDLL(None).sigaction


class _Action(ctypes.Structure):
    _fields_ = (
        ("handler", ctypes.c_size_t),
        ("mask", ctypes.c_ubyte * 128),
        ("flags", ctypes.c_int),
        ("restorer", ctypes.c_void_p),
    )

    def drops_statuses(self) -> bool:
        return bool(self.handler == signal.SIG_IGN or self.flags & _SA_NOCLDWAIT)


_lock = threading.RLock()
_keepers = 0
_suspended: _Action | None = None


def _current() -> _Action:
    action = _Action()
    _sigaction(signal.SIGCHLD, None, ctypes.byref(action))
    return action


def _resume(action: _Action) -> None:
    """Also catch up on the program's other children, which may have ended meanwhile."""
    if _current().handler != signal.SIG_DFL:  # the program has chosen anew
        return
    _sigaction(signal.SIGCHLD, ctypes.byref(action), None)
    with contextlib.suppress(ChildProcessError):
        while action.drops_statuses() and os.waitpid(-1, os.WNOHANG)[0]:
            pass
    os.kill(os.getpid(), signal.SIGCHLD)


@contextlib.contextmanager
def kept() -> Iterator[None]:
    """SIGCHLD has its default action until the last of these blocks has ended, in any thread."""
    global _keepers, _suspended
    # Only the main thread may put off a handler, as that thread could be waiting for it.
    is_main = threading.current_thread() is threading.main_thread()
    with _lock:
        _keepers += 1
        action = _current()
        is_handled = action.handler != signal.SIG_DFL and callable(signal.getsignal(signal.SIGCHLD))
        if action.drops_statuses() or (is_handled and is_main):
            _suspended = action
            _sigaction(signal.SIGCHLD, ctypes.byref(_Action()), None)
    try:
        yield
    finally:
        with _lock:
            _keepers -= 1
            if _suspended and not _keepers:
                action, _suspended = _suspended, None
                _resume(action)

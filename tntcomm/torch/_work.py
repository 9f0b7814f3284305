"""The handles of calls, and the thread that completes their futures.

Completing a future runs its callbacks, such as DDP's hooks, which may start collectives. Those must
come in the same order on every rank. So while a future is open, the group's later collectives are
started by the same thread, after that future's callbacks.
"""

import datetime
import queue
import threading
import time
from collections.abc import Callable
from typing import Any

import torch

from tntcomm._calls.request import Request
from tntcomm._errors import CommTimeoutError
from tntcomm.torch import _torch_private
from tntcomm.torch._calls import Call

_POLL_SECONDS = 0.0002
_EXIT_SECONDS = 1


class FutureThread:
    """Runs tasks in the order they are given. It starts with the first."""

    def __init__(self) -> None:
        self._tasks: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._thread: threading.Thread | None = None
        self._lock = threading.Lock()
        self._unfinished = 0

    def is_current(self) -> bool:
        return threading.current_thread() is self._thread

    def has_earlier_tasks(self) -> bool:
        """Whether a collective that this thread starts must wait for its turn."""
        return self._unfinished > 0 and not self.is_current()

    def submit(self, task: Callable[[], None]) -> None:
        with self._lock:
            self._unfinished += 1
            self._tasks.put(task)
            if self._thread is None:
                self._thread = threading.Thread(target=self._serve, name="tntcomm", daemon=True)
                self._thread.start()

    def _serve(self) -> None:
        while task := self._tasks.get():
            task()
            del task  # or its tensors would stay until the next
            with self._lock:
                self._unfinished -= 1

    def stop(self, seconds: float | None = _EXIT_SECONDS) -> None:
        """PyTorch aborts the process if Python ends while this thread is inside it."""
        self._tasks.put(None)
        if self._thread and not self.is_current():
            self._thread.join(seconds)


def _unwrap(future: Any) -> Any:
    return future.wait()


class Work(_torch_private.Work):  # type: ignore[misc]
    """A call that has ended. PyTorch names the methods."""

    default_timeout: datetime.timedelta | None = None

    def __init__(self, result: list[Any]) -> None:
        super().__init__()
        self._result = result

    def wait(self, timeout: datetime.timedelta | None = None) -> bool:
        return True

    def is_completed(self) -> bool:
        return True

    def exception(self) -> BaseException | None:
        return None

    def is_success(self) -> bool:
        return self.is_completed() and self.exception() is None

    def result(self) -> list[Any]:
        self.wait()
        return self._result

    def get_future(self) -> Any:
        future = torch.futures.Future()
        future.set_result(self._result)
        return future


class StartedWork(Work):
    """A call that runs in the background. A message has no `thread`, as it has no turn."""

    def __init__(
        self, call: Call, start: Callable[[], Request], thread: FutureThread | None = None
    ) -> None:
        super().__init__(call.result)
        self._call: Call | None = call
        self._thread, self._lock = thread, threading.Lock()
        self._request: Any = None
        self._error: BaseException | None = None
        self._future: Any = None
        self._started: threading.Event | None = None
        if thread and thread.has_earlier_tasks():
            self._started = threading.Event()
            thread.submit(lambda: self._start_in_turn(start))
        else:
            self._request = start()
        if thread and call.steps:  # its tensors must be filled before a later call ends
            thread.submit(self._conclude)

    def _start_in_turn(self, start: Callable[[], Request]) -> None:
        assert self._started
        try:
            self._request = start()
        except Exception as error:
            self._error = error
        self._started.set()

    def _conclude(self) -> None:
        if self._started:
            self._started.wait()
        try:
            if self._error is None:
                outcome = self._request.wait()
                with self._lock:
                    call, self._call = self._call, None
                    if call:
                        call.finish(outcome)
        except Exception as error:
            self._error = error

    def is_completed(self) -> bool:
        if self._error is None and not (self._request and self._request.done()):
            return False
        self._conclude()  # the caller may read the tensors now
        return True

    def wait(self, timeout: datetime.timedelta | None = None) -> bool:
        if (timeout := timeout or self.default_timeout) and timeout.total_seconds() > 0:
            deadline = time.monotonic() + timeout.total_seconds()
            while not self.is_completed():
                if time.monotonic() > deadline:
                    raise CommTimeoutError(
                        f"the call did not end within {timeout.total_seconds():g} s; it is still "
                        "under way, and may be waited for again"
                    )
                time.sleep(_POLL_SECONDS)
        self._conclude()
        if self._error:
            raise self._error
        return True

    def exception(self) -> BaseException | None:
        return self._error if self.is_completed() else None

    def _source_rank(self) -> int:
        self.wait()
        return int(self._request._source)

    source_rank = _source_rank

    def _complete(self, future: Any) -> None:
        self._conclude()
        if self._error:
            future.set_exception(self._error)
        else:
            future.set_result(self._result)

    def get_future(self) -> Any:
        if self._future is None:
            inner = torch.futures.Future()
            # Only an error that a callback raises reaches PyTorch's C++ code as an error.
            self._future = inner.then(_unwrap)
            if self._thread is None:
                threading.Thread(target=self._complete, args=[inner], daemon=True).start()
            elif self._thread.is_current() or self.is_completed():  # a callback may wait for it
                self._complete(inner)
            else:
                self._thread.submit(lambda: self._complete(inner))
        return self._future

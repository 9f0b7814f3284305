"""The handles of calls, and the thread that completes their futures.

Completing a future runs its callbacks, such as DDP's hooks, which may start collectives. Those must
come in the same order on every rank. So while a future is open, the group's later collectives are
started by the same thread, after that future's callbacks.
"""

import datetime
import queue
import sys
import threading
import time
from collections.abc import Callable
from typing import Any, Self

import torch

from tntcomm._errors import CommTimeoutError
from tntcomm.torch import _torch_private, _workarounds
from tntcomm.torch._calls import Call

_POLL_SECONDS = 0.0002
_EXIT_SECONDS = 1


class Order:
    """Keeps a group's calls in order. Its thread starts with the first task."""

    def __init__(self) -> None:
        self._tasks: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._thread: threading.Thread | None = None
        self._lock = threading.Lock()
        self.unfinished = 0  # tasks

    def is_current(self) -> bool:
        return threading.current_thread() is self._thread

    def must_wait(self) -> bool:
        """Whether a collective that this thread starts must wait for its turn."""
        return self.unfinished > 0 and not self.is_current()

    def submit(self, task: Callable[[], None]) -> None:
        with self._lock:
            self.unfinished += 1
            self._tasks.put(task)
            if self._thread is None:
                self._thread = threading.Thread(target=self._serve, name="tntcomm", daemon=True)
                self._thread.start()

    def _serve(self) -> None:
        while task := self._tasks.get():
            task()
            del task  # or its tensors would stay until the next
            with self._lock:
                self.unfinished -= 1

    def stop(self, seconds: float | None = _EXIT_SECONDS) -> None:
        """PyTorch aborts the process if Python ends while this thread is inside it."""
        self._tasks.put(None)
        if self._thread and not self.is_current():
            self._thread.join(seconds)


def _unwrap(future: Any) -> Any:
    return future.wait()


class Work(_torch_private.Work):  # type: ignore[misc]
    """A call that runs in the background. A message has no `order`, as it has no turn."""

    _future: Any = None
    _started: "threading.Event | None" = None

    def __init__(self, call: Call, order: Order | None = None) -> None:
        _torch_private.Work.__init__(self)
        self._call, self._order = call, order

    def start_in_turn(self, start: Callable[[], None]) -> Self:
        assert self._order
        started = self._started = threading.Event()

        def task() -> None:
            try:
                start()
            except Exception as error:
                self._call.error = error
            started.set()

        task() if self._order.is_current() else self._order.submit(task)
        return self

    def _conclude(self) -> Exception | None:
        if self._started:
            if not self._started.is_set() and self._order and self._order.is_current():
                raise RuntimeError(
                    "a future's callback cannot wait for a later call of the program, as that call "
                    "starts only after the callback; make the call inside the callback"
                )
            self._started.wait()
        return self._call.conclude()

    def is_completed(self) -> bool:
        if self._started and not self._started.is_set():
            return False
        if self._call.error is None and not self._call.request.done():
            return False
        self._conclude()  # the caller may read the tensors now
        return True

    def wait(self, timeout: datetime.timedelta | None = None) -> bool:
        if timeout and timeout.days >= 0:
            deadline = time.monotonic() + timeout.total_seconds()
            while not self.is_completed():
                if time.monotonic() > deadline:
                    raise CommTimeoutError(
                        f"the call did not end within {timeout.total_seconds():g} s; it is still "
                        "under way, and may be waited for again"
                    )
                time.sleep(_POLL_SECONDS)
        if (error := self._conclude()) is not None:
            raise error
        return True

    def exception(self) -> Exception | None:
        return self._call.error if self.is_completed() else None

    def is_success(self) -> bool:
        return self.is_completed() and self._call.error is None

    def result(self) -> list[Any]:
        self.wait()
        return list(self._call.result)

    def source_rank(self) -> int:
        self.wait()
        return int(self._call.request._source)

    _source_rank = source_rank

    def _complete(self, future: Any) -> None:
        if (error := self._conclude()) is not None:
            future.set_exception(error)
        else:
            future.set_result(list(self._call.result))

    def get_future(self) -> Any:
        if answer := _workarounds.tell_holder(self):
            return answer
        if _workarounds.may_be_builtin_hook(self._call.result, sys._getframe().f_back):
            return _workarounds.typed_future(self.result())
        if self._future is None:
            inner = torch.futures.Future()
            # Only an error that a callback raises reaches PyTorch's C++ code as an error.
            self._future = inner.then(_unwrap)
            if self._order is None:
                threading.Thread(target=self._complete, args=[inner], daemon=True).start()
            elif self._order.is_current() or self.is_completed():  # a callback may wait for it
                self._complete(inner)
            else:
                self._order.submit(lambda: self._complete(inner))
        return self._future

"""tntcomm's plans, which here also remember their last request."""

from collections.abc import Callable
from typing import Any

import tntcomm as tnt


class Waiting:
    _request: tnt.Request | None = None

    def _start(self, start: Callable[..., tnt.Request], *arguments: Any) -> tnt.Request:
        self._request = None  # so that a refused start leaves no earlier result behind
        self._request = request = start(*arguments)
        return request

    def wait_for_completion(self, inputs: Any = None) -> Any:
        """Return the result of the last `start`. `inputs` is not needed."""
        if self._request is None:
            raise ValueError("nothing was started; call start() before wait_for_completion()")
        return self._request.wait()


class TensorAllreducer(tnt.TensorAllreducer, Waiting):
    """A `tntcomm.TensorAllreducer` with `wait_for_completion`."""

    def start(self, x: Any, out: Any = None) -> tnt.Request:
        """Start the collective in the background."""
        return self._start(super().start, x, out)


class TensorBroadcaster(tnt.TensorBroadcaster, Waiting):
    """A `tntcomm.TensorBroadcaster` with `wait_for_completion`."""

    def start(self, x: Any = None, out: Any = None) -> tnt.Request:
        """Start the collective in the background. Only the root need pass `x`."""
        return self._start(super().start, x, out)


class TensorAllgatherer(tnt.TensorAllgatherer, Waiting):
    """A `tntcomm.TensorAllgatherer` with `wait_for_completion`."""

    def start(self, x: Any, out: Any = None) -> tnt.Request:
        """Start the collective in the background."""
        return self._start(super().start, x, out)


class Barrier(tnt.Barrier):
    """A `tntcomm.Barrier` with `synchronize`."""

    def synchronize(self) -> None:
        """Return once every rank has reached the barrier."""
        self.execute()

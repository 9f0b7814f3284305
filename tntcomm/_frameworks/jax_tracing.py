"""When JAX traces a call, which is then handed to `tntcomm.jax`."""

import functools
import importlib
import sys
from typing import Any

from tntcomm._arrays.kinds import Kind
from tntcomm._names import CORE, Call, public_name


def is_tracer(value: Any) -> bool:
    return isinstance(value, sys.modules["jax"].core.Tracer)


@functools.cache
def _trace_states() -> tuple[Any, Any]:
    """Return the function that gives this thread's state, and the state outside of any trace."""
    get_state = importlib.import_module("jax.extend.core").get_opaque_trace_state
    with sys.modules["jax"].core.eval_context():
        return get_state, get_state()


def is_tracing() -> bool:
    get_state, outside = _trace_states()
    return bool(get_state() != outside)


class JaxTracing(Kind):
    packages, traced_scope = ("jax",), "JAX's jit, grad and other transforms"
    is_tracing = staticmethod(is_tracing)
    ops: str

    def can_trace(self, collective: str, is_symbolic: bool) -> bool:
        if is_symbolic and collective not in CORE:
            raise TypeError(
                f"{public_name(collective)} cannot be used inside {self.traced_scope}; allreduce, "
                "allgather, broadcast and barrier can"
            )
        return is_symbolic

    def trace(self, call: Call, x: Any, splits: Any, is_blocking: bool) -> Any:
        if not is_blocking:
            raise TypeError(
                f"a request cannot be started inside {self.traced_scope}; call {call.collective} "
                "itself"
            )
        return importlib.import_module(self.ops).run(call, x)

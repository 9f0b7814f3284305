"""When JAX traces a call, which is then handed to `tntcomm.jax`."""

import importlib
import sys
from typing import Any

from tntcomm._arrays.kinds import Kind
from tntcomm._frameworks import jax_private
from tntcomm._names import CORE, Call, public_name

_TRACED = (*CORE, "reduce_scatter", "alltoall", "scan", "sendrecv")
RUN_AT_ONCE = (
    "to run it just once, while the function is traced, put it under "
    "`jax.ensure_compile_time_eval()`"
)


def is_tracer(value: Any) -> bool:
    return isinstance(value, sys.modules["jax"].core.Tracer)


class JaxTracing(Kind):
    packages, traced_scope = ("jax",), "JAX's jit, grad and other transforms"
    ops: str

    def trace_probe(self) -> tuple[Any, str, Any]:
        if not hasattr(sys.modules["jax"], "lax"):
            raise ImportError("JAX has not finished loading")
        return jax_private.trace_probe()

    def is_tracing(self) -> bool:
        """Under a `grad` or `vmap` without `jit`, work on constants is done at once, each time."""
        return is_tracer(sys.modules["jax"].lax.iota("int32", 1))

    def cannot_trace(self, call: str) -> TypeError:
        return TypeError(
            f"{call} cannot be used inside {self.traced_scope}. Use the result of one of "
            f"{', '.join(_TRACED)}, or make the call outside; {RUN_AT_ONCE}"
        )

    def can_trace(self, collective: str, is_symbolic: bool) -> bool:
        if is_symbolic and public_name(collective) not in _TRACED:
            raise self.cannot_trace(public_name(collective))
        return is_symbolic

    def trace(self, call: Call, x: Any, splits: Any, is_blocking: bool) -> Any:
        return importlib.import_module(self.ops).trace(call, x, splits, is_blocking)

    def forget_traces(self) -> None:
        if self.ops in sys.modules:
            sys.modules["jax"].clear_caches()

"""Every private name of JAX that tntcomm uses. Each is looked up only when it is needed."""

import importlib
import sys
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any


def _module(name: str) -> Any:
    return importlib.import_module(f"jax._src.{name}")


def batched_device_put() -> Any:
    return _module("lib").xla_client.batched_device_put


def is_literal(value: Any) -> bool:
    return type(value).__module__ == "jax._src.literals"


def abstract_token() -> Any:
    return _module("core").abstract_token


def guard_solvers(effect: Any, refuse: Callable[[], None]) -> None:
    """Call `refuse` before one of JAX's iterative solvers that has the effect is transposed."""
    solves = _module("lax.control_flow.solves")
    rules = solves.ad.primitive_transposes
    transpose = rules[solves.linear_solve_p]

    def guarded(*arguments: Any, jaxprs: Any, **parameters: Any) -> Any:
        solve = jaxprs.solve
        if effect in solve.effects and "scipy/sparse" in solve.jaxpr.debug_info.func_src_info:
            refuse()
        return transpose(*arguments, jaxprs=jaxprs, **parameters)

    rules[solves.linear_solve_p] = guarded


def trace_probe() -> tuple[Any, str, Any]:
    """A release that lacks these names is asked at every call, which is only slower."""
    core: Any = sys.modules.get("jax._src.core")
    if hasattr(core, "trace_state_strong_ref") and hasattr(core, "eval_trace"):
        return core.trace_state_strong_ref, "value", core.eval_trace
    if hasattr(core, "trace_ctx") and hasattr(core, "eval_trace"):
        return core.trace_ctx, "trace", core.eval_trace
    return SimpleNamespace(is_idle=False), "is_idle", True


class Ordering:
    """Runs the primitives that have an effect in program order, through all transforms.

    Making it raises ImportError or AttributeError if this release lacks a name.
    """

    def __init__(self, effect: Any) -> None:
        self._effect, self._tokens = effect, _module("dispatch").runtime_tokens
        self.drop_token()  # only to see that this release has the names
        self.apply_primitive = _module("dispatch").apply_primitive
        for kind in (
            "ordered", "lowerable", "control_flow_allowed", "custom_derivatives_allowed",
            "remat_allowed", "partial_eval_kept",
        ):  # fmt: skip
            getattr(_module("effects"), f"{kind}_effects").add_type(type(effect))
        loops = _module("lax.control_flow.loops")
        if hasattr(loops, "_scan_known_hoisting"):
            self._keep_in_scans(loops)

    def last_token(self) -> Any:
        """Return what ends with this thread's latest computation that has the effect, or None."""
        return self._tokens.current_tokens.get(self._effect)

    def drop_token(self) -> None:
        """For one that has ended. If it failed, it would fail every later computation."""
        self._tokens.current_tokens.pop(self._effect, None)

    def pass_tokens_on(self, await_token: Callable[[Any], None]) -> None:
        """Before each computation, JAX waits for the last one's token and copies it.

        Have `await_token` do the waiting, and save the copy, which takes half of a small call.
        """
        cls = type(self._tokens)
        copy: Callable[..., Any] = cls.get_token_input

        def get_token_input(tokens: Any, effect: Any, devices: Any, *rest: Any) -> Any:
            token = self.last_token() if effect is self._effect else None
            if token is not None:
                await_token(token)
                if hasattr(token, "_buf") and token._buf.sharding.device_set == set(devices):
                    return token
            return copy(tokens, effect, devices, *rest)

        cls.get_token_input = get_token_input

    def _keep_in_scans(self, loops: Any) -> None:
        """Under `grad`, JAX before 0.12 moves a scan's work on constants out of the loop."""
        hoist, rules = loops._scan_known_hoisting, loops.pe.partial_eval_jaxpr_custom_rules
        split: Callable[..., Any] = rules[loops.scan_p]

        def hoist_unless_ordered(body: Any, constants: Any, residuals: int, *rest: Any) -> Any:
            if self._effect in body.effects:
                return body, constants, [False] * residuals, []
            return hoist(body, constants, residuals, *rest)

        def split_or_refuse(*arguments: Any) -> Any:
            known, *rest = split(*arguments)
            hoisted = known.params["call_jaxpr"].eqns[:-1]  # the last is the scan itself
            if any(self._effect in equation.effects for equation in hoisted):
                raise TypeError(
                    "inside jax.checkpoint, this release of JAX would move a call of tntcomm out "
                    "of a scan, as its input is the same in every iteration. Make the call before "
                    "the scan, put the checkpoint inside the scan, or install JAX 0.12 or later"
                )
            return known, *rest

        loops._scan_known_hoisting, rules[loops.scan_p] = hoist_unless_ordered, split_or_refuse

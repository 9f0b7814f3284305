"""Every private name of JAX that tntcomm uses. Each is looked up only when it is needed."""

import importlib.util
import sys
import traceback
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


def lowering_of(primitive: Any) -> Any:
    return _module("interpreters.mlir")._lowerings[primitive].rule


def apply_primitive() -> Any:
    return _module("dispatch").apply_primitive


def is_repeating_for_nan() -> bool:
    """With `jax_debug_nans`, JAX runs a function again while it handles this error."""
    return type(sys.exception()).__name__ == "InternalFloatingPointError"


def _callers() -> set[str]:
    return {frame.f_code.co_qualname for frame, _ in traceback.walk_stack(None)}


def is_in_linear_transpose() -> bool:
    return not _callers().isdisjoint(["linear_transpose", "_linear_transpose"])


def is_in_jacrev_of_tangent_solve() -> bool:
    return _callers() >= {"custom_root.<locals>.linearize_and_solve", "jacrev.<locals>.jacfun"}


def trace_probe() -> tuple[Any, str, Any]:
    """A release that lacks these names is asked at every call, which is only slower."""
    core: Any = sys.modules.get("jax._src.core")
    if hasattr(core, "trace_state_strong_ref") and hasattr(core, "eval_trace"):
        return core.trace_state_strong_ref, "value", core.eval_trace
    if hasattr(core, "trace_ctx") and hasattr(core, "eval_trace"):
        return core.trace_ctx, "trace", core.eval_trace
    return SimpleNamespace(is_idle=False), "is_idle", True


def declare_ordered(effect: Any) -> None:
    """Have JAX run the primitives that have it in program order, through all transforms."""
    for kind in (
        "ordered", "lowerable", "control_flow_allowed", "custom_derivatives_allowed",
        "remat_allowed", "partial_eval_kept",
    ):  # fmt: skip
        getattr(_module("effects"), f"{kind}_effects").add_type(type(effect))


def thread_tokens() -> Callable[[], dict[Any, Any]]:
    """Return a function that gives this thread's latest token of each effect."""
    tokens = _module("dispatch").runtime_tokens
    assert isinstance(tokens.current_tokens, dict)
    return lambda: tokens.current_tokens


def watch_computations(
    effect: Any, before: Callable[[], Any], after: Callable[[Any], None]
) -> None:
    """Make these calls around the launch of each computation that has the effect.

    `before` waits for the last token, as JAX would, and returns it or None. JAX would also copy it,
    which takes half of a small call. `after` gets the new token.
    """
    cls = type(_module("dispatch").runtime_tokens)
    get, put = cls.get_token_input, cls.set_token_result

    def get_token_input(tokens: Any, which: Any, devices: Any, *rest: Any) -> Any:
        token: Any = before() if which is effect else None
        if hasattr(token, "_buf") and token._buf.sharding.device_set == set(devices):
            return token
        return get(tokens, which, devices, *rest)

    def set_token_result(tokens: Any, which: Any, token: Any, *rest: Any) -> None:
        put(tokens, which, token, *rest)
        if which is effect:
            after(token)

    cls.get_token_input, cls.set_token_result = get_token_input, set_token_result


def keep_in_scans(effect: Any) -> None:
    """Under `grad`, JAX before 0.12.2 moves a scan's work on constants out of the loop."""
    loops = _module("lax.control_flow.loops")
    if not hasattr(loops, "_scan_known_hoisting"):
        return
    hoist, rules = loops._scan_known_hoisting, loops.pe.partial_eval_jaxpr_custom_rules
    split = rules[loops.scan_p]

    def hoist_unless_ordered(body: Any, constants: Any, residuals: int, *rest: Any) -> Any:
        if effect in body.effects:
            return body, constants, [False] * residuals, []
        return hoist(body, constants, residuals, *rest)

    def split_or_refuse(*arguments: Any) -> Any:
        known, *rest = split(*arguments)
        hoisted = known.params["call_jaxpr"].eqns[:-1]  # the last is the scan itself
        if any(effect in equation.effects for equation in hoisted):
            raise TypeError(
                "inside jax.checkpoint, this release of JAX would move a call of tntcomm out of a "
                "scan, as its input is the same in every iteration. Make the call before the "
                "scan, put the checkpoint inside the scan, or install JAX 0.12.2 or later"
            )
        return known, *rest

    loops._scan_known_hoisting, rules[loops.scan_p] = hoist_unless_ordered, split_or_refuse


def keep_in_backward_passes(effect: Any) -> None:
    """JAX drops the backward pass of a `checkpoint` whose results are unused, effects and all."""
    module = _module("interpreters.partial_eval")
    make, handle = module.new_eqn_recipe, module.EffectHandle

    def new_eqn_recipe(trace: Any, inputs: Any, *rest: Any, **named: Any) -> Any:
        recipe = make(trace, inputs, *rest, **named)
        if effect in recipe.effects:
            trace.effect_handles.append(handle(list(inputs), recipe))
        return recipe

    module.new_eqn_recipe = new_eqn_recipe


def guard_linear_solvers(effect: Any, refuse: Callable[[], None]) -> None:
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


def guard_custom_root(effect: Any, check: Callable[[], None]) -> None:
    """Call `check` before the linear map of a `custom_root` that has the effect is transposed.

    From JAX 0.11 on, that map hides its primitives until later, so their own rules are too late.
    """
    cls = getattr(_module("lax.control_flow.solves"), "_RootLinearMap", None)
    if cls is None:
        return
    transpose = cls.transpose

    def guarded(linear_map: Any, *rest: Any, **named: Any) -> Any:
        if effect in linear_map.effects:
            check()
        return transpose(linear_map, *rest, **named)

    cls.transpose = guarded


def guard_odeint(effect: Any, refuse: Callable[[], None]) -> None:
    """Call `refuse` before the backward pass of an `odeint` whose function has the effect."""
    if importlib.util.find_spec("jax.experimental.ode") is None:
        return
    solver = importlib.import_module("jax.experimental.ode")._odeint
    backward = solver.bwd

    def guarded(function: Any, *rest: Any) -> Any:
        states, times, arguments = rest[-2]
        if (
            effect
            in sys.modules["jax"].make_jaxpr(function)(states[0], times[0], *arguments).effects
        ):
            refuse()
        return backward(function, *rest)

    solver.defvjp(solver.fwd, guarded)

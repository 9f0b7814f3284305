"""JAX's loops, branches and solvers, where they would go wrong with a call inside."""

from typing import Any

import jax
import jax.numpy as jnp

from tntcomm._frameworks import jax_private
from tntcomm.jax import _runtime

with _runtime.needing_jaxs_names():
    from jax.extend.core import jaxpr_as_fun, primitives
    from jax.interpreters import batching, mlir

    _batch_cond = batching.fancy_primitive_batchers[primitives.cond_p]
    _lower_while = jax_private.lowering_of(primitives.while_p)


def _batch_or_refuse_cond(batch: Any, operands: Any, axes: Any, **parameters: Any) -> Any:
    # Each branch has the effects of all, so only its equations tell.
    calling = (
        any(_runtime.IN_ORDER in equation.effects for equation in branch.eqns)
        for branch in parameters["branches"]
    )
    if axes[0] is not None and sum(calling) > 1:
        raise TypeError(
            "vmap runs every branch of a cond whose predicate is batched, so ranks that choose "
            "different branches would pair the wrong calls of tntcomm. Choose the call's input "
            "with jnp.where, and make one call outside the cond"
        )
    return _batch_cond(batch, operands, axes, **parameters)


def _batched_while(
    *operands: Any, cond_jaxpr: Any, body_jaxpr: Any, cond_nconsts: int, body_nconsts: int
) -> Any:
    """JAX would go on changing the elements that have finished, if the condition has a call."""
    first = cond_nconsts + body_nconsts

    def checked(state: Any) -> Any:
        return jaxpr_as_fun(cond_jaxpr)(*operands[:cond_nconsts], *state)[0], state

    def step(carry: Any) -> Any:
        goes_on, state = carry
        news = jaxpr_as_fun(body_jaxpr)(*operands[cond_nconsts:first], *state)
        masks = (jnp.expand_dims(goes_on, range(goes_on.ndim, new.ndim)) for new in news)
        return checked(list(map(jnp.where, masks, news, state)))

    return jax.lax.while_loop(lambda carry: carry[0].any(), step, checked([*operands[first:]]))[1]


def _lower_any_while(context: Any, *operands: Any, **parameters: Any) -> Any:
    condition = parameters["cond_jaxpr"]
    is_ours = _runtime.IN_ORDER in condition.effects and condition.out_avals[0].shape
    rule = mlir.lower_fun(_batched_while, multiple_results=True) if is_ours else _lower_while
    return rule(context, *operands, **parameters)


def _refuse_solver(solver: str, remedy: str) -> None:
    raise TypeError(
        f"grad cannot pass through {solver} if its function calls tntcomm. The solver needs the "
        f"same vectors on all ranks, which the backward pass would not give it. {remedy}"
    )


with _runtime.needing_jaxs_names():
    batching.fancy_primitive_batchers[primitives.cond_p] = _batch_or_refuse_cond
    mlir.register_lowering(primitives.while_p, _lower_any_while)
    jax_private.keep_in_scans(_runtime.IN_ORDER)
    jax_private.keep_in_backward_passes(_runtime.IN_ORDER)
    jax_private.guard_linear_solvers(
        _runtime.IN_ORDER,
        lambda: _refuse_solver(
            "JAX's cg, gmres or bicgstab",
            "Use jax.jvp, or jax.lax.custom_linear_solve as the manual's page on JAX shows",
        ),
    )
    jax_private.guard_odeint(
        _runtime.IN_ORDER, lambda: _refuse_solver("odeint", "Take fixed steps in a jax.lax.scan")
    )

"""The primitive's rules for `vmap`, for derivatives and for transposition."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from tntcomm import _derivatives
from tntcomm._derivatives import Arrays, ByLeaf, Forward
from tntcomm._frameworks import jax_private
from tntcomm._names import Call
from tntcomm.jax import _runtime
from tntcomm.jax._primitive import primitive
from tntcomm.jax._sites import Site

with _runtime.needing_jaxs_names():
    from jax.interpreters import ad, batching, partial_eval


def _widen(x: jax.Array) -> jax.Array:
    return x.astype(jnp.promote_types(x.dtype, jax.dtypes.canonicalize_dtype(float)))


_ARRAYS = Arrays(**{name: getattr(jnp, name) for name in Arrays._fields[:-1]}, widen=_widen)


def _run(site: Site, transform: str, call: Call, x: ByLeaf) -> ByLeaf:
    """A sendrecv without a source returns no leaves."""
    results = primitive.bind(*x.values(), site=site.derive(transform, call, x))
    return dict(zip(x, results, strict=False))


def _run_whole(site: Site, transform: str, leaves: Sequence[Any]) -> list[Any]:
    return list(_run(site, transform, site.call, dict(enumerate(leaves))).values())


def _forward(site: Site, transform: str, inputs: Sequence[Any], results: Sequence[Any]) -> Forward:
    run = functools.partial(_run, site, transform)
    return Forward(
        site.call, site.traced.rank, site.traced.size, _ARRAYS, run, inputs, results, True
    )


def _batch(leaves: Sequence[Any], axes: Sequence[int | None], *, site: Site) -> Any:
    """One call carries the whole batch. A leaf that is not batched travels once."""
    target = int(site.call.collective in ("allgather", "reduce_scatter", "alltoall"))

    def moved(leaf: Any, axis: int) -> Any:
        return leaf[None] if leaf.ndim == target else jnp.moveaxis(leaf, axis, target)

    pairs = zip(leaves, axes, strict=True)
    batched = [leaf if axis is None else moved(leaf, axis) for leaf, axis in pairs]
    whole = [str(i) for i, axis in enumerate(axes) if axis is None]
    results = _run_whole(site, "vmap" + f" but for leaves {' '.join(whole)}" * bool(whole), batched)
    return results, [None if axis is None else target for axis in axes[: len(results)]]


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], *, site: Site) -> Any:
    moving = {
        i: tangent
        for i, tangent in enumerate(tangents)
        if not isinstance(tangent, ad.Zero) and tangent.dtype != jax.dtypes.float0
    }
    if not (moving and _derivatives.has_derivative(site.call)):
        results, moving = primitive.bind(*primals, site=site), {}
    else:
        # JAX skips this rule on a rank whose inputs are constants. Its peers must not go on alone.
        results = _run_whole(site, "primal", primals)
        forward = _forward(site, "tangent", list(map(jnp.asarray, primals)), results)
        moving = _derivatives.jvp(forward, {i: jnp.asarray(x) for i, x in moving.items()})
    zeros = (ad.Zero(jax.typeof(result).to_tangent_aval()) for result in results)
    return results, [moving.get(i, zero) for i, zero in enumerate(zeros)]


def _transpose(cotangents: Sequence[Any], *leaves: Any, site: Site) -> list[Any]:
    """A result that the loss does not use gives no gradient, not even a zero that may become NaN.

    The call is made even if none is used, so that a rank which does use one gets an error.
    """
    if not _derivatives.is_linear(site.call):
        raise TypeError(f'tntcomm\'s {site} with op "{site.call.op}" is not linear')
    inputs = [leaf.aval if ad.is_undefined_primal(leaf) else jax.typeof(leaf) for leaf in leaves]
    if not cotangents:  # of a sendrecv without a source, which needs their forms to receive
        cotangents = [jnp.zeros(leaf.shape, leaf.dtype) for leaf in inputs]
    used = {
        i: jnp.asarray(cotangent)
        for i, cotangent in enumerate(cotangents)
        if ad.is_undefined_primal(leaves[i]) and not isinstance(cotangent, ad.Zero)
    }
    gradients = _derivatives.transpose(_forward(site, "transpose", inputs, ()), used)
    return [gradients.get(i) for i in range(len(leaves))]


def _split(trace: Any, *leaves: Any, site: Site) -> Any:
    """Carry constants apart from a linear function's values, so that they stay constants."""
    known = {i: leaf.pval.get_known() for i, leaf in enumerate(leaves) if leaf.is_known()}
    unknown = {i: leaf for i, leaf in enumerate(leaves) if i not in known}
    if not (known and unknown):
        return trace.default_process_primitive(primitive, leaves, {"site": site})
    results = _run(site, "constant part", site.call, known)
    rest = {"site": site.derive("linear part", site.call, unknown)}
    staged = trace.default_process_primitive(primitive, list(unknown.values()), rest)
    results |= zip(unknown, staged, strict=False)
    return [results[i] for i in sorted(results)]


def _refuse_solver() -> None:
    raise TypeError(
        "grad cannot pass through JAX's cg, gmres or bicgstab if the operator calls tntcomm. Those "
        "solvers need the same vectors on all ranks, which the backward pass would not give them. "
        "Use jax.jvp, or jax.lax.custom_linear_solve as the manual's page on JAX shows"
    )


with _runtime.needing_jaxs_names():
    jax_private.guard_solvers(_runtime.IN_ORDER, _refuse_solver)
    partial_eval.custom_partial_eval_rules[primitive] = _split
    batching.primitive_batchers[primitive] = _batch
    ad.primitive_jvps[primitive] = _jvp
    ad.primitive_transposes[primitive] = _transpose

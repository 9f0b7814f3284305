"""The primitive's rules for `vmap`, for derivatives and for transposition.

JAX applies a rule only to what depends on a transformed value, and all ranks must apply the same.
A rank that sends and does not receive has no gradient of its own to pass back. So a sendrecv of
tangents also takes its primals, as *anchors*, and the gradients are made to depend on those.
"""

import functools
import operator
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from tntcomm import _derivatives
from tntcomm._derivatives import Arrays, ByLeaf, Forward
from tntcomm._frameworks import jax_private
from tntcomm._names import Call
from tntcomm.jax import _runtime
from tntcomm.jax._primitive import WITH_ROWS, primitive
from tntcomm.jax._sites import Site

with _runtime.needing_jaxs_names():
    from jax.interpreters import ad, batching, partial_eval


def _widen(x: jax.Array) -> jax.Array:
    return x.astype(jnp.promote_types(x.dtype, jax.dtypes.canonicalize_dtype(float)))


_ARRAYS = Arrays(**{name: getattr(jnp, name) for name in Arrays._fields[:-1]}, widen=_widen)


def _run(site: Site, transform: str, call: Call, x: ByLeaf, anchors: Sequence[Any] = ()) -> ByLeaf:
    """A sendrecv without a source returns no leaves."""
    results = primitive.bind(*x.values(), *anchors, site=site.derive(transform, call, x))
    return dict(zip(x, results, strict=False))


def _run_whole(site: Site, transform: str, operands: Sequence[Any]) -> list[Any]:
    leaves, anchors = site.part(operands)
    return list(_run(site, transform, site.call, dict(enumerate(leaves)), anchors).values())


def _forward(site: Site, run: Any, inputs: Sequence[Any], results: Sequence[Any] = ()) -> Forward:
    rank, size = site.traced.rank, site.traced.size
    return Forward(site.call, rank, size, _ARRAYS, run, inputs, results, has_fixed_shapes=True)


def _batch(batch: Any, operands: Sequence[Any], axes: Sequence[Any], *, site: Site) -> Any:
    """One call carries the whole batch. A leaf that is not batched travels once."""
    is_batched = [axis is not None for axis in axes]
    own, of_anchors = site.part(is_batched)
    if of_anchors:
        is_batched = 2 * list(map(operator.or_, own, of_anchors))
    elif site.call.collective == "sendrecv" and site.transform == "transpose":
        # A rank that only receives gradients cannot tell whether the sender's are batched.
        is_batched = [True] * len(axes)
    if not any(is_batched):
        results = primitive.bind(*operands, site=site)
        return results, [None] * len(results)
    target = int(site.call.collective in WITH_ROWS)

    def moved(leaf: Any, axis: int | None) -> Any:
        leaf = batching.bdim_at_front(jnp.asarray(leaf), axis, batch.size)
        return leaf[None] if leaf.ndim == target else jnp.moveaxis(leaf, 0, target)

    triples = zip(operands, axes, is_batched, strict=True)
    batched = [moved(leaf, axis) if is_so else leaf for leaf, axis, is_so in triples]
    others = " ".join(str(i) for i, is_so in enumerate(site.part(is_batched)[0]) if not is_so)
    results = _run_whole(site, f"vmap but for leaves {others}" if others else "vmap", batched)
    return results, [target if is_so else None for is_so in is_batched[: len(results)]]


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], *, site: Site) -> Any:
    moving = {
        i: jnp.asarray(tangent)
        for i, tangent in enumerate(site.part(tangents)[0])
        if not isinstance(tangent, ad.Zero) and tangent.dtype != jax.dtypes.float0
    }
    if not (moving and _derivatives.has_derivative(site.call)):
        results, moving = primitive.bind(*primals, site=site), {}
    else:
        # JAX skips this rule on a rank whose inputs are constants. Its peers must not go on alone.
        results = _run_whole(site, "primal", primals)
        inputs = list(map(jnp.asarray, primals))
        anchors = [inputs[i] for i in moving] if site.call.collective == "sendrecv" else []
        run = functools.partial(_run, site, "tangent", anchors=anchors)
        moving = _derivatives.jvp(_forward(site, run, inputs, results), moving)
    zeros = (ad.Zero(jax.typeof(result).to_tangent_aval()) for result in results)
    return results, [moving.get(i, zero) for i, zero in enumerate(zeros)]


def _check_tangent_solve() -> None:
    if jax_private.is_in_jacrev_of_tangent_solve():
        raise TypeError(
            "the tangent_solve of custom_root takes jax.jacobian or jax.jacrev of a function that "
            "calls tntcomm, which gives each rank another matrix; use jax.jacfwd there"
        )


def _transpose(cotangents: Sequence[Any], *operands: Any, site: Site) -> list[Any]:
    """A result that the loss does not use gives no gradient, not even a zero that may become NaN.

    The call is made even if none is used, so that a rank which does use one gets an error.
    """
    if not _derivatives.is_linear(site.call):
        raise TypeError(f'tntcomm\'s {site} with op "{site.call.op}" is not linear')
    _check_tangent_solve()
    leaves, anchors = site.part(operands)
    is_linear = list(map(ad.is_undefined_primal, leaves))
    inputs = [leaf.aval if ad.is_undefined_primal(leaf) else jax.typeof(leaf) for leaf in leaves]
    if not cotangents:  # of a sendrecv without a source, which needs their forms to receive
        cotangents = [jnp.zeros(leaf.shape, leaf.dtype) for leaf in inputs]
    used = {
        i: jnp.asarray(cotangent)
        for i, cotangent in enumerate(cotangents)
        if is_linear[i] and not isinstance(cotangent, ad.Zero)
    }
    for i, anchor in enumerate(anchors):
        if i in used and not ad.is_undefined_primal(anchor):
            used[i] = jnp.where(True, used[i], anchor)
    run = functools.partial(_run, site, "transpose")
    gradients = _derivatives.transpose(_forward(site, run, inputs), used)
    return [gradients.get(i) for i in range(len(operands))]


def _split(trace: Any, *operands: Any, site: Site) -> Any:
    """Carry constants apart from a linear function's values, so that they stay constants."""
    leaves, anchors = site.part(operands)
    known = {i: leaf.pval.get_known() for i, leaf in enumerate(leaves) if leaf.is_known()}
    unknown = {i: leaf for i, leaf in enumerate(leaves) if i not in known}
    if anchors or not (known and unknown and jax_private.is_in_linear_transpose()):
        return trace.default_process_primitive(primitive, operands, {"site": site})
    results = _run(site, "constant part", site.call, known)
    rest = {"site": site.derive("linear part", site.call, unknown)}
    staged = trace.default_process_primitive(primitive, list(unknown.values()), rest)
    results |= zip(unknown, staged, strict=False)
    return [results[i] for i in sorted(results)]


with _runtime.needing_jaxs_names():
    partial_eval.custom_partial_eval_rules[primitive] = _split
    batching.fancy_primitive_batchers[primitive] = _batch
    ad.primitive_jvps[primitive] = _jvp
    ad.primitive_transposes[primitive] = _transpose
    jax_private.guard_custom_root(_runtime.IN_ORDER, _check_tangent_solve)

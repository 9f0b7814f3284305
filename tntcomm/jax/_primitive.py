"""The primitive that stands for every call: its results' shapes, and how XLA runs it.

An axis that is joined or cut comes first in each leaf.
"""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from tntcomm._api.ffi import at_once
from tntcomm._errors import MismatchError
from tntcomm._frameworks import jax_placement, jax_private
from tntcomm._names import having
from tntcomm.jax import _order, _runtime
from tntcomm.jax._sites import NO_SITE, Site

with _runtime.needing_jaxs_names():
    from jax.extend import core
    from jax.extend.mlir.dialects import stablehlo
    from jax.interpreters import mlir

    _apply_primitive = jax_private.apply_primitive()

WITH_ROWS = having("gathers", "cuts")
_ADVICE = (
    "\nThe call is under JAX's grad, jvp or vmap, so every rank must transform it alike: the same "
    "leaves must be batched, depend on what is differentiated, and count in the loss. Pass a leaf "
    "through jax.lax.stop_gradient to leave it out, or add a term times 0 to bring it in."
)

primitive = core.Primitive("tntcomm")
primitive.multiple_results = True


def share(site: Site, rows: int) -> int:
    """Return how many of them are this rank's."""
    return len(range(site.traced.rank, rows, site.traced.size))


def _result(site: Site, leaf: Any, dtype: np.dtype[Any]) -> Any:
    collective, size = site.call.collective, site.traced.size
    if dtype != leaf.dtype:  # a mean of integers is a float64, which JAX may have turned off
        leaf = leaf.update(dtype=jax.dtypes.canonicalize_dtype(dtype))
    if collective not in WITH_ROWS:
        return leaf
    if not leaf.ndim:
        return core.unmapped_aval(size, 0, leaf)
    rows = leaf.shape[0] if collective == "allgather" else share(site, leaf.shape[0])
    blocks = 1 if collective == "reduce_scatter" else size
    return leaf.update(shape=(blocks * rows, *leaf.shape[1:]))


def _abstract_eval(*operands: Any, site: Site) -> tuple[list[Any], set[Any]]:
    leaves, _ = site.part(operands)
    # The engine would read beyond a leaf whose dtype a transform has narrowed.
    if (dtypes := [leaf.dtype for leaf in leaves]) != site.dtypes:
        raise TypeError(f"tntcomm's {site} was traced for {site.dtypes}, and cannot take {dtypes}")
    pairs = zip(leaves, site.traced.dtypes, strict=True) if site.number != NO_SITE else ()
    return [_result(site, leaf, dtype) for leaf, dtype in pairs], {_runtime.IN_ORDER}


def _run_at_once(*operands: Any, site: Site) -> Any:
    """For a transform without `jit`. Compiling would take 20 ms and 3 MiB for each site."""
    leaves, _ = site.part(operands)
    arrays = [leaf if isinstance(leaf, jax.Array) else jax.numpy.asarray(leaf) for leaf in leaves]
    devices = {device for array in arrays for device in array.devices()}
    if len(devices) > 1 or any(device.platform != "cpu" for device in devices):
        with _order.raising_our_errors():
            results = _apply_primitive(primitive, *arrays, site=site)
        _order.await_calls()
        return results
    forms, _ = _abstract_eval(*map(jax.typeof, arrays), site=site)
    inputs = [np.asarray(array, order="C") for array in arrays]
    outputs = list(map(np.empty, (form.shape for form in forms), site.traced.dtypes))
    _order.await_calls()
    try:
        if site.call.collective == "sendrecv":
            at_once.sendrecv(site.send, site.number, inputs, outputs)
        else:
            at_once.run(site.number, inputs, outputs)
    except MismatchError as error:
        if site.transform:
            error.add_note(_ADVICE.strip())
        raise
    return [
        jax_placement.place(output.astype(form.dtype, copy=False), like)
        for output, form, like in zip(outputs, forms, arrays, strict=False)
    ]


def _narrowed(result: Any, aval: Any) -> Any:
    wanted = result.type.get(aval.shape, mlir.dtype_to_ir_type(aval.dtype))
    return result if result.type == wanted else stablehlo.convert(wanted, result)


def _lower(context: Any, *operands: Any, site: Site) -> Sequence[Any]:
    context.module_context.add_keepalive(site)
    is_message = site.call.collective == "sendrecv"
    count = 0 if is_message and site.send == NO_SITE else len(site.names)
    given = context.avals_in[:count]
    pairs = zip(context.avals_out, site.traced.dtypes, strict=False)
    made = [aval.update(dtype=dtype) for aval, dtype in pairs]
    may_reuse = not is_message and site.call.collective not in WITH_ROWS
    # XLA first copies an input that is still needed. The token comes before the leaves.
    reused = {i + 1: i + 1 for i in range(count) if may_reuse and made[i].dtype == given[i].dtype}
    rule = jax.ffi.ffi_lowering(
        _runtime.HANDLERS[is_message], has_side_effect=True, operand_output_aliases=reused
    )
    token, *results = rule(
        context.replace(avals_in=[_runtime.TOKEN, *given], avals_out=[_runtime.TOKEN, *made]),
        context.tokens_in.get(_runtime.IN_ORDER),
        *operands[:count],
        advice=_ADVICE if site.transform else "",
        send=np.int64(site.send),
        site=np.int64(site.number),
    )
    context.set_tokens_out(mlir.TokenSet({_runtime.IN_ORDER: token}))
    return list(map(_narrowed, results, context.avals_out))


with _runtime.needing_jaxs_names():
    primitive.def_effectful_abstract_eval(_abstract_eval)
    primitive.def_impl(_run_at_once)
    for _platform in _runtime.PLATFORMS:
        mlir.register_lowering(primitive, _lower, platform=_platform)

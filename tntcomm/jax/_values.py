"""Nested values to and from the primitive."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from tntcomm._api.ffi.sites import refuse_call
from tntcomm._arrays import subclasses
from tntcomm._frameworks import jax_arrays, jax_keys, jax_tracing
from tntcomm._names import Call, having
from tntcomm._runtime import state
from tntcomm.jax import _control_flow, _runtime, _transforms  # noqa: F401 (two add their rules)
from tntcomm.jax._primitive import primitive, share
from tntcomm.jax._sites import Site, stand_in


def _check_room(call: Call, value: np.ndarray[Any, Any], dtype: np.dtype[Any]) -> None:
    """For a constant that JAX narrows. If no rank's is too large, neither is the result."""
    size = state.get_size() if call.group is None else call.group.size
    is_integer = dtype.kind in "iu"
    parts = np.stack([value.real, value.imag])
    parts = parts[np.isfinite(parts)]
    reach = max(-parts.min(initial=0).item(), parts.max(initial=0).item())
    if call.collective in having("reduces") and call.op == "sum":
        reach *= size
    elif call.collective in having("reduces") and call.op == "prod" and is_integer:
        reach **= size
    if reach > (np.iinfo(dtype).max if is_integer else float(np.finfo(dtype).max)):
        remedy = (
            "turn jax_enable_x64 on" if dtype.itemsize < value.dtype.itemsize else "pass a float"
        )
        raise ValueError(
            f"is so large that it or its result could overflow JAX's {dtype}; {remedy}, or make "
            "the call outside"
        )


def _as_array(call: Call, leaf: Any) -> Any:
    if jax_tracing.is_tracer(leaf):
        jax_arrays.traced_dtype(leaf)
        return leaf
    leaf = jax_arrays.KIND.unwrap(leaf)
    is_number = type(leaf) in (int, float, complex)
    if not isinstance(leaf, jax.Array | np.ndarray | np.generic | int | float | complex):
        raise TypeError(
            f"is a {type(leaf).__name__}; a traced leaf must be a JAX or NumPy array, or a number. "
            f"Make the call outside, or {jax_tracing.RUN_AT_ONCE}"
        )
    if not isinstance(leaf, jax.Array):
        subclasses.check_leaf(leaf)
    try:
        if isinstance(leaf, jax.Array) and (
            jax_keys.are_keys(leaf) or leaf.dtype == jax.dtypes.canonicalize_dtype(leaf.dtype)
        ):
            array = leaf
        else:
            value = np.asarray(leaf)
            dtype = jax.dtypes.canonicalize_dtype(value.dtype)
            if is_number or dtype != value.dtype:
                _check_room(call, value, dtype)
            # A Python number's result adapts to the dtype of what it meets, as the number would.
            array = jnp.asarray(leaf if is_number else value)
    except (TypeError, OverflowError) as error:
        raise TypeError(f"cannot become a JAX array: {error}") from None
    jax_arrays.traced_dtype(array)
    return array


def _check_call(splits: Any, is_blocking: bool, call: Call) -> None:
    if not is_blocking:
        raise TypeError(
            f"a request cannot be started inside {jax_arrays.KIND.traced_scope}; call "
            f"{call.collective} itself"
        )
    if splits is not None:
        raise TypeError(
            "a traced alltoall takes no splits, as JAX must know the result's shape; pad the "
            "pieces to one length, or make the call outside"
        )


def trace(call: Call, x: Any, splits: Any = None, is_blocking: bool = True) -> Any:
    """Serve a call of the core's functions or plans."""
    try:
        _check_call(splits, is_blocking, call)
    except TypeError as error:
        refuse_call(call, error)
        raise
    leaves: list[Any] = []

    def take(leaf: Any) -> Any:
        leaves.append(array := _as_array(call, leaf))
        if not jax_keys.are_keys(array):
            return stand_in(array)
        one = jax_keys.form_of_one(array.dtype)
        return np.empty((0,) * array.ndim + one.shape, one.dtype)

    site = Site.of(call, x, take)
    axes = [max(axis, 0) for axis in site.traced.axes]
    del leaves[len(axes) :]  # each half of a sendrecv has taken them
    sent = [_as_sent(call, leaf, axis) for leaf, axis in zip(leaves, axes, strict=True)]
    results = primitive.bind(*sent, site=site)
    if call.collective == "sendrecv" and call.source is None:
        site.traced.assemble([None] * len(sent))
        return None
    value = site.traced.assemble(list(map(_as_result, results, leaves, axes)))
    if call.collective != "alltoall":
        return value
    return value, np.full(site.traced.size, share(site, len(sent[0])) if sent else 0, np.int64)


def _as_sent(call: Call, leaf: Any, axis: int) -> Any:
    are_keys = jax_keys.are_keys(leaf)
    if call.collective == "allgather" and (call.axis is None or (are_keys and not leaf.ndim)):
        leaf = leaf.reshape(-1)
    data = jax.random.key_data(leaf) if are_keys else leaf
    return jnp.moveaxis(data, axis, 0) if axis else data


def _as_result(data: Any, leaf: Any, axis: int) -> Any:
    data = jnp.moveaxis(data, 0, axis) if axis else data
    if jax_keys.are_keys(leaf):
        return jax.random.wrap_key_data(data, impl=jax_keys.impl_of(leaf))
    return data


def _try_every_rule() -> None:
    """Lower a function that needs each of them. Nothing is sent."""

    def loss(x: Any) -> Any:
        return jax.lax.scan(lambda y, _: (trace(Call("allreduce"), y * y), None), x, length=2)[0]

    jax.jit(jax.vmap(jax.grad(jax.checkpoint(loss)))).lower(jax.ShapeDtypeStruct([2], "float32"))


if _runtime.IS_UNTESTED:
    with _runtime.needing_jaxs_names():
        _try_every_rule()

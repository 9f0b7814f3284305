"""Runs a collective from a traced function: one ordered callback for a whole value."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import io_callback

from tntcomm._api.traced import TracedCall
from tntcomm._arrays.nest import map_leaves
from tntcomm._frameworks import jax_arrays, jax_tracing
from tntcomm._names import Call, gradient_name
from tntcomm.jax import _adjoints
from tntcomm.jax._packing import Packing

Arrays = list[jax.Array]


def _as_array(leaf: Any) -> jax.Array:
    is_dense = isinstance(leaf, jax.Array | np.ndarray | np.generic | int | float | complex)
    if not is_dense or isinstance(leaf, np.ma.MaskedArray):
        raise TypeError(
            f"is a {type(leaf).__name__}; a traced leaf must be a JAX or NumPy array, or a number"
        )
    try:
        array = leaf if isinstance(leaf, jax.Array) else jnp.asarray(leaf)
    except (TypeError, OverflowError) as error:
        raise TypeError(f"cannot become a JAX array: {error}") from None
    is_narrowed = isinstance(leaf, np.ndarray | np.generic) and leaf.dtype != array.dtype
    if is_narrowed and leaf.dtype.kind in "iu" and (leaf.astype(array.dtype) != leaf).any():
        raise ValueError(f"does not fit JAX's {array.dtype}; turn jax_enable_x64 on")
    jax_arrays.traced_dtype(array)
    return array


class _Collective:
    """One collective on one form of value. It keeps no tracer, as compiled functions keep it."""

    def __init__(self, call: Call, x: Any, inputs: Arrays) -> None:
        """Append the leaves of `x` to `inputs`."""

        def take(leaf: Any) -> Any:
            inputs.append(array := _as_array(leaf))
            return np.broadcast_to(np.zeros((), array.dtype), array.shape)

        self.call = call
        self.traced = TracedCall(call, lambda: map_leaves(take, x), jax.effects_barrier)
        self._forms = [
            jax.ShapeDtypeStruct(shape, jax.dtypes.canonicalize_dtype(dtype))
            for shape, dtype in zip(self.traced.shapes, self.traced.dtypes, strict=True)
        ]

    def _exchange(self, inputs: Sequence[Any]) -> list[Any]:
        results = self.traced.run([np.asarray(each) for each in inputs])
        return [
            result.astype(form.dtype, copy=False)
            for result, form in zip(results, self._forms, strict=True)
        ]

    def _call_back(self, inputs: Arrays) -> Arrays:
        sent = Packing([jax.ShapeDtypeStruct(each.shape, each.dtype) for each in inputs])
        received = Packing(self._forms)

        def exchange(*packed: Any) -> list[Any]:
            return received.pack(self._exchange(sent.unpack(list(map(np.asarray, packed)), np)), np)

        packed = io_callback(exchange, received.packed_forms, *sent.pack(inputs, jnp), ordered=True)
        return received.unpack(packed, jnp)

    def launch(self, inputs: Arrays) -> Arrays:
        if jax_tracing.is_tracing() or any(map(jax_tracing.is_tracer, inputs)):
            return self._call_back(inputs)
        # As under a `grad` without `jit`, where a callback would be compiled for every call.
        jax.effects_barrier()
        return list(jax.device_put(self._exchange(inputs)))

    def forward(self, inputs: Arrays) -> tuple[Arrays, Any]:
        results = _differentiable(self, inputs)
        return results, (inputs, results) if self.call.op in _adjoints.NEED_VALUES else None

    def backward(self, saved: Any, upstream: Arrays) -> tuple[list[Any]]:
        def run_named(call: Call, x: Any) -> Any:
            return run(call._replace(name=gradient_name(self.call)), x)

        inputs, results = saved or ([], [])
        forward = _adjoints.Forward(self.call, self.traced, inputs, results, run_named)
        return (_adjoints.adjoint(forward, upstream),)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _differentiable(collective: _Collective, inputs: Arrays) -> Arrays:
    return collective.launch(inputs)


_differentiable.defvjp(_Collective.forward, _Collective.backward)


def run(call: Call, x: Any) -> Any:
    inputs: Arrays = []
    collective = _Collective(call, x, inputs)
    results = _differentiable(collective, inputs) if inputs else collective.launch(inputs)
    return collective.traced.assemble(results)

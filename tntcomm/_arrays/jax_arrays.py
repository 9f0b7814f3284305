"""Which of JAX's arrays lie in one block of memory, and how a result becomes one."""

import importlib
import sys
from typing import Any

from tntcomm._arrays import dlpack


def readable(array: Any) -> Any:
    """Return the array, or raise TypeError that says why it cannot be read and what to pass."""
    jax = sys.modules["jax"]
    if isinstance(array, jax.core.Tracer):
        raise TypeError("it has no values yet; call tntcomm outside of jit, grad and vmap")
    if jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key):
        raise TypeError("it holds random keys; pass jax.random.key_data() of it")
    if array.is_deleted():
        raise TypeError("it was deleted or donated; pass the array that took its place")
    if (devices := len(array.sharding.device_set)) > 1:
        raise TypeError(
            f"it lies on {devices} devices; pass jax.device_get() of it, or its "
            "addressable_data(i) for one device's part"
        )
    if array.dtype.name not in dlpack.TYPES:  # JAX packs those of less than a byte
        raise TypeError(f"tntcomm does not carry JAX's {array.dtype}; pass numpy.asarray() of it")
    return array


def _keeping_64_bits() -> Any:
    """JAX would narrow 64-bit types in silence. Before 0.8 this switch was experimental."""
    jax = sys.modules["jax"]
    switches = jax if hasattr(jax, "enable_x64") else importlib.import_module("jax.experimental")
    return switches.enable_x64(True)


def from_dlpack(source: Any, like: Any) -> Any:
    """Return an array of the source's dtype, on the device of `like` unless that is None."""
    jax = sys.modules["jax"]
    with _keeping_64_bits():
        result = jax.numpy.from_dlpack(source)
        # DLPack does not tell the host's devices apart.
        if like is not None and like.sharding.device_set != result.sharding.device_set:
            return jax.device_put(result, *like.sharding.device_set)
        return result


def copy(array: Any) -> Any:
    with _keeping_64_bits():
        return array.copy()

"""Which of JAX's arrays lie in one block of memory, and how a result becomes one."""

import functools
import importlib
import sys
from typing import Any

from tntcomm._arrays import dlpack
from tntcomm._frameworks.dlpack_arrays import DLPack


def _keeping_64_bits() -> Any:
    """JAX would narrow 64-bit types in silence. Before 0.8 this switch was experimental."""
    jax = sys.modules["jax"]
    switches = jax if hasattr(jax, "enable_x64") else importlib.import_module("jax.experimental")
    return switches.enable_x64(True)


def _from_dlpack(source: Any, like: Any) -> Any:
    """Return an array of the source's dtype, on the device of `like` unless that is None."""
    jax = sys.modules["jax"]
    with _keeping_64_bits():
        result = jax.numpy.from_dlpack(source)
        # DLPack does not tell the host's devices apart.
        if like is not None and like.sharding.device_set != result.sharding.device_set:
            return jax.device_put(result, *like.sharding.device_set)
        return result


def _copy(array: Any) -> Any:
    with _keeping_64_bits():
        return array.copy()


class Jax(DLPack):
    title, may_export_copy, is_immutable, may_be_donated = "JAX", False, True, True

    def matches(self, value: Any) -> bool:
        return isinstance(value, getattr(sys.modules.get("jax"), "Array", ()))

    def readable(self, value: Any) -> Any:
        jax = sys.modules["jax"]
        if isinstance(value, jax.core.Tracer):
            raise TypeError("it has no values yet; call tntcomm outside of jit, grad and vmap")
        if jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key):
            raise TypeError("it holds random keys; pass jax.random.key_data() of it")
        if value.is_deleted():
            raise TypeError("it was deleted or donated; pass the array that took its place")
        if (devices := len(value.sharding.device_set)) > 1:
            raise TypeError(
                f"it lies on {devices} devices; pass jax.device_get() of it, or its "
                "addressable_data(i) for one device's part"
            )
        if value.dtype.name not in dlpack.TYPES:  # JAX packs those of less than a byte
            raise TypeError(
                f"tntcomm does not carry JAX's {value.dtype}; pass numpy.asarray() of it"
            )
        return value

    def shortcut(self, value: Any) -> Any:
        from tntcomm._frameworks import shortcuts

        return shortcuts.JaxShortcut(sys.modules["jax"])

    def importer(self, like: Any) -> Any:
        return functools.partial(_from_dlpack, like=like) if "jax" in sys.modules else None

    def copier(self, like: Any) -> Any:
        return _copy

"""JAX's typed random keys, which travel as their `key_data`."""

import functools
import sys
from typing import Any

from tntcomm._frameworks.jax_placement import plain_settings


def are_keys(array: Any) -> bool:
    dtypes = sys.modules["jax"].dtypes
    return bool(dtypes.issubdtype(array.dtype, dtypes.prng_key))


@functools.cache
def form_of_one(dtype: Any) -> Any:
    """Return the shape and the dtype of one key's data, as a `ShapeDtypeStruct`."""
    jax = sys.modules["jax"]
    return jax.eval_shape(jax.random.key_data, jax.ShapeDtypeStruct((), dtype))


def impl_of(keys: Any) -> Any:
    """Return the generator's name, or an object for one that the user has defined."""
    return sys.modules["jax"].random.key_impl(keys)


def data_of(keys: Any) -> Any:
    with plain_settings():
        return sys.modules["jax"].random.key_data(keys)


def from_data(data: Any, impl: Any) -> Any:
    with plain_settings():
        return sys.modules["jax"].random.wrap_key_data(data, impl=impl)

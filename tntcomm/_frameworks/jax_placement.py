"""Puts a result where its input lies: on that device, in that memory, and committed only if it is.

JAX moves an uncommitted array to wherever it is needed, and refuses to move a committed one. It
also compiles a function anew when an argument changes from one to the other.
"""

import contextlib
import importlib
import sys
from collections.abc import Iterator
from typing import Any

from tntcomm._frameworks import jax_private


@contextlib.contextmanager
def plain_settings() -> Iterator[None]:
    """The caller's settings would narrow 64-bit types, forbid a transfer, or trace it."""
    jax = sys.modules["jax"]
    # Before 0.8 this switch was experimental.
    switches = jax if hasattr(jax, "enable_x64") else importlib.import_module("jax.experimental")
    with switches.enable_x64(True), jax.transfer_guard("allow"), jax.ensure_compile_time_eval():
        yield


def _sharding_for(array: Any, like: Any) -> Any:
    """A mesh of one device may name the dimensions of `like`, which a gather can change."""
    jax, sharding = sys.modules["jax"], like.sharding
    if array.ndim == like.ndim or not isinstance(sharding, jax.NamedSharding):
        return sharding
    return jax.NamedSharding(sharding.mesh, jax.P(), memory_kind=sharding.memory_kind)


def _uncommitted(array: Any) -> Any:
    """DLPack commits every array, and no public function undoes that without the host."""
    put = jax_private.batched_device_put()
    return put(array.aval, array.sharding, [array], list(array.devices()), False)


def place(array: Any, like: Any) -> Any:
    """`array` is NumPy's, or JAX's on this rank's GPU. `like` is None if the rank had no value."""
    jax = sys.modules["jax"]
    with plain_settings():
        if like is not None and like.committed:
            return jax.device_put(array, _sharding_for(array, like))
        if isinstance(array, jax.Array):
            return _uncommitted(array)
        if like is None:
            return jax.device_put(array)
        with jax.default_device(*like.sharding.device_set):
            return jax.device_put(array)

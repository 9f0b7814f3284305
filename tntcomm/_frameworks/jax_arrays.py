"""Which of JAX's arrays lie in one block of memory, and how a result becomes one."""

import sys
from typing import Any

import numpy as np

from tntcomm._arrays import dlpack, gpu
from tntcomm._arrays.kinds import Elements, Node, Tracing, View
from tntcomm._frameworks import jax_keys, jax_nodes, jax_placement, jax_private
from tntcomm._frameworks.dlpack_arrays import DLPack
from tntcomm._frameworks.jax_tracing import JaxTracing, is_tracer


def _from_dlpack(source: Any) -> Any:
    with jax_placement.plain_settings():
        return sys.modules["jax"].numpy.from_dlpack(source)


def _copy(array: Any) -> Any:
    with jax_placement.plain_settings():
        return array.copy()


def _check_dtype(value: Any) -> None:
    # JAX packs those of less than a byte.
    if value.dtype.name not in dlpack.TYPES and not jax_keys.are_keys(value):
        raise TypeError(f"tntcomm does not carry JAX's {value.dtype}; pass numpy.asarray() of it")


def traced_dtype(value: Any) -> Any:
    """Return the dtype in which it travels."""
    try:
        _check_dtype(value)
    except TypeError as error:
        raise TypeError(f"is a {type(value).__name__} that cannot be read: {error}") from None
    return np.dtype(
        (jax_keys.form_of_one(value.dtype) if jax_keys.are_keys(value) else value).dtype
    )


class Jax(JaxTracing, DLPack):
    title, may_export_copy, is_immutable, may_be_donated = "JAX", False, True, True

    def matches(self, value: Any) -> bool:
        return isinstance(value, getattr(sys.modules.get("jax"), "Array", ()))

    def unwrap(self, value: Any) -> Any:
        """Without `jit`, JAX passes these to the rules of a `custom_vjp` or `custom_jvp`."""
        if not jax_private.is_literal(value):
            return value
        with jax_placement.plain_settings():
            return sys.modules["jax"].numpy.asarray(value)

    def readable(self, value: Any) -> Any:
        _check_dtype(value)
        if value.is_deleted():
            raise TypeError("it was deleted or donated; pass the array that took its place")
        if (devices := len(value.sharding.device_set)) > 1:
            raise TypeError(
                f"it lies on {devices} devices; pass jax.device_get() of it, or its "
                "addressable_data(i) for one device's part"
            )
        return jax_keys.data_of(value) if jax_keys.are_keys(value) else value

    def view(self, value: Any) -> View:
        """A tracer's has its form alone."""
        if not is_tracer(value):
            return super().view(value)
        inner = jax_keys.form_of_one(value.dtype).shape if jax_keys.are_keys(value) else ()
        form = np.broadcast_to(np.zeros((), traced_dtype(value)), (*value.shape, *inner))
        return View(form, form.dtype, tracing=Tracing.SYMBOLIC)

    def elements_of(self, value: Any) -> Elements | None:
        if not jax_keys.are_keys(value):
            return None
        impl, ndim = jax_keys.impl_of(value), jax_keys.form_of_one(value.dtype).ndim
        return Elements("random keys", ndim, self.code, impl if isinstance(impl, str) else None)

    def shortcut(self, value: Any) -> Any:
        from tntcomm._frameworks import shortcuts

        if is_tracer(value) or jax_keys.are_keys(value):
            return None
        return shortcuts.JaxShortcut(sys.modules["jax"])

    def wrap(self, data: Any, dtype: np.dtype[Any], like: Any) -> Any:
        if "jax" not in sys.modules:
            return data.view(dtype)
        if like is not None and jax_keys.are_keys(like):
            array = self.wrap(data, dtype, jax_keys.data_of(like))
            return jax_keys.from_data(array, jax_keys.impl_of(like))
        array = super().wrap(data, dtype, like) if gpu.is_cupy(data) else data.view(dtype)
        return jax_placement.place(array, like)

    def receive_elements(self, data: Any, name: str | None) -> Any:
        if name is not None and "jax" in sys.modules:
            return jax_keys.from_data(self.receive(data, data.dtype), name)
        reason = "it has not imported JAX" if name else "their generator is not one of JAX's own"
        raise TypeError(
            f"the sender's value holds random keys, which this rank cannot build, as {reason}; "
            "pass a value of the same form, in place of None or as out="
        )

    def importer(self, like: Any) -> Any:
        return _from_dlpack if "jax" in sys.modules else None

    def copier(self, like: Any) -> Any:
        return _copy

    def take_apart(self, value: Any) -> Node | None:
        return jax_nodes.take_apart(value, self.code)

    def make_node(self, cls: type, static: Any, children: list[Any]) -> Any:
        return jax_nodes.make(cls, static, children)


KIND = Jax()

"""Frees a variable's memory until it is assigned again. Reading it meanwhile fetches it."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tntcomm.keras import _private


def _overwrite(variable: Any, value: tf.Tensor) -> None:
    """The handle stays, and with it every function that was traced."""
    tf.raw_ops.AssignVariableOp(resource=variable.value.handle, value=value)


class _Absent(_private.Variable):  # type: ignore[misc]
    @property
    def value(self) -> Any:
        vars(self)["_tnt_absence"][1]()
        return self.value

    def _direct_assign(self, value: Any) -> None:
        object.__setattr__(self, "__class__", self.__dict__.pop("_tnt_absence")[0])
        _overwrite(self, tf.cast(value, self.value.dtype))


def is_absent(variable: Any) -> bool:
    return isinstance(variable, _Absent)


def release(variable: Any, fetch: Callable[[], None]) -> None:
    """`fetch` assigns the variable, or raises."""
    kind = vars(variable)["_tnt_absence"][0] if is_absent(variable) else type(variable)
    if not is_absent(variable):
        _overwrite(variable, tf.zeros([0], variable.value.dtype))
    vars(variable)["_tnt_absence"] = kind, fetch
    object.__setattr__(variable, "__class__", _Absent)

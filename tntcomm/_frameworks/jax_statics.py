"""What the ranks compare of the parts of a pytree that do not travel. It holds no addresses.

Those parts are a node's static data, and the *staying* leaves, such as activation functions.
"""

import contextlib
import copyreg
import enum
import functools
import types
import zlib
from typing import Any

import numpy as np

from tntcomm._arrays import attributes, literals

_DEEPEST = 20
_NUMBERS = int | float | complex | np.number


def _own_name(value: Any) -> tuple[str, str] | None:
    """Return the module and the qualified name of a function or a class."""
    if not callable(value):
        return None
    name = getattr(value, "__qualname__", None) or getattr(value, "__name__", None)
    return (str(getattr(value, "__module__", "")), name) if isinstance(name, str) else None


def _title(value: Any) -> str:
    """Return the name of a function or a class, or else that of the value's class."""
    if (found := _own_name(value)) is None:
        return type(value).__name__
    title = ".".join(found).replace("__mp_main__", "__main__")  # a script in a spawned process
    if isinstance(value, types.FunctionType) and value.__name__ == "<lambda>":
        code = value.__code__
        body = repr((code.co_code, code.co_names, comparable(code.co_consts)))
        return f"{title} with code {zlib.crc32(body.encode()):08x}"
    return title


def comparable(static: Any, depth: int = 0) -> Any:
    """Return static data as a literal. Of a function or an unknown object, that is only a name."""
    is_unit = type(static).__name__.endswith("Unit")  # of astropy, pint and their relatives
    if is_unit or isinstance(static, enum.Enum | np.dtype | np.generic):
        return str(static)
    if isinstance(static, int | float | str | bytes | None):
        return static
    if isinstance(static, functools.partial):
        static = static.func, static.args, static.keywords
    if depth == _DEEPEST or not isinstance(static, tuple | list | dict | set | frozenset):
        return _title(static)
    entries = static.items() if isinstance(static, dict) else static
    items = [comparable(entry, depth + 1) for entry in entries]
    return tuple(items if isinstance(static, tuple | list) else sorted(items, key=repr))


def _is_code(value: Any) -> bool:
    """Whether it is a class, or a function that its module defines, and so part of the program."""
    found = _own_name(value)
    is_global = found is not None and literals.find_global(*found) is value
    return is_global or isinstance(value, type | types.ModuleType | np.ufunc)


def _shows_its_state(value: Any) -> bool:
    """Whether its attributes are all that it holds. A set or an object of C holds more."""
    try:
        make, arguments, _, *items = tuple(object.__reduce_ex__(value, 2))
    except (TypeError, ValueError):
        return False
    is_blank = make is vars(copyreg)["__newobj__"] and len(arguments) == 1 and not any(items)
    return is_blank and all("__getstate__" not in vars(cls) for cls in type(value).__mro__[:-1])


def _captured(function: types.FunctionType) -> dict[str, Any]:
    own = vars(function)
    if "__wrapped__" in own:  # the others are copies of that function's, or describe it
        own = {"function": own["__wrapped__"]}
    found = {**own, **(function.__kwdefaults__ or {})}
    if function.__defaults__:
        found["defaults"] = function.__defaults__
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # the variable has no value yet
            found[name] = cell.cell_contents
    return found


def _arguments(value: Any) -> dict[str, Any] | None:
    """Return what a function has been bound to, or None if the value is no function."""
    if isinstance(value, functools.partial):
        return {"function": value.func, "arguments": value.args, "keywords": value.keywords}
    if isinstance(value, types.MethodType):
        return {"self": value.__self__}
    if isinstance(value, types.FunctionType):
        return _captured(value)
    is_jaxs = type(value).__module__.partition(".")[0] in ("jax", "jaxlib")
    if is_jaxs and hasattr(value, "__wrapped__"):  # by `jit` or `custom_jvp`, say
        return {"function": value.__wrapped__}
    return None


def _spell(value: Any, owners: tuple[int, ...], is_argument: bool) -> str:
    """Raise TypeError with the name of a class that holds data. A function's numbers are none."""
    if id(value) in owners:
        return "..."
    if isinstance(value, enum.Enum | np.dtype | bool):
        return str(value)
    if isinstance(value, str | bytes | types.EllipsisType | None):
        return repr(value)
    if is_argument and isinstance(value, _NUMBERS):
        return repr(value)
    if _is_code(value):
        return value.__name__ if isinstance(value, types.ModuleType) else _title(value)
    if len(owners) == _DEEPEST:
        raise TypeError(f"{type(value).__name__} more than {_DEEPEST} levels deep")
    inner = functools.partial(_spell, owners=(*owners, id(value)), is_argument=is_argument)
    if type(value) is dict:
        entries = (f"{inner(key)}: {inner(item)}" for key, item in value.items())
        return f"{{{', '.join(sorted(entries))}}}"
    if type(value) is list or (isinstance(value, tuple) and not attributes.of(value)):
        return f"[{', '.join(map(inner, value))}]"
    if (held := _arguments(value)) is not None:
        inner = functools.partial(inner, is_argument=True)
    elif _shows_its_state(value):
        held = attributes.of(value)
    else:
        raise TypeError(type(value).__name__)
    parts = ", ".join(f"{name}={inner(held[name])}" for name in sorted(held))
    return f"{_title(value)}({parts})" if parts else _title(value)


def spell(leaf: Any) -> str:
    """Return all there is to a staying leaf. Raise TypeError if it may hold data."""
    try:
        return _spell(leaf, (), is_argument=False)
    except TypeError as error:
        title = type(leaf).__name__
        within = "" if str(error) == title else f" that holds a {error}"
        raise TypeError(
            f"is a {title}{within}, which would keep this rank's old value; make its arrays and "
            "numbers leaves of the pytree, or leave it out"
        ) from None

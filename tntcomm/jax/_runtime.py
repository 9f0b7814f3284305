"""Connects to the JAX that is installed: the handlers for XLA, and the effect of a call."""

import contextlib
import ctypes
import importlib.util
from collections.abc import Iterator

import jax

from tntcomm._api.ffi import signals, table
from tntcomm._frameworks import jax_private

HANDLERS = "tnt_collective", "tnt_sendrecv"
# For each of JAX's platforms: its name in XLA's registry, and how its handlers' symbols end.
PLATFORMS = {"cpu": ("cpu", ""), "cuda": ("CUDA", "_cuda")}
_OLDEST, _NEWEST_TESTED = (0, 10), (0, 12)
IS_UNTESTED = jax.__version_info__[:2] > _NEWEST_TESTED


@contextlib.contextmanager
def needing_jaxs_names() -> Iterator[None]:
    """Say which release to install, if this one lacks what the block uses."""
    try:
        if jax.__version_info__ < _OLDEST:
            raise ImportError("it is too old")
        yield
    except Exception as error:
        oldest, newest = (".".join(map(str, each)) for each in (_OLDEST, _NEWEST_TESTED))
        raise ImportError(
            f"tntcomm's calls cannot be traced by JAX {jax.__version__}: {error}. Install a "
            f"release from {oldest} to {newest}, or a newer tntcomm. "
            "Calls outside jit, grad and the other transforms work all the same."
        ) from error


def _load() -> ctypes.CDLL:
    spec = importlib.util.find_spec("tntcomm.jax._ops_library")
    loaded = spec and ctypes.CDLL(spec.origin)
    if not (loaded and loaded.tnt_use_table(ctypes.c_void_p(table.ADDRESS))):
        raise ImportError("tntcomm's handlers for JAX were not built; install tntcomm again")
    signals.serve("jax", runs_ahead=True)
    return loaded


def _build_errors_in_python() -> None:
    """Let a signal handler's exception take the place of the error of the call that it has ended.

    JAX builds that error in C++. So a KeyboardInterrupt would be raised only when Python code next
    runs, by which time the error has passed the user's `except`.
    """
    build = jax.errors.JaxRuntimeError.__init__
    jax.errors.JaxRuntimeError.__init__ = lambda *given, **named: build(*given, **named)


_library = _load()

with needing_jaxs_names():
    from jax.extend.core import Effect

    class _InOrder(Effect):  # type: ignore[misc]
        def __repr__(self) -> str:
            """JAX prints this as it refuses a function that runs on several devices."""
            return "calls of tntcomm (make them outside shard_map, pmap and any sharded jit)"

    _build_errors_in_python()
    IN_ORDER = _InOrder()
    TOKEN = jax_private.abstract_token()
    jax_private.declare_ordered(IN_ORDER)
    for _name in HANDLERS:
        for _platform, _ending in PLATFORMS.values():
            _handler = jax.ffi.pycapsule(_library[_name + _ending])
            # Here XLA checks that it still has the version of the interface that a handler uses.
            jax.ffi.register_ffi_target(_name, _handler, _platform)

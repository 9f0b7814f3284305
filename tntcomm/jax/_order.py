"""Keeps a thread's calls behind the compiled ones that JAX has launched and not yet run.

JAX has a *token* for each thread, which is ready once its last computation with a call has ended.
Only the main thread runs ahead, so that threads may take turns on a group.
"""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

import jax

from tntcomm._api.ffi import table
from tntcomm._frameworks import jax_private
from tntcomm.jax import _runtime

_main_tokens: dict[Any, Any] = {}


@contextlib.contextmanager
def raising_our_errors() -> Iterator[None]:
    """XLA passes on only an error's text."""
    try:
        yield
    except (jax.errors.JaxRuntimeError, ValueError) as failure:
        _tokens().pop(_runtime.IN_ORDER, None)  # or it would fail every later computation
        if error := table.error_quoted_in(str(failure)):
            if advice := str(failure).partition(str(error))[2].strip():
                error.add_note(advice)
            raise error from failure
        raise


def _await(token: Any) -> None:
    with raising_our_errors():
        token.block_until_ready()


def _is_users_worker() -> bool:
    """A thread that Python has not started is XLA's. Its callback may be what a token awaits."""
    thread = threading.current_thread()
    return thread is not threading.main_thread() and not thread.name.startswith("Dummy-")


def _await_earlier() -> Any:
    """Return this thread's token, or None. Raise once if its computation has failed."""
    if jax_private.is_repeating_for_nan():
        raise FloatingPointError(
            "a function gave a NaN or an infinity, at or after this call of tntcomm. JAX cannot "
            "run it again to find the place, as this rank alone would repeat the call"
        ) from None
    ahead, token = _main_tokens.get(_runtime.IN_ORDER), _tokens().get(_runtime.IN_ORDER)
    if ahead is not None and ahead is not token and _is_users_worker():
        with contextlib.suppress(jax.errors.JaxRuntimeError):  # the main thread gets that
            ahead.block_until_ready()
    if token is not None:
        _await(token)
    return token


def _note_launch(token: Any) -> None:
    global _main_tokens
    if threading.current_thread() is threading.main_thread():
        _main_tokens = _tokens()
    else:
        _await(token)


def await_calls() -> None:
    if _await_earlier() is not None:
        _tokens().pop(_runtime.IN_ORDER, None)  # so that the next call need not ask again


with _runtime.needing_jaxs_names():
    _tokens = jax_private.thread_tokens()
    jax_private.watch_computations(_runtime.IN_ORDER, _await_earlier, _note_launch)

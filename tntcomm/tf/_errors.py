"""How the core's errors appear when an op raises them."""

import tensorflow as tf

from tntcomm._errors import CommError, CommTimeoutError, MismatchError

_KINDS = {
    MismatchError: tf.errors.FailedPreconditionError,
    CommTimeoutError: tf.errors.DeadlineExceededError,
}


def as_op_error(error: CommError) -> Exception:
    kind = _KINDS.get(type(error), tf.errors.AbortedError)
    return kind(None, None, f"tntcomm.{type(error).__name__}: {error}")  # type: ignore[no-any-return]


def stands_for(error: Exception | None, kind: type[CommError]) -> bool:
    """Only the text tells, as XLA and Keras change an error's class."""
    return f"tntcomm.{kind.__name__}" in str(error)

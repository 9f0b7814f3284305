"""A gradient tape whose gradients are those of the whole group."""

from typing import Any, NoReturn, Self

import tensorflow as tf

from tntcomm._api.group import Group
from tntcomm._frameworks.tensors import backing
from tntcomm.tf import _gating, _gradients

# An attribute of a variable: whether the whole job combined its last gradient.
_SHARED = "_tntcomm_shared"


def has_seen(variable: Any) -> bool:
    """Whether a tape has been asked for the variable's gradient."""
    return hasattr(backing(variable), _SHARED)


def is_shared_by_job(variable: Any) -> bool:
    return getattr(backing(variable), _SHARED, False)


def _decide(combined: _gradients.Combined, own: Any) -> Any:
    """Give a gradient the kind that this rank's own has; where that is None, make it dense."""
    if not isinstance(combined, _gradients.Undecided):
        return combined
    slices = combined.slices
    if not isinstance(slices, tf.IndexedSlices):
        return slices
    if own is None:
        return tf.convert_to_tensor(slices)

    def merge_repeated_rows() -> tuple[tf.Tensor, tf.Tensor]:
        indices, positions = tf.unique(slices.indices)
        return indices, tf.math.unsorted_segment_sum(slices.values, positions, tf.size(indices))

    # Optimizers treat repeated rows unlike their dense sum, which a rank with None now holds.
    indices, values = tf.cond(
        combined.lacking_somewhere, merge_repeated_rows, lambda: (slices.indices, slices.values)
    )
    return tf.IndexedSlices(values, indices, slices.dense_shape)


class DistributedGradientTape:
    """Wraps a `tf.GradientTape`, before or after it records, to combine all ranks' gradients.

    Gradients are sent while the backward pass still goes on. A gradient that is None on some
    ranks counts as zero there. One that is None on all stays None in eager code. Inside
    `tf.function` it is zero, and Keras's optimizers skip it as they skip None. Sparse gradients
    stay sparse. Other attributes are the tape's own.

    Args:
        tape: The tape to wrap.
        op: "mean" or "sum".
        compression: "fp16" or "bf16" sends dense gradients as 16-bit floats.
        group: The ranks that take part; by default, the whole job.
    """

    __module__ = "tntcomm.tf"

    def __init__(
        self,
        tape: tf.GradientTape,
        *,
        op: str = "mean",
        compression: str | None = None,
        group: Group | None = None,
    ) -> None:
        if not isinstance(tape, tf.GradientTape):
            raise TypeError(f"tape must be a tf.GradientTape, not {tape!r}")
        self._tape = tape
        self._call = _gradients.reduction(op, compression, group)

    def gradient(self, target: Any, sources: Any, *arguments: Any, **keywords: Any) -> Any:
        """As `tf.GradientTape.gradient`, combined over the group."""
        own = tf.nest.flatten(self._tape.gradient(target, sources, *arguments, **keywords))
        return tf.nest.pack_sequence_as(sources, self._combine(own, tf.nest.flatten(sources)))

    def _is_local(self, source: Any) -> bool:
        return False

    def _combine(self, own: list[Any], sources: list[Any]) -> list[Any]:
        """The gradient of a local source comes back as None."""
        shared = [None if self._is_local(source) else source for source in sources]
        combined = _gradients.combine(self._call, own, shared).gradients
        gradients = list(map(_decide, combined, own))
        is_traced = tf.inside_function() and tf.compat.v1.executing_eagerly_outside_functions()
        for index, variable in enumerate(map(backing, sources)):
            if not isinstance(variable, tf.Variable):
                continue
            setattr(variable, _SHARED, shared[index] is not None and self._call.group is None)
            if is_traced and (each := combined[index]) is not None:
                is_present = None
                if own[index] is None and isinstance(each, _gradients.Undecided):
                    is_present = each.is_dense | each.is_sparse
                _gating.note(variable, gradients[index], is_present)
        return gradients

    def __enter__(self) -> Self:
        self._tape.__enter__()
        return self

    def __exit__(self, *exception: Any) -> None:
        self._tape.__exit__(*exception)

    def __reduce__(self) -> NoReturn:
        raise TypeError("a DistributedGradientTape cannot be copied or pickled; wrap another tape")

    def __getattr__(self, name: str) -> Any:
        return getattr(self._tape, name)

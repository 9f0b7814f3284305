"""A gradient tape whose gradients are those of the whole group.

A graph cannot return None for a gradient that turns out, when it runs, to be absent on all ranks.
The tape returns zeros, and leaves a note by which a Keras optimizer skips that variable.
"""

import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any, NoReturn, Self

import tensorflow as tf

from tntcomm._api.group import Group
from tntcomm._frameworks.tensors import backing
from tntcomm.tf import _gradients, _tf_private

# An attribute of a graph. By each variable's id, it lists the gradients that tapes gave, each with
# a tensor that tells whether some rank had one, or with None if this rank did.
_NOTES = "_tntcomm_gradients"
# Two attributes of a variable. The first holds that tensor's last value, for an optimizer that runs
# outside the tape's graph. The second tells whether the whole job combined its last gradient.
_PRESENCE, _SHARED = "_tntcomm_presence", "_tntcomm_shared"


def has_seen(variable: Any) -> bool:
    """Whether a tape has been asked for the variable's gradient."""
    return hasattr(backing(variable), _SHARED)


def is_shared_by_job(variable: Any) -> bool:
    return getattr(backing(variable), _SHARED, False)


def _note(variable: tf.Variable, gradient: Any, is_present: tf.Tensor | None) -> None:
    graph = tf.compat.v1.get_default_graph()
    setattr(graph, _NOTES, notes := getattr(graph, _NOTES, {}))
    notes.setdefault(id(variable), []).append((gradient, is_present))
    if is_present is not None and not hasattr(variable, _PRESENCE):
        with tf.init_scope(), tf.device(variable.device), _tf_private.plain_variables():
            setattr(variable, _PRESENCE, tf.Variable(True, trainable=False))
    if hasattr(variable, _PRESENCE):
        getattr(variable, _PRESENCE).assign(True if is_present is None else is_present)


def _notes_on(variable: tf.Variable) -> Iterator[tuple[Any, tf.Tensor | None]]:
    graph = tf.compat.v1.get_default_graph()
    while graph.building_function:
        yield from getattr(graph, _NOTES, {}).get(id(variable), ())
        graph = graph.outer_graph


def _must_update(variable: tf.Variable, gradient: Any) -> tf.Tensor | None:
    """Return None if the optimizer must update the variable whatever happens at run time."""
    last = getattr(variable, _PRESENCE, None)
    if last is None:
        return None
    notes = list(_notes_on(variable))
    # A gradient that was clipped or scaled on its way is another tensor, so any note may be its.
    notes = [note for note in notes if note[0] is gradient] or notes
    flags = [flag for _, flag in notes if flag is not None] if notes else [last.read_value()]
    last.assign(True)  # the next gradient may come from a plain tape
    if not flags:
        return None
    values = gradient.values if isinstance(gradient, tf.IndexedSlices) else gradient
    return tf.reduce_all(flags) | tf.reduce_any(tf.not_equal(values, tf.zeros_like(values)))


def _apply_present(
    plain: Callable[..., Any], optimizer: Any, grads: list[Any], variables: list[Any]
) -> None:
    """Apply the gradients, but leave each variable and its state alone where they are absent."""
    flags = {
        id(backing(x)): _must_update(backing(x), g) for g, x in zip(grads, variables, strict=True)
    }
    gated = [x for x in variables if flags[id(backing(x))] is not None]
    if not gated:
        plain(optimizer, grads, variables)
        return
    update_step, decay = optimizer.update_step, optimizer._apply_weight_decay

    def gate(variable: Any, action: Callable[..., Any], *arguments: Any) -> None:
        def act() -> None:
            action(*arguments)

        flag = flags.get(id(backing(variable)))
        act() if flag is None else tf.cond(flag, act, lambda: None)

    def gated_decay(chosen: list[Any]) -> None:
        for variable in chosen if optimizer.weight_decay is not None else []:
            gate(variable, decay, [variable])

    attributes = vars(optimizer)
    gates = {
        "update_step": lambda g, x, rate: gate(x, update_step, g, x, rate),
        "_apply_weight_decay": gated_decay,
    }
    earlier = {name: attributes[name] for name in gates if name in attributes}
    attributes.update(gates)
    try:
        plain(optimizer, grads, variables)
    finally:
        for name in gates:
            del attributes[name]
        attributes.update(earlier)
    for variable in gated:
        if variable.constraint is not None:
            gate(variable, lambda x: x.assign(x.constraint(x)), variable)
            # Keras goes on to constrain all the variables that this list holds.
            variables[:] = [each for each in variables if each is not variable]


@functools.cache
def _teach(kind: Any) -> None:
    """Wrap a method that `apply` calls, as a step may look up `apply` before the tape's note."""
    plain = getattr(kind, "_backend_apply_gradients", None)
    if plain is None:
        raise _tf_private.bypassed("_backend_apply_gradients")

    @functools.wraps(plain)
    def wrapped(optimizer: Any, grads: list[Any], trainable_variables: list[Any]) -> None:
        _apply_present(plain, optimizer, grads, trainable_variables)

    kind._backend_apply_gradients = wrapped


def _teach_keras() -> None:
    keras = sys.modules.get("keras")
    if keras and keras.__version__.startswith("3.") and keras.backend.backend() == "tensorflow":
        _teach(keras.optimizers.Optimizer)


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
                    _teach_keras()
                _note(variable, gradients[index], is_present)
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

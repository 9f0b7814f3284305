"""Keeps Keras from choosing XLA for a model that communicates.

Keras turns XLA on where there is a GPU, and that is where the collectives cannot use it. If Keras
bypasses these wrappers, the first collective raises an error that names the remedy.
"""

import inspect
import weakref
from collections.abc import Iterator
from typing import Any

import keras
import tensorflow as tf

from tntcomm.keras import _copying, _private, _sharing
from tntcomm.tf._wrapping import wrap

_chosen_by_user = weakref.WeakSet[keras.Model]()


def _parts(model: keras.Model) -> Iterator[Any]:
    """Yield the layers, and the optimizers that they hold."""
    for layer in _private.all_layers(model):
        yield layer
        yield from map(_private.unscaled, _sharing.held_optimizers(layer))


def _avoid_xla(model: keras.Model) -> None:
    if (
        model not in _chosen_by_user
        and model.jit_compile
        and tf.config.list_physical_devices("GPU")
        and any(map(_copying.setup_of, _parts(model)))
    ):
        model.jit_compile = False


def _compile(plain: Any, model: keras.Model, *arguments: Any, **keywords: Any) -> None:
    plain(model, *arguments, **keywords)
    given = inspect.signature(plain).bind(model, *arguments, **keywords).arguments
    _chosen_by_user.discard(model)
    if given.get("jit_compile", "auto") != "auto":
        _chosen_by_user.add(model)
    _avoid_xla(model)


def _compile_from_config(plain: Any, model: keras.Model, config: Any) -> None:
    """A config holds what "auto" came to, so it does not show that the user chose."""
    plain(model, config)
    _chosen_by_user.discard(model)


def _make_train_function(plain: Any, model: keras.Model, *arguments: Any, **keywords: Any) -> Any:
    _avoid_xla(model)  # its optimizer may have been distributed since `compile`
    return plain(model, *arguments, **keywords)


def install() -> None:
    # Keras loads no optimizer for a model whose `compile` differs from that of this base class.
    trainer = next(kind for kind in keras.Model.__mro__ if "compile" in vars(kind))
    wrap(trainer, "compile", _compile)
    wrap(keras.Model, "compile_from_config", _compile_from_config)
    wrap(keras.Model, "make_train_function", _make_train_function)

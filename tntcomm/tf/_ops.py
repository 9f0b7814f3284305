"""Loads the custom ops, and calls them on flat lists of tensors."""

import ctypes
import importlib.util
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tntcomm._api.ffi import signals, table
from tntcomm._frameworks import tensors
from tntcomm._settings import tensorflow_uses_nccl
from tntcomm.tf import _order, _tf_private

_LEAVES_STAY_ON_GPU = tensorflow_uses_nccl()


def _load() -> ctypes.CDLL:
    spec = importlib.util.find_spec("tntcomm.tf._ops_library")
    if spec is None:
        raise ImportError("tntcomm's TensorFlow ops were not built; install tntcomm again")
    loaded = ctypes.CDLL(spec.origin)
    loaded.tnt_register_ops.restype = loaded.tnt_register_xla.restype = ctypes.c_char_p
    direct = tensors.GPU.encode() if _LEAVES_STAY_ON_GPU else b""
    if problem := loaded.tnt_register_ops(ctypes.c_void_p(table.ADDRESS), direct):
        raise ImportError(
            f"tntcomm's ops cannot load in TensorFlow {tf.__version__}: {problem.decode()}. "
            "They need TensorFlow 2.17 or later."
        )
    signals.serve("tensorflow", "tensorflow.python.framework.errors_impl")
    return loaded


library = _load()


def gpu() -> int | None:
    """Return the GPU in whose memory the ops' kernels may find their leaves."""
    visible = tf.config.get_visible_devices(tensors.GPU) if _LEAVES_STAY_ON_GPU else []
    if len(visible) > 1:
        raise ValueError(
            f"with TNTCOMM_TF_NCCL=1 a rank must see one GPU, and TensorFlow sees {len(visible)}; "
            "call tntcomm.init() before it starts"
        )
    return tensors.gpu_ordinal(0) if visible else None


def _apply(name: str, site: int, dtypes: Sequence[tf.DType], **inputs: Any) -> list[tf.Tensor]:
    attributes = {"Tout": list(dtypes), "site": site, "process": table.PROCESS}
    results = len(dtypes) + name.startswith("Start")
    with _order.next_turn() as token:
        return _tf_private.apply_op(
            f"Tntcomm{name}", results, inputs | {"token": token}, attributes
        )


def _op_name(collective: str) -> str:
    return collective.title().replace("_", "")


def run(
    collective: str, site: int, inputs: list[tf.Tensor], dtypes: Sequence[tf.DType]
) -> list[tf.Tensor]:
    return _apply(_op_name(collective), site, dtypes, inputs=inputs)


def start(
    collective: str, site: int, inputs: list[tf.Tensor], dtypes: Sequence[tf.DType]
) -> tf.Tensor:
    """Return a ticket for `finish`."""
    return _apply(f"Start{_op_name(collective)}", site, dtypes, inputs=inputs)[-1]


def is_done(ticket: tf.Tensor) -> bool:
    """In eager code, return whether `finish` would return or raise at once."""
    return bool(library.tnt_is_done(ctypes.c_int64(int(ticket))))


def finish(site: int, ticket: tf.Tensor, dtypes: Sequence[tf.DType]) -> list[tf.Tensor]:
    return _apply("Finish", site, dtypes, ticket=ticket)


def finish_on_host(site: int, ticket: tf.Tensor, dtypes: Sequence[tf.DType]) -> list[tf.Tensor]:
    return _apply("FinishOnHost", site, dtypes, ticket=ticket)

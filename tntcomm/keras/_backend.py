"""Importing this checks that Keras runs on TensorFlow."""

import importlib.util

if importlib.util.find_spec("keras") is None:
    raise ImportError("tntcomm.keras needs Keras 3 and TensorFlow: pip install tensorflow")

import keras

VERSION = tuple(map(int, keras.__version__.split(".")[:2]))
if not (3, 14) <= VERSION < (4, 0):
    raise ImportError(
        f"tntcomm.keras needs Keras 3.14 or a later Keras 3, not {keras.__version__}: "
        "pip install 'keras>=3.14,<4'"
    )
_OTHER_BACKENDS = {
    "torch": 'call torch.distributed.init_process_group("tntcomm") and use the plain Keras model, '
    "which then trains on all ranks; see the manual's page on PyTorch",
    "jax": "pass the gradients through tntcomm.allreduce in your optimizer's apply(); see \"Keras "
    "on JAX\" in the manual's page on JAX",
}
if (_backend := keras.backend.backend()) != "tensorflow":
    raise ImportError(
        f"tntcomm.keras needs Keras's TensorFlow backend, not {_backend!r}; "
        "set KERAS_BACKEND=tensorflow"
        + (f". Or {_OTHER_BACKENDS[_backend]}." if _backend in _OTHER_BACKENDS else "")
    )

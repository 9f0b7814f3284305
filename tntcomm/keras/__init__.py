"""Data-parallel training for Keras 3 on TensorFlow."""

from tntcomm.keras import _backend as _backend  # refuses other backends before the rest loads
from tntcomm.keras import callbacks, layers
from tntcomm.keras._model import Model
from tntcomm.keras._optimizer import DistributedOptimizer, load_model
from tntcomm.keras._strategy import ParallelStrategy

__all__ = ["DistributedOptimizer", "Model", "ParallelStrategy", "callbacks", "layers", "load_model"]

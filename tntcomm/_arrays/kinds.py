"""The kinds of leaf. Ranks need not agree on kinds; each result has its input's."""

import enum


class Kind(enum.IntEnum):
    ARRAY = 0
    SCALAR = 1  # of NumPy
    NUMBER = 2  # of Python
    TENSOR = 3  # of TensorFlow
    CUPY = 4
    TORCH = 5
    JAX = 6
    DLPACK = 7  # of any other library

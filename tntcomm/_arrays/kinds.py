"""The types and kinds of leaf. Ranks need not agree on kinds; each result has its input's."""

import enum

# In the order of tnt_type; the code after the last is opaque.
TYPE_NAMES = (
    *("bool", "int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64"),
    *("float16", "bfloat16", "float32", "float64", "complex64", "complex128"),
)


class Kind(enum.IntEnum):
    ARRAY = 0
    SCALAR = 1  # of NumPy
    NUMBER = 2  # of Python
    TENSOR = 3  # of TensorFlow
    CUPY = 4
    TORCH = 5
    JAX = 6
    DLPACK = 7  # of any other library

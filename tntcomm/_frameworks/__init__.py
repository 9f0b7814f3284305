"""The kinds of array that tntcomm takes besides NumPy's. Importing this imports no framework."""

from tntcomm._arrays import kinds
from tntcomm._frameworks import cupy_arrays, dlpack_arrays, jax_arrays, pytorch, remedies, tensors


def register_all(tensorflow_ops: str) -> None:
    """`tensorflow_ops` names the module that serves traced calls, which lies above this one."""
    tensors.KIND.ops = tensorflow_ops
    for kind in (cupy_arrays.CuPy(), tensors.KIND, pytorch.PyTorch(), jax_arrays.Jax()):
        kinds.register(kind)
    kinds.register(dlpack_arrays.DLPack())
    kinds.ADVISERS.append(remedies.find)

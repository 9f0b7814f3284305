"""The kinds of array that tntcomm takes besides NumPy's. Importing this imports no framework."""

from tntcomm._arrays import kinds
from tntcomm._frameworks import cupy_arrays, dlpack_arrays, jax_arrays, pytorch, remedies, tensors


def register_all(tensorflow_ops: str, jax_ops: str, torch_autograd: str, torch_ops: str) -> None:
    """The arguments name the modules that serve traced calls, which lie above this one."""
    tensors.KIND.ops, jax_arrays.KIND.ops = tensorflow_ops, jax_ops
    torch = pytorch.PyTorch(torch_autograd, torch_ops)
    for kind in (cupy_arrays.CuPy(), tensors.KIND, torch, jax_arrays.KIND):
        kinds.register(kind)
    kinds.register(dlpack_arrays.DLPack())
    kinds.ADVISERS.append(remedies.find)
    torch.await_compiler()

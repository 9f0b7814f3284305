"""Arrays of other libraries, on the host."""

import ctypes
import itertools
import sys

import numpy as np
import pytest
from jobs import needs, on_ranks

import tntcomm as tnt


class Wrapped:
    """The least that a DLPack library offers."""

    def __init__(self, array, device=(1, 0)):
        self.array, self.device = array, device

    @classmethod
    def from_dlpack(cls, source):
        return cls(np.from_dlpack(source))

    def __array_namespace__(self):
        return Wrapped

    def __dlpack_device__(self):
        return self.device

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)


@on_ranks(2)
def test_any_dlpack_array_returns_in_kind():
    grid = np.arange(6.0).reshape(2, 3)
    total = tnt.allreduce({"a": Wrapped(grid.T) if tnt.get_rank() else grid.T})["a"]
    assert type(total) is [np.ndarray, Wrapped][tnt.get_rank()]
    assert np.array_equal(np.from_dlpack(total), 2 * grid.T)

    out = Wrapped(np.zeros((2, 6)))
    assert tnt.allgather(grid, 1, out=out) is out
    assert np.array_equal(out.array, np.hstack([grid, grid]))

    grid.flags.writeable = False
    frozen = Wrapped(grid)
    assert tnt.allreduce(frozen, out=frozen).array[1, 2] == 10
    assert grid[1, 2] == 5

    with pytest.raises(TypeError, match=r"x\[0\] is a Wrapped that cannot be read: .* type 10"):
        tnt.allreduce([Wrapped(grid, device=(10, 0))])


def test_an_export_that_is_not_the_arrays_memory():
    class Copying(Wrapped):
        def __dlpack__(self, **options):
            return self.array.copy().__dlpack__(**options)

    class Hollow(Wrapped):
        def __dlpack__(self, **_):
            capsule = self.array.__dlpack__()
            address = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
                ("PyCapsule_GetPointer", ctypes.pythonapi)
            )(capsule, b"dltensor")
            ctypes.c_void_p.from_address(address).value = None
            return capsule

    assert tnt.allreduce(Copying(np.ones(2))).array.tolist() == [1, 1]
    with pytest.raises(TypeError, match="out is a Copying that exports a copy"):
        tnt.allreduce(np.ones(2), out=Copying(np.zeros(2)))
    with pytest.raises(TypeError, match="x is a Hollow that cannot be read: it has no memory"):
        tnt.allreduce(Hollow(np.ones(2)))


@needs("scipy")
def test_scipys_sparse_formats_are_refused_with_the_remedy():
    from scipy import sparse

    for layout in ("bsr", "coo", "csc", "csr", "dia", "dok", "lil"):
        for name, data in itertools.product(("array", "matrix"), (np.eye(2), np.zeros((2, 2)))):
            x = getattr(sparse, f"{layout}_{name}")(data)
            message = rf"\[0\] is a {layout}_{name}, which is not a dense array; .* toarray\(\)"
            with pytest.raises(TypeError, match="x" + message):
                tnt.broadcast([x])
            with pytest.raises(TypeError, match="out" + message):
                tnt.allreduce([data], out=[x])


@on_ranks(1, new_processes=True)
def test_the_host_loads_nothing_for_gpus():
    from pathlib import Path

    tnt.init()
    tnt.allreduce([np.ones(3), Wrapped(np.ones(3))])
    assert not {"cupy", "cuda", "tntcomm._cuda.compiler"} & set(sys.modules)
    assert "libnccl" not in Path("/proc/self/maps").read_text()


@needs("torch")
@on_ranks(2, 120)
def test_pytorch():
    import torch

    rank = tnt.get_rank()
    for dtype in (torch.float32, torch.bfloat16, torch.float16, torch.int16, torch.complex64):
        x = torch.arange(6).reshape(2, 3).to(dtype).T
        total = tnt.allreduce(x * (rank + 1))
        assert total.dtype == dtype
        assert torch.equal(total, 3 * x)
        assert torch.equal(tnt.allgather(x, 1), torch.cat([x, x], 1))
        assert torch.equal(tnt.broadcast(None if rank else x), x)
    assert tnt.allreduce(torch.tensor(bool(rank)), "or").item() is True
    assert tnt.allreduce(torch.tensor([1j]).conj()).tolist() == [-2j]
    assert tnt.allreduce(torch.empty(0, 3)).shape == (0, 3)

    parameters = list(torch.nn.Linear(2, 2).parameters())
    tnt.broadcast(parameters, out=parameters)
    assert len(set(tnt.allgather(parameters[0].sum()).tolist())) == 1
    assert parameters[0].requires_grad

    for unreadable in (torch.eye(2).to_sparse(), torch.ones(1, device="meta")):
        with pytest.raises(TypeError, match=r"x\['w'\] is a Tensor that cannot be read"):
            tnt.allreduce({"w": unreadable})


@needs("jax")
@on_ranks(2, 120)
def test_jax():
    import jax

    jax.config.update("jax_platforms", "cpu")
    rank = tnt.get_rank()
    for dtype in ("float32", "bfloat16", "int8", "complex64"):
        x = jax.numpy.full((2, 3), rank + 1, dtype)
        for total in (tnt.allreduce(x), tnt.allreduce(x, out=x), tnt.allreduce([x] * 20)[7]):
            assert isinstance(total, jax.Array)
            assert (total.dtype, total.tolist()) == (x.dtype, [[3] * 3] * 2)
        assert x[0, 0] == rank + 1
        learned = tnt.broadcast(None if rank else [x[0], x])[1]
        assert (isinstance(learned, jax.Array), learned.tolist()) == (True, [[1] * 3] * 2)
    with pytest.raises(TypeError, match="gather cannot be used inside JAX's jit"):
        jax.jit(tnt.gather)(x)

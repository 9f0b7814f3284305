"""Joins small arrays of one dtype, as a callback spends about 100 µs on each that it is passed."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

_SMALL_BYTES = 256 << 10  # copying more would cost what it saves
# JAX would narrow these in the callback's thread, which `with jax.enable_x64()` does not reach.
_WIDE = ("float64", "int64", "uint64", "complex128")


class Packing:
    """It serves JAX's arrays outside the callback, and NumPy's inside."""

    def __init__(self, forms: Sequence[jax.ShapeDtypeStruct]) -> None:
        self._forms = forms
        packs: dict[Any, list[int]] = {}
        for index, form in enumerate(forms):
            is_small = form.size * form.dtype.itemsize <= _SMALL_BYTES
            packs.setdefault(form.dtype.name if is_small else index, []).append(index)
        self._packs = list(packs.values())
        self._dtypes = [forms[pack[0]].dtype for pack in self._packs]
        self.packed_forms = jax.eval_shape(lambda arrays: self.pack(arrays, jax.numpy), forms)

    def pack(self, arrays: Sequence[Any], library: Any) -> list[Any]:
        flat = [[arrays[index].reshape(-1) for index in pack] for pack in self._packs]
        packed = [library.concatenate(parts) if parts[1:] else parts[0] for parts in flat]
        return [each.view(np.uint32) if each.dtype.name in _WIDE else each for each in packed]

    def unpack(self, packed: Sequence[Any], library: Any) -> list[Any]:
        arrays = {}
        for pack, dtype, given in zip(self._packs, self._dtypes, packed, strict=True):
            joined = given.view(dtype) if dtype.name in _WIDE else given
            ends = np.cumsum([self._forms[index].size for index in pack])
            for index, part in zip(pack, library.split(joined, ends[:-1]), strict=True):
                arrays[index] = part.reshape(self._forms[index].shape)
        return [arrays[index] for index in range(len(arrays))]

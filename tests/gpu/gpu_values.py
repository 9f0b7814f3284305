"""Puts the leaves of the property tests on a GPU."""

import numpy as np
import properties
import values
from gpu_jobs import to_gpu, to_host

from tntcomm._arrays import gpu


def dress_on_gpu(array, seed):
    cupy, style = gpu.cupy(), np.random.default_rng(seed).integers(6)
    if style == 0 and array.ndim:
        return cupy.moveaxis(to_gpu(np.moveaxis(array, -1, 0).copy()), 0, -1)
    if style == 1 and array.ndim:
        return to_gpu(np.repeat(array, 2, axis=-1))[..., ::2]
    if style == 2 and array.ndim:
        return to_gpu(array[::-1].copy())[::-1]
    if style == 3 and array.ndim:  # contiguous, but off a 16-byte boundary
        return to_gpu(np.concatenate([array[:1], array]))[1:] if len(array) else to_gpu(array)
    return to_gpu(array)


class OnGpu(values.Holder):
    """Most leaves are on the GPU. In one example of five, the ranks differ in which."""

    def dress(self, array, leaf, seed, rank, writable):
        lot = leaf.seed + seed + rank * (seed % 5 == 0)
        if array.dtype not in values.NUMERIC or lot % 4 == 3:
            return super().dress(array, leaf, seed, rank, writable)
        return self.on_gpu(array, [seed, leaf.seed, rank, writable], writable)

    def on_gpu(self, array, seed, writable):
        return dress_on_gpu(array, seed)

    def to_numpy(self, value):
        return to_host(value)

    def share_memory(self, one, other):
        if not gpu.is_cupy(one):
            return not gpu.is_cupy(other) and super().share_memory(one, other)
        return 0 not in one.shape and one.data.ptr == other.data.ptr


def check_properties(holder):
    examples = properties.examples_for_job() // 2
    for name in properties.PROPERTIES:
        properties.check_property(name, holder, examples)
    for name in properties.FURTHER_PROPERTIES:
        properties.check_property(name, holder, examples // 2)

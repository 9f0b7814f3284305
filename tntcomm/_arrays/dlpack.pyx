"""Corrects the label on a DLPack capsule as it passes from one library to another."""

cimport cython
cimport numpy as cnp
from cpython.pycapsule cimport PyCapsule_GetPointer, PyCapsule_IsValid

import numpy as np

from tntcomm._native.codes import TYPE_NAMES

cnp.import_array()

CPU, CUDA, CUDA_HOST, CUDA_MANAGED = ON_CPU, ON_CUDA, 3, 13

# DLPack's codes of the types that NumPy has only through ml_dtypes.
ML_TYPES = {
    "bfloat16": 4, "float8_e3m4": 7, "float8_e4m3": 8, "float8_e4m3b11fnuz": 9, "float8_e4m3fn": 10,
    "float8_e4m3fnuz": 11, "float8_e5m2": 12, "float8_e5m2fnuz": 13, "float8_e8m0fnu": 14,
}
TYPES = frozenset([*TYPE_NAMES, *ML_TYPES])  # all that can pass to NumPy
cdef dict ML_TYPES_BY_CODE = {code: name for name, code in ML_TYPES.items()}

cdef enum:
    READ_ONLY = 1


cdef bint _is_empty(const Tensor *tensor) noexcept:
    cdef int axis
    for axis in range(tensor.ndim):
        if tensor.shape[axis] == 0:
            return True
    return False


@cython.final
cdef class Relabelled:
    """Exports `source` with any of `ML_TYPES` as unsigned integers, which NumPy can take.

    `as_type` names the one that unsigned integers stand for instead. `device`, a DLPack type and
    number, takes the place of the source's.
    """

    cdef object source, device, as_type
    cdef readonly object was_type
    cdef readonly bint was_read_only

    def __init__(self, source, device=None, *, as_type=None):
        self.source, self.device, self.as_type = source, device, as_type

    def __dlpack_device__(self):
        return self.device or self.source.__dlpack_device__()

    def __dlpack__(self, **options):
        cdef Versioned *versioned
        cdef Tensor *tensor
        capsule = self.source.__dlpack__(**options)
        if PyCapsule_IsValid(capsule, b"dltensor_versioned"):
            versioned = <Versioned *>PyCapsule_GetPointer(capsule, b"dltensor_versioned")
            if versioned.major != 1:
                raise BufferError(f"it uses version {versioned.major} of DLPack")
            tensor, self.was_read_only = &versioned.tensor, versioned.flags & READ_ONLY
        else:
            tensor = <Tensor *>PyCapsule_GetPointer(capsule, b"dltensor")
        if tensor.data == NULL and not _is_empty(tensor):  # NumPy would allocate some
            raise BufferError("it has no memory; pass the dense array that it stands for")
        self.was_type = ML_TYPES_BY_CODE.get(tensor.type_code)
        if self.as_type or self.was_type:
            tensor.type_code = ML_TYPES[self.as_type] if self.as_type else UNSIGNED
        if self.device is not None:
            tensor.device_type, tensor.device_id = self.device
        return capsule

    def to_numpy(self):
        """NumPy itself takes a capsule that does not say for a read-only one."""
        cdef cnp.ndarray array = np.from_dlpack(self)
        if not self.was_read_only:
            cnp.PyArray_ENABLEFLAGS(array, cnp.NPY_ARRAY_WRITEABLE)
        return array

"""Corrects the label on a DLPack capsule as it passes from one library to another."""

cimport cython
cimport numpy as cnp
from cpython.pycapsule cimport PyCapsule_GetPointer, PyCapsule_IsValid
from libc.stdint cimport int32_t, uint8_t, uint16_t, uint32_t, uint64_t

import numpy as np

cnp.import_array()

CPU, CUDA, CUDA_HOST, CUDA_MANAGED = 1, 2, 3, 13

cdef enum:
    UNSIGNED = 1
    BFLOAT = 4
    READ_ONLY = 1

# The beginnings of DLTensor, with which DLManagedTensor begins, and of DLManagedTensorVersioned.
cdef struct Tensor:
    void *data
    int32_t device_type, device_id, ndim
    uint8_t type_code, bits
    uint16_t lanes

cdef struct Versioned:
    uint32_t major, minor
    void *manager
    void *deleter
    uint64_t flags
    Tensor tensor


@cython.final
cdef class Relabelled:
    """Exports `source` with bfloat16 as uint16, which NumPy can take, or the other way round.

    `device`, a DLPack type and number, takes the place of the source's.
    """

    cdef object source, device
    cdef bint as_bfloat16
    cdef readonly bint was_bfloat16, was_read_only

    def __init__(self, source, device=None, *, bint as_bfloat16=False):
        self.source, self.device, self.as_bfloat16 = source, device, as_bfloat16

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
        self.was_bfloat16 = tensor.type_code == BFLOAT
        if self.was_bfloat16 or self.as_bfloat16:
            tensor.type_code = BFLOAT if self.as_bfloat16 else UNSIGNED
        if self.device is not None:
            tensor.device_type, tensor.device_id = self.device
        return capsule

    def to_numpy(self):
        """NumPy itself takes a capsule that does not say for a read-only one."""
        cdef cnp.ndarray array = np.from_dlpack(self)
        if not self.was_read_only:
            cnp.PyArray_ENABLEFLAGS(array, cnp.NPY_ARRAY_WRITEABLE)
        return array

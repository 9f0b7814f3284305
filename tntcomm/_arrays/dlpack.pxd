# DLPack's structs, from version 1 of its ABI.

from libc.stdint cimport int32_t, int64_t, uint8_t, uint16_t, uint32_t, uint64_t

cdef enum:
    ON_CPU = 1
    ON_CUDA = 2

cdef enum:
    SIGNED, UNSIGNED, FLOAT, BFLOAT = 4, COMPLEX, BOOL

cdef struct Tensor:  # DLTensor, with which DLManagedTensor begins
    char *data
    int32_t device_type, device_id, ndim
    uint8_t type_code, bits
    uint16_t lanes
    int64_t *shape
    int64_t *strides  # in elements
    uint64_t byte_offset

cdef struct Versioned:  # DLManagedTensorVersioned
    uint32_t major, minor
    void *manager
    void (*deleter)(Versioned *) noexcept nogil
    uint64_t flags
    Tensor tensor

cdef struct ExchangeApi:  # DLPackExchangeAPI
    uint32_t major, minor
    void *previous
    void *allocate
    void *export_managed
    int (*import_managed)(Versioned *, void **array) except -1
    int (*describe)(void *array, Tensor *) except -1

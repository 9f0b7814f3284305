"""Loads the CUDA driver at run time, and readies a GPU for use."""

cimport cython
from libc.string cimport memset
from posix.dlfcn cimport RTLD_LAZY, dlerror, dlopen

import os

from tntcomm._errors import CommError

# The default pool returns its memory at each synchronisation, and getting it back takes long.
cdef uint64_t KEPT_POOL_BYTES = 256 * 1024 * 1024

cdef bint loaded = False
cdef dict opened = {}


cdef str explain_cuda(int error):
    cdef const char *text = NULL
    cu.GetErrorString(error, &text)
    return f"CUDA reported: {text.decode() if text != NULL else f'error {error}'}"


cdef int check(int error) except -1:
    if error:
        raise CommError(explain_cuda(error))
    return 0


cdef int _load() except -1:
    global loaded
    if loaded:
        return 0
    cdef void *library = dlopen(b"libcuda.so.1", RTLD_LAZY)
    if library == NULL:
        reason = os.fsdecode(dlerror())
        raise CommError(f"values on a GPU need NVIDIA's driver, which cannot be loaded: {reason}")
    cdef const char *lacking = tnt_find_cuda(&cu, library)
    if lacking != NULL:
        raise CommError(f"NVIDIA's driver lacks {lacking.decode()}; it must serve CUDA 12 or 13")
    check(cu.Init(0))
    loaded = True
    return 0


def has_current_gpu():
    """Return whether this thread has chosen a GPU, or used one."""
    cdef void *context = NULL
    _load()
    check(cu.CtxGetCurrent(&context))
    return context != NULL


cdef int _attribute(int device, int which) except -1:
    cdef int value = 0
    check(cu.DeviceGetAttribute(&value, which, device))
    return value


cdef void *_new_pool(int ordinal) except NULL:
    cdef tnt_pool_properties properties
    cdef void *pool
    memset(&properties, 0, sizeof(properties))
    properties.allocType = TNT_CU_MEM_ALLOCATION_TYPE_PINNED
    properties.location_type, properties.location_id = TNT_CU_MEM_LOCATION_TYPE_DEVICE, ordinal
    check(cu.MemPoolCreate(&pool, &properties))
    check(cu.MemPoolSetAttribute(pool, TNT_CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, &KEPT_POOL_BYTES))
    return pool


@cython.final
cdef class _Opened:
    cdef Gpu gpu

    def __cinit__(self, int ordinal):
        from tntcomm._cuda import compiler, libraries

        cdef int device
        cdef char bus[32]
        cdef void *module
        check(cu.DeviceGet(&device, ordinal))
        check(cu.DeviceGetPCIBusId(bus, sizeof(bus), device))
        check(cu.DevicePrimaryCtxRetain(&self.gpu.context, device))
        self.gpu.ordinal = ordinal
        self.gpu.identity = libraries.identity_for_nccl(bus)
        cdef bytes image = compiler.cached_kernels(
            10 * _attribute(device, TNT_CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)
            + _attribute(device, TNT_CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)
        )
        cdef int mode = push_context(&self.gpu)
        try:
            check(cu.ModuleLoadData(&module, <const char *>image))
            check(cu.ModuleGetFunction(&self.gpu.move_kernel, module, b"tnt_move_leaves"))
            check(cu.ModuleGetFunction(&self.gpu.fold_kernel, module, b"tnt_fold_operands"))
            check(cu.ModuleGetFunction(&self.gpu.spoil_kernel, module, b"tnt_spoil_results"))
            check(cu.StreamCreateWithPriority(
                &self.gpu.spare_stream, TNT_CU_STREAM_NON_BLOCKING, 0
            ))
            self.gpu.pool = _new_pool(ordinal)
            check(cu.EventCreate(&self.gpu.launched, TNT_CU_EVENT_DISABLE_TIMING))
        finally:
            pop_context(&self.gpu, mode)


cdef const Gpu *open_gpu(int ordinal) except NULL:
    if ordinal not in opened:
        _load()
        opened.setdefault(ordinal, _Opened(ordinal))
    return &(<_Opened>opened[ordinal]).gpu

# `cu` is filled in by the first `open_gpu`, which needs the GIL.

from libc.stdint cimport uint64_t

cdef extern from "cuda_api.h" nogil:
    enum:
        TNT_CUDA_ERROR_OUT_OF_MEMORY, TNT_CUDA_ERROR_NOT_READY, TNT_CU_STREAM_NON_BLOCKING
        TNT_CU_EVENT_DISABLE_TIMING, TNT_CU_MEMHOSTALLOC_DEVICEMAP
        TNT_CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR
        TNT_CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR
        TNT_CU_STREAM_CAPTURE_MODE_RELAXED, TNT_CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS
        TNT_CU_MEM_ALLOCATION_TYPE_PINNED, TNT_CU_MEM_LOCATION_TYPE_DEVICE
        TNT_CU_MEMPOOL_ATTR_RELEASE_THRESHOLD
    ctypedef struct tnt_ipc_handle:
        pass
    ctypedef struct tnt_pool_properties:
        int allocType, location_type, location_id
    ctypedef struct tnt_cuda_api:
        int Init(unsigned) nogil
        int GetErrorString(int, const char **) nogil
        int DeviceGet(int *, int) nogil
        int DeviceGetAttribute(int *, int, int) nogil
        int DeviceGetPCIBusId(char *, int, int) nogil
        int DevicePrimaryCtxRetain(void **, int) nogil
        int CtxGetCurrent(void **) nogil
        int CtxPushCurrent(void *) nogil
        int CtxPopCurrent(void **) nogil
        int CtxSynchronize() nogil
        int ThreadExchangeStreamCaptureMode(int *) nogil
        int ModuleLoadData(void **, const void *) nogil
        int ModuleGetFunction(void **, void *, const char *) nogil
        int LaunchKernel(
            void *, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, void *,
            void **, void **,
        ) nogil
        int StreamCreateWithPriority(void **, unsigned, int) nogil
        int StreamDestroy(void *) nogil
        int StreamIsCapturing(void *, int *) nogil
        int StreamSynchronize(void *) nogil
        int StreamWaitEvent(void *, void *, unsigned) nogil
        int EventCreate(void **, unsigned) nogil
        int EventDestroy(void *) nogil
        int EventRecord(void *, void *) nogil
        int EventQuery(void *) nogil
        int MemPoolCreate(void **, const tnt_pool_properties *) nogil
        int MemPoolSetAttribute(void *, int, void *) nogil
        int MemAllocFromPoolAsync(char **, size_t, void *, void *) nogil
        int MemFreeAsync(char *, void *) nogil
        int MemAlloc(char **, size_t) nogil
        int MemFree(char *) nogil
        int IpcGetMemHandle(tnt_ipc_handle *, char *) nogil
        int IpcOpenMemHandle(char **, tnt_ipc_handle, unsigned) nogil
        int MemHostAlloc(char **, size_t, unsigned) nogil
        int MemFreeHost(char *) nogil
        int MemcpyAsync(char *, const char *, size_t, void *) nogil
        int MemcpyHtoDAsync(char *, const void *, size_t, void *) nogil
    const char *tnt_find_cuda(tnt_cuda_api *api, void *library)

cdef tnt_cuda_api cu

# One GPU with the kernels loaded. It lasts until exit.
cdef struct Gpu:
    int ordinal
    uint64_t identity  # equal for GPUs that NCCL takes for the same one
    void *context
    void *move_kernel
    void *fold_kernel
    void *spoil_kernel
    void *pool  # of the engine's memory
    void *spare_stream  # for frees; work on the default stream would break a graph's capture
    void *launched  # an event that follows the NCCL work of every group so far

cdef const Gpu *open_gpu(int ordinal) except NULL
cdef str explain_cuda(int error)
cdef int check(int error) except -1

cdef inline int push_context(const Gpu *gpu) noexcept nogil:
    """Every driver call needs this, as any thread may advance a group. Return what to pop with.

    In the usual capture mode, even a query of an event would break any capture of a CUDA graph.
    """
    cdef int mode = TNT_CU_STREAM_CAPTURE_MODE_RELAXED
    if gpu != NULL:
        cu.CtxPushCurrent(gpu.context)
        cu.ThreadExchangeStreamCaptureMode(&mode)
    return mode

cdef inline void pop_context(const Gpu *gpu, int mode) noexcept nogil:
    cdef void *context
    if gpu != NULL:
        cu.ThreadExchangeStreamCaptureMode(&mode)
        cu.CtxPopCurrent(&context)

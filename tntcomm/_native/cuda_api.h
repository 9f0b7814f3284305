// The part of the CUDA driver's API that tntcomm uses. It is looked up at run time, so the build
// needs no toolkit. tests/gpu/test_declarations.py checks this file against cuda.h.
#ifndef TNT_CUDA_API_H
#define TNT_CUDA_API_H

#include <dlfcn.h>
#include <stddef.h>

enum {
  TNT_CUDA_ERROR_OUT_OF_MEMORY = 2,
  TNT_CUDA_ERROR_NOT_READY = 600,
  TNT_CU_STREAM_NON_BLOCKING = 1,
  TNT_CU_EVENT_DISABLE_TIMING = 2,
  TNT_CU_MEMHOSTALLOC_DEVICEMAP = 2,
  TNT_CU_STREAM_CAPTURE_MODE_RELAXED = 2,
  TNT_CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS = 1,
  TNT_CU_MEM_ALLOCATION_TYPE_PINNED = 1,
  TNT_CU_MEM_LOCATION_TYPE_DEVICE = 1,
  TNT_CU_MEMPOOL_ATTR_RELEASE_THRESHOLD = 4,
  TNT_CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR = 75,
  TNT_CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR = 76,
};

typedef struct {
  char reserved[64];
} tnt_ipc_handle;

typedef struct {
  int allocType, handleTypes, location_type, location_id;
  void *zeroed[9];
} tnt_pool_properties;

// Each returns a CUresult. Handles are `void *`, and device addresses `char *`.
// clang-format off
#define TNT_CUDA_FUNCTIONS(X) \
  X(Init, , (unsigned flags)) \
  X(GetErrorString, , (int error, const char **text)) \
  X(DeviceGet, , (int *device, int ordinal)) \
  X(DeviceGetAttribute, , (int *value, int attribute, int device)) \
  X(DeviceGetPCIBusId, , (char *text, int capacity, int device)) \
  X(DevicePrimaryCtxRetain, , (void **context, int device)) \
  X(CtxGetCurrent, , (void **context)) \
  X(CtxPushCurrent, _v2, (void *context)) \
  X(CtxPopCurrent, _v2, (void **context)) \
  X(CtxSynchronize, , (void)) \
  X(ThreadExchangeStreamCaptureMode, , (int *mode)) \
  X(ModuleLoadData, , (void **module, const void *image)) \
  X(ModuleGetFunction, , (void **function, void *module, const char *name)) \
  X(LaunchKernel, , (void *function, unsigned blocks, unsigned, unsigned, unsigned threads, \
                     unsigned, unsigned, unsigned shared, void *stream, void **arguments, void **)) \
  X(StreamCreateWithPriority, , (void **stream, unsigned flags, int priority)) \
  X(StreamDestroy, _v2, (void *stream)) \
  X(StreamIsCapturing, , (void *stream, int *capturing)) \
  X(StreamSynchronize, , (void *stream)) \
  X(StreamWaitEvent, , (void *stream, void *event, unsigned flags)) \
  X(EventCreate, , (void **event, unsigned flags)) \
  X(EventDestroy, _v2, (void *event)) \
  X(EventRecord, , (void *event, void *stream)) \
  X(EventQuery, , (void *event)) \
  X(MemPoolCreate, , (void **pool, const tnt_pool_properties *properties)) \
  X(MemPoolSetAttribute, , (void *pool, int attribute, void *value)) \
  X(MemAllocFromPoolAsync, , (char **address, size_t bytes, void *pool, void *stream)) \
  X(MemFreeAsync, , (char *address, void *stream)) \
  X(MemAlloc, _v2, (char **address, size_t bytes)) \
  X(MemFree, _v2, (char *address)) \
  X(IpcGetMemHandle, , (tnt_ipc_handle *handle, char *address)) \
  X(IpcOpenMemHandle, _v2, (char **address, tnt_ipc_handle handle, unsigned flags)) \
  X(MemHostAlloc, , (char **address, size_t bytes, unsigned flags)) \
  X(MemFreeHost, , (char *address)) \
  X(MemcpyAsync, , (char *to, const char *from, size_t bytes, void *stream)) \
  X(MemcpyHtoDAsync, _v2, (char *to, const void *from, size_t bytes, void *stream))
// clang-format on

#define TNT_CUDA_POINTER(name, suffix, parameters) int(*name) parameters;
typedef struct {
  TNT_CUDA_FUNCTIONS(TNT_CUDA_POINTER)
} tnt_cuda_api;

// Returns NULL, or the name of a function that the library lacks.
static inline const char *tnt_find_cuda(tnt_cuda_api *api, void *library) {
#define TNT_CUDA_FIND(name, suffix, parameters)                                                    \
  if (!(*(void **)&api->name = dlsym(library, "cu" #name #suffix))) return "cu" #name #suffix;
  TNT_CUDA_FUNCTIONS(TNT_CUDA_FIND)
  return NULL;
}

#endif

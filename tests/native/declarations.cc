// Compiles only if tntcomm's declarations agree with NVIDIA's headers.
#include <cuda.h>
#include <nccl.h>

#include <string_view>
#include <type_traits>

#include "cuda_api.h"
#include "nccl_api.h"

// Two types are passed alike if their sizes are equal, and both or neither are structs.
template <class A, class B>
constexpr bool passed_alike = sizeof(A) == sizeof(B) && std::is_class_v<A> == std::is_class_v<B>;

template <class R, class... A, class S, class... B>
constexpr bool called_alike(R (*)(A...), S (*)(B...)) {
  if constexpr (sizeof...(A) == sizeof...(B))
    return passed_alike<R, S> && (passed_alike<A, B> && ...);
  return false;
}

// cuda.h turns some names into those of later versions, with a macro.
#define QUOTED(name) #name
#define EXPANDED(name) std::string_view(QUOTED(name))
#define CHECK_CUDA(name, suffix, parameters)                                                       \
  static_assert(called_alike(decltype(tnt_cuda_api::name){}, decltype(&cu##name){}), #name);       \
  static_assert(EXPANDED(cu##name) == "cu" #name #suffix, #name);
TNT_CUDA_FUNCTIONS(CHECK_CUDA)

#define CHECK_NCCL(result, name, parameters)                                                       \
  static_assert(called_alike(decltype(tnt_nccl_api::name){}, decltype(&nccl##name){}), #name);
TNT_NCCL_FUNCTIONS(CHECK_NCCL)

#define SAME(name) static_assert(+TNT_##name == +name, #name)
SAME(CUDA_ERROR_OUT_OF_MEMORY);
SAME(CUDA_ERROR_NOT_READY);
SAME(CU_STREAM_NON_BLOCKING);
SAME(CU_EVENT_DISABLE_TIMING);
SAME(CU_MEMHOSTALLOC_DEVICEMAP);
SAME(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR);
SAME(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR);
SAME(CU_STREAM_CAPTURE_MODE_RELAXED);
SAME(CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS);
SAME(CU_MEM_ALLOCATION_TYPE_PINNED);
SAME(CU_MEM_LOCATION_TYPE_DEVICE);
SAME(CU_MEMPOOL_ATTR_RELEASE_THRESHOLD);
SAME(ncclInProgress);
SAME(ncclSystemError);
SAME(ncclSum);
SAME(ncclProd);
SAME(ncclMax);
SAME(ncclMin);
SAME(ncclInt8);
SAME(ncclUint8);
SAME(ncclInt32);
SAME(ncclUint32);
SAME(ncclInt64);
SAME(ncclUint64);
SAME(ncclFloat16);
SAME(ncclFloat32);
SAME(ncclFloat64);
SAME(ncclBfloat16);

static_assert(sizeof(tnt_pool_properties) == sizeof(CUmemPoolProps));
static_assert(offsetof(tnt_pool_properties, allocType) == offsetof(CUmemPoolProps, allocType));
static_assert(offsetof(tnt_pool_properties, location_type) ==
              offsetof(CUmemPoolProps, location.type));
static_assert(offsetof(tnt_pool_properties, location_id) == offsetof(CUmemPoolProps, location.id));

#define SAME_FIELD(name)                                                                           \
  static_assert(offsetof(tnt_nccl_config, name) == offsetof(ncclConfig_t, name), #name)
SAME_FIELD(size);
SAME_FIELD(magic);
SAME_FIELD(version);
SAME_FIELD(blocking);
SAME_FIELD(cgaClusterSize);
SAME_FIELD(minCTAs);
SAME_FIELD(maxCTAs);
SAME_FIELD(netName);

constexpr ncclConfig_t defaults = NCCL_CONFIG_INITIALIZER;
static_assert(defaults.magic == TNT_NCCL_MAGIC && defaults.minCTAs == INT_MIN && !defaults.netName);
static_assert(offsetof(ncclConfig_t, splitShare) == sizeof(tnt_nccl_config));

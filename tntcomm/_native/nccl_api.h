// The part of NCCL's API that tntcomm uses. It is looked up at run time, so the build needs no
// NCCL. tests/gpu/test_declarations.py checks this file against nccl.h.
#ifndef TNT_NCCL_API_H
#define TNT_NCCL_API_H

#include <dlfcn.h>
#include <limits.h>
#include <stddef.h>

#define TNT_NCCL_MAGIC 0xcafebeef
// Before 2.27 a thread could have only one non-blocking batch in progress, of any communicator.
enum { TNT_NCCL_OLDEST = 22700, TNT_ncclSystemError = 2, TNT_ncclInProgress = 7 };
enum { TNT_ncclSum, TNT_ncclProd, TNT_ncclMax, TNT_ncclMin };
enum {
  TNT_ncclInt8,
  TNT_ncclUint8,
  TNT_ncclInt32,
  TNT_ncclUint32,
  TNT_ncclInt64,
  TNT_ncclUint64,
  TNT_ncclFloat16,
  TNT_ncclFloat32,
  TNT_ncclFloat64,
  TNT_ncclBfloat16,
};

typedef struct {
  char internal[128];
} tnt_nccl_id;

// As of NCCL 2.17. A later library reads `size` and `version`, and takes defaults for the rest.
typedef struct {
  size_t size;
  unsigned magic, version;
  int blocking, cgaClusterSize, minCTAs, maxCTAs;
  const char *netName;
} tnt_nccl_config;

static inline tnt_nccl_config tnt_new_nccl_config(int blocking) {
  tnt_nccl_config config = {sizeof config, TNT_NCCL_MAGIC, 21700,   blocking,
                            INT_MIN,       INT_MIN,        INT_MIN, NULL};
  return config;
}

// clang-format off
#define TNT_NCCL_FUNCTIONS(X) \
  X(int, GetVersion, (int *version)) \
  X(const char *, GetErrorString, (int error)) \
  X(const char *, GetLastError, (void *comm)) \
  X(int, GetUniqueId, (tnt_nccl_id *id)) \
  X(int, CommInitRankConfig, (void **comm, int size, tnt_nccl_id id, int rank, tnt_nccl_config *)) \
  X(int, CommGetAsyncError, (void *comm, int *state)) \
  X(int, CommDestroy, (void *comm)) \
  X(int, CommAbort, (void *comm)) \
  X(int, GroupStart, (void)) \
  X(int, GroupEnd, (void)) \
  X(int, AllReduce, (const void *from, void *to, size_t count, int type, int op, void *comm, \
                     void *stream)) \
  X(int, Reduce, (const void *from, void *to, size_t count, int type, int op, int root, \
                  void *comm, void *stream)) \
  X(int, ReduceScatter, (const void *from, void *to, size_t count, int type, int op, void *comm, \
                         void *stream)) \
  X(int, Broadcast, (const void *from, void *to, size_t count, int type, int root, void *comm, \
                     void *stream)) \
  X(int, AllGather, (const void *from, void *to, size_t count, int type, void *comm, void *stream)) \
  X(int, Send, (const void *from, size_t count, int type, int peer, void *comm, void *stream)) \
  X(int, Recv, (void *to, size_t count, int type, int peer, void *comm, void *stream))
// clang-format on

#define TNT_NCCL_POINTER(result, name, parameters) result(*name) parameters;
typedef struct {
  TNT_NCCL_FUNCTIONS(TNT_NCCL_POINTER)
} tnt_nccl_api;

// Returns NULL, or the name of a function that the library lacks.
static inline const char *tnt_find_nccl(tnt_nccl_api *api, void *library) {
#define TNT_NCCL_FIND(result, name, parameters)                                                    \
  if (!(*(void **)&api->name = dlsym(library, "nccl" #name))) return "nccl" #name;
  TNT_NCCL_FUNCTIONS(TNT_NCCL_FIND)
  return NULL;
}

#endif

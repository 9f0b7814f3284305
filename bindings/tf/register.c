// Defines the ops, and registers their kernels with the TensorFlow that is loaded.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>

#include "binding.h"

struct tensorflow_api tf;
const tnt_table *table;

void *find_symbol(const char *name) {
  static const char *const libraries[] = {"libtensorflow_framework.so.2", "libtensorflow_cc.so.2"};
  for (size_t i = 0; i < sizeof libraries / sizeof *libraries; i++) {
    void *library = dlopen(libraries[i], RTLD_LAZY | RTLD_NOLOAD);
    void *symbol = library ? dlsym(library, name) : NULL;
    if (symbol) return symbol;
  }
  return NULL;
}

typedef enum { BLOCKING, START, FINISH } op_kind;

// Every op takes the same variable as a `token` that it never reads. TensorFlow runs the users of
// a variable in program order, also across nested functions, conditionals and loops.
//
// A start op's outputs are only the buffers that its finish op returns. Having them lets it take
// over the memory of inputs that nothing else needs.
static void define_op(const char *name, op_kind kind, TF_Status *status) {
  TF_OpDefinitionBuilder *op = tf.NewOpDefinitionBuilder(name);
  if (kind != FINISH) tf.OpDefinitionBuilderAddAttr(op, "T: list(type) >= 0");
  tf.OpDefinitionBuilderAddAttr(op, "Tout: list(type) >= 0");
  tf.OpDefinitionBuilderAddAttr(op, "site: int");
  tf.OpDefinitionBuilderAddAttr(op, "process: int");
  tf.OpDefinitionBuilderAddInput(op, kind == FINISH ? "ticket: int64" : "inputs: T");
  tf.OpDefinitionBuilderAddInput(op, "token: resource");
  tf.OpDefinitionBuilderAddOutput(op, "outputs: Tout");
  if (kind == START) tf.OpDefinitionBuilderAddOutput(op, "ticket: int64");
  tf.OpDefinitionBuilderSetIsStateful(op, 1);
  // A C shape function cannot read the site, so Python sets the shapes.
  tf.OpDefinitionBuilderSetShapeInferenceFunction(op, tf.ShapeInferenceContextSetUnknownShape);
  tf.RegisterOpDefinition(op, status);
}

// Unless the leaves stay `on_gpu`, they are in host memory, and TensorFlow makes any copies.
static void register_kernel(const char *name, op_kind kind, compute_function compute,
                            const char *device, bool on_gpu, TF_Status *status) {
  TF_KernelBuilder *kernel =
      tf.NewKernelBuilder(name, device, on_gpu ? create_gpu_kernel : create_kernel, compute, free);
  if (!on_gpu && kind != FINISH) tf.KernelBuilder_HostMemory(kernel, "inputs");
  if (!on_gpu) tf.KernelBuilder_HostMemory(kernel, "outputs");
  if (kind != BLOCKING) tf.KernelBuilder_HostMemory(kernel, "ticket");
  tf.KernelBuilder_HostMemory(kernel, "token");
  tf.RegisterKernelBuilder(name, kernel, status);
}

static const struct {
  const char *name;
  op_kind kind;
  compute_function compute;
  bool needs_host;
} OPS[] = {
    {"TntcommAllreduce", BLOCKING, compute_in_place, false},
    {"TntcommBroadcast", BLOCKING, compute_in_place, false},
    {"TntcommAllgather", BLOCKING, compute_gathering, false},
    {"TntcommBarrier", BLOCKING, compute_in_place, false},
    {"TntcommReduceScatter", BLOCKING, compute_gathering, true},
    {"TntcommAlltoall", BLOCKING, compute_gathering, true},
    {"TntcommStartAllreduce", START, start_in_place, false},
    {"TntcommStartBroadcast", START, start_in_place, false},
    {"TntcommStartAllgather", START, start_gathering, false},
    {"TntcommStartBarrier", START, start_in_place, false},
    {"TntcommFinish", FINISH, compute_finish, false},
    {"TntcommStartReduceScatter", START, start_gathering, true},
    {"TntcommStartAlltoall", START, start_gathering, true},
    {"TntcommStartSend", START, start_in_place, true},
    {"TntcommStartRecv", START, start_in_place, true},
    {"TntcommFinishOnHost", FINISH, compute_finish, true},
};

// Returns NULL, or what went wrong. Leaves stay on the device of type `direct`, which may be "".
EXPORT const char *tnt_register_ops(const tnt_table *offered, const char *direct) {
  if (offered->version != TNT_TABLE_VERSION)
    return "they were built for another version of tntcomm";
  table = offered;
#define TF_FIND(result, name, parameters)                                                          \
  if (!(*(void **)&tf.name = find_symbol("TF_" #name))) return "this TensorFlow lacks TF_" #name;
  TF_FUNCTIONS(TF_FIND)

  TF_Status *status = tf.NewStatus();
  int failures = 0;
  for (size_t i = 0; i < sizeof OPS / sizeof *OPS; i++) {
    define_op(OPS[i].name, OPS[i].kind, status);
    failures += tf.GetCode(status) != TF_OK;
    for (int gpu = 0; gpu < 2; gpu++) {
      const char *device = gpu ? "GPU" : "CPU";
      bool on_gpu = !OPS[i].needs_host && !strcmp(device, direct);
      register_kernel(OPS[i].name, OPS[i].kind, OPS[i].compute, device, on_gpu, status);
      failures += tf.GetCode(status) != TF_OK;
    }
  }
  tf.DeleteStatus(status);
  return failures ? "TensorFlow refused their definitions" : NULL;
}

// What the files of the TensorFlow binding share.
#ifndef TNT_BINDING_H
#define TNT_BINDING_H

#include "table.h"
#include "tensorflow_api.h"

#define EXPORT __attribute__((visibility("default")))

// A graph that was saved names sites of the process that traced it.
#define FOREIGN_GRAPH "this graph's tntcomm ops were traced in another process; trace it again here"
#define NO_MEMORY "tntcomm ran out of memory"

extern const tnt_table *table;

// Returns NULL if TensorFlow's libraries, which are already loaded, lack the symbol.
void *find_symbol(const char *name);

typedef void (*compute_function)(void *kernel, TF_OpKernelContext *context);
void *create_kernel(TF_OpKernelConstruction *construction);
void *create_gpu_kernel(TF_OpKernelConstruction *construction);
void compute_in_place(void *kernel, TF_OpKernelContext *context);
void compute_gathering(void *kernel, TF_OpKernelContext *context);
void start_in_place(void *kernel, TF_OpKernelContext *context);
void start_gathering(void *kernel, TF_OpKernelContext *context);
void compute_finish(void *kernel, TF_OpKernelContext *context);

#endif

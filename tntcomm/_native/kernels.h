// Loops over contiguous elements, in one variant per instruction set. All variants give the same
// bits, and no pointer needs any alignment, except what a reduction writes round the cache.
#ifndef TNT_KERNELS_H
#define TNT_KERNELS_H

#include "types.h"

enum { TNT_BYPASS_ALIGNMENT = 16 };

// output = inputs[0] op inputs[1] op ..., left to right. The output may be one of the inputs.
typedef struct {
  const char *const *inputs;
  int input_count;
  char *output;
  char *echo; // a second copy of the output, or NULL
  size_t bytes;
  bool bypass, echo_bypass;         // write them round the cache
  float divisor;                    // of a mean
  float first_weight, other_weight; // of the inputs to a 16-bit mean
} tnt_reduction;

typedef void (*tnt_reduce_kernel)(const tnt_reduction *reduction);

typedef void (*tnt_convert_kernel)(char *to, const char *from, size_t count);

typedef struct {
  const char *name;
  void (*copy)(char *to, const char *from, size_t bytes, bool bypass);
  tnt_reduce_kernel reduce[TNT_TYPE_COUNT][TNT_OP_COUNT];
  // Between float32 and the 16-bit float that is the index.
  tnt_convert_kernel narrow[TNT_TYPE_COUNT], widen[TNT_TYPE_COUNT];
} tnt_kernels;

// The variants that this processor can run, the portable one first. Returns their number.
enum { TNT_MAX_VARIANTS = 3 };
int tnt_supported_kernels(const tnt_kernels *variants[TNT_MAX_VARIANTS]);

// The last of those, chosen when the library loads.
extern const tnt_kernels *tnt_best_kernels;

static inline bool tnt_has_kernel(tnt_type type, tnt_op op) {
  return tnt_best_kernels->reduce[type][op];
}

// From an integer or bool to float64, or between a 16-bit float and a wider one.
void tnt_convert(char *to, tnt_type to_type, const char *from, tnt_type from_type, size_t count);

#endif

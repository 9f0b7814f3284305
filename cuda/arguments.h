// What the host passes to the kernels. Both sides include this, and NVRTC has no system headers.
#ifndef TNT_ARGUMENTS_H
#define TNT_ARGUMENTS_H

// A block of threads handles one *tile*: bytes of a plain copy or a reduction, else elements.
enum { TNT_BLOCK_THREADS = 256, TNT_TILE_BYTES = 16384, TNT_TILE_ELEMENTS = 4096 };

// One leaf's part in a pack or an unpack: target = source / divisor, in the target's type.
typedef struct {
  const char *source;
  char *target;
  unsigned long long count; // of elements, which in a plain copy are opaque bytes
  unsigned long long first_tile;
  float divisor;
  unsigned char source_type, target_type;
} tnt_move;

enum { TNT_INLINE_OPERANDS = 8, TNT_MOST_RESULTS = 16 };

// output = operand 0 op operand 1 op ..., from left to right. The output may be one of them.
typedef struct {
  const char *operands[TNT_INLINE_OPERANDS];
  const char *const *table; // on the GPU, in their place if there are more
  char *output;
  unsigned long long bytes;
  unsigned count;
  float first_weight, other_weight; // in a 16-bit mean, how many ranks each operand stands for
  float divisor;                    // of a mean
  char identity[16];                // the result of no operands, as often as it fits
  unsigned char type, op;
  unsigned char is_aligned; // all addresses are multiples of 16
} tnt_fold;

// Memory to be spoiled if a flag in pinned memory is set.
typedef struct {
  const volatile unsigned long *has_failed;
  char *starts[TNT_MOST_RESULTS];
  unsigned long long bytes[TNT_MOST_RESULTS];
  unsigned count;
} tnt_results;

#endif

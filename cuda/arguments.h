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

// output = first op second. The output may be either operand.
typedef struct {
  const char *first, *second;
  char *output;
  unsigned long long bytes;
  float first_weight, second_weight; // in a 16-bit mean, how many ranks each operand stands for
  float divisor;                     // of a mean
  unsigned char type, op;
} tnt_pair;

#endif

// Prints a digest of what each kernel of each supported variant computes from the same inputs.
#include <stdio.h>
#include <string.h>

#include "description.h"
#include "kernels.h"

enum { ROOM = 1 << 17, MOST_INPUTS = 5, GUARD = 64 };

static _Alignas(64) char inputs[MOST_INPUTS][ROOM + GUARD], output[ROOM + 2 * GUARD],
    echo[ROOM + 2 * GUARD];

// Random bits hold every kind of NaN and subnormal. Runs of zeros and of equal inputs add ties.
static void fill_inputs(void) {
  uint64_t state = 1;
  for (int input = 0; input < MOST_INPUTS; input++)
    for (size_t at = 0; at < sizeof inputs[0]; at += 16) {
      for (size_t half = 0; half < 16; half += 8) {
        state = tnt_mix(state, at);
        memcpy(&inputs[input][at + half], &state, 8);
      }
      if (state % 5 == 0) memset(&inputs[input][at], 0, 16);
      if (state % 7 == 0 && input) memcpy(&inputs[input][at], &inputs[0][at], 8);
    }
}

// The guard shows a write past the end.
static uint64_t digest(uint64_t sum, const char *buffer, size_t bytes) {
  for (size_t at = 0; at < bytes + GUARD; at++) sum = tnt_mix(sum, (unsigned char)buffer[at]);
  return sum;
}

static uint64_t run(uint64_t sum, tnt_reduce_kernel kernel, int count, size_t bytes, size_t shift) {
  const char *operands[MOST_INPUTS];
  for (int i = 0; i < count; i++) operands[i] = inputs[i] + (shift == 1);
  memset(output, 0x55, bytes + 2 * GUARD);
  memset(echo, 0x55, bytes + 2 * GUARD);
  bool is_aligned = shift % TNT_BYPASS_ALIGNMENT == 0;
  kernel(&(tnt_reduction){operands, count, output + shift, count == 3 ? NULL : echo + shift, bytes,
                          shift == TNT_BYPASS_ALIGNMENT, is_aligned && count != 3 && bytes % 3, 5,
                          2, 3});
  return digest(digest(sum, output, bytes + shift), echo, bytes + shift);
}

static uint64_t digest_reduction(tnt_reduce_kernel kernel, size_t itemsize) {
  uint64_t sum = run(0, kernel, 2, ROOM, 0);
  for (int count = 1; count <= MOST_INPUTS; count++)
    for (size_t bytes = 0; bytes <= 272; bytes += itemsize)
      for (size_t shift = 0; shift <= TNT_BYPASS_ALIGNMENT; shift = shift ? 16 * shift : 1)
        sum = run(sum, kernel, count, bytes, shift);
  return sum;
}

static uint64_t digest_copy(const tnt_kernels *kernels) {
  uint64_t sum = 0;
  for (size_t bytes = 0; bytes < 1200; bytes++) {
    memset(output, 0x55, bytes + 2 * GUARD);
    kernels->copy(output + bytes % 32, inputs[0] + bytes % 7, bytes, bytes % 3 == 0);
    sum = digest(sum, output, bytes + 32);
  }
  return sum;
}

static uint64_t digest_conversion(tnt_convert_kernel kernel) {
  uint64_t sum = 0;
  for (size_t count = 0; count <= ROOM / 4; count = count < 64 ? count + 1 : 2 * count) {
    memset(output, 0x55, 4 * count + 2 * GUARD);
    kernel(output + 1, inputs[0] + 1, count);
    sum = digest(sum, output, 4 * count);
  }
  return sum;
}

int main(void) {
  const tnt_kernels *variants[TNT_MAX_VARIANTS];
  int count = tnt_supported_kernels(variants);
  fill_inputs();
  for (const tnt_kernels **variant = variants; variant < variants + count; variant++) {
    const char *name = (*variant)->name;
    printf("%s copy %llx\n", name, (unsigned long long)digest_copy(*variant));
    for (int type = TNT_FLOAT16; type <= TNT_BFLOAT16; type++) {
      printf("%s narrow%d %llx\n", name, type,
             (unsigned long long)digest_conversion((*variant)->narrow[type]));
      printf("%s widen%d %llx\n", name, type,
             (unsigned long long)digest_conversion((*variant)->widen[type]));
    }
    for (int type = 0; type < TNT_TYPE_COUNT; type++)
      for (int op = 0; op < TNT_OP_COUNT; op++)
        if ((*variant)->reduce[type][op])
          printf("%s type%d-op%d %llx\n", name, type, op,
                 (unsigned long long)digest_reduction((*variant)->reduce[type][op],
                                                      tnt_type_bytes((tnt_type)type)));
  }
}

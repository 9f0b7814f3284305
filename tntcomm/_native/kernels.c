// Chooses the variant at run time.
#include "kernels.h"

extern const tnt_kernels tnt_portable_kernels;
const tnt_kernels *tnt_best_kernels = &tnt_portable_kernels;

#ifdef __x86_64__
#include <cpuid.h>

extern const tnt_kernels tnt_avx2_kernels, tnt_avx512_kernels;

static bool has_f16c(void) {
  unsigned a, b, c, d;
  return __get_cpuid(1, &a, &b, &c, &d) && (c & bit_F16C);
}
#endif

int tnt_supported_kernels(const tnt_kernels *variants[TNT_MAX_VARIANTS]) {
  int count = 0;
  variants[count++] = &tnt_portable_kernels;
#ifdef __x86_64__
  __builtin_cpu_init();
  if (__builtin_cpu_supports("avx2") && has_f16c()) variants[count++] = &tnt_avx2_kernels;
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq"))
    variants[count++] = &tnt_avx512_kernels;
#endif
  return count;
}

__attribute__((constructor)) static void choose_kernels(void) {
  const tnt_kernels *variants[TNT_MAX_VARIANTS];
  tnt_best_kernels = variants[tnt_supported_kernels(variants) - 1];
}

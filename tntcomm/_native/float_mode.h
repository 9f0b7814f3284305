// Some libraries make their threads flush subnormals to zero. Reductions run in the default mode,
// so that a result does not depend on which thread computed it.
#ifndef TNT_FLOAT_MODE_H
#define TNT_FLOAT_MODE_H

#include <stdint.h>

#if defined(__x86_64__)
#define TNT_MODE_BITS 0xe040u // MXCSR: flush to zero, rounding, denormals are zero
static inline uint64_t tnt_get_float_mode(void) { return __builtin_ia32_stmxcsr(); }
static inline void tnt_set_float_mode(uint64_t mode) { __builtin_ia32_ldmxcsr((unsigned)mode); }
#elif defined(__aarch64__)
#define TNT_MODE_BITS 0x1c00000u // FPCR: flush to zero, rounding
static inline uint64_t tnt_get_float_mode(void) {
  uint64_t mode;
  __asm__ volatile("mrs %0, fpcr" : "=r"(mode));
  return mode;
}
static inline void tnt_set_float_mode(uint64_t mode) {
  __asm__ volatile("msr fpcr, %0" ::"r"(mode));
}
#else
#define TNT_MODE_BITS 0u
static inline uint64_t tnt_get_float_mode(void) { return 0; }
static inline void tnt_set_float_mode(uint64_t mode) { (void)mode; }
#endif

static inline uint64_t tnt_enter_default_float_mode(void) {
  uint64_t mode = tnt_get_float_mode();
  if (mode & TNT_MODE_BITS) tnt_set_float_mode(mode & ~(uint64_t)TNT_MODE_BITS);
  return mode;
}

static inline void tnt_restore_float_mode(uint64_t mode) {
  if (mode & TNT_MODE_BITS) tnt_set_float_mode(mode);
}

#endif

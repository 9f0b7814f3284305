// Vector types of VECTOR_BYTES, in the compiler's own notation, and their 16-bit float conversions.
// Included once by each variant.
#include <math.h>
#include <string.h>

#include "types.h"

#ifdef __x86_64__
#include <emmintrin.h>
#endif

#define INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 8")
#define VECTOR(name, lane) typedef lane name __attribute__((vector_size(VECTOR_BYTES)))

VECTOR(i8v, int8_t);
VECTOR(u8v, uint8_t);
VECTOR(i16v, int16_t);
VECTOR(u16v, uint16_t);
VECTOR(i32v, int32_t);
VECTOR(u32v, uint32_t);
VECTOR(i64v, int64_t);
VECTOR(u64v, uint64_t);
VECTOR(f32v, float);
VECTOR(f64v, double);

// As many 16-bit floats as an f32v has lanes.
typedef uint16_t halves __attribute__((vector_size(VECTOR_BYTES / 2)));

typedef u8v unaligned __attribute__((aligned(1), may_alias));

// GCC would move a whole vector in halves, by way of the stack, if this were a plain memcpy.
INLINE void move(void *to, const void *from, size_t bytes) {
  if (__builtin_constant_p(bytes) && bytes == VECTOR_BYTES)
    *(unaligned *)to = *(const unaligned *)from;
  else
    memcpy(to, from, bytes);
}

// With `bypass`, the store goes round the cache, so the line is not read first. That takes an
// address aligned to TNT_BYPASS_ALIGNMENT, and a call to `end_bypass` afterwards.
INLINE void store(char *to, const void *from, size_t bytes, bool bypass) {
#ifdef __x86_64__
  if (bypass && bytes % sizeof(__m128i) == 0) {
    for (size_t i = 0; i < bytes / sizeof(__m128i); i++)
      _mm_stream_si128((__m128i *)to + i, _mm_loadu_si128((const __m128i *)from + i));
    return;
  }
#endif
  (void)bypass;
  move(to, from, bytes);
}

// As `store` with `bypass`, to an address that is aligned to `bytes`.
INLINE void store_aligned(char *to, const void *from, size_t bytes) {
#ifdef STREAM
  if (bytes == VECTOR_BYTES) {
    STREAM(to, *(const unaligned *)from);
    return;
  }
#endif
  store(to, from, bytes, true);
}

INLINE void end_bypass(bool bypass) {
#ifdef __x86_64__
  if (bypass) _mm_sfence();
#endif
  (void)bypass;
}

// `mask ? a : b` in each lane, which C lacks for vectors.
#define SELECT(mask, a, b)                                                                         \
  ((__typeof__(a))(((__typeof__(mask))(a) & (mask)) | ((__typeof__(mask))(b) & ~(mask))))

// Which NaN survives an addition depends on the processor and on the compiler's operand order.
// One NaN for all keeps the ranks' bits equal.
INLINE f32v canonical_f32(f32v v) { return SELECT(v != v, (f32v)((u32v){0} + 0x7fc00000), v); }
INLINE f64v canonical_f64(f64v v) {
  return SELECT(v != v, (f64v)((u64v){0} + 0x7ff8000000000000), v);
}

INLINE f32v widen_bf16(halves v) { return (f32v)(__builtin_convertvector(v, u32v) << 16); }

// The result is the upper half of each lane.
INLINE u32v round_to_bf16(f32v v) {
  u32v bits = (u32v)canonical_f32(v);
  return bits + 0x7fff + ((bits >> 16) & 1);
}

INLINE halves narrow_bf16(f32v v) {
  return __builtin_convertvector(round_to_bf16(v) >> 16, halves);
}

// A whole vector of bfloat16, widened where the numbers lie: that needs no shuffle.
typedef struct {
  f32v low, high;
} bf16s;

INLINE bf16s split_bf16(u32v v, float weight) {
  return (bf16s){(f32v)(v << 16) * weight, (f32v)(v & 0xffff0000) * weight};
}

INLINE bf16s add_bf16(bf16s a, bf16s b) { return (bf16s){a.low + b.low, a.high + b.high}; }

INLINE u32v join_bf16(bf16s v, float divisor) {
  return round_to_bf16(v.low / divisor) >> 16 | (round_to_bf16(v.high / divisor) & 0xffff0000);
}

#ifdef WIDEN_F16
INLINE f32v widen_f16(halves v) { return (f32v)WIDEN_F16(v); }
INLINE halves narrow_f16(f32v v) { return (halves)NARROW_F16(canonical_f32(v)); }
#else
INLINE f32v widen_f16(halves v) {
  u32v bits = __builtin_convertvector(v, u32v), magnitude = bits & 0x7fff;
  // The product moves the exponent to float32's bias, and normalises subnormals.
  u32v finite = (u32v)((f32v)(magnitude << 13) * 0x1p112f);
  u32v wide = SELECT(magnitude >= 0x7c00, finite | 0x7f800000, finite);
  wide = SELECT(magnitude > 0x7c00, wide | 0x400000, wide); // as F16C does, quiet a NaN
  return (f32v)(wide | (bits & 0x8000) << 16);
}

INLINE halves narrow_f16(f32v v) {
  u32v bits = (u32v)canonical_f32(v), magnitude = bits & 0x7fffffff, zero = {0};
  u32v normal = (magnitude - (112u << 23) + 0xfff + ((magnitude >> 13) & 1)) >> 13;
  // Beside 0.5, one unit in the last place is float16's smallest step: the addition rounds.
  u32v subnormal = (u32v)((f32v)magnitude + 0.5f) - 0x3f000000;
  u32v narrow = SELECT(magnitude < (113u << 23), subnormal, normal);
  narrow = SELECT(magnitude >= (143u << 23), zero + 0x7c00, narrow);
  narrow = SELECT(magnitude > 0x7f800000, zero + 0x7e00, narrow);
  return __builtin_convertvector(narrow | ((bits >> 16) & 0x8000), halves);
}
#endif

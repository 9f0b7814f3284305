// The body of every variant. Its includer defines VECTOR_BYTES, KERNELS, KERNELS_NAME and, where
// the processor has the instructions, STREAM, WIDEN_F16 and NARROW_F16.
#include "kernels.h"
#include "vectors.h"

// Loops take a block of vectors at a time, and ask for the lines a way ahead. One that another core
// has must be fetched for writing from the first, or it would travel twice.
enum { VECTORS = 4, BLOCK = VECTORS * VECTOR_BYTES, AHEAD = 1024 };

INLINE void look_ahead(const char *block, size_t left, bool will_write) {
  for (size_t line = 0; line < BLOCK && AHEAD + BLOCK <= left; line += TNT_LINE) {
    if (will_write)
      tnt_claim_line(block + AHEAD + line);
    else
      __builtin_prefetch(block + AHEAD + line);
  }
}

INLINE void copy_block(char *to, const char *from, bool bypass) {
  u8v block[VECTORS];
  UNROLLED for (int i = 0; i < VECTORS; i++) move(&block[i], from + i * VECTOR_BYTES, VECTOR_BYTES);
  UNROLLED for (int i = 0; i < VECTORS; i++) {
    if (bypass)
      store_aligned(to + i * VECTOR_BYTES, &block[i], VECTOR_BYTES);
    else
      move(to + i * VECTOR_BYTES, &block[i], VECTOR_BYTES);
  }
}

// x86's string move writes whole lines without fetching them from the core that had them, which
// halves the time. But Zen 3 takes 20 times as long if the target is just ahead of the source
// within a page. glibc's memcpy falls into that trap, and large NumPy arrays lie at such distances.
INLINE bool try_string_move(char *to, const char *from, size_t bytes) {
#if defined(__x86_64__) && !defined(__SANITIZE_ADDRESS__) && !defined(__SANITIZE_THREAD__)
  enum { SHORTEST_BYTES = 512, PAGE = 4096, TRAP_BYTES = 32 };
  size_t distance = ((uintptr_t)to - (uintptr_t)from) % PAGE;
  if (bytes < SHORTEST_BYTES || (distance && distance < TRAP_BYTES)) return false;
  __asm__ volatile("rep movsb" : "+D"(to), "+S"(from), "+c"(bytes) : : "memory");
  return true;
#else
  return false;
#endif
}

static void copy(char *to, const char *from, size_t bytes, bool bypass) {
  if (!bypass && try_string_move(to, from, bytes)) return;
  size_t at = bypass ? tnt_min(-(uintptr_t)to % TNT_LINE, bytes) : 0;
  if (at) memcpy(to, from, at);
  for (; at + BLOCK <= bytes; at += BLOCK) {
    look_ahead(from + at, bytes - at, false);
    if (bypass) {
      copy_block(to + at, from + at, true);
    } else {
      look_ahead(to + at, bytes - at, true);
      copy_block(to + at, from + at, false);
    }
  }
  if (at < bytes) memcpy(to + at, from + at, bytes - at);
  end_bypass(bypass);
}

// Defines a tnt_reduce_kernel from three expressions: LOAD turns `raw`, which has type `stored`,
// into a `wide`; COMBINE joins the wide `a` and `b`; STORE turns `a` back.
#define COMBINATION(name, stored, wide, LOAD, COMBINE, STORE)                                      \
  INLINE stored name##_of(const tnt_reduction *r, const char *const *inputs, int count, size_t at, \
                          size_t width) {                                                          \
    __attribute__((unused)) float weight = r->first_weight;                                        \
    stored raw = {0};                                                                              \
    move(&raw, inputs[0] + at, width);                                                             \
    wide a = LOAD;                                                                                 \
    weight = r->other_weight;                                                                      \
    for (int i = 1; i < count; i++) {                                                              \
      move(&raw, inputs[i] + at, width);                                                           \
      wide b = LOAD;                                                                               \
      a = COMBINE;                                                                                 \
    }                                                                                              \
    return STORE;                                                                                  \
  }                                                                                                \
  INLINE void name##_at(const tnt_reduction *r, size_t at, size_t width, bool is_whole) {          \
    stored raw = name##_of(r, r->inputs, r->input_count, at, width);                               \
    store(r->output + at, &raw, width, is_whole && r->bypass);                                     \
    if (r->echo) store(r->echo + at, &raw, width, is_whole && r->echo_bypass);                     \
  }                                                                                                \
  INLINE void name##_from(const tnt_reduction *r, size_t at) {                                     \
    const size_t width = sizeof(stored);                                                           \
    for (; at + width <= r->bytes; at += width) name##_at(r, at, width, true);                     \
    if (at < r->bytes) name##_at(r, at, (r->bytes - at) % width, false);                           \
    end_bypass(r->bypass || r->echo_bypass);                                                       \
  }

#define REDUCTION(name, ...)                                                                       \
  COMBINATION(name, __VA_ARGS__)                                                                   \
  static void name(const tnt_reduction *reduction) {                                               \
    const tnt_reduction r = *reduction;                                                            \
    name##_from(&r, 0);                                                                            \
  }

// For the common ones, two inputs get a loop of their own, whose pointers stay in registers. Its
// blocks start at a line of the output, as stores that go round the cache should fill whole lines.
#define QUICK_REDUCTION(name, stored, ...)                                                         \
  COMBINATION(name, stored, __VA_ARGS__)                                                           \
  static void name(const tnt_reduction *reduction) {                                               \
    enum { WIDTH = sizeof(stored), COUNT = BLOCK / WIDTH };                                        \
    const tnt_reduction r = *reduction;                                                            \
    const char *pair[2] = {r.inputs[0], r.inputs[r.input_count - 1]};                              \
    size_t at =                                                                                    \
        r.bypass && r.input_count == 2 ? tnt_min(-(uintptr_t)r.output % TNT_LINE, r.bytes) : 0;    \
    for (size_t head = 0; head < at; head += WIDTH)                                                \
      name##_at(&r, head, tnt_min(WIDTH, at - head), false);                                       \
    for (; r.input_count == 2 && at + BLOCK <= r.bytes; at += BLOCK) {                             \
      stored block[COUNT];                                                                         \
      if (r.echo && !r.echo_bypass) look_ahead(r.echo + at, r.bytes - at, true);                   \
      UNROLLED for (int i = 0; i < COUNT; i++) block[i] =                                          \
          name##_of(&r, pair, 2, at + i * WIDTH, WIDTH);                                           \
      if (r.bypass)                                                                                \
        UNROLLED for (int i = 0; i < COUNT; i++)                                                   \
            store_aligned(r.output + at + i * WIDTH, &block[i], WIDTH);                            \
      else                                                                                         \
        UNROLLED for (int i = 0; i < COUNT; i++)                                                   \
            store(r.output + at + i * WIDTH, &block[i], WIDTH, false);                             \
      if (r.echo_bypass)                                                                           \
        UNROLLED for (int i = 0; i < COUNT; i++)                                                   \
            store(r.echo + at + i * WIDTH, &block[i], WIDTH, true);                                \
      else if (r.echo)                                                                             \
        UNROLLED for (int i = 0; i < COUNT; i++)                                                   \
            store(r.echo + at + i * WIDTH, &block[i], WIDTH, false);                               \
    }                                                                                              \
    name##_from(&r, at);                                                                           \
  }

// Works on bit patterns: MAGNITUDE leaves out a float's sign, and ONE is the type's 1.
#define LOGICAL(name, vector, MAGNITUDE, ONE)                                                      \
  REDUCTION(and_##name, vector, vector, (vector)((raw & MAGNITUDE) != 0), (a & b), (a & ONE))      \
  REDUCTION(or_##name, vector, vector, (vector)((raw & MAGNITUDE) != 0), (a | b), (a & ONE))

#define ORDERED(name)                                                                              \
  REDUCTION(min_##name, name##v, name##v, raw, SELECT(b < a, b, a), a)                             \
  REDUCTION(max_##name, name##v, name##v, raw, SELECT(b > a, b, a), a)

// Unsigned arithmetic wraps, and gives signed integers their bits too.
#define INTEGERS(bits)                                                                             \
  QUICK_REDUCTION(sum_u##bits, u##bits##v, u##bits##v, raw, (a + b), a)                            \
  REDUCTION(prod_u##bits, u##bits##v, u##bits##v, raw, (a * b), a)                                 \
  ORDERED(i##bits)                                                                                 \
  ORDERED(u##bits)                                                                                 \
  LOGICAL(u##bits, u##bits##v, UINT##bits##_MAX, 1)

#define SUMS(name, stored, wide, LOAD, WEIGHTED, NARROW)                                           \
  QUICK_REDUCTION(sum_##name, stored, wide, LOAD, (a + b), NARROW(a))                              \
  QUICK_REDUCTION(mean_##name, stored, wide, WEIGHTED, (a + b), NARROW(a / r->divisor))

#define FLOATS(name, stored, wide, LOAD, NARROW)                                                   \
  REDUCTION(prod_##name, stored, wide, LOAD, (a * b), NARROW(a))                                   \
  REDUCTION(min_##name, stored, wide, LOAD, SELECT((b < a) | (b != b), b, a), NARROW(a))           \
  REDUCTION(max_##name, stored, wide, LOAD, SELECT((b > a) | (b != b), b, a), NARROW(a))

// One element at a time. As in NumPy, the order is lexicographic and the first NaN wins.
#define COMPLEX(name, real)                                                                        \
  typedef struct {                                                                                 \
    real re, im;                                                                                   \
  } name;                                                                                          \
  INLINE bool has_nan_##name(name z) { return isnan(z.re) || isnan(z.im); }                        \
  INLINE bool below_##name(name a, name b) { return a.re == b.re ? a.im < b.im : a.re < b.re; }    \
  INLINE name pick_##name(name a, name b, bool b_wins) {                                           \
    return !has_nan_##name(a) && (has_nan_##name(b) || b_wins) ? b : a;                            \
  }                                                                                                \
  INLINE name times_##name(name a, name b) {                                                       \
    real re = a.re * b.re - a.im * b.im, im = a.re * b.im + a.im * b.re;                           \
    return (name){isnan(re) ? (real)NAN : re, isnan(im) ? (real)NAN : im};                         \
  }                                                                                                \
  REDUCTION(prod_##name, name, name, raw, times_##name(a, b), a)                                   \
  REDUCTION(min_##name, name, name, raw, pick_##name(a, b, below_##name(b, a)), a)                 \
  REDUCTION(max_##name, name, name, raw, pick_##name(a, b, below_##name(a, b)), a)                 \
  REDUCTION(and_##name, name, int, (raw.re != 0 || raw.im != 0), (a & b), ((name){(real)a, 0}))    \
  REDUCTION(or_##name, name, int, (raw.re != 0 || raw.im != 0), (a | b), ((name){(real)a, 0}))

#define CONVERSION(name, source, target)                                                           \
  INLINE void name##_at(char *to, const char *from, size_t at, size_t count) {                     \
    source raw = {0};                                                                              \
    memcpy(&raw, from + at * sizeof raw[0], count * sizeof raw[0]);                                \
    target converted = name(raw);                                                                  \
    memcpy(to + at * sizeof converted[0], &converted, count * sizeof converted[0]);                \
  }                                                                                                \
  static void name##_all(char *to, const char *from, size_t count) {                               \
    const size_t lanes = VECTOR_BYTES / sizeof(float);                                             \
    size_t at = 0;                                                                                 \
    for (; at + lanes <= count; at += lanes) name##_at(to, from, at, lanes);                       \
    if (at < count) name##_at(to, from, at, (count - at) % lanes);                                 \
  }

CONVERSION(narrow_f16, f32v, halves)
CONVERSION(narrow_bf16, f32v, halves)
CONVERSION(widen_f16, halves, f32v)
CONVERSION(widen_bf16, halves, f32v)
INTEGERS(8)
INTEGERS(16)
INTEGERS(32)
INTEGERS(64)
REDUCTION(bitand_bytes, u8v, u8v, raw, (a & b), a)
REDUCTION(bitor_bytes, u8v, u8v, raw, (a | b), a)
REDUCTION(bitxor_bytes, u8v, u8v, raw, (a ^ b), a)
REDUCTION(xor_u8, u8v, u8v, (u8v)(raw != 0), (a ^ b), (a & 1))
SUMS(f16, halves, f32v, widen_f16(raw), (widen_f16(raw) * weight), narrow_f16)
QUICK_REDUCTION(sum_bf16, u32v, bf16s, split_bf16(raw, 1), add_bf16(a, b), join_bf16(a, 1))
QUICK_REDUCTION(mean_bf16, u32v, bf16s, split_bf16(raw, weight), add_bf16(a, b),
                join_bf16(a, r->divisor))
SUMS(f32, f32v, f32v, raw, raw, canonical_f32)
SUMS(f64, f64v, f64v, raw, raw, canonical_f64)
FLOATS(f16, halves, f32v, widen_f16(raw), narrow_f16)
FLOATS(bf16, halves, f32v, widen_bf16(raw), narrow_bf16)
FLOATS(f32, f32v, f32v, raw, canonical_f32)
FLOATS(f64, f64v, f64v, raw, canonical_f64)
LOGICAL(f16, u16v, INT16_MAX, 0x3c00)
LOGICAL(bf16, u16v, INT16_MAX, 0x3f80)
LOGICAL(f32, u32v, INT32_MAX, 0x3f800000)
LOGICAL(f64, u64v, INT64_MAX, 0x3ff0000000000000)
COMPLEX(c64, float)
COMPLEX(c128, double)

// Integers reach a mean as float64, and complex numbers add as pairs of reals.
#define LOGICAL_OPS(name) [TNT_AND] = and_##name, [TNT_OR] = or_##name
#define BITWISE_OPS(and_, or_, xor_) [TNT_BITAND] = and_, [TNT_BITOR] = or_, [TNT_BITXOR] = xor_
#define INTEGER_ROW(sign, bits)                                                                    \
  {[TNT_SUM] = sum_u##bits,      [TNT_PROD] = prod_u##bits,                                        \
   [TNT_MIN] = min_##sign##bits, [TNT_MAX] = max_##sign##bits,                                     \
   LOGICAL_OPS(u##bits),         BITWISE_OPS(bitand_bytes, bitor_bytes, bitxor_bytes)}
#define FLOAT_ROW(part, name)                                                                      \
  {[TNT_SUM] = sum_##part, [TNT_MEAN] = mean_##part, [TNT_PROD] = prod_##name,                     \
   [TNT_MIN] = min_##name, [TNT_MAX] = max_##name,   LOGICAL_OPS(name)}

const tnt_kernels KERNELS = {
    .name = KERNELS_NAME,
    .copy = copy,
    .narrow = {[TNT_FLOAT16] = narrow_f16_all, [TNT_BFLOAT16] = narrow_bf16_all},
    .widen = {[TNT_FLOAT16] = widen_f16_all, [TNT_BFLOAT16] = widen_bf16_all},
    .reduce =
        {
            [TNT_BOOL] = {[TNT_MIN] = and_u8,
                          [TNT_MAX] = or_u8,
                          LOGICAL_OPS(u8),
                          BITWISE_OPS(and_u8, or_u8, xor_u8)},
            [TNT_INT8] = INTEGER_ROW(i, 8),
            [TNT_UINT8] = INTEGER_ROW(u, 8),
            [TNT_INT16] = INTEGER_ROW(i, 16),
            [TNT_UINT16] = INTEGER_ROW(u, 16),
            [TNT_INT32] = INTEGER_ROW(i, 32),
            [TNT_UINT32] = INTEGER_ROW(u, 32),
            [TNT_INT64] = INTEGER_ROW(i, 64),
            [TNT_UINT64] = INTEGER_ROW(u, 64),
            [TNT_FLOAT16] = FLOAT_ROW(f16, f16),
            [TNT_BFLOAT16] = FLOAT_ROW(bf16, bf16),
            [TNT_FLOAT32] = FLOAT_ROW(f32, f32),
            [TNT_FLOAT64] = FLOAT_ROW(f64, f64),
            [TNT_COMPLEX64] = FLOAT_ROW(f32, c64),
            [TNT_COMPLEX128] = FLOAT_ROW(f64, c128),
        },
};

// The vocabulary that every layer shares.
#ifndef TNT_TYPES_H
#define TNT_TYPES_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "codes.h"

typedef struct {
  bool reduces : 1;     // it combines the ranks' values with an op
  bool from_root : 1;   // only the root has an input; the others may learn its form
  bool to_root : 1;     // only the root has a result
  bool gathers : 1;     // the result joins the ranks' rows
  bool cuts : 1;        // each rank is sent its own rows of an input
  bool exchanges : 1;   // the ranks tell each other how many rows those are
  bool may_slice : 1;   // in shared memory, each rank may reduce one slice for all
  bool may_use_cma : 1; // a rank may read a peer's input in place
  bool is_prefix : 1;   // a rank's result combines only the ranks up to it
  bool is_core : 1;     // most algorithms have it, and frameworks can trace it
} tnt_collective_traits;

#define TNT_TRAITS(code, name, ...) {__VA_ARGS__},
#define TNT_BYTES(code, name, bytes) bytes,

static inline const tnt_collective_traits *tnt_traits(tnt_collective collective) {
  static const tnt_collective_traits traits[] = {TNT_COLLECTIVES(TNT_TRAITS)};
  return &traits[collective];
}

// What one step of a state machine achieved.
typedef enum { TNT_WAITING, TNT_MOVED, TNT_DONE, TNT_FAILED } tnt_progress;

// Packed buffers are cut at multiples of a cache line, which never splits an element.
enum { TNT_LINE = 64 };

// Processors fetch lines in pairs, so what different ranks write lies two lines apart.
enum { TNT_APART = 2 * TNT_LINE };

static inline size_t tnt_type_bytes(tnt_type type) {
  static const uint8_t bytes[TNT_TYPE_COUNT] = {TNT_TYPES(TNT_BYTES)};
  return bytes[type];
}

static inline bool tnt_is_integer(tnt_type type) { return type < TNT_FLOAT16; } // or bool

// A complex number's parts have this type; any other type is its own.
static inline tnt_type tnt_part_type(tnt_type type) {
  return type == TNT_COMPLEX64 ? TNT_FLOAT32 : type == TNT_COMPLEX128 ? TNT_FLOAT64 : type;
}

// The op for a step that has `summed` of `size` ranks. A partial mean is a sum until its last step.
// In 16 bits that sum could overflow, so there it is the mean of the ranks so far.
static inline tnt_op tnt_step_op(tnt_op op, tnt_type type, int summed, int size) {
  return op == TNT_MEAN && summed < size && tnt_type_bytes(type) > 2 ? TNT_SUM : op;
}

// Fetches a line for writing, ahead of the store.
static inline void tnt_claim_line(const void *line) {
#if defined(__x86_64__)
  __asm__ volatile("prefetchw %0" ::"m"(*(const char *)line));
#else
  __builtin_prefetch(line, 1);
#endif
}

static inline size_t tnt_min(size_t a, size_t b) { return a < b ? a : b; }
static inline size_t tnt_max(size_t a, size_t b) { return a > b ? a : b; }
// Of a leaf in a packed buffer.
static inline size_t tnt_alignment(size_t itemsize) {
  return itemsize ? tnt_min(itemsize & -itemsize, 16) : 1;
}
static inline size_t tnt_divide_up(size_t a, size_t b) { return (a + b - 1) / b; }
static inline size_t tnt_round_up(size_t a, size_t b) { return tnt_divide_up(a, b) * b; }

// Counts the items that come before some point in a sorted list. IS_BEFORE tells that of item `at`.
#define TNT_BISECT(count, at, IS_BEFORE)                                                           \
  ({                                                                                               \
    size_t low = 0, high = (count);                                                                \
    while (low < high) {                                                                           \
      size_t at = (low + high) / 2;                                                                \
      if (IS_BEFORE)                                                                               \
        low = at + 1;                                                                              \
      else                                                                                         \
        high = at;                                                                                 \
    }                                                                                              \
    low;                                                                                           \
  })

#endif

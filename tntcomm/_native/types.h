// The vocabulary that every layer shares.
#ifndef TNT_TYPES_H
#define TNT_TYPES_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

// Integers and bool come before TNT_FLOAT16. TNT_OPAQUE elements are moved, never reduced.
typedef enum {
  TNT_BOOL,
  TNT_INT8,
  TNT_UINT8,
  TNT_INT16,
  TNT_UINT16,
  TNT_INT32,
  TNT_UINT32,
  TNT_INT64,
  TNT_UINT64,
  TNT_FLOAT16,
  TNT_BFLOAT16,
  TNT_FLOAT32,
  TNT_FLOAT64,
  TNT_COMPLEX64,
  TNT_COMPLEX128,
  TNT_OPAQUE,
  TNT_TYPE_COUNT
} tnt_type;

typedef enum {
  TNT_SUM,
  TNT_MEAN,
  TNT_PROD,
  TNT_MIN,
  TNT_MAX,
  TNT_AND,
  TNT_OR,
  TNT_OP_COUNT
} tnt_op;

typedef enum {
  TNT_ALLREDUCE,
  TNT_BROADCAST,
  TNT_ALLGATHER,
  TNT_BARRIER,
  TNT_REDUCE,
  TNT_GATHER,
  TNT_REDUCE_SCATTER,
  TNT_SCATTER,
  TNT_ALLTOALL
} tnt_collective;

static inline bool tnt_reduces(tnt_collective c) {
  return c == TNT_ALLREDUCE || c == TNT_REDUCE || c == TNT_REDUCE_SCATTER;
}
static inline bool tnt_gathers(tnt_collective c) { return c == TNT_ALLGATHER || c == TNT_GATHER; }
// Whether it cuts the input, and sends each rank rows of its own.
static inline bool tnt_cuts(tnt_collective c) { return c >= TNT_REDUCE_SCATTER; }

// What one step of a state machine achieved.
typedef enum { TNT_WAITING, TNT_MOVED, TNT_DONE, TNT_FAILED } tnt_progress;

// Packed buffers are cut at multiples of a cache line, which never splits an element.
enum { TNT_LINE = 64 };

static inline size_t tnt_type_bytes(tnt_type type) {
  static const uint8_t bytes[TNT_TYPE_COUNT] = {1, 1, 1, 2, 2, 4, 4, 8, 8, 2, 2, 4, 8, 8, 16, 1};
  return bytes[type];
}

// A complex number's parts have this type; any other type is its own.
static inline tnt_type tnt_part_type(tnt_type type) {
  return type == TNT_COMPLEX64 ? TNT_FLOAT32 : type == TNT_COMPLEX128 ? TNT_FLOAT64 : type;
}

// The op for a step that has `summed` of `size` ranks. A partial mean is a sum until its last step.
// In 16 bits that sum could overflow, so there it is the mean of the ranks so far.
static inline tnt_op tnt_step_op(tnt_op op, tnt_type type, int summed, int size) {
  return op == TNT_MEAN && summed < size && type >= TNT_FLOAT32 ? TNT_SUM : op;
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
static inline size_t tnt_divide_up(size_t a, size_t b) { return (a + b - 1) / b; }
static inline size_t tnt_round_up(size_t a, size_t b) { return tnt_divide_up(a, b) * b; }

#endif

// Python's ints travel as int64, but their sums and products must not wrap as NumPy's do.
//
// Ranks may differ in which scalars are Python's, so every int64 scalar of such a call is watched.
// If none is large, no result can wrap. Otherwise the ranks gather them all, and work it out.
#ifndef TNT_INTEGERS_H
#define TNT_INTEGERS_H

#include <string.h>

#include "transfer.h"

// What a span's `integer` holds.
enum { TNT_UNWATCHED, TNT_MAY_WRAP, TNT_EXACT, TNT_OVERFLOWED };

typedef struct {
  int64_t value, is_exact;
} tnt_integer;

// A scalar on a GPU is no Python int and cannot be read here, so it counts as the op's identity.
static inline tnt_integer tnt_read_integer(const tnt_span *span, tnt_op op) {
  tnt_integer integer = {op == TNT_PROD, span->integer == TNT_EXACT};
  if (!span->on_gpu) memcpy(&integer.value, span->input, sizeof integer.value);
  return integer;
}

// Whether the result might not fit if all ranks had a value of this magnitude.
static inline bool tnt_is_large_integer(const tnt_span *span, tnt_op op, int size) {
  int64_t value = tnt_read_integer(span, op).value;
  uint64_t magnitude = value < 0 ? -(uint64_t)value : (uint64_t)value;
  if (op == TNT_PROD) return magnitude > 1 && (64 - __builtin_clzl(magnitude)) * size > 63;
  return (unsigned __int128)magnitude * (unsigned)size > INT64_MAX;
}

// Whether some rank has a Python int, and some rank's result does not fit. The ranks' values lie
// `stride` apart. A partial result may wrap without harm.
static inline bool tnt_overflows(const tnt_transfer *transfer, const tnt_integer *integers,
                                 size_t stride, int size) {
  const __int128 beyond = (__int128)INT64_MAX + 2; // so that a further product fits 128 bits
  int last = size - 1 - (transfer->collective == TNT_EXCLUSIVE_SCAN);
  __int128 result = transfer->op == TNT_PROD;
  bool is_exact = false, overflows = false;
  for (int rank = 0; rank < size; rank++, integers += stride) {
    is_exact |= integers->is_exact != 0;
    if (transfer->op == TNT_SUM) {
      result += integers->value;
    } else {
      result *= integers->value;
      result = result > beyond ? beyond : result < -beyond ? -beyond : result;
    }
    if (rank == last || (rank < last && tnt_traits(transfer->collective)->is_prefix))
      overflows |= result != (int64_t)result;
  }
  return is_exact && overflows;
}

#endif

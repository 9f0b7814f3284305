// Where data belongs to ranks, each rank's rows of all leaves make a packed buffer of their own: a
// *part*. These lay the parts out. Each sets `transfer->parts`, for the caller to free, or returns
// false.
#ifndef TNT_PARTS_H
#define TNT_PARTS_H

#include "transfer.h"

// What a rank says of itself before a transfer whose lengths the others cannot know.
typedef struct {
  int64_t length, detail, extra;
} tnt_notice;

// As numpy.array_split cuts.
static inline int64_t tnt_share_of_rows(int64_t rows, int size, int rank) {
  return rows / size + (rank < rows % size);
}

// Sums the lengths in one notice of each rank.
static inline int64_t tnt_total_length(const tnt_notice *notices, size_t stride, int size) {
  int64_t total = 0;
  for (int rank = 0; rank < size; rank++) total += notices[(size_t)rank * stride].length;
  return total;
}

// For a gather: each rank has a notice of its rows for each leaf. Without extents, a row is a byte.
bool tnt_join_parts(tnt_transfer *transfer, const tnt_extent *extents, const tnt_notice *notices,
                    int size);

// For a scatter or reduce_scatter: every leaf is cut in shares, and `rank` has room for its own.
bool tnt_cut_parts(tnt_transfer *transfer, const tnt_extent *extents, int rank, int size);

// For an alltoall. `notices` holds this rank's for each rank, and then each rank's for this one.
// A length counts the rows that move between the two, and a detail the most that its writer sends.
// Without notices, one row moves between any two.
bool tnt_exchange_parts(tnt_transfer *transfer, const tnt_extent *extents,
                        const tnt_notice *notices, int rank, int size);

#endif

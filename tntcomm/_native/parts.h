// Where data belongs to ranks, each rank's rows of all leaves make a packed buffer of their own: a
// *part*. These lay the parts out. Each sets `transfer->parts`, for the caller to free, or returns
// false.
#ifndef TNT_PARTS_H
#define TNT_PARTS_H

#include "transfer.h"

// What a rank tells all others of one leaf, before a gather whose lengths differ. Before an
// alltoall into given outputs, `rows` is what it will receive.
typedef struct {
  int64_t rows, out_rows; // `out_rows` is -1 unless the user gave the output
} tnt_leaf_rows;

// What a rank tells one peer before an alltoall.
typedef struct {
  int64_t rows, most_rows;         // for that peer; for any peer
  int64_t shared_rows;             // all that it cuts into even shares, or -1 if it has splits
  uint32_t has_out, requires_even; // whether its outputs are given; whether splits are ruled out
} tnt_peer_rows;

// As numpy.array_split cuts.
static inline int64_t tnt_share_of_rows(int64_t rows, int size, int rank) {
  return rows / size + (rank < rows % size);
}

// For a gather. `rows` has an entry for each leaf of each rank in turn.
bool tnt_join_parts(tnt_transfer *transfer, const tnt_extent *extents, const tnt_leaf_rows *rows,
                    int size);

// For a scatter or reduce_scatter: every leaf is cut by `splits`, or without them in shares, and
// `rank` has room for its own.
bool tnt_cut_parts(tnt_transfer *transfer, const tnt_extent *extents, const int64_t *splits,
                   int rank, int size);

// For an alltoall. `rows` holds this rank's entry for each rank, and then each rank's for this one.
// Without it, one row moves between any two.
bool tnt_exchange_parts(tnt_transfer *transfer, const tnt_extent *extents,
                        const tnt_peer_rows *rows, int rank, int size);

#endif

// What the ranks agree on, and what they then move. Both transports take these.
#ifndef TNT_TRANSFER_H
#define TNT_TRANSFER_H

#include "layout.h"

// Any flag, on any rank, stops the transfer before it touches an output.
enum {
  TNT_MISMATCH = 1,   // the ranks disagree, or one refused its arguments
  TNT_NEEDS_FORM = 2, // a receiver needs the root's description
  TNT_UNEVEN = 4,     // an allgather must exchange lengths first
};

typedef struct {
  uint64_t call;    // collective, arguments and sequence number
  uint64_t form;    // signature of the value; 0 from a receiver that has none
  uint64_t lengths; // signature of the lengths along allgather's axis
  uint32_t flags;
} tnt_header;

// Merged over all ranks in any order, headers leave every rank with the same flags.
static inline void tnt_merge_header(tnt_header *into, const tnt_header *other) {
  into->flags |= other->flags;
  if (!into->form) into->form = other->form;
  if (into->call != other->call || (other->form && into->form != other->form))
    into->flags |= TNT_MISMATCH;
  if (into->lengths != other->lengths) into->flags |= TNT_UNEVEN;
}

typedef struct {
  tnt_collective collective;
  tnt_op op;
  int root;
  tnt_layout layout;
  tnt_layout *parts; // each rank's own layout in an uneven allgather, else NULL
} tnt_transfer;

// An allgather allocates its result as if all ranks had this rank's length, which saves a round
// when they do. Above this size a wrong guess would cost more than the round.
enum { TNT_GUESSED_BYTES = 16 << 20 };

// One leaf of an allgather, counted in rows along the axis.
typedef struct {
  int64_t rows, row_bytes;
  int64_t room;   // of the output; -1 where there is none yet
  bool fixed;     // the output is the user's
  bool allocated; // the output is the engine's, to be freed or adopted
} tnt_extent;

// Where an allgather puts the stream of `rank`.
static inline tnt_layout tnt_part(const tnt_transfer *transfer, int rank) {
  if (transfer->parts) return transfer->parts[rank];
  tnt_layout part = transfer->layout;
  part.block = (size_t)rank;
  return part;
}

// The longest stream of any rank.
static inline size_t tnt_longest(const tnt_transfer *transfer, int size) {
  size_t longest = transfer->layout.bytes;
  for (int rank = 0; transfer->parts && rank < size; rank++)
    longest = tnt_max(longest, transfer->parts[rank].bytes);
  return longest;
}

#endif

// What the ranks agree on, and what they then move, on any path.
#ifndef TNT_TRANSFER_H
#define TNT_TRANSFER_H

#include <stdlib.h>

#include "layout.h"

// Any flag, on any rank, stops the transfer before it touches an output.
enum {
  TNT_MISMATCH = 1,       // the ranks disagree, or one refused its arguments
  TNT_NEEDS_FORM = 2,     // a receiver needs the root's description
  TNT_UNEVEN = 4,         // a gather or alltoall must exchange lengths first
  TNT_ON_GPU = 8,         // some rank has a leaf on a GPU
  TNT_INSISTS = 16,       // and its call names a path there, for which no other may stand in
  TNT_LARGE_INTEGER = 32, // a sum or product of Python's ints may not fit; see integers.h
  TNT_MIXED_ORDERS = 64,  // the ranks have proposed different orders; see view.h
  TNT_HAS_SEQUEL = 128,   // some rank needs all to go on with further collectives
};

typedef struct {
  uint64_t call;    // collective, arguments and sequence number
  uint64_t form;    // signature of the value; 0 from a receiver that has none
  uint64_t lengths; // signature of the lengths along allgather's axis, and of what is on a GPU
  uint32_t flags, order;
} tnt_header;

// Merged over all ranks in any order, headers leave every rank with the same flags.
static inline void tnt_merge_header(tnt_header *into, const tnt_header *other) {
  into->flags |= other->flags;
  if (!into->form) {
    into->form = other->form;
    into->order = other->order;
  }
  if (other->form && into->order != other->order) into->flags |= TNT_MIXED_ORDERS;
  if (into->call != other->call || (other->form && into->form != other->form))
    into->flags |= TNT_MISMATCH;
  if (into->lengths != other->lengths) into->flags |= TNT_UNEVEN;
}

typedef struct {
  tnt_collective collective;
  tnt_op op;
  int root;
  tnt_layout layout;
  tnt_layout *parts; // see parts.h; NULL in an even gather, and where data belongs to no rank
  size_t longest;    // of all ranks' parts, where this rank does not know them all; else 0
  int summands;      // how many ranks a reduction that goes on elsewhere sums up in all; else 0
  bool is_borrowed;  // the leaves' memory goes when the call ends, even after a failure
  bool may_regroup;  // a reduction need not add one rank after another
} tnt_transfer;

// An allgather allocates its result as if all ranks had this rank's length, which saves a round
// when they do. Above this size a wrong guess would cost more than the round.
enum { TNT_GUESSED_BYTES = 16 << 20 };

// A receiver that had no value gets its leaves on a GPU one after another, each aligned like this.
enum { TNT_GPU_ALIGNMENT = 256 };

// One leaf that is joined or cut, counted in rows along the axis.
typedef struct {
  int64_t rows, row_bytes;
  int64_t capacity; // of the output; -1 where there is none yet
  size_t alignment; // of its span in a part that is cut
  bool fixed;       // the output is the user's
  bool allocated;   // the output is the engine's, to be freed or adopted
} tnt_extent;

// Where an allgather puts the packed buffer of `rank`.
static inline tnt_layout tnt_part(const tnt_transfer *transfer, int rank) {
  if (transfer->parts) return transfer->parts[rank];
  tnt_layout part = transfer->layout;
  part.block = (size_t)rank;
  return part;
}

// What this rank's input has for `reader`.
static inline const tnt_layout *tnt_part_for(const tnt_transfer *transfer, int reader) {
  return tnt_traits(transfer->collective)->cuts ? &transfer->parts[reader] : &transfer->layout;
}

// The index of the part in which `rank` puts what comes from `source`.
static inline int tnt_index_from(const tnt_transfer *transfer, int rank, int size, int source) {
  const tnt_collective_traits *traits = tnt_traits(transfer->collective);
  if (traits->exchanges && source != rank) return size + source;
  return traits->gathers ? source : traits->cuts ? rank : 0;
}

// A gather's result has a *block* from each rank; any other has one.
static inline int tnt_blocks(const tnt_transfer *transfer, int size) {
  return tnt_traits(transfer->collective)->gathers ? size : 1;
}

static inline bool tnt_has_result(const tnt_transfer *transfer, int rank) {
  return !tnt_traits(transfer->collective)->to_root || rank == transfer->root;
}

// How many ranks' inputs, from rank 0 on, make up that rank's result in a reduction.
static inline int tnt_count_operands(const tnt_transfer *transfer, int rank, int size) {
  if (!tnt_traits(transfer->collective)->is_prefix) return size;
  return rank + (transfer->collective == TNT_SCAN);
}

// How many indices `tnt_part` takes.
static inline int tnt_count_parts(const tnt_transfer *transfer, int size) {
  const tnt_collective_traits *traits = tnt_traits(transfer->collective);
  return traits->exchanges ? 2 * size : traits->gathers || traits->cuts ? size : 1;
}

// Whether `rank` has an input for that part.
static inline bool tnt_gives_part(const tnt_transfer *transfer, int rank, int size, int index) {
  const tnt_collective_traits *traits = tnt_traits(transfer->collective);
  if (traits->from_root) return rank == transfer->root;
  return traits->gathers ? index == rank : index < size;
}

// Whether `rank` has an output for it.
static inline bool tnt_takes_part(const tnt_transfer *transfer, int rank, int size, int index) {
  if (!tnt_traits(transfer->collective)->cuts) return tnt_has_result(transfer, rank);
  return index == rank || (index >= size && index != size + rank);
}

// A leaf's span in one part, with the address of that part's own output.
static inline tnt_span tnt_span_of(const tnt_transfer *transfer, int index, size_t leaf) {
  tnt_layout part = tnt_part(transfer, index);
  tnt_span span = part.spans[leaf];
  span.output = tnt_start_of(&part, &span, TNT_OUTPUT);
  return span;
}

// Empty layouts with room for `spans` each, in one allocation; or NULL.
static inline tnt_layout *tnt_new_parts(int count, size_t spans) {
  tnt_layout *parts = calloc((size_t)count, sizeof *parts + spans * sizeof(tnt_span));
  for (int i = 0; parts && i < count; i++)
    parts[i].spans = (tnt_span *)(parts + count) + (size_t)i * spans;
  return parts;
}

// The longest packed buffer of any rank.
static inline size_t tnt_longest(const tnt_transfer *transfer, int size) {
  if (transfer->longest) return transfer->longest;
  size_t longest = transfer->layout.bytes;
  for (int rank = 0; transfer->parts && rank < size; rank++)
    longest = tnt_max(longest, transfer->parts[rank].bytes);
  return longest;
}

#endif

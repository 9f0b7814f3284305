// Collectives through a segment of memory that all ranks of a group map.
//
// Everything is made of *steps*. In a step each rank fills a *slot* of its own and posts it, waits
// until all have posted, then reads the others' slots. Each rank alternates between two slots:
// when all have posted step s + 1, all have finished reading step s, so its slot is free again.
//
// Two ranks trade slots instead: each fills the one it has just read, whose lines are already in
// its cache. That halves the traffic between their cores.
//
// A collective's first step also carries its header. A large group's steps go through a tree
// (tree.h), and arrays that are in shared memory themselves need no slots (direct.h).
#ifndef TNT_SHARED_H
#define TNT_SHARED_H

#include "direct.h"
#include "transfer.h"
#include "tree.h"
#include "tuner.h"

enum { TNT_NOTE_BYTES = 16 << 10, TNT_MOST_FLAT_RANKS = 8 };

// Merges what two runs of ranks have posted, `from` being the higher ranks'.
typedef void (*tnt_merge)(void *context, char *into, int into_ranks, const char *from,
                          int from_ranks);

typedef struct tnt_shared {
  char *segment, *slots;
  int rank, size;
  size_t capacity, slot_bytes; // of a slot's payload, and of the whole slot
  size_t slice_bytes;          // the room for one owner's slice in a payload
  size_t unsliced_bytes;       // of the others' data, up to which a rank reduces all of it
  uint32_t step;
  bool posted;
  int arrived; // ranks below this are known to have posted the step

  const tnt_transfer *transfer;
  tnt_header *header;
  size_t longest;                // of the transfer's packed buffers
  size_t chunk_bytes;            // how much of a packed buffer one step carries
  size_t payload_offset;         // in a slot
  size_t step_index, step_count; // this transfer's steps
  bool sliced, rotates;
  bool regroups;      // the tree reduces the data
  bool awaits_offers; // the step in hand may make the transfer a direct one

  bool may_use_cma; // its owner sets this; see cma.h
  bool uses_cma, refuses_cma, has_cma_failed;
  unsigned readable; // a bit for each rank that is known to be
  bool is_oversubscribed;
  // The *judge*, which is the root that has the input or else rank 0, times the transfers and
  // chooses the way for the others.
  tnt_tuner *tuner;
  int judge;
  uint8_t way, next_way;
  tnt_bypass bypass;
  int64_t clock; // less the wait for the first step

  tnt_tree tree;
  tnt_direct direct;
  tnt_tuner tuners[TNT_COLLECTIVE_COUNT][TNT_TUNED_SIZES];
} tnt_shared;

size_t tnt_shared_bytes(int size);

// `segment` holds tnt_shared_bytes(size) zeroed bytes and starts at a page. All ranks must agree
// on `oversubscribed`, which says that they outnumber the cores.
void tnt_shared_open(tnt_shared *shared, char *segment, int rank, int size, bool oversubscribed);

// Makes a segment that no rank uses any more as good as a zeroed one.
void tnt_shared_clear(char *segment, int size);

// With a header, the first step merges all ranks' headers into it, and is the last if a flag is
// set.
void tnt_shared_begin(tnt_shared *shared, const tnt_transfer *transfer, tnt_header *header);
tnt_progress tnt_shared_advance(tnt_shared *shared);

// Gives up the transfer in hand, if any, for good. No peer changes its outputs after this.
void tnt_shared_abandon(tnt_shared *shared);

// Each slot also has room for a *note*, which the caller writes before a step and reads after it.
char *tnt_shared_next_note(const tnt_shared *shared);
const char *tnt_shared_note(const tnt_shared *shared, int rank);

// Goes on with a transfer from a first step that a flag has made the last. A rank that had begun
// with no data may join so, if the transfer may resume on the ranks that had some.
static inline bool tnt_shared_may_resume(const tnt_shared *shared) {
  return !shared->uses_cma && !shared->direct.stage;
}
void tnt_shared_resume(tnt_shared *shared, const tnt_transfer *transfer);

// A step without a transfer, for up to 64 KiB: fill the next slot, post it, and once all have
// arrived, read rank 0's until the next step. If the step has a `merge`, rank 0 alone may read, and
// gets all slots merged in rank order.
char *tnt_shared_next_slot(const tnt_shared *shared);
void tnt_shared_post(tnt_shared *shared, tnt_merge merge, void *context);
bool tnt_shared_have_arrived(tnt_shared *shared);
const char *tnt_shared_first_slot(const tnt_shared *shared, tnt_merge merge, void *context);

// As `tnt_shared_have_arrived`, but never false once any rank has found it true.
bool tnt_shared_is_complete(tnt_shared *shared);

// Sleeps until the step is complete, a rank wakes the others, or the time is up.
void tnt_shared_sleep(tnt_shared *shared, int64_t nanoseconds);
void tnt_shared_wake(const tnt_shared *shared);

bool tnt_shared_is_missing(const tnt_shared *shared, int rank); // from the step in hand

#endif

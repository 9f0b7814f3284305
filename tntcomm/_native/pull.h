// Single copies: a rank reads a peer's leaves straight from its memory, where the host permits it.
//
// A slot then carries an *offer*, the addresses of a chunk, in place of the data. No rank ever
// writes to another, so one that has failed keeps its arrays to itself.
#ifndef TNT_PULL_H
#define TNT_PULL_H

#include "layout.h"

typedef struct {
  bool is_refused;   // the transfer must start again, through the slots
  bool is_forbidden; // and so must all later ones
  int process;
  // A reader in another process namespace would find some other process under that number.
  const uint64_t *mark_address;
  uint64_t mark;
  size_t count;
  tnt_span spans[];
} tnt_offer;

// `layout` is NULL on a rank that only reads. `room` is the bytes that the offer may take.
void tnt_make_offer(tnt_offer *offer, size_t room, const tnt_layout *layout, tnt_range range);

// Whether the offer's maker can be read. One look settles that for good.
bool tnt_can_pull(const tnt_offer *offer);

// Fills `range` of the outputs. Returns false if the kernel refused.
bool tnt_pull(const tnt_offer *offer, const tnt_layout *layout, tnt_range range);

#endif

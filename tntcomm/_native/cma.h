// Single copies by cross-memory attach (CMA): a rank reads a peer's leaves from the peer's memory.
//
// A slot then carries a *descriptor*, the addresses of a chunk, in place of the data. No rank ever
// writes to another, so one that has failed keeps its arrays to itself.
#ifndef TNT_CMA_H
#define TNT_CMA_H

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
} tnt_cma_descriptor;

// Returns 0 for a layout whose leaves are strided, or too short to be read one by one.
size_t tnt_cma_descriptor_bytes(const tnt_layout *layout);

// `layout` is NULL on a rank that only reads. `capacity` is the bytes that the descriptor may take.
void tnt_cma_describe(tnt_cma_descriptor *descriptor, size_t capacity, const tnt_layout *layout,
                      tnt_range range);

// Whether the descriptor's writer can be read. One look settles that for good.
bool tnt_cma_can_read(const tnt_cma_descriptor *descriptor);

// Fills `range` of the outputs from a descriptor whose own range starts at `begin`. Returns false
// if the kernel refused.
bool tnt_cma_read(const tnt_cma_descriptor *descriptor, size_t begin, const tnt_layout *layout,
                  tnt_range range);

#endif

// What each collective puts in a rank's slot at a step, and takes from the others'. For shared.c
// alone, into which it is compiled so that a small call makes no further calls.
#ifndef TNT_PATTERNS_H
#define TNT_PATTERNS_H

#include "cma.h"
#include "slots.h"

// Reduces the inputs of the first `count` ranks.
static void reduce_in_rank_order(const tnt_shared *s, const tnt_layout *layout, tnt_range range,
                                 int count, int place, char *to_wire) {
  const tnt_transfer *transfer = s->transfer;
  const char *wires[s->size];
  for (int rank = 0; rank < count; rank++)
    wires[rank] = rank == s->rank ? NULL : slice_place(s, rank, s->step, place);
  tnt_operands operands = {
      .op = transfer->op,
      .wires = wires,
      .count = count,
      .side = TNT_INPUT,
      .first_weight = 1,
      .other_weight = 1,
      .size = transfer->summands ? transfer->summands : count,
      .to_output = tnt_has_result(transfer, s->rank),
      .to_wire = to_wire,
  };
  tnt_reduce_with(layout, range, &operands, s->bypass);
}

// Whether any other rank reads this one's slot.
static bool is_read(const tnt_shared *s) {
  const tnt_transfer *transfer = s->transfer;
  if (tnt_traits(transfer->collective)->to_root) return s->sliced || s->rank != transfer->root;
  return s->size > 1 && (!tnt_traits(transfer->collective)->from_root || s->rank == transfer->root);
}

// Where the input is cut, a slot has a descriptor for each reader. That in the writer's own place
// says whether any was refused.
static tnt_cma_descriptor *descriptor(const tnt_shared *s, int rank, int reader) {
  int place = tnt_traits(s->transfer->collective)->cuts ? reader : 0;
  return (tnt_cma_descriptor *)slice_place(s, rank, s->step, place);
}

static void post_descriptor(tnt_shared *s) {
  const tnt_layout *layout = &s->transfer->layout;
  bool cuts = tnt_traits(s->transfer->collective)->cuts;
  tnt_cma_descriptor *own = descriptor(s, s->rank, s->rank);
  tnt_cma_describe(own, s->capacity, is_read(s) && !cuts ? layout : NULL,
                   chunk(s, layout, s->step_index));
  for (int n = 1; cuts && is_read(s) && n < s->size; n++) {
    const tnt_layout *part = &s->transfer->parts[nth_peer(s, n)];
    tnt_cma_descriptor *peers = descriptor(s, s->rank, nth_peer(s, n));
    tnt_cma_describe(peers, s->slice_bytes, part, chunk(s, part, s->step_index));
    own->is_refused |= peers->is_refused;
  }
  for (int source = 0; source < s->size; source++) {
    tnt_layout part = tnt_part(s->transfer, tnt_index_from(s->transfer, s->rank, s->size, source));
    own->is_refused |= source != s->rank && tnt_is_strided(&part, TNT_OUTPUT);
  }
  own->is_forbidden = s->has_cma_failed;
  s->refuses_cma = own->is_refused; // a peer may fill this slot before this rank looks again
}

// Returns false, on all ranks alike, if the data must go through the slots after all.
static bool read_by_cma(tnt_shared *s) {
  const tnt_transfer *transfer = s->transfer;
  bool is_refused = s->refuses_cma;
  s->may_use_cma = !s->has_cma_failed;
  for (int n = 1; n < s->size; n++) {
    const tnt_cma_descriptor *peers = descriptor(s, nth_peer(s, n), nth_peer(s, n));
    s->may_use_cma &= !peers->is_forbidden;
    is_refused |= peers->is_refused;
  }
  if (is_refused || !s->may_use_cma) return false;
  for (int n = 0; n < s->size && tnt_has_result(transfer, s->rank); n++) {
    int source = nth_peer(s, n);
    if (tnt_traits(transfer->collective)->from_root && source != transfer->root) continue;
    tnt_layout part = tnt_part(transfer, tnt_index_from(transfer, s->rank, s->size, source));
    tnt_range range = chunk(s, &part, s->step_index);
    const tnt_cma_descriptor *sources = descriptor(s, source, s->rank);
    if (source == s->rank) {
      tnt_copy_input_with(&part, range, s->bypass);
      continue;
    }
    if (!(s->readable >> source & 1) && tnt_cma_can_read(sources)) s->readable |= 1u << source;
    s->has_cma_failed |=
        !(s->readable >> source & 1) || !tnt_cma_read(sources, range.begin, &part, range);
  }
  return true;
}

// Where the input is cut, a slot has a place for a chunk of each rank's part.
static void fill_slot(const tnt_shared *s) {
  const tnt_transfer *transfer = s->transfer;
  if (!is_read(s)) return;
  if (!s->sliced && !tnt_traits(transfer->collective)->cuts) {
    const tnt_layout *layout = &transfer->layout;
    tnt_pack_with(layout, TNT_INPUT, chunk(s, layout, s->step_index), payload(s, s->rank, s->step),
                  s->bypass);
    return;
  }
  for (int n = 1; n < s->size; n++) {
    int owner = nth_peer(s, n);
    const tnt_layout *layout = s->sliced ? &transfer->layout : &transfer->parts[owner];
    tnt_range range = s->sliced ? slice(s, s->step_index, owner) : chunk(s, layout, s->step_index);
    tnt_pack_with(layout, TNT_INPUT, range, slice_place(s, s->rank, s->step, owner), s->bypass);
  }
}

static void read_slices(const tnt_shared *s) {
  const tnt_layout *layout = &s->transfer->layout;
  unpack_slices(s);
  reduce_in_rank_order(s, layout, slice(s, s->step_index, s->rank), s->size, s->rank,
                       slice_place(s, s->rank, s->step + 1, s->rank));
}

static void read_chunk(const tnt_shared *s, const tnt_layout *layout, int source, int place) {
  if (source == s->rank)
    tnt_copy_input_with(layout, chunk(s, layout, s->step_index), s->bypass);
  else
    tnt_unpack_with(layout, chunk(s, layout, s->step_index), slice_place(s, source, s->step, place),
                    s->bypass);
}

static void read_slots(const tnt_shared *s) {
  const tnt_transfer *transfer = s->transfer;
  const tnt_layout *layout = &transfer->layout, *parts = transfer->parts;
  if (s->sliced) {
    read_slices(s);
    return;
  }
  if (!tnt_has_result(transfer, s->rank)) return;
  switch (transfer->collective) {
  case TNT_ALLREDUCE:
  case TNT_REDUCE:
  case TNT_SCAN:
  case TNT_EXCLUSIVE_SCAN:
    reduce_in_rank_order(s, layout, chunk(s, layout, s->step_index),
                         tnt_count_operands(transfer, s->rank, s->size), 0, NULL);
    break;
  case TNT_BROADCAST: read_chunk(s, layout, transfer->root, 0); break;
  case TNT_ALLGATHER:
  case TNT_GATHER:
  case TNT_ALLTOALL:
    for (int n = 0; n < s->size; n++) {
      tnt_layout part =
          tnt_part(transfer, tnt_index_from(transfer, s->rank, s->size, nth_peer(s, n)));
      read_chunk(s, &part, nth_peer(s, n), transfer->collective == TNT_ALLTOALL ? s->rank : 0);
    }
    break;
  case TNT_REDUCE_SCATTER:
    reduce_in_rank_order(s, &parts[s->rank], chunk(s, &parts[s->rank], s->step_index), s->size,
                         s->rank, NULL);
    break;
  case TNT_SCATTER: read_chunk(s, &parts[s->rank], transfer->root, s->rank); break;
  case TNT_BARRIER:
  case TNT_COLLECTIVE_COUNT: break;
  }
}

#endif

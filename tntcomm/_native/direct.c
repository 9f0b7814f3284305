#include "kernels.h"
#include "slots.h"

enum {
  STEP_BYTES = 4 << 20, // that a rank reads in a step; the stall detector sees only steps
  MIN_PIECE_BYTES = 64 << 10,
  BLOCK_BYTES = 8 << 10, // a result stays in the first-level cache while it is copied to the peers
  SMALLEST_PAGE_BYTES = 4 << 10,
  BYPASS_ALL = TNT_BYPASS_WIRE | TNT_BYPASS_OUTPUT,
};

static const tnt_collective_traits *traits(const tnt_shared *s) {
  return tnt_traits(s->transfer->collective);
}

static bool has_input(const tnt_shared *s, int rank) {
  return !traits(s)->from_root || rank == s->transfer->root;
}

// One rank would write all of a broadcast or scatter, and a reduce_scatter writes nothing to peers.
static bool may_push(const tnt_shared *s) {
  return traits(s)->may_slice || traits(s)->gathers || traits(s)->exchanges;
}

void tnt_offer_direct(tnt_shared *s) {
  tnt_direct *d = &s->direct;
  bool has_output = tnt_has_result(s->transfer, s->rank), lends_input = false;
  d->lends_output = d->pushes = false;
  tnt_begin_table(&d->places, s->transfer);
  if (atomic_load_explicit(&tnt_allocation_count, memory_order_relaxed)) {
    // A direct reduction writes this rank's output as it writes those of its peers.
    bool is_usable =
        !traits(s)->reduces || !tnt_is_strided(tnt_part_for(s->transfer, s->rank), TNT_OUTPUT);
    lends_input = is_usable && has_input(s, s->rank) && tnt_publish(&d->places, TNT_INPUT);
    bool wants_push = traits(s)->reduces ? lends_input : !lends_input || traits(s)->to_root;
    d->lends_output =
        has_output && may_push(s) && wants_push && tnt_publish(&d->places, TNT_OUTPUT);
  }
  d->offer = (has_input(s, s->rank) && !lends_input ? TNT_PLAIN_INPUT : 0) |
             (has_output && !d->lends_output ? TNT_PLAIN_OUTPUT : 0);
  // A rank whose part is empty lends it, but that is no reason to be direct.
  bool lends = lends_input || d->lends_output;
  if (!lends) tnt_release_held(&d->places);
  if (lends) tnt_end_table(&d->places);
  if (d->places.held_count) d->stage = TNT_OFFERING;
  d->offer |= d->stage ? TNT_HAS_TABLE : TNT_LACKS_TABLE;
}

void tnt_end_direct(tnt_shared *s) {
  tnt_release_held(&s->direct.places);
  s->direct.stage = TNT_NOT_DIRECT;
  s->direct.offer = 0;
}

bool tnt_is_revoked(const tnt_shared *s) {
  // This orders the load after this rank's reads of the peers' arrays and of their steps.
  atomic_thread_fence(memory_order_seq_cst);
  return atomic_load_explicit(&segment_head(s)->is_revoked, memory_order_relaxed);
}

static tnt_range overlap(const tnt_place *place, tnt_range range) {
  size_t begin = tnt_max(place->offset, range.begin);
  return (tnt_range){begin, tnt_max(begin, tnt_min(place->offset + place->bytes, range.end))};
}

static char *address_in(const tnt_shared *s, int owner, const tnt_place *place, size_t offset) {
  return tnt_address_of(&s->direct.places, owner, place) + (offset - place->offset);
}

// Moves a chunk between this rank's leaves and a side of `peer`.
static void copy_chunk(const tnt_shared *s, int peer, tnt_side peers_side) {
  const tnt_places *places = &s->direct.places;
  tnt_layout own = tnt_layout_for(places, peers_side == TNT_INPUT ? TNT_OUTPUT : TNT_INPUT, peer);
  size_t count;
  const tnt_place *place = tnt_places_of(places, peer, peers_side, s->rank, &count);
  for (; count--; place++) {
    tnt_range range = overlap(place, chunk(s, &own, s->step_index));
    if (range.begin == range.end) continue;
    char *peers = address_in(s, peer, place, range.begin);
    if (peers_side == TNT_INPUT)
      tnt_unpack_with(&own, range, peers, s->bypass);
    else
      tnt_pack_with(&own, TNT_INPUT, range, peers, s->bypass);
  }
}

static void move_chunk(const tnt_shared *s) {
  for (int n = 0; n < s->size; n++) {
    int peer = nth_peer(s, n);
    int source = s->direct.pushes ? s->rank : peer, target = s->direct.pushes ? peer : s->rank;
    if (!has_input(s, source) || !tnt_has_result(s->transfer, target)) continue;
    if (peer != s->rank) {
      copy_chunk(s, peer, s->direct.pushes ? TNT_OUTPUT : TNT_INPUT);
      continue;
    }
    tnt_layout own = tnt_layout_for(&s->direct.places, TNT_OUTPUT, s->rank);
    tnt_copy_input_with(&own, chunk(s, &own, s->step_index), s->bypass);
  }
}

// In a reduction all ranks' layouts have the same spans.
static char *leaf_at(const tnt_shared *s, int owner, tnt_side side, size_t leaf, size_t offset) {
  size_t count;
  const tnt_place *list = tnt_places_of(&s->direct.places, owner, side, s->rank, &count);
  return address_in(s, owner, list + leaf, offset);
}

// The kernel writes to two outputs at most. Any others get a copy of the first.
static void reduce_leaf(const tnt_shared *s, tnt_span span, const char **inputs, char **outputs,
                        int output_count) {
  bool copies = output_count > 2;
  tnt_operands operands = {
      .op = s->transfer->op,
      .wires = inputs,
      .count = s->size,
      .first_weight = 1,
      .other_weight = 1,
      .size = s->transfer->summands ? s->transfer->summands : s->size,
      .to_output = true,
      .to_wire = output_count == 2 ? outputs[1] : NULL,
  };
  size_t bytes = span.bytes, block_bytes = copies ? BLOCK_BYTES : bytes;
  span.input = inputs[s->rank];
  span.output = outputs[0];
  span.views[TNT_INPUT] = span.views[TNT_OUTPUT] = NULL;
  // An output that is also an input has just been fetched anyway.
  tnt_bypass bypass = span.input == span.output ? TNT_CACHED : s->bypass;
  for (span.offset = 0; span.offset < bytes; span.offset += block_bytes) {
    span.bytes = tnt_min(block_bytes, bytes - span.offset);
    tnt_layout block = {&span, 1, span.offset + span.bytes, 0};
    tnt_reduce_with(&block, (tnt_range){0, block.bytes}, &operands, copies ? TNT_CACHED : bypass);
    for (int i = 1; copies && i < output_count; i++)
      tnt_best_kernels->copy(outputs[i] + span.offset, span.output, span.bytes, bypass);
    span.output += span.bytes;
  }
}

// `wire` takes the result too, unless it is NULL.
static void reduce_range(const tnt_shared *s, const tnt_layout *layout, tnt_range range,
                         char *wire) {
  const char *inputs[s->size];
  char *outputs[s->size + 1];
  for (size_t leaf = 0; leaf < layout->count && layout->spans[leaf].offset < range.end; leaf++) {
    tnt_span span = layout->spans[leaf];
    tnt_range part = overlap(&(tnt_place){0, 0, span.offset, span.bytes}, range);
    if (part.begin == part.end) continue;
    size_t within = part.begin - span.offset;
    int count = 0;
    for (int n = 0; n < s->size; n++) {
      int rank = nth_peer(s, n);
      inputs[rank] = n ? leaf_at(s, rank, TNT_INPUT, leaf, part.begin) : span.input + within;
      if (tnt_has_result(s->transfer, rank) && (!n || s->direct.pushes))
        outputs[count++] =
            n ? leaf_at(s, rank, TNT_OUTPUT, leaf, part.begin) : span.output + within;
    }
    if (wire) outputs[count++] = wire + (part.begin - range.begin);
    span.bytes = part.end - part.begin;
    reduce_leaf(s, span, inputs, outputs, count);
  }
}

static void reduce_chunk(const tnt_shared *s) {
  const tnt_layout *own = tnt_part_for(s->transfer, s->rank);
  if (!traits(s)->may_slice) {
    reduce_range(s, own, chunk(s, own, s->step_index), NULL);
    return;
  }
  if (!s->direct.pushes) unpack_slices(s);
  reduce_range(s, own, slice(s, s->step_index, s->rank),
               s->direct.pushes ? NULL : slice_place(s, s->rank, s->step + 1, s->rank));
}

typedef void visitor(const tnt_shared *s, const tnt_layout *own, const tnt_place *, tnt_range);

// Visits the parts of this rank's outputs that its peers write for one chunk.
static void visit_pushed(const tnt_shared *s, size_t step_index, visitor *visit) {
  for (int n = 1; n < s->size; n++) {
    int peer = nth_peer(s, n);
    tnt_layout own = tnt_layout_for(&s->direct.places, TNT_OUTPUT, peer);
    tnt_range pushed = traits(s)->reduces ? slice(s, step_index, peer) : chunk(s, &own, step_index);
    size_t count;
    const tnt_place *place = tnt_places_of(&s->direct.places, s->rank, TNT_OUTPUT, peer, &count);
    for (; count--; place++) {
      tnt_range range = overlap(place, pushed);
      if (range.begin < range.end) visit(s, &own, place, range);
    }
  }
}

// Another group's failure may have detached the allocation while this transfer ran.
static void collect(const tnt_shared *s, const tnt_layout *own, const tnt_place *place,
                    tnt_range range) {
  if (!place->allocation || tnt_held(&s->direct.places, place->allocation)->is_detached)
    tnt_unpack_with(own, range, address_in(s, s->rank, place, range.begin), TNT_CACHED);
}

static bool must_collect(const tnt_shared *s) {
  const tnt_places *places = &s->direct.places;
  bool is_any_detached = false;
  for (size_t index = 0; index < places->held_count; index++)
    is_any_detached |= places->held[index]->is_detached;
  return s->direct.pushes && s->direct.lends_output && (is_any_detached || places->bounce_bytes);
}

// Writing to each page makes the kernel copy it. Only this transfer's own bytes are written.
static void detach(const tnt_shared *s, const tnt_layout *own, const tnt_place *place,
                   tnt_range range) {
  if (!place->allocation) return;
  tnt_detach_allocation(tnt_held(&s->direct.places, place->allocation));
  volatile char *output = tnt_in_place(own, TNT_OUTPUT, range);
  size_t last = range.end - range.begin - 1;
  for (size_t at = 0; at < last; at += SMALLEST_PAGE_BYTES) output[at] = output[at];
  output[last] = output[last];
}

static void plan(tnt_shared *s) {
  size_t piece = tnt_max(STEP_BYTES / (size_t)s->size / TNT_LINE * TNT_LINE, MIN_PIECE_BYTES);
  if (traits(s)->may_slice && !s->direct.pushes) piece = s->slice_bytes;
  s->chunk_bytes = traits(s)->may_slice || traits(s)->from_root ? piece * (size_t)s->size : piece;
  s->step_count = tnt_divide_up(s->longest, s->chunk_bytes) + 1;
}

void tnt_revoke_direct(tnt_shared *s) {
  tnt_direct *d = &s->direct;
  atomic_store_explicit(&segment_head(s)->is_revoked, true, memory_order_relaxed);
  atomic_thread_fence(memory_order_seq_cst);
  // If a rank is still missing from the first step, all will see the revocation before they push.
  if (d->stage == TNT_OFFERING) {
    d->pushes = s->posted && tnt_shared_is_complete(s);
    plan(s);
  }
  if (d->pushes && d->lends_output) {
    if (s->step_index) visit_pushed(s, s->step_index - 1, detach);
    visit_pushed(s, s->step_index, detach);
  }
  tnt_end_direct(s);
}

static unsigned bypassing_way(const tnt_shared *s) {
  return s->direct.pushes || !traits(s)->may_slice ? BYPASS_ALL : TNT_BYPASS_OUTPUT;
}

// Its stores go round the caches or not. That changes nothing for its peers, so each rank chooses.
static unsigned ways(const tnt_shared *s) {
  return tnt_unless_forced(1u << TNT_CACHED | 1u << bypassing_way(s));
}

static void choose_way(tnt_shared *s) {
  tnt_direct *d = &s->direct;
  bool is_long = s->longest >= TNT_SMALLEST_BYPASSED_OUTPUT_BYTES;
  d->tuner = is_long && (!s->is_oversubscribed || tnt_forced_ways)
                 ? &d->tuners[s->transfer->collective][tnt_size_class(s->longest)]
                 : NULL;
  unsigned usual = s->longest >= tnt_cached_result_bytes ? bypassing_way(s) : TNT_CACHED;
  s->bypass = d->tuner ? tnt_next_way(d->tuner, ways(s)) : usual;
  s->clock = 0;
}

static void work(tnt_shared *s, bool is_last) {
  if (s->direct.tuner) s->clock -= tnt_now();
  if (traits(s)->reduces)
    reduce_chunk(s);
  else if (!is_last)
    move_chunk(s);
  if (!s->direct.tuner) return;
  s->clock += tnt_now();
  if (is_last) tnt_note_time(s->direct.tuner, ways(s), s->bypass, s->clock, s->longest);
}

// Returns false if the transfer cannot be direct.
static bool choose(tnt_shared *s, unsigned offers) {
  bool may_pull = !(offers & TNT_PLAIN_INPUT);
  s->direct.pushes = !(offers & TNT_PLAIN_OUTPUT) && may_push(s);
  plan(s);
  return may_pull || (s->direct.pushes && !traits(s)->reduces);
}

// Every rank gets the same answer.
static bool needs_vote(const tnt_shared *s, unsigned offers) {
  bool differs = offers & TNT_LACKS_TABLE;
  for (int n = 1; !differs && n < s->size; n++)
    differs = !tnt_holds_the_same(&s->direct.places, nth_peer(s, n));
  return differs;
}

static bool reaches_peers(tnt_shared *s) {
  bool pulls = traits(s)->reduces || !s->direct.pushes;
  for (int n = 1; n < s->size; n++) {
    int peer = nth_peer(s, n);
    bool is_used = pulls ? has_input(s, peer) : tnt_has_result(s->transfer, peer);
    if (is_used && !tnt_reach(&s->direct.places, peer)) return false;
  }
  return true;
}

tnt_progress tnt_advance_direct(tnt_shared *s, unsigned offers) {
  tnt_direct *d = &s->direct;
  if (d->stage < TNT_VOTING) {
    if (!choose(s, offers)) return TNT_FAILED;
    if (needs_vote(s, offers)) {
      d->stage = TNT_VOTING;
      d->offer = reaches_peers(s) ? 0 : TNT_OUT_OF_REACH;
      return TNT_MOVED;
    }
  }
  if (offers & TNT_OUT_OF_REACH) return TNT_FAILED;
  if (d->stage != TNT_MOVING) choose_way(s);
  d->stage = TNT_MOVING;
  bool is_last = s->step_index + 1 == s->step_count;
  if (d->pushes && !is_last && tnt_is_revoked(s)) return TNT_MOVED;
  work(s, is_last);
  s->step_index++;
  if (!is_last) return TNT_MOVED;
  d->count++;
  for (size_t index = must_collect(s) ? s->step_index : 0; index--;)
    visit_pushed(s, index, collect);
  return TNT_DONE;
}

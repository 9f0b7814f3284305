#include "shared.h"

#include <string.h>

#include "partials.h"
#include "patterns.h"

// Measured with `make bench`.
enum {
  CHUNK_BYTES = 128 << 10,    // two slots, with the input and output passing through, fit in L2
  UNSLICED_BYTES = 12 << 10,  // up to this much of the others' data, each rank reduces all of it
  ALL_CHUNKS_BYTES = 1 << 20, // few ranks share little cache, and do better with longer slots
  MIN_SLICE_BYTES = 4 << 10,  // so a chunk grows with the group from 32 ranks on
  // Slicing takes a further step, and where ranks share cores, a step is a round of task switches.
  OVERSUBSCRIBED_UNSLICED_BYTES = 64 << 10,
  MIN_ROTATED_BYTES = 4 << 10,
  MIN_BROADCAST_CHUNK_BYTES = 16 << 10,
  MIN_DIRECT_BYTES = 16 << 10,
  // A root that buffers a shorter value returns at once, where a direct one waits for its readers.
  MIN_DIRECT_BYTES_FROM_ROOT = 512 << 10,
  MIN_CMA_BYTES = 64 << 10,
  CMA_CHUNK_BYTES = 1 << 20,
  // Readers of one process queue for its page tables. Not measured beyond two ranks.
  MOST_CMA_RANKS = 4,
};

// A direct reduction adds in rank order, so it must never stand in for the tree's.
_Static_assert((int)MIN_DIRECT_BYTES > (int)TNT_TREE_BYTES, "the bits would differ");

static size_t capacity(int size) {
  size_t chunk_bytes =
      tnt_max(CHUNK_BYTES, ALL_CHUNKS_BYTES / (size_t)size / TNT_APART * TNT_APART);
  return tnt_max(chunk_bytes, (size_t)size * MIN_SLICE_BYTES);
}

static size_t slot_count(int size) { return size == 2 ? 2 : 2 * (size_t)size; }

static size_t slot_bytes(int size) { return TNT_APART + capacity(size) + TNT_NOTE_BYTES; }

static size_t tables_at(int size) { return TNT_APART + slot_count(size) * slot_bytes(size); }

static size_t tree_at(int size) {
  return tables_at(size) + (size > 1 ? (size_t)size * TNT_TABLE_BYTES : 0);
}

size_t tnt_shared_bytes(int size) {
  return tree_at(size) + (size > TNT_MOST_FLAT_RANKS ? tnt_tree_bytes(size) : 0);
}

void tnt_shared_open(tnt_shared *s, char *segment, int rank, int size, bool oversubscribed) {
  *s = (tnt_shared){
      .segment = segment,
      .slots = segment + TNT_APART,
      .rank = rank,
      .size = size,
      .capacity = capacity(size),
      .slot_bytes = slot_bytes(size),
      .slice_bytes = capacity(size) / (size_t)size / TNT_LINE * TNT_LINE,
      .is_oversubscribed = oversubscribed,
      .unsliced_bytes = oversubscribed ? OVERSUBSCRIBED_UNSLICED_BYTES : UNSLICED_BYTES,
      .direct.places = {.tables = segment + tables_at(size), .rank = rank, .size = size},
  };
  if (size > TNT_MOST_FLAT_RANKS) tnt_open_tree(&s->tree, segment + tree_at(size), rank, size);
}

// Payloads, notes and tables are always written before they are read.
void tnt_shared_clear(char *segment, int size) {
  memset(segment, 0, sizeof(head_of_segment));
  for (size_t index = 0; index < slot_count(size); index++)
    memset(segment + TNT_APART + index * slot_bytes(size), 0, sizeof(slot_head));
  memset(segment + tree_at(size), 0, tnt_shared_bytes(size) - tree_at(size));
}

static size_t chunk_bytes(const tnt_shared *s, size_t bytes) {
  if (s->uses_cma) return CMA_CHUNK_BYTES;
  if (s->rotates) {
    // Receivers idle while the root writes the first chunk, so a small value gets short chunks.
    size_t half = tnt_max(tnt_round_up(bytes / 2, TNT_LINE), MIN_BROADCAST_CHUNK_BYTES);
    return tnt_min(half, s->capacity / 2);
  }
  if (tnt_traits(s->transfer->collective)->cuts) return s->slice_bytes;
  if (s->size == 2 && s->transfer->collective == TNT_GATHER) // Likewise for the root here.
    return tnt_min(tnt_max(tnt_round_up(bytes / 3, TNT_LINE), MIN_BROADCAST_CHUNK_BYTES),
                   CHUNK_BYTES);
  if (s->size == 2) return CHUNK_BYTES;
  return s->sliced ? s->slice_bytes * (size_t)s->size : s->capacity;
}

static bool regroups(const tnt_transfer *transfer) {
  const tnt_collective_traits *traits = tnt_traits(transfer->collective);
  return transfer->may_regroup && traits->reduces && !traits->is_prefix &&
         transfer->layout.bytes <= TNT_TREE_BYTES;
}

static void plan(tnt_shared *s, bool uses_cma) {
  size_t bytes = s->longest;
  tnt_collective collective = s->transfer->collective;
  s->regroups = s->tree.memory && regroups(s->transfer);
  if (s->regroups) bytes = tnt_partial_bytes(&s->transfer->layout);
  s->payload_offset = bytes <= TNT_LINE - sizeof(slot_head) ? sizeof(slot_head) : TNT_LINE;
  s->sliced = tnt_traits(collective)->may_slice && bytes > TNT_LINE && !s->regroups &&
              bytes * (size_t)(s->size - 1) > s->unsliced_bytes;
  s->uses_cma = uses_cma;
  s->rotates = collective == TNT_BROADCAST && !uses_cma && bytes >= MIN_ROTATED_BYTES;
  s->chunk_bytes = s->regroups ? bytes : chunk_bytes(s, bytes);
  s->step_index = 0;
  // A further step hands out the last slices, or says that the last chunk has been read by CMA.
  s->step_count = bytes <= s->chunk_bytes ? 1 : tnt_divide_up(bytes, s->chunk_bytes);
  s->step_count += s->sliced || uses_cma;
}

// Returns a bit for each. Where ranks share cores, the clock cannot tell the kinds of store apart.
static unsigned ways(const tnt_shared *s) {
  bool may_use_cma = s->may_use_cma && s->longest >= MIN_CMA_BYTES && s->size <= MOST_CMA_RANKS &&
                     tnt_traits(s->transfer->collective)->may_use_cma;
  if (!s->is_oversubscribed || tnt_forced_ways) return tnt_ways_for(s->longest, may_use_cma);
  unsigned buffered = s->longest >= tnt_cached_result_bytes ? TNT_BYPASS_OUTPUT : TNT_CACHED;
  return 1u << buffered | (unsigned)may_use_cma << TNT_BY_CMA;
}

static void choose_way(tnt_shared *s, const tnt_transfer *transfer) {
  s->longest = tnt_longest(transfer, s->size);
  s->transfer = transfer;
  s->tuner = NULL;
  s->way = s->bypass = TNT_CACHED;
  if (s->longest < TNT_SMALLEST_TUNED_BYTES) return;
  s->bypass = tnt_usual_bypass(&transfer->layout);
  if (s->size == 1) return;
  unsigned allowed = ways(s);
  s->tuner = &s->tuners[transfer->collective][tnt_size_class(s->longest)];
  s->judge = tnt_traits(transfer->collective)->from_root ? transfer->root : 0;
  s->way = allowed >> s->tuner->way & 1 ? s->tuner->way : (uint8_t)__builtin_ctz(allowed);
  if (s->way != TNT_BY_CMA) s->bypass = s->way;
  if (s->rank == s->judge) s->next_way = (uint8_t)tnt_next_way(s->tuner, allowed);
}

// In a scan, a rank could overwrite its input while a higher rank reads it.
static bool may_be_direct(const tnt_shared *s) {
  const tnt_collective_traits *traits = tnt_traits(s->transfer->collective);
  return s->size > 1 && !traits->is_prefix &&
         (!traits->from_root || s->longest >= MIN_DIRECT_BYTES_FROM_ROOT);
}

void tnt_shared_begin(tnt_shared *s, const tnt_transfer *transfer, tnt_header *header) {
  choose_way(s, transfer);
  s->header = header;
  s->clock = 0;
  plan(s, s->way == TNT_BY_CMA);
  s->awaits_offers = s->longest >= MIN_DIRECT_BYTES && may_be_direct(s);
  if (s->awaits_offers) tnt_offer_direct(s);
}

void tnt_shared_abandon(tnt_shared *s) {
  if (s->direct.stage) tnt_revoke_direct(s);
}

void tnt_shared_resume(tnt_shared *s, const tnt_transfer *transfer) {
  choose_way(s, transfer);
  s->posted = true;
  plan(s, false);
}

static char *note(const tnt_shared *s, int rank, uint32_t step) {
  return (char *)slot(s, rank, step) + s->slot_bytes - TNT_NOTE_BYTES;
}

char *tnt_shared_next_note(const tnt_shared *s) { return note(s, s->rank, s->step + 1); }
const char *tnt_shared_note(const tnt_shared *s, int rank) { return note(s, rank, s->step); }

static bool has_posted(const tnt_shared *s, int rank) {
  return rank == s->rank ||
         atomic_load_explicit(&slot(s, rank, s->step)->step, memory_order_acquire) == s->step;
}

bool tnt_shared_is_missing(const tnt_shared *s, int rank) {
  return !(s->tree.memory ? tnt_has_gone_up(&s->tree, rank, s->step) : has_posted(s, rank));
}

static bool all_have_posted(tnt_shared *s) {
  while (s->arrived < s->size && has_posted(s, s->arrived)) s->arrived++;
  return s->arrived == s->size;
}

// Where ranks share cores, the one that would release this rank is probably not running.
static bool all_arrived(tnt_shared *s) {
  if (s->tree.memory) return tnt_has_come_down(&s->tree, s->step, s->is_oversubscribed);
  return all_have_posted(s);
}

bool tnt_shared_is_complete(tnt_shared *s) {
  return s->tree.memory ? tnt_has_come_down(&s->tree, s->step, true) : all_have_posted(s);
}

static void publish(tnt_shared *s, tnt_combine *combine, void *context) {
  tnt_doorbell *doorbell = &segment_head(s)->doorbell;
  if (s->tree.memory) {
    if (tnt_go_up(&s->tree, s->step, combine, context)) tnt_ring(doorbell);
    return;
  }
  atomic_store_explicit(&slot(s, s->rank, s->step)->step, s->step, memory_order_release);
  s->arrived = 0;
  // A first look lets the peers' lines travel while this rank's store does.
  all_have_posted(s);
  // Only the last to arrive rings, so a sleeper wakes once a step.
  if (tnt_has_listeners(doorbell) && all_have_posted(s)) tnt_wake_listeners(doorbell);
}

static tnt_header header_in(const slot_head *head) {
  return (tnt_header){head->call, head->form, head->lengths, head->flags, head->order};
}

static void write_header(slot_head *head, const tnt_header *header) {
  head->flags = (uint8_t)header->flags;
  head->order = (uint8_t)header->order;
  head->call = header->call;
  head->form = header->form;
  head->lengths = header->lengths;
}

// What comes down the tree is the first line of rank 0's slot, less its step.
static const char *message_of(const slot_head *head) { return (const char *)&head->flags; }

static const slot_head *merged_head(const tnt_shared *s) {
  return (const slot_head *)(s->tree.message - offsetof(slot_head, flags));
}

static int ranks_from(const tnt_shared *s, int first, int most) {
  return s->size - first < most ? s->size - first : most;
}

// If their headers agree, the ranks' layouts are this rank's, and so it may reduce their data.
static const char *combine_slots(void *context, int first, int stride, int count) {
  const tnt_shared *s = context;
  slot_head *into = slot(s, first, s->step);
  tnt_header merged = header_in(into);
  char *partials[TNT_RADIX] = {(char *)into + s->payload_offset};
  for (int i = 1; i < count; i++) {
    slot_head *head = slot(s, first + i * stride, s->step);
    tnt_header header = header_in(head);
    tnt_merge_header(&merged, &header);
    into->offer |= head->offer;
    partials[i] = (char *)head + s->payload_offset;
  }
  if (s->header) write_header(into, &merged);
  if (s->regroups && !(s->header && merged.flags))
    tnt_reduce_partials(s->transfer, partials, count, ranks_from(s, first, stride * count),
                        s->size);
  return message_of(into);
}

static void post(tnt_shared *s) {
  s->step++;
  if (s->direct.stage)
    ; // Its table or its last chunk is in place already.
  else if (s->uses_cma)
    post_descriptor(s);
  else if (s->regroups)
    tnt_pack_partial(&s->transfer->layout, payload(s, s->rank, s->step));
  else
    fill_slot(s);
  slot_head *head = slot(s, s->rank, s->step);
  head->next_way = s->next_way;
  head->offer = s->direct.offer;
  if (s->header) write_header(head, s->header);
  s->posted = true;
  publish(s, combine_slots, s);
}

// The heads that tell of the other ranks are numbered from 1.
static int head_count(const tnt_shared *s) { return s->tree.memory ? 2 : s->size; }

static const slot_head *nth_head(const tnt_shared *s, int n) {
  return s->tree.memory ? merged_head(s) : slot(s, nth_peer(s, n), s->step);
}

static bool agree(tnt_shared *s) {
  tnt_header *header = s->header;
  s->header = NULL;
  for (int n = 1; n < head_count(s); n++) {
    tnt_header other = header_in(nth_head(s, n));
    tnt_merge_header(header, &other);
  }
  return !header->flags;
}

static unsigned merge_offers(const tnt_shared *s) {
  unsigned offers = s->direct.offer;
  for (int n = 1; n < head_count(s); n++) offers |= nth_head(s, n)->offer;
  return offers;
}

static tnt_progress advance_direct(tnt_shared *s, unsigned offers) {
  tnt_progress progress = tnt_advance_direct(s, offers);
  if (progress != TNT_MOVED) tnt_end_direct(s);
  if (progress != TNT_FAILED) return progress;
  s->clock = 0;
  plan(s, s->way == TNT_BY_CMA);
  return TNT_MOVED;
}

static void read_result(const tnt_shared *s) {
  bool has_come_down = s->payload_offset < TNT_LINE;
  const char *result = has_come_down ? (const char *)(merged_head(s) + 1) : payload(s, 0, s->step);
  if (tnt_has_result(s->transfer, s->rank)) tnt_unpack_partial(s->transfer, s->rank, result);
}

// Runs the judge's stopwatch from a call with -1 to one with +1.
static void time_transfer(tnt_shared *s, int sign) {
  if (s->rank == s->judge) s->clock += sign * tnt_now();
}

tnt_progress tnt_shared_advance(tnt_shared *s) {
  bool was_posted = s->posted,
       is_timed = s->tuner && s->step_index == 0 && s->uses_cma == (s->way == TNT_BY_CMA);
  if (!was_posted) {
    // The failure detector will find the rank that has given up.
    if (s->direct.stage > TNT_OFFERING && tnt_is_revoked(s)) return TNT_WAITING;
    if (is_timed) time_transfer(s, -1);
    post(s);
    if (is_timed) time_transfer(s, +1);
  }
  if (!all_arrived(s)) return was_posted ? TNT_WAITING : TNT_MOVED;
  s->posted = false;
  if (s->header && !agree(s)) {
    if (s->awaits_offers) tnt_end_direct(s);
    s->awaits_offers = false;
    return TNT_DONE;
  }
  if (s->awaits_offers || s->direct.stage) {
    unsigned offers = s->direct.stage == TNT_MOVING ? 0 : merge_offers(s);
    s->awaits_offers = false;
    if (s->direct.stage || offers & TNT_HAS_TABLE) return advance_direct(s, offers);
  }
  if (is_timed) {
    s->tuner->way = s->rank == s->judge ? s->next_way : slot(s, s->judge, s->step)->next_way;
    time_transfer(s, -1);
  }
  if (s->regroups) {
    read_result(s);
  } else if (!s->uses_cma) {
    read_slots(s);
  } else if (!read_by_cma(s)) {
    plan(s, false);
    return TNT_MOVED;
  }
  if (++s->step_index < s->step_count) return TNT_MOVED;
  if (s->tuner && s->rank == s->judge) {
    time_transfer(s, +1);
    if (tnt_traits(s->transfer->collective)->from_root && s->step_count <= 2)
      s->clock = tnt_with_reader(s->way, s->clock);
    tnt_note_time(s->tuner, ways(s), s->way, s->clock, s->longest);
  }
  return TNT_DONE;
}

char *tnt_shared_next_slot(const tnt_shared *s) {
  return (char *)slot(s, s->rank, s->step + 1) + sizeof(slot_head);
}

typedef struct {
  const tnt_shared *shared;
  tnt_merge merge;
  void *context;
} merger;

static const char *merge_slots(void *context, int first, int stride, int count) {
  const merger *m = context;
  slot_head *into = slot(m->shared, first, m->shared->step);
  for (int i = 1; m->merge && i < count; i++) {
    int rank = first + i * stride;
    m->merge(m->context, (char *)(into + 1), i * stride,
             (const char *)(slot(m->shared, rank, m->shared->step) + 1),
             ranks_from(m->shared, rank, stride));
  }
  return message_of(into);
}

void tnt_shared_post(tnt_shared *s, tnt_merge merge, void *context) {
  s->step++;
  publish(s, merge_slots, &(merger){s, merge, context});
}

bool tnt_shared_have_arrived(tnt_shared *s) { return all_arrived(s); }

const char *tnt_shared_first_slot(const tnt_shared *s, tnt_merge merge, void *context) {
  if (merge && !s->tree.memory) merge_slots(&(merger){s, merge, context}, 0, 1, s->size);
  return (const char *)(slot(s, 0, s->step) + 1);
}

void tnt_shared_sleep(tnt_shared *s, int64_t nanoseconds) {
  uint32_t heard = tnt_listen(&segment_head(s)->doorbell);
  tnt_sleep(&segment_head(s)->doorbell, heard, tnt_shared_is_complete(s) ? 0 : nanoseconds);
}

void tnt_shared_wake(const tnt_shared *s) { tnt_ring(&segment_head(s)->doorbell); }

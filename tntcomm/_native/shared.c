#include "shared.h"

#include "patterns.h"

// Measured with `make bench`.
enum {
  CHUNK_BYTES = 128 << 10,    // two slots, with the input and output passing through, fit in L2
  UNSLICED_BYTES = 12 << 10,  // up to this much of the others' data, each rank reduces all of it
  ALL_CHUNKS_BYTES = 1 << 20, // few ranks share little cache, and do better with longer slots
  MIN_SLICE_BYTES = 1 << 10,
  // Slicing takes a further step, and where ranks share cores, a step is a round of task switches.
  OVERSUBSCRIBED_UNSLICED_BYTES = 64 << 10,
  MIN_ROTATED_BYTES = 4 << 10,
  MIN_BROADCAST_CHUNK_BYTES = 16 << 10,
  MIN_CMA_BYTES = 64 << 10,
  CMA_CHUNK_BYTES = 1 << 20,
  // Readers of one process queue for its page tables. Not measured beyond two ranks.
  MOST_CMA_RANKS = 4,
};

static size_t capacity(int size) {
  size_t chunk_bytes = tnt_max(CHUNK_BYTES, ALL_CHUNKS_BYTES / (size_t)size / APART * APART);
  return tnt_max(chunk_bytes, (size_t)size * MIN_SLICE_BYTES);
}

static size_t slot_count(int size) { return size == 2 ? 2 : 2 * (size_t)size; }

static size_t slot_bytes(int size) { return APART + capacity(size) + TNT_NOTE_BYTES; }

size_t tnt_shared_bytes(int size) { return APART + slot_count(size) * slot_bytes(size); }

void tnt_shared_open(tnt_shared *s, char *segment, int rank, int size, bool oversubscribed) {
  *s = (tnt_shared){
      .segment = segment,
      .slots = segment + APART,
      .rank = rank,
      .size = size,
      .capacity = capacity(size),
      .slot_bytes = slot_bytes(size),
      .slice_bytes = capacity(size) / (size_t)size / TNT_LINE * TNT_LINE,
      .is_oversubscribed = oversubscribed,
      .unsliced_bytes = oversubscribed ? OVERSUBSCRIBED_UNSLICED_BYTES : UNSLICED_BYTES,
  };
}

static size_t chunk_bytes(const tnt_shared *s, size_t bytes) {
  if (s->uses_cma) return CMA_CHUNK_BYTES;
  if (s->rotates) {
    // Receivers idle while the root writes the first chunk, so a small value gets short chunks.
    size_t half = tnt_max(tnt_round_up(bytes / 2, TNT_LINE), MIN_BROADCAST_CHUNK_BYTES);
    return tnt_min(half, s->capacity / 2);
  }
  if (tnt_traits(s->transfer->collective)->cuts) return s->slice_bytes;
  if (s->size == 2) return CHUNK_BYTES;
  return s->sliced ? s->slice_bytes * (size_t)s->size : s->capacity;
}

static void plan(tnt_shared *s, bool uses_cma) {
  size_t bytes = s->longest;
  tnt_collective collective = s->transfer->collective;
  s->payload_offset = bytes <= TNT_LINE - sizeof(slot_head) ? sizeof(slot_head) : TNT_LINE;
  s->sliced = tnt_traits(collective)->may_slice && bytes > TNT_LINE &&
              bytes * (size_t)(s->size - 1) > s->unsliced_bytes;
  s->uses_cma = uses_cma;
  s->rotates = collective == TNT_BROADCAST && !uses_cma && bytes >= MIN_ROTATED_BYTES;
  s->chunk_bytes = chunk_bytes(s, bytes);
  s->step_index = 0;
  // A further step hands out the last slices, or says that the last chunk has been read by CMA.
  s->step_count = bytes <= s->chunk_bytes ? 1 : tnt_divide_up(bytes, s->chunk_bytes);
  s->step_count += s->sliced || uses_cma;
}

// Returns a bit for each. Where ranks share cores, the clock cannot tell the kinds of store apart.
static unsigned ways(const tnt_shared *s) {
  bool may_use_cma = s->may_use_cma && s->longest >= MIN_CMA_BYTES && s->size <= MOST_CMA_RANKS &&
                     tnt_traits(s->transfer->collective)->may_use_cma;
  if (!s->is_oversubscribed) return tnt_ways_for(s->longest, may_use_cma);
  unsigned staged = s->longest >= tnt_cached_result_bytes ? TNT_BYPASS_OUTPUT : TNT_CACHED;
  return 1u << staged | (unsigned)may_use_cma << TNT_BY_CMA;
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

void tnt_shared_begin(tnt_shared *s, const tnt_transfer *transfer, tnt_header *header) {
  choose_way(s, transfer);
  s->header = header;
  s->clock = 0;
  plan(s, s->way == TNT_BY_CMA);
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

bool tnt_shared_is_missing(const tnt_shared *s, int rank) {
  return rank != s->rank &&
         atomic_load_explicit(&slot(s, rank, s->step)->step, memory_order_acquire) != s->step;
}

static bool all_arrived(tnt_shared *s) {
  while (s->arrived < s->size && !tnt_shared_is_missing(s, s->arrived)) s->arrived++;
  return s->arrived == s->size;
}

static void publish(tnt_shared *s) {
  atomic_store_explicit(&slot(s, s->rank, s->step)->step, s->step, memory_order_release);
  s->arrived = 0;
  // A first look lets the peers' lines travel while this rank's store does.
  all_arrived(s);
  // Only the last to arrive rings, so a sleeper wakes once a step.
  if (tnt_has_listeners(doorbell(s)) && all_arrived(s)) tnt_wake_listeners(doorbell(s));
}

static void post(tnt_shared *s) {
  s->step++;
  if (s->uses_cma)
    post_descriptor(s);
  else
    fill_slot(s);
  slot_head *head = slot(s, s->rank, s->step);
  head->next_way = s->next_way;
  if (s->header) {
    head->flags = (uint16_t)s->header->flags;
    head->call = s->header->call;
    head->form = s->header->form;
    head->lengths = s->header->lengths;
  }
  s->posted = true;
  publish(s);
}

static bool agree(tnt_shared *s) {
  tnt_header *header = s->header;
  s->header = NULL;
  for (int n = 1; n < s->size; n++) {
    const slot_head *head = slot(s, nth_peer(s, n), s->step);
    tnt_merge_header(header, &(tnt_header){head->call, head->form, head->lengths, head->flags});
  }
  return !header->flags;
}

// Runs the judge's stopwatch from a call with -1 to one with +1.
static void time_transfer(tnt_shared *s, int sign) {
  if (s->rank == s->judge) s->clock += sign * tnt_now();
}

tnt_progress tnt_shared_advance(tnt_shared *s) {
  bool was_posted = s->posted,
       is_timed = s->tuner && s->step_index == 0 && s->uses_cma == (s->way == TNT_BY_CMA);
  if (!was_posted) {
    if (is_timed) time_transfer(s, -1);
    post(s);
    if (is_timed) time_transfer(s, +1);
  }
  if (!all_arrived(s)) return was_posted ? TNT_WAITING : TNT_MOVED;
  s->posted = false;
  if (s->header && !agree(s)) return TNT_DONE;
  if (is_timed) {
    s->tuner->way = s->rank == s->judge ? s->next_way : slot(s, s->judge, s->step)->next_way;
    time_transfer(s, -1);
  }
  if (!s->uses_cma) {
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

void tnt_shared_post(tnt_shared *s) {
  s->step++;
  publish(s);
}

bool tnt_shared_have_arrived(tnt_shared *s) { return all_arrived(s); }

const char *tnt_shared_slot(const tnt_shared *s, int rank) {
  return (const char *)slot(s, rank, s->step) + sizeof(slot_head);
}

void tnt_shared_sleep(tnt_shared *s, int64_t nanoseconds) {
  uint32_t heard = tnt_listen(doorbell(s));
  tnt_sleep(doorbell(s), heard, all_arrived(s) ? 0 : nanoseconds);
}

void tnt_shared_wake(const tnt_shared *s) { tnt_ring(doorbell(s)); }

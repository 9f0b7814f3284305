#include "shared.h"

#include "pull.h"
#include "wait.h"

// Measured with `tntcomm bench`.
enum {
  CHUNK_BYTES = 128 << 10,    // two slots, with the input and output passing through, fit in L2
  UNSLICED_BYTES = 16 << 10,  // up to this much of the others' data, each rank reduces all of it
  ALL_CHUNKS_BYTES = 1 << 20, // few ranks share little cache, and do better with longer chunks
  MIN_SLICE_BYTES = 1 << 10,
  MIN_BROADCAST_CHUNK_BYTES = 8 << 10,
  PULLED_CHUNK_BYTES = 1 << 20,
  // Readers of one process queue for its page tables. Not measured beyond two ranks.
  MOST_PULLING_RANKS = 4,
};

// Processors fetch lines in pairs, so what different ranks write lies two lines apart.
enum { APART = 2 * TNT_LINE };

// The start of a slot. A tiny payload fills the rest of this line; a larger one begins at the next.
typedef struct {
  _Atomic uint32_t step;
  uint32_t flags;
  uint64_t call, form, lengths;
} slot_head;

// The segment: a bell, then the slots.
static tnt_bell *bell(const tnt_shared *s) { return (tnt_bell *)s->segment; }

static size_t capacity(int size) {
  size_t chunk_bytes = tnt_max(CHUNK_BYTES, ALL_CHUNKS_BYTES / (size_t)size / APART * APART);
  return tnt_max(chunk_bytes, (size_t)size * MIN_SLICE_BYTES);
}

static size_t slot_count(int size) { return size == 2 ? 2 : 2 * (size_t)size; }

static slot_head *slot(const tnt_shared *s, int rank, uint32_t step) {
  size_t index = s->size == 2 ? (size_t)rank ^ step % 2 : 2 * (size_t)rank + step % 2;
  return (slot_head *)(s->slots + index * s->slot_bytes);
}

static char *payload(const tnt_shared *s, int rank, uint32_t step) {
  return (char *)slot(s, rank, step) + s->payload_offset;
}

size_t tnt_shared_bytes(int size) { return APART + slot_count(size) * (APART + capacity(size)); }

void tnt_shared_open(tnt_shared *s, char *segment, int rank, int size) {
  *s = (tnt_shared){
      .segment = segment,
      .slots = segment + APART,
      .rank = rank,
      .size = size,
      .capacity = capacity(size),
      .slot_bytes = APART + capacity(size),
      .slice_bytes = capacity(size) / (size_t)size / TNT_LINE * TNT_LINE,
  };
}

#include <stdlib.h>
static size_t knob(const char *name, size_t fallback) { const char *t = getenv(name); return t ? strtoul(t, 0, 0) : fallback; }
static size_t K_LO, K_HI;
__attribute__((constructor)) static void knobs(void) { K_LO = knob("K_LO", 32 << 10); K_HI = knob("K_HI", 1ul << 40); }

static bool is_worth_pulling(const tnt_shared *s, tnt_collective collective, size_t bytes) {
  return bytes >= K_LO && bytes <= K_HI && s->size > 1 && s->size <= MOST_PULLING_RANKS &&
         (collective == TNT_BROADCAST || tnt_gathers(collective));
}

static void plan(tnt_shared *s, bool may_pull) {
  const tnt_transfer *transfer = s->transfer;
  size_t bytes = tnt_longest(transfer, s->size);
  s->payload_offset = bytes <= TNT_LINE - sizeof(slot_head) ? sizeof(slot_head) : TNT_LINE;
  bool cuts = tnt_cuts(transfer->collective);
  s->sliced = tnt_reduces(transfer->collective) && !cuts && bytes > TNT_LINE &&
              bytes * (size_t)(s->size - 1) > UNSLICED_BYTES;
  s->chunk_bytes = s->sliced ? s->slice_bytes * (size_t)s->size : cuts ? s->slice_bytes : s->capacity;
  if (transfer->collective == TNT_BROADCAST) {
    // Receivers idle while the root writes the first chunk, so a short stream gets short chunks.
    size_t eighth = tnt_round_up(bytes / 8, TNT_LINE);
    s->chunk_bytes = tnt_min(s->capacity, tnt_max(eighth, MIN_BROADCAST_CHUNK_BYTES));
  }
  s->pulls = may_pull && is_worth_pulling(s, transfer->collective, bytes);
  s->has_pulled_wrongly = false;
  if (s->pulls) s->chunk_bytes = PULLED_CHUNK_BYTES;
  s->turn = 0;
  // A further step hands out the last slices, or says that the last chunk has been pulled.
  s->turns = bytes <= s->chunk_bytes ? 1 : tnt_divide_up(bytes, s->chunk_bytes);
  s->turns += s->sliced || s->pulls;
}

void tnt_shared_begin(tnt_shared *s, const tnt_transfer *transfer, tnt_header *header) {
  s->transfer = transfer;
  s->header = header;
  plan(s, s->may_pull);
}

static tnt_range chunk(const tnt_shared *s, const tnt_layout *layout, size_t turn) {
  return tnt_piece((tnt_range){0, layout->bytes}, s->chunk_bytes, turn);
}

// In a large allreduce each rank owns one *slice* of every chunk. Its slot carries its input for
// the other owners' slices and, in its own place, the slice that it reduced one step earlier.
static tnt_range slice(const tnt_shared *s, size_t turn, int owner) {
  return tnt_share(chunk(s, &s->transfer->layout, turn), (size_t)s->size, (size_t)owner);
}

static char *slice_place(const tnt_shared *s, int rank, uint32_t step, int owner) {
  return payload(s, rank, step) + (size_t)owner * s->slice_bytes;
}

// Each rank starts with a different peer, so that they do not all read the same lines at once.
static int nth_peer(const tnt_shared *s, int n) {
  return s->rank + n < s->size ? s->rank + n : s->rank + n - s->size;
}

static void reduce_in_rank_order(const tnt_shared *s, const tnt_layout *layout, tnt_range range,
                                 int place, char *to_wire) {
  const tnt_transfer *transfer = s->transfer;
  const char *wires[s->size];
  for (int rank = 0; rank < s->size; rank++)
    wires[rank] = rank == s->rank ? NULL : slice_place(s, rank, s->step, place);
  tnt_operands operands = {
      .op = transfer->op,
      .wires = wires,
      .count = s->size,
      .side = TNT_INPUT,
      .first_weight = 1,
      .other_weight = 1,
      .size = transfer->summands ? transfer->summands : s->size,
      .to_output = tnt_has_result(transfer, s->rank),
      .to_wire = to_wire,
  };
  tnt_reduce(layout, range, &operands);
}

// Whether any other rank reads this one's slot.
static bool is_read(const tnt_shared *s) {
  const tnt_transfer *transfer = s->transfer;
  switch (transfer->collective) {
  case TNT_BROADCAST:
  case TNT_SCATTER: return s->size > 1 && s->rank == transfer->root;
  case TNT_REDUCE:
  case TNT_GATHER: return s->sliced || s->rank != transfer->root;
  default: return s->size > 1;
  }
}

static tnt_offer *offer(const tnt_shared *s, int rank) {
  return (tnt_offer *)payload(s, rank, s->step);
}

static void make_offer(tnt_shared *s) {
  const tnt_layout *layout = &s->transfer->layout;
  tnt_offer *own = offer(s, s->rank);
  tnt_make_offer(own, s->capacity, is_read(s) ? layout : NULL, chunk(s, layout, s->turn));
  own->is_forbidden = s->has_pulled_wrongly;
  s->refuses_pull = own->is_refused; // a peer may fill this slot before this rank looks again
}

// Returns false, on all ranks alike, if the data must go through the slots after all.
static bool take_offers(tnt_shared *s) {
  const tnt_transfer *transfer = s->transfer;
  bool is_refused = s->refuses_pull;
  s->may_pull = !s->has_pulled_wrongly;
  for (int n = 1; n < s->size; n++) {
    s->may_pull &= !offer(s, nth_peer(s, n))->is_forbidden;
    is_refused |= offer(s, nth_peer(s, n))->is_refused;
  }
  if (is_refused || !s->may_pull) return false;
  for (int n = s->size - 1; n >= 0 && tnt_has_result(transfer, s->rank); n--) {
    int source = nth_peer(s, n), block = tnt_gathers(transfer->collective) ? source : 0;
    if (!tnt_contributes(transfer, source, block)) continue;
    tnt_layout part = tnt_part(transfer, block);
    tnt_range range = chunk(s, &part, s->turn);
    if (source == s->rank) {
      tnt_copy_input(&part, range);
      continue;
    }
    if (!(s->readable >> source & 1) && tnt_can_pull(offer(s, source))) s->readable |= 1u << source;
    s->has_pulled_wrongly |= !(s->readable >> source & 1) || !tnt_pull(offer(s, source), &part, range);
  }
  return true;
}

// Where the input is cut, a slot has a place for a chunk of each rank's part.
static void fill_slot(const tnt_shared *s) {
  const tnt_transfer *transfer = s->transfer;
  if (!is_read(s)) return;
  if (!s->sliced && !tnt_cuts(transfer->collective)) {
    const tnt_layout *layout = &transfer->layout;
    tnt_pack(layout, TNT_INPUT, chunk(s, layout, s->turn), payload(s, s->rank, s->step));
    return;
  }
  for (int n = 1; n < s->size; n++) {
    int owner = nth_peer(s, n);
    const tnt_layout *layout = s->sliced ? &transfer->layout : &transfer->parts[owner];
    tnt_range range = s->sliced ? slice(s, s->turn, owner) : chunk(s, layout, s->turn);
    tnt_pack(layout, TNT_INPUT, range, slice_place(s, s->rank, s->step, owner));
  }
}

static void read_slices(const tnt_shared *s) {
  const tnt_layout *layout = &s->transfer->layout;
  for (int n = 1; s->turn > 0 && tnt_has_result(s->transfer, s->rank) && n < s->size; n++) {
    int owner = nth_peer(s, n);
    tnt_unpack(layout, slice(s, s->turn - 1, owner), slice_place(s, owner, s->step, owner));
  }
  reduce_in_rank_order(s, layout, slice(s, s->turn, s->rank), s->rank,
                       slice_place(s, s->rank, s->step + 1, s->rank));
}

static void read_chunk(const tnt_shared *s, const tnt_layout *layout, int source, int place) {
  if (source == s->rank)
    tnt_copy_input(layout, chunk(s, layout, s->turn));
  else
    tnt_unpack(layout, chunk(s, layout, s->turn), slice_place(s, source, s->step, place));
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
  case TNT_REDUCE: reduce_in_rank_order(s, layout, chunk(s, layout, s->turn), 0, NULL); break;
  case TNT_BROADCAST: read_chunk(s, layout, transfer->root, 0); break;
  case TNT_ALLGATHER:
  case TNT_GATHER:
    for (int n = 0; n < s->size; n++) {
      tnt_layout part = tnt_part(transfer, nth_peer(s, n));
      read_chunk(s, &part, nth_peer(s, n), 0);
    }
    break;
  case TNT_REDUCE_SCATTER:
    reduce_in_rank_order(s, &parts[s->rank], chunk(s, &parts[s->rank], s->turn), s->rank, NULL);
    break;
  case TNT_SCATTER: read_chunk(s, &parts[s->rank], transfer->root, s->rank); break;
  case TNT_ALLTOALL:
    for (int n = 0; n < s->size; n++)
      read_chunk(s, &parts[nth_peer(s, n) + (n ? s->size : 0)], nth_peer(s, n), s->rank);
    break;
  case TNT_BARRIER: break;
  }
}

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
  if (tnt_has_listeners(bell(s)) && all_arrived(s)) tnt_wake_listeners(bell(s));
}

static void post(tnt_shared *s) {
  s->step++;
  if (s->pulls)
    make_offer(s);
  else
    fill_slot(s);
  slot_head *head = slot(s, s->rank, s->step);
  if (s->header) {
    head->flags = s->header->flags;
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

tnt_progress tnt_shared_advance(tnt_shared *s) {
  bool was_posted = s->posted;
  if (!was_posted) post(s);
  if (!all_arrived(s)) return was_posted ? TNT_WAITING : TNT_MOVED;
  s->posted = false;
  if (s->header && !agree(s)) return TNT_DONE;
  if (!s->pulls) {
    read_slots(s);
  } else if (!take_offers(s)) {
    plan(s, false);
    return TNT_MOVED;
  }
  return ++s->turn == s->turns ? TNT_DONE : TNT_MOVED;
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
  uint32_t heard = tnt_listen(bell(s));
  tnt_sleep(bell(s), heard, all_arrived(s) ? 0 : nanoseconds);
}

void tnt_shared_wake(const tnt_shared *s) { tnt_ring(bell(s)); }

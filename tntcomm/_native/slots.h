// Where things lie in a segment. For shared.c and direct.c alone.
#ifndef TNT_SLOTS_H
#define TNT_SLOTS_H

#include "shared.h"
#include "wait.h"

// The start of a slot. A tiny payload fills the rest of this line; a larger one begins at the next.
typedef struct {
  _Atomic uint32_t step;
  uint8_t flags, order;
  uint8_t next_way;
  uint8_t offer; // see direct.h
  uint64_t call, form, lengths;
} slot_head;

// The segment holds this, the slots, each rank's table of places, and the tree.
typedef struct {
  tnt_doorbell doorbell;
  _Atomic bool is_revoked; // see direct.h
} head_of_segment;

static inline head_of_segment *segment_head(const tnt_shared *s) {
  return (head_of_segment *)s->segment;
}

static inline slot_head *slot(const tnt_shared *s, int rank, uint32_t step) {
  size_t index = s->size == 2 ? (size_t)rank ^ step % 2 : 2 * (size_t)rank + step % 2;
  return (slot_head *)(s->slots + index * s->slot_bytes);
}

// A broadcast's chunks move round the slots. By the time the root writes a place again, the readers
// have dropped it from their caches, and it need not be taken from them.
static inline char *payload(const tnt_shared *s, int rank, uint32_t step) {
  size_t place = s->rotates ? step / 2 % (s->capacity / s->chunk_bytes) : 0;
  return (char *)slot(s, rank, step) + s->payload_offset + place * s->chunk_bytes;
}

static inline tnt_range chunk(const tnt_shared *s, const tnt_layout *layout, size_t step_index) {
  return tnt_piece((tnt_range){0, layout->bytes}, s->chunk_bytes, step_index);
}

// In a large allreduce each rank owns one *slice* of every chunk. Its slot carries its input for
// the other owners' slices and, in its own place, the slice that it reduced one step earlier.
static inline tnt_range slice(const tnt_shared *s, size_t step_index, int owner) {
  return tnt_share(chunk(s, &s->transfer->layout, step_index), (size_t)s->size, (size_t)owner);
}

static inline char *slice_place(const tnt_shared *s, int rank, uint32_t step, int owner) {
  return payload(s, rank, step) + (size_t)owner * s->slice_bytes;
}

// Each rank starts with a different peer, so that they do not all read the same lines at once.
static inline int nth_peer(const tnt_shared *s, int n) {
  return s->rank + n < s->size ? s->rank + n : s->rank + n - s->size;
}

// Takes the slices that their owners reduced one step earlier.
static inline void unpack_slices(const tnt_shared *s) {
  for (int n = 1; s->step_index && tnt_has_result(s->transfer, s->rank) && n < s->size; n++) {
    int owner = nth_peer(s, n);
    tnt_unpack_with(&s->transfer->layout, slice(s, s->step_index - 1, owner),
                    slice_place(s, owner, s->step, owner), s->bypass);
  }
}

#endif

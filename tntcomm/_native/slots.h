// Where things lie in a segment. For shared.c alone.
#ifndef TNT_SLOTS_H
#define TNT_SLOTS_H

#include "shared.h"
#include "wait.h"

// Processors fetch lines in pairs, so what different ranks write lies two lines apart.
enum { APART = 2 * TNT_LINE };

// The start of a slot. A tiny payload fills the rest of this line; a larger one begins at the next.
typedef struct {
  _Atomic uint32_t step;
  uint16_t flags;
  uint8_t next_way;
  uint64_t call, form, lengths;
} slot_head;

// The segment: a doorbell, then the slots.
static tnt_doorbell *doorbell(const tnt_shared *s) { return (tnt_doorbell *)s->segment; }

static slot_head *slot(const tnt_shared *s, int rank, uint32_t step) {
  size_t index = s->size == 2 ? (size_t)rank ^ step % 2 : 2 * (size_t)rank + step % 2;
  return (slot_head *)(s->slots + index * s->slot_bytes);
}

// A broadcast's chunks move round the slots. By the time the root writes a place again, the readers
// have dropped it from their caches, and it need not be taken from them.
static char *payload(const tnt_shared *s, int rank, uint32_t step) {
  size_t place = s->rotates ? step / 2 % (s->capacity / s->chunk_bytes) : 0;
  return (char *)slot(s, rank, step) + s->payload_offset + place * s->chunk_bytes;
}

#endif

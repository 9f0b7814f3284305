#include "places.h"

#include <string.h>

#include "description.h"

// With shorter leaves than this, listing them takes longer than copying them.
enum { SHORTEST_MEAN_SPAN_BYTES = 1 << 10, BOUNCED_SHARE = 4 };

// A side has a list for each peer, or one for all. Each has `length` places, if need be empty ones.
typedef struct {
  size_t first, length;
} lists;

typedef struct {
  uint64_t signature; // of the allocations
  size_t allocation_count;
  lists sides[2];
  uint64_t allocations[TNT_MOST_ALLOCATIONS];
  tnt_place places[]; // bounced leaves fill the table from its other end
} table;

static table *table_of(const tnt_places *p, int rank) {
  return (table *)(p->tables + (size_t)rank * TNT_TABLE_BYTES);
}

// A loop passes the same arrays again and again, and its table then stays in the peers' caches.
static inline void update(void *shared, const void *value, size_t bytes) {
  if (memcmp(shared, value, bytes)) memcpy(shared, value, bytes);
}

static bool differs_by_peer(const tnt_places *p, tnt_side side) {
  const tnt_collective_traits *traits = tnt_traits(p->transfer->collective);
  return side == TNT_INPUT ? traits->cuts : !traits->reduces;
}

tnt_layout tnt_layout_for(const tnt_places *p, tnt_side side, int peer) {
  if (side == TNT_INPUT) return *tnt_part_for(p->transfer, peer);
  return tnt_part(p->transfer, tnt_index_from(p->transfer, p->rank, p->size, peer));
}

static size_t count_below(const tnt_places *p, uint64_t id) {
  return TNT_BISECT(p->held_count, at, p->held[at]->id < id);
}

tnt_allocation *tnt_held(const tnt_places *p, uint64_t id) {
  size_t index = count_below(p, id);
  return index < p->held_count && p->held[index]->id == id ? p->held[index] : NULL;
}

// Takes over the reference, if there is one. Returns whether the allocation is now held.
static bool hold(tnt_places *p, tnt_allocation *allocation) {
  if (!allocation) return false;
  bool is_held = tnt_held(p, allocation->id);
  if (is_held || !allocation->id || p->held_count == TNT_MOST_ALLOCATIONS) {
    tnt_release_allocation(allocation);
    return is_held;
  }
  tnt_allocation **place = p->held + count_below(p, allocation->id);
  memmove(place + 1, place, (size_t)(p->held + p->held_count++ - place) * sizeof *place);
  *place = allocation;
  return true;
}

void tnt_release_held(tnt_places *p) {
  while (p->held_count) tnt_release_allocation(p->held[--p->held_count]);
}

void tnt_begin_table(tnt_places *p, const tnt_transfer *transfer) {
  p->transfer = transfer;
  p->places_used = p->bounce_bytes = 0;
}

static bool lies_in(const tnt_allocation *allocation, const char *leaf, size_t bytes) {
  size_t start = allocation ? (uintptr_t)leaf - (uintptr_t)allocation->own : SIZE_MAX;
  return allocation && start < allocation->own_bytes && bytes <= allocation->own_bytes - start;
}

// One side's table as it is written.
typedef struct {
  tnt_place *next;
  size_t bounce_bytes, most_bounce_bytes;
  tnt_allocation *last; // that a leaf lay in, as the next one probably does too
} cursor;

static bool publish_leaf(tnt_places *p, cursor *c, const char *leaf, tnt_place place) {
  if (place.bytes && !lies_in(c->last, leaf, place.bytes)) {
    tnt_allocation *found = tnt_allocation_at(leaf, place.bytes);
    c->last = hold(p, found) ? found : NULL;
  }
  if (place.bytes && c->last && !c->last->is_detached) {
    place.allocation = c->last->id;
    place.at = c->last->own_offset + (size_t)(leaf - c->last->own);
  } else if (place.bytes) {
    c->bounce_bytes += tnt_round_up(place.bytes, TNT_LINE);
    if (c->bounce_bytes > c->most_bounce_bytes) return false;
    place.at = TNT_TABLE_BYTES - c->bounce_bytes;
  }
  update(c->next++, &place, sizeof place);
  return true;
}

static bool publish_layout(tnt_places *p, cursor *c, tnt_side side, const tnt_layout *layout,
                           size_t length) {
  if (tnt_is_strided(layout, side)) return false;
  for (size_t index = 0; index < length; index++) {
    tnt_span span = index < layout->count ? layout->spans[index] : (tnt_span){0};
    // A peer would have to convert such a leaf.
    if (span.input_type != span.wire_type) return false;
    const char *leaf = tnt_start_of(layout, &span, side);
    if (!publish_leaf(p, c, leaf, (tnt_place){0, 0, span.offset, span.bytes})) return false;
  }
  return true;
}

static void bounce_inputs(const tnt_places *p, int peers) {
  for (int peer = 0; peer < peers; peer++) {
    const tnt_layout *layout = tnt_part_for(p->transfer, peer);
    size_t count;
    const tnt_place *list = tnt_places_of(p, p->rank, TNT_INPUT, peer, &count);
    for (size_t index = 0; index < count; index++)
      if (!list[index].allocation && list[index].bytes)
        memcpy(tnt_address_of(p, p->rank, &list[index]), layout->spans[index].input,
               list[index].bytes);
  }
}

bool tnt_publish(tnt_places *p, tnt_side side) {
  int peers = differs_by_peer(p, side) ? p->size : 1;
  lists own = {p->places_used, 0};
  size_t bytes = 0;
  for (int peer = 0; peer < peers; peer++) {
    tnt_layout layout = tnt_layout_for(p, side, peer);
    own.length = tnt_max(own.length, layout.count);
    bytes += layout.bytes;
  }
  size_t count = own.length * (size_t)peers;
  size_t used = sizeof(table) + (own.first + count) * sizeof(tnt_place);
  if (used + p->bounce_bytes > TNT_TABLE_BYTES) return false;
  if (own.length > 1 && bytes < count * SHORTEST_MEAN_SPAN_BYTES) return false;
  size_t most_bounced = tnt_min(TNT_TABLE_BYTES - used, p->bounce_bytes + bytes / BOUNCED_SHARE);
  table *t = table_of(p, p->rank);
  cursor c = {t->places + own.first, p->bounce_bytes, most_bounced, NULL};
  for (int peer = 0; peer < peers; peer++) {
    tnt_layout layout = tnt_layout_for(p, side, peer);
    if (!publish_layout(p, &c, side, &layout, own.length)) return false;
  }
  update(&t->sides[side], &own, sizeof own);
  p->places_used += count;
  p->bounce_bytes = c.bounce_bytes;
  if (side == TNT_INPUT && c.bounce_bytes) bounce_inputs(p, peers);
  return true;
}

void tnt_end_table(tnt_places *p) {
  table *t = table_of(p, p->rank);
  uint64_t signature = 0;
  for (size_t index = 0; index < p->held_count; index++) {
    update(&t->allocations[index], &p->held[index]->id, sizeof(uint64_t));
    signature = tnt_mix(signature, p->held[index]->id);
  }
  update(&t->signature, &signature, sizeof signature);
  update(&t->allocation_count, &p->held_count, sizeof p->held_count);
}

bool tnt_holds_the_same(const tnt_places *p, int rank) {
  return table_of(p, rank)->signature == table_of(p, p->rank)->signature;
}

bool tnt_reach(tnt_places *p, int rank) {
  const table *t = table_of(p, rank);
  for (const uint64_t *id = t->allocations; id < t->allocations + t->allocation_count; id++)
    if (!tnt_held(p, *id) && !hold(p, tnt_allocation_with(*id))) return false;
  return true;
}

const tnt_place *tnt_places_of(const tnt_places *p, int owner, tnt_side side, int peer,
                               size_t *count) {
  const table *t = table_of(p, owner);
  *count = t->sides[side].length;
  return t->places + t->sides[side].first + (differs_by_peer(p, side) ? (size_t)peer * *count : 0);
}

char *tnt_address_of(const tnt_places *p, int owner, const tnt_place *place) {
  char *base =
      place->allocation ? tnt_held(p, place->allocation)->whole : (char *)table_of(p, owner);
  return base + place->at;
}

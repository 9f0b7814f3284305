#include "keyed_queues.h"

#include <stdlib.h>

struct tnt_keyed_queue {
  tnt_keyed_queue *next; // in its bucket
  int rank;
  int64_t number;
  tnt_queue items;
};

// Returns the link to the queue, which is NULL if there is none. The table has buckets.
static tnt_keyed_queue **find(const tnt_keyed_queues *table, int rank, int64_t number) {
  uint64_t hash = ((uint64_t)number + (uint64_t)rank * 0xd6e8feb86659fd93) * 0x9e3779b97f4a7c15;
  tnt_keyed_queue **link = &table->buckets[hash >> (64 - __builtin_ctzl(table->bucket_count))];
  while (*link && ((*link)->rank != rank || (*link)->number != number)) link = &(*link)->next;
  return link;
}

static bool grow(tnt_keyed_queues *table) {
  tnt_keyed_queues old = *table;
  size_t count = tnt_max(4 * old.bucket_count, 16);
  tnt_keyed_queue **buckets = calloc(count, sizeof *buckets);
  if (!buckets) return false;
  table->buckets = buckets;
  table->bucket_count = count;
  for (size_t i = 0; i < old.bucket_count; i++)
    for (tnt_keyed_queue *queue; (queue = old.buckets[i]);) {
      old.buckets[i] = queue->next;
      queue->next = NULL;
      *find(table, queue->rank, queue->number) = queue;
    }
  free(old.buckets);
  return true;
}

bool tnt_push_keyed(tnt_keyed_queues *table, int rank, int64_t number, void *item, bool to_front) {
  if (table->count == table->bucket_count && !grow(table)) return false;
  tnt_keyed_queue **link = find(table, rank, number);
  if (!*link) {
    if (!(*link = table->spare ? table->spare : malloc(sizeof **link))) return false;
    **link = (tnt_keyed_queue){.rank = rank, .number = number};
    table->spare = NULL;
    table->count++;
  }
  (to_front ? tnt_push_front : tnt_push)(&(*link)->items, item);
  return true;
}

void *tnt_first_keyed(const tnt_keyed_queues *table, int rank, int64_t number) {
  const tnt_keyed_queue *queue = table->count ? *find(table, rank, number) : NULL;
  return queue ? queue->items.first : NULL;
}

void *tnt_pop_keyed(tnt_keyed_queues *table, int rank, int64_t number) {
  if (!table->count) return NULL;
  tnt_keyed_queue **link = find(table, rank, number), *queue = *link;
  void *item = queue ? tnt_pop(&queue->items) : NULL;
  if (!queue || queue->items.first) return item;
  *link = queue->next;
  table->count--;
  if (table->spare) free(table->spare);
  table->spare = queue;
  return item;
}

tnt_queue tnt_clear_keyed(tnt_keyed_queues *table) {
  tnt_queue items = {0};
  for (size_t i = 0; i < table->bucket_count; i++)
    for (tnt_keyed_queue *queue; (queue = table->buckets[i]); free(queue)) {
      table->buckets[i] = queue->next;
      while (queue->items.first) tnt_push(&items, tnt_pop(&queue->items));
    }
  free(table->buckets);
  free(table->spare);
  *table = (tnt_keyed_queues){0};
  return items;
}

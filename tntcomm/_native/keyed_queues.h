// A hash table of queues, each under a rank and a number such as a tag. Zeroed, it is empty.
#ifndef TNT_KEYED_QUEUES_H
#define TNT_KEYED_QUEUES_H

#include "queue.h"

typedef struct tnt_keyed_queue tnt_keyed_queue;

typedef struct {
  tnt_keyed_queue **buckets;
  size_t bucket_count, count; // of queues that are not empty
  tnt_keyed_queue *spare;     // so that one item at a time takes no malloc
} tnt_keyed_queues;

// Returns false if there is no memory.
bool tnt_push_keyed(tnt_keyed_queues *table, int rank, int64_t number, void *item, bool to_front);

// These return NULL for an empty queue.
void *tnt_first_keyed(const tnt_keyed_queues *table, int rank, int64_t number);
void *tnt_pop_keyed(tnt_keyed_queues *table, int rank, int64_t number);

// Empties the table, frees its memory, and returns all its items.
tnt_queue tnt_clear_keyed(tnt_keyed_queues *table);

#endif

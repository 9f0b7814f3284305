// A first-in, first-out list of structs that begin with a tnt_node. Zeroed, it is empty.
#ifndef TNT_QUEUE_H
#define TNT_QUEUE_H

#include "types.h"

typedef struct tnt_node {
  struct tnt_node *next;
} tnt_node;

typedef struct {
  tnt_node *first, *last;
} tnt_queue;

static inline void tnt_push(tnt_queue *queue, void *item) {
  tnt_node *node = item;
  node->next = NULL;
  *(queue->first ? &queue->last->next : &queue->first) = node;
  queue->last = node;
}

static inline void tnt_push_front(tnt_queue *queue, void *item) {
  tnt_node *node = item;
  node->next = queue->first;
  if (!queue->first) queue->last = node;
  queue->first = node;
}

// Returns the item after `earlier`, or the first if that is NULL.
static inline void *tnt_after(const tnt_queue *queue, void *earlier) {
  return earlier ? ((tnt_node *)earlier)->next : queue->first;
}

// Removes and returns what tnt_after returns.
static inline void *tnt_take_after(tnt_queue *queue, void *earlier) {
  tnt_node *node = tnt_after(queue, earlier);
  if (!node) return NULL;
  *(earlier ? &((tnt_node *)earlier)->next : &queue->first) = node->next;
  if (node == queue->last) queue->last = earlier;
  return node;
}

static inline void *tnt_pop(tnt_queue *queue) { return tnt_take_after(queue, NULL); }

#endif

// Memory that is used again. A large result that is given back serves the next one of its size, as
// fresh pages cost as much as the collective that fills them. Any thread may call these.
#ifndef TNT_POOL_H
#define TNT_POOL_H

#include <stdlib.h>

#include "types.h"

enum { TNT_SMALLEST_POOLED_BYTES = 1 << 20 };

// Memory that `free` also takes, aligned as TensorFlow requires of memory that it adopts; or NULL.
char *tnt_allocate_result(size_t bytes);
void tnt_free_result(void *memory, size_t bytes);
void tnt_empty_pool(void);

// The rest are for memory that one owner keeps. It starts as NULL, with a capacity of 0.

// Returns memory for `bytes`, or NULL. Growing it loses its contents.
static inline void *tnt_reserve(void *memory, size_t *capacity, size_t bytes) {
  if (bytes <= *capacity) return memory;
  free(memory);
  memory = malloc(bytes);
  *capacity = memory ? bytes : 0;
  return memory;
}

// Returns the array with room for one more item. If `count` is still `*capacity`, it has none.
static inline void *tnt_grow(void *items, size_t *capacity, size_t count, size_t item_bytes) {
  void *grown = count < *capacity ? NULL : realloc(items, (2 * count + 64) * item_bytes);
  if (grown) *capacity = 2 * count + 64;
  return grown ? grown : items;
}

#endif

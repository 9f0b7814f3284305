// Memory for results. A large block that is given back serves the next result of its size, as fresh
// pages cost as much as the collective that fills them. Any thread may call these.
#ifndef TNT_POOL_H
#define TNT_POOL_H

#include "types.h"

enum { TNT_SMALLEST_POOLED_BYTES = 1 << 20 };

// Memory that `free` also takes, aligned as TensorFlow requires of memory that it adopts; or NULL.
char *tnt_allocate_result(size_t bytes);
void tnt_free_result(void *memory, size_t bytes);
void tnt_empty_pool(void);

#endif

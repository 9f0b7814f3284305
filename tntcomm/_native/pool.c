#define _GNU_SOURCE
#include "pool.h"

#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "wait.h"

enum {
  POOL_BYTES = 256 << 20,
  HUGE_PAGE_BYTES = 4 << 20, // NumPy asks for huge pages from this size too
};

// Nobody waits for the lock, as a forked child may have inherited it held.
static int lock;
static struct {
  void *memory;
  size_t bytes;
} blocks[POOL_BYTES / TNT_SMALLEST_POOLED_BYTES]; // oldest first
static size_t count, pooled_bytes;

static void *take(size_t index) {
  void *memory = blocks[index].memory;
  pooled_bytes -= blocks[index].bytes;
  memmove(blocks + index, blocks + index + 1, (--count - index) * sizeof *blocks);
  return memory;
}

static void shrink_to(size_t bytes) {
  while (pooled_bytes > bytes) free(take(0));
}

static void *reuse(size_t bytes) {
  if (bytes < TNT_SMALLEST_POOLED_BYTES || !tnt_try_lock(&lock)) return NULL;
  void *memory = NULL;
  for (size_t index = count; index-- && !memory;)
    if (blocks[index].bytes == bytes) memory = take(index);
  // So that results of ever new sizes do not pile up.
  if (!memory) shrink_to(pooled_bytes - tnt_min(pooled_bytes, bytes));
  tnt_unlock(&lock);
  return memory;
}

char *tnt_allocate_result(size_t bytes) {
  void *memory = reuse(bytes);
  if (memory) return memory;
  if (posix_memalign(&memory, TNT_LINE, tnt_max(bytes, 1))) return NULL;
  if (bytes < HUGE_PAGE_BYTES) return memory;
  size_t to_page = -(uintptr_t)memory % (size_t)sysconf(_SC_PAGESIZE);
  madvise((char *)memory + to_page, bytes - to_page, MADV_HUGEPAGE);
  return memory;
}

void tnt_free_result(void *memory, size_t bytes) {
  if (bytes < TNT_SMALLEST_POOLED_BYTES || bytes > POOL_BYTES || (uintptr_t)memory % TNT_LINE ||
      !tnt_try_lock(&lock)) {
    free(memory);
    return;
  }
  shrink_to(POOL_BYTES - bytes);
  blocks[count].memory = memory;
  blocks[count++].bytes = bytes;
  pooled_bytes += bytes;
  tnt_unlock(&lock);
}

void tnt_empty_pool(void) {
  if (!tnt_try_lock(&lock)) return;
  shrink_to(0);
  tnt_unlock(&lock);
}

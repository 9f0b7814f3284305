#define _GNU_SOURCE
#include "allocation.h"

#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#ifndef MADV_COLLAPSE
#define MADV_COLLAPSE 25
#endif

_Atomic size_t tnt_allocation_count;

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER; // also guards references and spares
static tnt_allocation **by_address;

static void lock(void) { pthread_mutex_lock(&mutex); }
static void unlock(void) { pthread_mutex_unlock(&mutex); }

// Counts the allocations that begin at the address or below it.
static size_t count_up_to(const char *address) {
  return TNT_BISECT(tnt_allocation_count, at, (uintptr_t)by_address[at]->own <= (uintptr_t)address);
}

static bool enter(tnt_allocation *allocation) {
  lock();
  size_t count = tnt_allocation_count, index = count_up_to(allocation->own);
  tnt_allocation **grown = realloc(by_address, (count + 1) * sizeof *grown);
  if (grown) {
    memmove(grown + index + 1, grown + index, (count - index) * sizeof *grown);
    grown[index] = allocation;
    by_address = grown;
    tnt_allocation_count++;
  }
  unlock();
  return grown;
}

// Linux maps a huge page only at an address that is a multiple of its size.
static char *map(int descriptor, size_t offset, size_t bytes, int flags) {
  size_t slack = bytes >= TNT_HUGE_PAGE_BYTES ? TNT_HUGE_PAGE_BYTES : 0;
  char *room = mmap(NULL, bytes + slack, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (room == MAP_FAILED) return NULL;
  size_t before = slack ? -(uintptr_t)room % slack : 0;
  char *memory = room + before;
  if (before) munmap(room, before);
  if (slack) munmap(memory + bytes, slack - before);
  if (mmap(memory, bytes, PROT_READ | PROT_WRITE, flags | MAP_FIXED, descriptor, (off_t)offset) !=
      MAP_FAILED)
    return memory;
  munmap(memory, bytes);
  return NULL;
}

// A forked child must have the arrays as they were at the fork, and must not change its parent's.
// Copy-on-write cannot give it that, as the parent and its peers go on writing to the file.
static void copy_before_fork(void) {
  lock();
  for (size_t index = 0; index < tnt_allocation_count; index++) {
    tnt_allocation *a = by_address[index];
    a->for_child = a->whole ? map(-1, 0, a->own_bytes, MAP_PRIVATE | MAP_ANONYMOUS) : NULL;
    if (!a->for_child) continue;
    madvise(a->for_child, a->own_bytes, MADV_HUGEPAGE);
    memcpy(a->for_child, a->own, a->own_bytes);
  }
}

static void drop_copies(void) {
  for (size_t index = 0; index < tnt_allocation_count; index++) {
    tnt_allocation *a = by_address[index];
    if (a->for_child) munmap(a->for_child, a->own_bytes);
  }
  unlock();
}

static bool replace_own(tnt_allocation *a, char *mapping) {
  return mremap(mapping, a->own_bytes, a->own_bytes, MREMAP_MAYMOVE | MREMAP_FIXED, a->own) !=
         MAP_FAILED;
}

// The child may join a job of its own, whose ranks must not look for these arrays in the file.
static void take_copies(void) {
  for (size_t index = 0; index < tnt_allocation_count; index++) {
    tnt_allocation *a = by_address[index];
    if (!a->whole) continue;
    if (!a->for_child || !replace_own(a, a->for_child)) {
      mprotect(a->own, a->own_bytes, PROT_NONE);
      fputs("tntcomm: there was no memory to copy an array of tnt.empty for a forked child, which "
            "will crash if it uses that array; start the child with spawn or forkserver\n",
            stderr);
    }
    if (a->spare) munmap(a->spare, a->own_bytes);
    munmap(a->whole, a->whole_bytes);
    a->whole = a->spare = NULL;
    a->id = 0;
  }
  unlock();
}

__attribute__((constructor)) static void guard_forks(void) {
  pthread_atfork(copy_before_fork, drop_copies, take_copies);
}

static void unmap(tnt_allocation *allocation) {
  if (allocation->own) munmap(allocation->own, allocation->own_bytes);
  if (allocation->spare) munmap(allocation->spare, allocation->own_bytes);
  if (allocation->whole) munmap(allocation->whole, allocation->whole_bytes);
  free(allocation);
}

tnt_allocation *tnt_map_allocation(int descriptor, uint64_t id, size_t whole_bytes,
                                   size_t own_offset, size_t own_bytes, bool may_detach) {
  tnt_allocation *a = malloc(sizeof *a);
  if (!a) return NULL;
  *a = (tnt_allocation){.id = id, .own_offset = own_offset, .own_bytes = own_bytes};
  a->whole_bytes = whole_bytes;
  a->references = 1;
  int sharing = descriptor < 0 ? MAP_PRIVATE | MAP_ANONYMOUS : MAP_SHARED;
  bool is_mapped = (a->own = map(descriptor, own_offset, own_bytes, sharing));
  if (is_mapped && id) is_mapped = (a->whole = map(descriptor, 0, whole_bytes, MAP_SHARED));
  // The spare is made now, so that no descriptor has to stay open for it.
  if (is_mapped && may_detach)
    is_mapped = (a->spare = map(descriptor, own_offset, own_bytes, MAP_PRIVATE | MAP_NORESERVE));
  if (is_mapped && enter(a)) return a;
  int error = errno;
  unmap(a);
  errno = error;
  return NULL;
}

void tnt_release_allocation(tnt_allocation *allocation) {
  lock();
  bool is_last = --allocation->references == 0;
  if (is_last) {
    size_t above = count_up_to(allocation->own), count = tnt_allocation_count--;
    memmove(by_address + above - 1, by_address + above, (count - above) * sizeof *by_address);
  }
  unlock();
  if (is_last) unmap(allocation);
}

// Most systems give shared memory huge pages only by MADV_COLLAPSE, from Linux 6.1. That needs one
// of its small pages to exist. Huge pages are made six times as fast, and need hardly any page
// tables.
int tnt_reserve_pages(const tnt_allocation *a, int descriptor, size_t offset, size_t bytes) {
  if (bytes == TNT_HUGE_PAGE_BYTES && !posix_fallocate(descriptor, (off_t)offset, 1))
    madvise(a->own + (offset - a->own_offset), bytes, MADV_COLLAPSE);
  return posix_fallocate(descriptor, (off_t)offset, (off_t)bytes);
}

tnt_allocation *tnt_allocation_at(const char *address, size_t bytes) {
  lock();
  size_t count = count_up_to(address);
  tnt_allocation *found = count ? by_address[count - 1] : NULL;
  if (found && (uintptr_t)address + bytes > (uintptr_t)found->own + found->own_bytes) found = NULL;
  if (found) found->references++;
  unlock();
  return found;
}

tnt_allocation *tnt_allocation_with(uint64_t id) {
  tnt_allocation *found = NULL;
  lock();
  for (size_t index = 0; !found && index < tnt_allocation_count; index++)
    if (by_address[index]->id == id) found = by_address[index];
  if (found) found->references++;
  unlock();
  return found;
}

// The kernel swaps the mappings in one go, so another thread's write to a neighbour is not lost.
void tnt_detach_allocation(tnt_allocation *a) {
  a->is_detached = true;
  lock();
  if (a->spare && !replace_own(a, a->spare)) {
    perror("tntcomm: an array in shared memory could not be kept from other ranks' writes");
    abort();
  }
  a->spare = NULL;
  unlock();
}

void tnt_seal_allocation(tnt_allocation *allocation, bool stays_writable) {
  allocation->is_sealed = true;
  tnt_detach_allocation(allocation);
  if (!stays_writable) mprotect(allocation->own, allocation->own_bytes, PROT_READ);
}

bool tnt_is_sealed(const char *address) {
  tnt_allocation *allocation = tnt_allocation_count ? tnt_allocation_at(address, 1) : NULL;
  if (!allocation) return false;
  bool is_sealed = allocation->is_sealed;
  tnt_release_allocation(allocation);
  return is_sealed;
}

// The process's *allocations*: the memory of arrays from `tnt.empty` and `tnt.share`.
//
// One file holds the parts of all ranks on a host. A rank maps its own part for its arrays, and the
// whole file to reach the others' parts. Any thread may call these functions.
#ifndef TNT_ALLOCATION_H
#define TNT_ALLOCATION_H

#include <stdatomic.h>

#include "types.h"

// A part of this length or more should begin at a multiple of it in the file.
enum { TNT_HUGE_PAGE_BYTES = 2 << 20 };

typedef struct {
  uint64_t id; // the same on all ranks that map the file; 0 if no rank is to reach another's part
  char *own, *whole;
  size_t own_offset, own_bytes, whole_bytes;
  char *spare;     // a copy-on-write mapping of `own`, which waits to take its place
  char *for_child; // a private copy of `own`, while the process forks
  int references;
  bool is_sealed;
  _Atomic bool is_detached; // so `own` may differ from the file
} tnt_allocation;

extern _Atomic size_t tnt_allocation_count;

// Lengths are whole pages. A `descriptor` of -1 stands for private memory. Only an allocation that
// `may_detach` has a spare. Returns one reference, or NULL with errno set.
tnt_allocation *tnt_map_allocation(int descriptor, uint64_t id, size_t whole_bytes,
                                   size_t own_offset, size_t own_bytes, bool may_detach);
void tnt_release_allocation(tnt_allocation *allocation);

// Makes up to a huge page of the file where it lies in `own`, so that no access to it can raise
// SIGBUS. Returns 0 or an errno.
int tnt_reserve_pages(const tnt_allocation *allocation, int descriptor, size_t offset,
                      size_t bytes);

// Each returns a new reference, or NULL. The first finds the one that holds all those bytes.
tnt_allocation *tnt_allocation_at(const char *address, size_t bytes);
tnt_allocation *tnt_allocation_with(uint64_t id);

// From now on a write to `own` copies the page, which no other process can then change.
void tnt_detach_allocation(tnt_allocation *allocation);

// Keeps this process from changing the file: a write to `own` copies the page, or else faults.
void tnt_seal_allocation(tnt_allocation *allocation, bool stays_writable);
bool tnt_is_sealed(const char *address);

#endif

#define _GNU_SOURCE
#include "cma.h"

#include <pthread.h>
#include <sys/uio.h>
#include <unistd.h>

#include "wait.h"

// Each leaf costs a system call, which takes as long as copying this much.
enum { SHORTEST_MEAN_SPAN_BYTES = 16 << 10 };

static int own_process;
static uint64_t own_mark;

static void identify(void) {
  own_process = getpid();
  own_mark = (uint64_t)tnt_now() << 20 ^ (uint64_t)own_process;
}

// A forked child may become a rank, and its parent has other data at the same addresses.
__attribute__((constructor)) static void identify_each_process(void) {
  identify();
  pthread_atfork(NULL, NULL, identify);
}

size_t tnt_cma_descriptor_bytes(const tnt_layout *layout) {
  if (layout->count > 1 && layout->bytes / layout->count < SHORTEST_MEAN_SPAN_BYTES) return 0;
  if (tnt_is_strided(layout, TNT_INPUT)) return 0;
  return sizeof(tnt_cma_descriptor) + layout->count * sizeof(tnt_span);
}

void tnt_cma_describe(tnt_cma_descriptor *descriptor, size_t capacity, const tnt_layout *layout,
                      tnt_range range) {
  *descriptor = (tnt_cma_descriptor){false, false, own_process, &own_mark, own_mark, 0};
  if (!layout) return;
  size_t bytes = tnt_cma_descriptor_bytes(layout);
  descriptor->is_refused = !bytes || bytes > capacity;
  tnt_layout clipped = {.spans = descriptor->spans};
  if (!descriptor->is_refused) tnt_clip(layout, TNT_INPUT, range, &clipped);
  descriptor->count = clipped.count;
}

static bool read_from(int process, void *target, const void *source, size_t bytes) {
  struct iovec local = {target, bytes}, remote = {(void *)source, bytes};
  return process_vm_readv(process, &local, 1, &remote, 1, 0) == (ssize_t)bytes;
}

bool tnt_cma_can_read(const tnt_cma_descriptor *descriptor) {
  uint64_t mark;
  return read_from(descriptor->process, &mark, descriptor->mark_address, sizeof mark) &&
         mark == descriptor->mark;
}

bool tnt_cma_read(const tnt_cma_descriptor *descriptor, size_t begin, const tnt_layout *layout,
                  tnt_range range) {
  for (const tnt_span *span = descriptor->spans; span < descriptor->spans + descriptor->count;
       span++) {
    size_t start = begin + span->offset;
    tnt_range part = {tnt_max(start, range.begin), tnt_min(start + span->bytes, range.end)};
    if (part.begin < part.end &&
        !read_from(descriptor->process, tnt_in_place(layout, TNT_OUTPUT, part),
                   span->input + (part.begin - start), part.end - part.begin))
      return false;
  }
  return true;
}

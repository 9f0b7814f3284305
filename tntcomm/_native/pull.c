#define _GNU_SOURCE
#include "pull.h"

#include <sys/uio.h>
#include <unistd.h>

#include "wait.h"

// Each leaf costs a system call, which takes as long as copying this much.
enum { SHORTEST_MEAN_SPAN_BYTES = 16 << 10 };

static int own_process;
static uint64_t own_mark;

// A forked child is no rank, so these need not be renewed.
__attribute__((constructor)) static void identify(void) {
  own_process = getpid();
  own_mark = (uint64_t)tnt_now() << 20 ^ (uint64_t)own_process;
}

void tnt_make_offer(tnt_offer *offer, size_t room, const tnt_layout *layout, tnt_range range) {
  *offer = (tnt_offer){false, false, own_process, &own_mark, own_mark, 0};
  if (!layout) return;
  offer->is_refused =
      sizeof *offer + layout->count * sizeof(tnt_span) > room ||
      (layout->count > 1 && layout->bytes / layout->count < SHORTEST_MEAN_SPAN_BYTES);
  tnt_layout clipped = {.spans = offer->spans};
  if (!offer->is_refused) tnt_clip(layout, TNT_INPUT, range, &clipped);
  offer->count = clipped.count;
}

static bool read_from(int process, void *target, const void *source, size_t bytes) {
  struct iovec local = {target, bytes}, remote = {(void *)source, bytes};
  return process_vm_readv(process, &local, 1, &remote, 1, 0) == (ssize_t)bytes;
}

bool tnt_can_pull(const tnt_offer *offer) {
  uint64_t mark;
  return read_from(offer->process, &mark, offer->mark_address, sizeof mark) && mark == offer->mark;
}

bool tnt_pull(const tnt_offer *offer, const tnt_layout *layout, tnt_range range) {
  for (const tnt_span *span = offer->spans; span < offer->spans + offer->count; span++) {
    size_t begin = range.begin + span->offset;
    char *target = tnt_in_place(layout, TNT_OUTPUT, (tnt_range){begin, begin + span->bytes});
    if (span->bytes && !read_from(offer->process, target, span->input, span->bytes)) return false;
  }
  return true;
}

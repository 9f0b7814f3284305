#include "view.h"

#include <string.h>

#include "kernels.h"

enum { LONG_RUN_BYTES = 2 << 10 };

#define INLINE static inline __attribute__((always_inline))

// Counted from the axis that changes fastest as the elements travel.
static int nth_axis(const tnt_view *view, int n) {
  if (view->order == TNT_FORTRAN_ORDER) return n;
  int axis = view->ndim - 1 - n;
  if (view->order == TNT_C_ORDER || axis > view->axis) return axis;
  return axis ? axis - 1 : view->axis;
}

void tnt_plan_walk(tnt_walk *walk, const tnt_view *view, size_t whole) {
  walk->loops = 0;
  walk->run_bytes = view->itemsize;
  for (int n = 0; whole && n < view->ndim; n++) {
    int axis = nth_axis(view, n), last = walk->loops - 1;
    size_t count = axis == view->axis ? whole / view->row_bytes : (size_t)view->shape[axis];
    intptr_t stride = view->strides[axis];
    if (count == 1) continue;
    if (last < 0 && stride == (intptr_t)walk->run_bytes) {
      walk->run_bytes *= count;
    } else if (last >= 0 && stride == walk->strides[last] * (intptr_t)walk->counts[last]) {
      walk->counts[last] *= count;
    } else {
      walk->counts[walk->loops] = count;
      walk->strides[walk->loops++] = stride;
    }
  }
}

// Two moves of a fixed `width`, which may overlap, copy a run of up to twice that.
INLINE void copy_short(char *to, intptr_t to_stride, const char *from, intptr_t from_stride,
                       size_t count, size_t bytes, size_t width) {
  for (; count--; to += to_stride, from += from_stride) {
    memcpy(to, from, width);
    if (bytes != width) memcpy(to + bytes - width, from + bytes - width, width);
  }
}

static void copy_runs(char *to, intptr_t to_stride, const char *from, intptr_t from_stride,
                      size_t count, size_t bytes, bool bypass) {
#define UP_TO_TWICE(width)                                                                         \
  if (bytes < 2 * width) {                                                                         \
    copy_short(to, to_stride, from, from_stride, count, bytes, width);                             \
    return;                                                                                        \
  }
  UP_TO_TWICE(1) UP_TO_TWICE(2) UP_TO_TWICE(4) UP_TO_TWICE(8) UP_TO_TWICE(16) UP_TO_TWICE(32);
  for (; count--; to += to_stride, from += from_stride) {
    if (bytes < LONG_RUN_BYTES)
      memcpy(to, from, bytes);
    else
      tnt_best_kernels->copy(to, from, bytes, bypass);
  }
}

INLINE void move(const tnt_walk *walk, char *leaf, size_t at, char *wire, size_t bytes, bool bypass,
                 bool gathers) {
  size_t run = walk->run_bytes, within = at % run, indices[TNT_MOST_AXES];
  at /= run;
  for (int loop = 0; loop < walk->loops; at /= walk->counts[loop++]) {
    indices[loop] = at % walk->counts[loop];
    leaf += (intptr_t)indices[loop] * walk->strides[loop];
  }
  while (bytes) {
    size_t length = tnt_min(run - within, bytes);
    size_t count = length < run ? 1 : tnt_min(walk->counts[0] - indices[0], bytes / run);
    if (gathers)
      copy_runs(wire, (intptr_t)run, leaf + within, walk->strides[0], count, length, bypass);
    else
      copy_runs(leaf + within, walk->strides[0], wire, (intptr_t)run, count, length, bypass);
    wire += count * length;
    bytes -= count * length;
    within = 0;
    for (int loop = 0; bytes && loop < walk->loops; loop++, count = 1) {
      bool wraps = indices[loop] + count == walk->counts[loop];
      leaf += (wraps ? -(intptr_t)indices[loop] : (intptr_t)count) * walk->strides[loop];
      indices[loop] = wraps ? 0 : indices[loop] + count;
      if (!wraps) break;
    }
  }
}

void tnt_gather(const tnt_walk *walk, const char *leaf, size_t at, char *wire, size_t bytes,
                bool bypass) {
  move(walk, (char *)leaf, at, wire, bytes, bypass, true);
}

void tnt_scatter(const tnt_walk *walk, char *leaf, size_t at, const char *wire, size_t bytes,
                 bool bypass) {
  move(walk, leaf, at, (char *)wire, bytes, bypass, false);
}

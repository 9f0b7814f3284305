// Copies between a wire buffer and a leaf whose elements do not lie in the order they travel in.
#ifndef TNT_VIEW_H
#define TNT_VIEW_H

#include "types.h"

enum { TNT_MOST_AXES = 6 };

// The *order* in which the elements of all of a value's leaves travel. Each rank proposes that of
// its own memory, and ranks that differ fall back on the first.
typedef enum {
  TNT_ROWS_FIRST, // C order, but with the axis that is joined or cut first
  TNT_C_ORDER,
  TNT_FORTRAN_ORDER,
} tnt_order;

// A leaf's axes as the user has them. A span may hold only some of the *rows* along `axis`, so
// these functions take that length from the span's `whole` bytes in the leaf.
typedef struct {
  uint8_t ndim, axis, order;
  bool is_fortran; // if the engine allocates the leaf
  size_t itemsize, row_bytes;
  intptr_t shape[TNT_MOST_AXES], strides[TNT_MOST_AXES];
} tnt_view;

// Gives it the strides of a new array that has so many rows.
static inline void tnt_make_dense(tnt_view *view, intptr_t rows) {
  intptr_t stride = (intptr_t)view->itemsize;
  view->shape[view->axis] = rows;
  for (int step = 0; step < view->ndim; step++) {
    int axis = view->is_fortran ? step : view->ndim - 1 - step;
    view->strides[axis] = stride;
    stride *= view->shape[axis];
  }
}

// It has at least one axis. Without `strides`, it is dense.
static inline void tnt_set_view(tnt_view *view, size_t itemsize, int ndim, const intptr_t *shape,
                                const intptr_t *strides, int axis, bool is_fortran) {
  view->ndim = (uint8_t)ndim;
  view->axis = (uint8_t)axis;
  view->order = TNT_ROWS_FIRST;
  view->is_fortran = is_fortran;
  view->itemsize = view->row_bytes = itemsize;
  for (int i = 0; i < ndim; i++) {
    view->shape[i] = shape[i];
    view->strides[i] = strides ? strides[i] : 0;
    if (i != axis) view->row_bytes *= (size_t)shape[i];
  }
  if (!strides) tnt_make_dense(view, shape[axis]);
}

// A view as nested loops over *runs* of adjacent bytes, innermost first. With no loop, the leaf
// lies just as it travels.
typedef struct {
  int loops;
  size_t run_bytes, counts[TNT_MOST_AXES];
  intptr_t strides[TNT_MOST_AXES];
} tnt_walk;

void tnt_plan_walk(tnt_walk *walk, const tnt_view *view, size_t whole);

// These move `bytes` from the position `at` in the order of travel. Long runs may `bypass` the
// caches.
void tnt_gather(const tnt_walk *walk, const char *leaf, size_t at, char *wire, size_t bytes,
                bool bypass);
void tnt_scatter(const tnt_walk *walk, char *leaf, size_t at, const char *wire, size_t bytes,
                 bool bypass);

#endif

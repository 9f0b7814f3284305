// A nested value travels as one *packed buffer*, in which each leaf has a *span*. That is
// never built whole: these functions move a range of it between the leaves and a wire buffer.
#ifndef TNT_LAYOUT_H
#define TNT_LAYOUT_H

#include "view.h"

typedef struct {
  const char *input;
  char *output;
  size_t offset, bytes; // in the packed buffer, where elements have wire_type
  uint8_t input_type, wire_type, output_type;
  bool on_gpu;     // then only `_cuda` may follow the pointers
  uint8_t integer; // see integers.h
  // By side. A leaf has none if it lies just as it travels, in whichever order the call may take.
  tnt_view *views[2];
  size_t before, after; // the bytes that `tnt_clip` has cut off, which the views still cover
} tnt_span;

typedef struct {
  tnt_span *spans; // by rising offset
  size_t count, bytes;
  size_t block; // each output holds several spans' worth, and this is the one meant
} tnt_layout;

typedef struct {
  size_t begin, end;
} tnt_range;

typedef enum { TNT_INPUT, TNT_OUTPUT } tnt_side;

// The operands of a reduction, in order, and where its result goes.
typedef struct {
  tnt_op op;
  const char *const *wires; // wire buffers that hold the range; NULL stands for the leaves
  int count;
  tnt_side side;                  // of the leaves that are an operand
  int first_weight, other_weight; // how many ranks each operand sums up
  int size;                       // how many ranks the whole reduction sums up
  bool to_output;
  char *to_wire; // or NULL
} tnt_operands;

// Appends a span at the next multiple of `alignment`. The caller has made room for it.
static inline tnt_span *tnt_append_span(tnt_layout *layout, size_t bytes, size_t alignment) {
  tnt_span *span = &layout->spans[layout->count++];
  size_t offset = (layout->bytes + alignment - 1) & ~(alignment - 1);
  *span = (tnt_span){.offset = offset, .bytes = bytes};
  span->input_type = span->wire_type = span->output_type = TNT_OPAQUE;
  layout->bytes = offset + bytes;
  return span;
}

// The bytes of a leaf that become so many on the wire.
static inline size_t tnt_leaf_bytes(const tnt_span *span, tnt_side side, size_t bytes) {
  size_t elements = bytes >> __builtin_ctzl(tnt_type_bytes(span->wire_type));
  return elements * tnt_type_bytes(side == TNT_INPUT ? span->input_type : span->output_type);
}

// How far from a span's first row the row after its last lies in the leaf.
static inline intptr_t tnt_reach_of(const tnt_span *span, tnt_side side) {
  const tnt_view *view = span->views[side];
  size_t bytes = tnt_leaf_bytes(span, side, span->bytes);
  return view && bytes ? (intptr_t)(bytes / view->row_bytes) * view->strides[view->axis]
                       : (intptr_t)bytes;
}

// Where the span's first element lies, or NULL if this rank has no such leaf.
static inline char *tnt_start_of(const tnt_layout *layout, const tnt_span *span, tnt_side side) {
  if (side == TNT_INPUT) return (char *)span->input;
  if (!layout->block || !span->output) return span->output;
  return span->output + (intptr_t)layout->block * tnt_reach_of(span, side);
}

static inline void tnt_set_order(const tnt_layout *layout, tnt_order order) {
  for (const tnt_span *span = layout->spans; span < layout->spans + layout->count; span++)
    for (tnt_side side = TNT_INPUT; side <= TNT_OUTPUT; side++)
      if (span->views[side]) span->views[side]->order = (uint8_t)order;
}

// Whether any leaf of that side does not lie just as it travels.
bool tnt_is_strided(const tnt_layout *layout, tnt_side side);

// Piece `index` of a range that is cut every `bytes`; empty beyond its end.
static inline tnt_range tnt_piece(tnt_range range, size_t bytes, size_t index) {
  size_t begin = tnt_min(range.begin + index * bytes, range.end);
  return (tnt_range){begin, tnt_min(begin + bytes, range.end)};
}

// Share `index` of a range that is cut into `count` nearly equal runs of whole cache lines.
static inline tnt_range tnt_share(tnt_range range, size_t count, size_t index) {
  size_t bytes = tnt_round_up(tnt_divide_up(range.end - range.begin, count), TNT_LINE);
  return tnt_piece(range, bytes, index);
}

// Which stores go round the caches, so that the lines need not be fetched first. No bit of a result
// depends on it.
typedef enum { TNT_CACHED = 0, TNT_BYPASS_WIRE = 1, TNT_BYPASS_OUTPUT = 2 } tnt_bypass;

// For a caller that has not timed it: a result that would push itself out of the cache bypasses it.
extern size_t tnt_cached_result_bytes;
static inline tnt_bypass tnt_usual_bypass(const tnt_layout *layout) {
  return layout->bytes >= tnt_cached_result_bytes ? TNT_BYPASS_OUTPUT : TNT_CACHED;
}

void tnt_pack_with(const tnt_layout *layout, tnt_side side, tnt_range range, char *wire,
                   tnt_bypass bypass);
void tnt_unpack_with(const tnt_layout *layout, tnt_range range, const char *wire,
                     tnt_bypass bypass);
void tnt_copy_input_with(const tnt_layout *layout, tnt_range range, tnt_bypass bypass);
void tnt_reduce_with(const tnt_layout *layout, tnt_range range, const tnt_operands *operands,
                     tnt_bypass bypass);

static inline void tnt_pack(const tnt_layout *layout, tnt_side side, tnt_range range, char *wire) {
  tnt_pack_with(layout, side, range, wire, TNT_CACHED);
}
static inline void tnt_unpack(const tnt_layout *layout, tnt_range range, const char *wire) {
  tnt_unpack_with(layout, range, wire, tnt_usual_bypass(layout));
}
static inline void tnt_copy_input(const tnt_layout *layout, tnt_range range) {
  tnt_copy_input_with(layout, range, tnt_usual_bypass(layout));
}
// An output that nothing else takes may be read again at once.
static inline void tnt_reduce(const tnt_layout *layout, tnt_range range,
                              const tnt_operands *operands) {
  tnt_reduce_with(layout, range, operands,
                  operands->to_wire ? tnt_usual_bypass(layout) : TNT_CACHED);
}

// Writes one element: the result of `op` on no operands.
void tnt_write_identity(char *element, tnt_type type, tnt_op op);

// Appends the range to the packed buffer of `clipped`, which has room for its spans. Its inputs are
// the leaves of `side`.
void tnt_clip(const tnt_layout *layout, tnt_side side, tnt_range range, tnt_layout *clipped);

// The range's address where one leaf holds it exactly as it travels, else NULL.
char *tnt_in_place(const tnt_layout *layout, tnt_side side, tnt_range range);

#endif

#include "partials.h"

#include <string.h>

#include "kernels.h"

static bool is_widened(const tnt_span *span) {
  return span->wire_type == TNT_FLOAT16 || span->wire_type == TNT_BFLOAT16;
}

// If any span is widened, all lie at twice their offsets.
static size_t spread(const tnt_layout *layout) {
  for (size_t index = 0; index < layout->count; index++)
    if (is_widened(&layout->spans[index])) return 2;
  return 1;
}

size_t tnt_partial_bytes(const tnt_layout *layout) { return spread(layout) * layout->bytes; }

void tnt_pack_partial(const tnt_layout *layout, char *partial) {
  char packed[TNT_TREE_BYTES];
  bool widens = spread(layout) == 2;
  tnt_pack(layout, TNT_INPUT, (tnt_range){0, layout->bytes}, widens ? packed : partial);
  for (size_t index = 0; widens && index < layout->count; index++) {
    const tnt_span *span = &layout->spans[index];
    char *wide = partial + 2 * span->offset;
    if (is_widened(span))
      tnt_convert(wide, TNT_FLOAT32, packed + span->offset, span->wire_type, span->bytes / 2);
    else
      memcpy(wide, packed + span->offset, span->bytes);
  }
}

void tnt_reduce_partials(const tnt_transfer *transfer, char *const *partials, int count, int summed,
                         int size) {
  const tnt_layout *layout = &transfer->layout;
  size_t factor = spread(layout);
  // Only 16-bit means weigh their operands, so here the weights need only add up.
  tnt_operands operands = {
      .op = transfer->op,
      .wires = (const char *const *)partials,
      .count = count,
      .first_weight = summed - (count - 1),
      .other_weight = 1,
      .size = size,
      .to_wire = partials[0],
  };
  for (size_t index = 0; index < layout->count; index++) {
    const tnt_span *span = &layout->spans[index];
    uint8_t type = is_widened(span) ? TNT_FLOAT32 : span->wire_type;
    size_t offset = factor * span->offset, bytes = span->bytes << is_widened(span);
    tnt_span wide = {.offset = offset, .bytes = bytes};
    wide.input_type = wide.wire_type = wide.output_type = type;
    tnt_layout one = {&wide, 1, offset + bytes, 0};
    tnt_reduce_with(&one, (tnt_range){0, one.bytes}, &operands, TNT_CACHED);
  }
}

void tnt_unpack_partial(const tnt_transfer *transfer, int rank, const char *partial) {
  const tnt_layout *layout = &transfer->layout, *own = tnt_part_for(transfer, rank);
  size_t factor = spread(layout);
  char narrow[TNT_TREE_BYTES];
  for (size_t index = 0; index < layout->count; index++) {
    const tnt_span *whole = &layout->spans[index], *span = &own->spans[index];
    // In a reduce_scatter, the lower ranks' elements come first.
    size_t skipped = 0;
    for (int lower = 0; own != layout && lower < rank; lower++)
      skipped += transfer->parts[lower].spans[index].bytes;
    const char *result = partial + factor * whole->offset + (skipped << is_widened(span));
    if (is_widened(span)) {
      tnt_convert(narrow, span->wire_type, result, TNT_FLOAT32, span->bytes / 2);
      result = narrow;
    }
    tnt_unpack(own, (tnt_range){span->offset, span->offset + span->bytes}, result);
  }
}

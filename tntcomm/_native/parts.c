#include "parts.h"

// Appends the next `rows` of a leaf to a part, and moves `leaf`'s input past them.
static tnt_span *take_rows(tnt_layout *part, tnt_span *leaf, const tnt_extent *extent,
                           int64_t rows) {
  tnt_span *span = tnt_append_span(part, (size_t)(rows * extent->row_bytes), extent->alignment);
  span->input = leaf->input;
  span->input_type = leaf->input_type;
  span->wire_type = leaf->wire_type;
  span->output_type = leaf->output_type;
  span->on_gpu = leaf->on_gpu;
  span->views[TNT_INPUT] = leaf->views[TNT_INPUT];
  if (leaf->input) leaf->input += tnt_reach_of(span, TNT_INPUT);
  return span;
}

// Has a span fill the next rows of a leaf's output, and moves `leaf`'s output past them.
static void fill_rows(tnt_span *span, tnt_span *leaf) {
  span->output = leaf->output;
  span->on_gpu = leaf->on_gpu;
  span->views[TNT_OUTPUT] = leaf->views[TNT_OUTPUT];
  if (leaf->output) leaf->output += tnt_reach_of(span, TNT_OUTPUT);
}

bool tnt_join_parts(tnt_transfer *transfer, const tnt_extent *extents, const tnt_leaf_rows *rows,
                    int size) {
  size_t count = transfer->layout.count;
  if (!(transfer->parts = tnt_new_parts(size, count))) return false;
  for (size_t index = 0; index < count; index++) {
    tnt_span leaf = transfer->layout.spans[index];
    for (int rank = 0; rank < size; rank++) {
      size_t bytes = (size_t)(rows[(size_t)rank * count + index].rows * extents[index].row_bytes);
      tnt_span *span = tnt_append_span(&transfer->parts[rank], bytes, 1);
      span->input = leaf.input;
      span->views[TNT_INPUT] = leaf.views[TNT_INPUT];
      fill_rows(span, &leaf);
    }
  }
  return true;
}

bool tnt_cut_parts(tnt_transfer *transfer, const tnt_extent *extents, const int64_t *splits,
                   int rank, int size) {
  if (!(transfer->parts = tnt_new_parts(size, transfer->layout.count))) return false;
  for (size_t index = 0; index < transfer->layout.count; index++) {
    tnt_span leaf = transfer->layout.spans[index];
    for (int owner = 0; owner < size; owner++) {
      int64_t rows = splits ? splits[owner] : tnt_share_of_rows(extents[index].rows, size, owner);
      tnt_span *span = take_rows(&transfer->parts[owner], &leaf, &extents[index], rows);
      if (owner == rank) fill_rows(span, &leaf);
    }
  }
  for (int owner = 0; owner < size; owner++)
    transfer->longest = tnt_max(transfer->longest, transfer->parts[owner].bytes);
  return true;
}

bool tnt_exchange_parts(tnt_transfer *transfer, const tnt_extent *extents,
                        const tnt_peer_rows *rows, int rank, int size) {
  tnt_layout *parts = transfer->parts = tnt_new_parts(2 * size, transfer->layout.count);
  size_t most_rows = !rows;
  if (!parts) return false;
  for (int peer = 0; rows && peer < size; peer++)
    most_rows = tnt_max(most_rows, (size_t)rows[size + peer].most_rows);
  transfer->longest = 0;
  for (size_t index = 0; index < transfer->layout.count; index++) {
    tnt_span leaf = transfer->layout.spans[index];
    size_t row_bytes = (size_t)extents[index].row_bytes;
    transfer->longest += most_rows * row_bytes;
    for (int peer = 0; peer < size; peer++) {
      size_t bytes = (rows ? (size_t)rows[size + peer].rows : 1) * row_bytes;
      int64_t sent = rows ? rows[peer].rows : 1;
      tnt_span *span = take_rows(&parts[peer], &leaf, &extents[index], sent);
      if (peer != rank) span = tnt_append_span(&parts[size + peer], bytes, 1);
      fill_rows(span, &leaf);
    }
  }
  return true;
}

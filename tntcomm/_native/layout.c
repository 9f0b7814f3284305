#include "layout.h"

#include <math.h>
#include <string.h>
#include <unistd.h>

#include "float_mode.h"
#include "kernels.h"

enum { BYPASS_PART_BYTES = 2 << 10 }; // each part ends with a fence

size_t tnt_cached_result_bytes = 8 << 20;

// Two ranks' inputs and results share the last cache.
__attribute__((constructor)) static void size_caches(void) {
#ifdef _SC_LEVEL3_CACHE_SIZE
  long bytes = sysconf(_SC_LEVEL3_CACHE_SIZE);
  if (bytes > 0) tnt_cached_result_bytes = (size_t)bytes / 4;
#endif
}

// The part of one span that lies in a range.
typedef struct {
  const tnt_span *span;
  size_t in_span, in_range, bytes;
} overlap;

static const tnt_span *first_span(const tnt_layout *layout, size_t begin) {
  const tnt_span *spans = layout->spans;
  return spans + TNT_BISECT(layout->count, at, spans[at].offset + spans[at].bytes <= begin);
}

static inline bool next_overlap(const tnt_layout *layout, tnt_range range, overlap *part) {
  if (range.begin == range.end) return false;
  const tnt_span *span = part->span ? part->span + 1 : first_span(layout, range.begin);
  if (span == layout->spans + layout->count || span->offset >= range.end) return false;
  size_t begin = tnt_max(span->offset, range.begin);
  size_t end = tnt_min(span->offset + span->bytes, range.end);
  *part = (overlap){span, begin - span->offset, begin - range.begin, end - begin};
  return true;
}

static inline tnt_type leaf_type(const tnt_span *span, tnt_side side) {
  return side == TNT_INPUT ? span->input_type : span->output_type;
}

static inline size_t elements(const tnt_span *span, size_t bytes) {
  return bytes >> __builtin_ctzl(tnt_type_bytes(span->wire_type));
}

// NULL where this rank has no such leaf.
static inline char *leaf_address(const tnt_layout *layout, const overlap *part, tnt_side side) {
  const tnt_span *span = part->span;
  char *leaf = side == TNT_INPUT ? (char *)span->input : span->output;
  size_t start = side == TNT_INPUT ? 0 : layout->block * span->bytes;
  size_t within = elements(span, part->in_span) * tnt_type_bytes(leaf_type(span, side));
  return leaf ? leaf + start + within : NULL;
}

static inline bool bypasses_wire(const overlap *part, tnt_bypass bypass) {
  return bypass & TNT_BYPASS_WIRE && part->bytes >= BYPASS_PART_BYTES;
}

// An output that is also the input has just been fetched anyway.
static inline bool bypasses_output(const overlap *part, tnt_bypass bypass) {
  return bypass & TNT_BYPASS_OUTPUT && part->bytes >= BYPASS_PART_BYTES &&
         part->span->input != part->span->output;
}

static void read_leaf(const tnt_layout *layout, const overlap *part, tnt_side side, char *wire,
                      bool bypass) {
  const tnt_span *span = part->span;
  const char *leaf = leaf_address(layout, part, side);
  if (leaf_type(span, side) == span->wire_type)
    tnt_best_kernels->copy(wire, leaf, part->bytes, bypass);
  else
    tnt_convert(wire, span->wire_type, leaf, leaf_type(span, side), elements(span, part->bytes));
}

static void write_leaf(const tnt_layout *layout, const overlap *part, const char *wire,
                       bool bypass) {
  const tnt_span *span = part->span;
  char *leaf = leaf_address(layout, part, TNT_OUTPUT);
  if (span->output_type == span->wire_type)
    tnt_best_kernels->copy(leaf, wire, part->bytes, bypass);
  else
    tnt_convert(leaf, span->output_type, wire, span->wire_type, elements(span, part->bytes));
}

void tnt_pack_with(const tnt_layout *layout, tnt_side side, tnt_range range, char *wire,
                   tnt_bypass bypass) {
  for (overlap part = {0}; next_overlap(layout, range, &part);)
    read_leaf(layout, &part, side, wire + part.in_range, bypasses_wire(&part, bypass));
}

void tnt_unpack_with(const tnt_layout *layout, tnt_range range, const char *wire,
                     tnt_bypass bypass) {
  for (overlap part = {0}; next_overlap(layout, range, &part);)
    write_leaf(layout, &part, wire + part.in_range, bypasses_output(&part, bypass));
}

void tnt_copy_input_with(const tnt_layout *layout, tnt_range range, tnt_bypass bypass) {
  for (overlap part = {0}; next_overlap(layout, range, &part);) {
    const char *input = leaf_address(layout, &part, TNT_INPUT);
    if (input != leaf_address(layout, &part, TNT_OUTPUT))
      write_leaf(layout, &part, input, bypasses_output(&part, bypass));
  }
}

char *tnt_in_place(const tnt_layout *layout, tnt_side side, tnt_range range) {
  overlap part = {0};
  if (!next_overlap(layout, range, &part) || part.bytes != range.end - range.begin) return NULL;
  if (leaf_type(part.span, side) != part.span->wire_type) return NULL;
  return leaf_address(layout, &part, side);
}

void tnt_clip(const tnt_layout *layout, tnt_side side, tnt_range range, tnt_layout *clipped) {
  for (overlap part = {0}; next_overlap(layout, range, &part);) {
    tnt_span *span = &clipped->spans[clipped->count++];
    *span = *part.span;
    span->input = leaf_address(layout, &part, side);
    span->input_type = leaf_type(part.span, side);
    span->output = leaf_address(layout, &part, TNT_OUTPUT);
    span->offset = clipped->bytes + part.in_range;
    span->bytes = part.bytes;
  }
  clipped->bytes += range.end - range.begin;
}

static inline bool is_aligned(const char *address) {
  return (uintptr_t)address % TNT_BYPASS_ALIGNMENT == 0;
}

// `own` and `output` are the leaf's operand and result in the wire's type.
static void run_kernel(const overlap *part, const tnt_operands *operands, const char *own,
                       char *output, tnt_bypass bypass) {
  const char *inputs[operands->count];
  for (int i = 0; i < operands->count; i++)
    inputs[i] = operands->wires[i] ? operands->wires[i] + part->in_range : own;
  char *wire = operands->to_wire ? operands->to_wire + part->in_range : NULL;
  bool wire_bypasses = wire && bypasses_wire(part, bypass) && is_aligned(wire);
  bool output_bypasses = bypasses_output(part, bypass) && is_aligned(output);
  int summed = operands->first_weight + (operands->count - 1) * operands->other_weight;
  tnt_reduction reduction = {
      .inputs = inputs,
      .input_count = operands->count,
      .output = operands->to_output ? output : wire,
      .echo = operands->to_output ? wire : NULL,
      .bytes = part->bytes,
      .bypass = operands->to_output ? output_bypasses : wire_bypasses,
      .echo_bypass = operands->to_output && wire_bypasses,
      .divisor = (float)summed,
      .first_weight = (float)operands->first_weight,
      .other_weight = (float)operands->other_weight,
  };
  tnt_type type = part->span->wire_type;
  tnt_op op = tnt_step_op(operands->op, type, summed, operands->size);
  tnt_best_kernels->reduce[type][op](&reduction);
}

static bool reads_leaves(const tnt_operands *operands) {
  for (int i = 0; i < operands->count; i++)
    if (!operands->wires[i]) return true;
  return false;
}

// Converts through a block that stays in the first-level cache.
static void reduce_converting(const tnt_layout *layout, overlap whole,
                              const tnt_operands *operands) {
  _Alignas(TNT_LINE) char block[4096];
  for (size_t at = 0; at < whole.bytes; at += sizeof block) {
    overlap part = {whole.span, whole.in_span + at, whole.in_range + at,
                    tnt_min(sizeof block, whole.bytes - at)};
    if (reads_leaves(operands)) read_leaf(layout, &part, operands->side, block, false);
    run_kernel(&part, operands, block, block, TNT_CACHED);
    if (operands->to_output) write_leaf(layout, &part, block, false);
  }
}

void tnt_write_identity(char *element, tnt_type type, tnt_op op) {
  bool is_one = op == TNT_PROD || op == TNT_AND, is_extreme = op == TNT_MIN || op == TNT_MAX;
  tnt_type part = tnt_part_type(type);
  size_t bytes = tnt_type_bytes(part);
  if (tnt_is_integer(type)) {
    bool is_signed =
        type == TNT_INT8 || type == TNT_INT16 || type == TNT_INT32 || type == TNT_INT64;
    uint64_t all = type == TNT_BOOL ? 1 : UINT64_MAX >> (64 - 8 * bytes), most = all >> is_signed;
    uint64_t bits = op == TNT_MIN      ? most
                    : op == TNT_MAX    ? all - most
                    : op == TNT_BITAND ? all
                                       : is_one;
    memcpy(element, &bits, bytes); // x86-64 and Arm are little-endian
    return;
  }
  for (size_t at = 0; at < tnt_type_bytes(type); at += bytes) {
    double wide = !is_extreme ? is_one && !at : op == TNT_MIN ? INFINITY : -INFINITY;
    float single = (float)wide;
    if (bytes == 2)
      tnt_convert(element, part, (const char *)&single, TNT_FLOAT32, 1);
    else
      memcpy(element + at, part == TNT_FLOAT32 ? (void *)&single : (void *)&wide, bytes);
  }
}

static void fill_identity(char *target, const overlap *part, tnt_op op) {
  if (!part->bytes) return;
  tnt_write_identity(target, part->span->wire_type, op);
  for (size_t done = tnt_type_bytes(part->span->wire_type); done < part->bytes; done *= 2)
    memcpy(target + done, target, tnt_min(done, part->bytes - done));
}

void tnt_reduce_with(const tnt_layout *layout, tnt_range range, const tnt_operands *operands,
                     tnt_bypass bypass) {
  uint64_t mode = tnt_enter_default_float_mode();
  for (overlap part = {0}; next_overlap(layout, range, &part);) {
    if (!operands->count)
      fill_identity(operands->to_output ? leaf_address(layout, &part, TNT_OUTPUT)
                                        : operands->to_wire + part.in_range,
                    &part, operands->op);
    else if (part.span->input_type == part.span->wire_type)
      run_kernel(&part, operands, leaf_address(layout, &part, operands->side),
                 leaf_address(layout, &part, TNT_OUTPUT), bypass);
    else
      reduce_converting(layout, part, operands);
  }
  tnt_restore_float_mode(mode);
}

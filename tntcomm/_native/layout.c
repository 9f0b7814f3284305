#include "layout.h"

#include <math.h>
#include <string.h>
#include <unistd.h>

#include "float_mode.h"
#include "kernels.h"

enum {
  BYPASS_PART_BYTES = 2 << 10, // each part ends with a fence
  BLOCK_BYTES = 4 << 10,       // stays in the first-level cache
};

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

// Where a part lies in one leaf.
typedef struct {
  char
      *address; // NULL where this rank has no such leaf; if it is strided, that of the walk's start
  bool is_strided;
  size_t at; // in the walk
  tnt_walk walk;
} place;

static inline void locate(place *p, const tnt_layout *layout, const overlap *part, tnt_side side) {
  const tnt_span *span = part->span;
  size_t before = span->views[side] ? span->before : 0;
  p->address = tnt_start_of(layout, span, side);
  p->at = tnt_leaf_bytes(span, side, before + part->in_span);
  p->is_strided = false;
  if (!p->address) return;
  if (span->views[side]) {
    size_t whole = tnt_leaf_bytes(span, side, before + span->bytes + span->after);
    tnt_plan_walk(&p->walk, span->views[side], whole);
    p->is_strided = p->walk.loops;
  }
  if (!p->is_strided) p->address += p->at;
}

bool tnt_is_strided(const tnt_layout *layout, tnt_side side) {
  place p = {.is_strided = false};
  for (size_t index = 0; index < layout->count && !p.is_strided; index++)
    if (layout->spans[index].views[side])
      locate(&p, layout, &(overlap){.span = &layout->spans[index]}, side);
  return p.is_strided;
}

static inline overlap piece_of(const overlap *whole, size_t at, size_t most_bytes) {
  return (overlap){whole->span, whole->in_span + at, whole->in_range + at,
                   tnt_min(most_bytes, whole->bytes - at)};
}

static inline bool bypasses_wire(const overlap *part, tnt_bypass bypass) {
  return bypass & TNT_BYPASS_WIRE && part->bytes >= BYPASS_PART_BYTES;
}

// An output that is also the input has just been fetched anyway.
static inline bool bypasses_output(const overlap *part, tnt_bypass bypass) {
  return bypass & TNT_BYPASS_OUTPUT && part->bytes >= BYPASS_PART_BYTES &&
         part->span->input != part->span->output;
}

// A strided leaf is converted through a block, which holds this many of the widest elements.
enum { CONVERTED = BLOCK_BYTES / sizeof(double) };

static void convert_strided(const place *p, const tnt_span *span, tnt_side side, char *wire,
                            size_t bytes, bool reads) {
  _Alignas(TNT_LINE) char block[BLOCK_BYTES];
  tnt_type type = leaf_type(span, side);
  for (size_t done = 0, all = elements(span, bytes); done < all; done += CONVERTED) {
    size_t count = tnt_min(CONVERTED, all - done), at = p->at + done * tnt_type_bytes(type);
    char *on_wire = wire + done * tnt_type_bytes(span->wire_type);
    if (reads) {
      tnt_gather(&p->walk, p->address, at, block, count * tnt_type_bytes(type), false);
      tnt_convert(on_wire, span->wire_type, block, type, count);
    } else {
      tnt_convert(block, type, on_wire, span->wire_type, count);
      tnt_scatter(&p->walk, p->address, at, block, count * tnt_type_bytes(type), false);
    }
  }
}

static void read_leaf(const tnt_layout *layout, const overlap *part, tnt_side side, char *wire,
                      bool bypass) {
  const tnt_span *span = part->span;
  tnt_type type = leaf_type(span, side);
  place p;
  locate(&p, layout, part, side);
  if (type == span->wire_type && !p.is_strided)
    tnt_best_kernels->copy(wire, p.address, part->bytes, bypass);
  else if (type == span->wire_type)
    tnt_gather(&p.walk, p.address, p.at, wire, part->bytes, bypass);
  else if (!p.is_strided)
    tnt_convert(wire, span->wire_type, p.address, type, elements(span, part->bytes));
  else
    convert_strided(&p, span, side, wire, part->bytes, true);
}

static void write_leaf(const tnt_layout *layout, const overlap *part, const char *wire,
                       bool bypass) {
  const tnt_span *span = part->span;
  tnt_type type = span->output_type;
  place p;
  locate(&p, layout, part, TNT_OUTPUT);
  if (type == span->wire_type && !p.is_strided)
    tnt_best_kernels->copy(p.address, wire, part->bytes, bypass);
  else if (type == span->wire_type)
    tnt_scatter(&p.walk, p.address, p.at, wire, part->bytes, bypass);
  else if (!p.is_strided)
    tnt_convert(p.address, type, wire, span->wire_type, elements(span, part->bytes));
  else
    convert_strided(&p, span, TNT_OUTPUT, (char *)wire, part->bytes, false);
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

static void copy_between_strided(const tnt_layout *layout, const overlap *whole) {
  _Alignas(TNT_LINE) char block[BLOCK_BYTES];
  for (size_t at = 0; at < whole->bytes; at += sizeof block) {
    overlap part = piece_of(whole, at, sizeof block);
    read_leaf(layout, &part, TNT_INPUT, block, false);
    write_leaf(layout, &part, block, false);
  }
}

void tnt_copy_input_with(const tnt_layout *layout, tnt_range range, tnt_bypass bypass) {
  place input, output;
  for (overlap part = {0}; next_overlap(layout, range, &part);) {
    locate(&input, layout, &part, TNT_INPUT);
    locate(&output, layout, &part, TNT_OUTPUT);
    if (input.address == output.address) continue;
    if (!input.is_strided)
      write_leaf(layout, &part, input.address, bypasses_output(&part, bypass));
    else if (!output.is_strided)
      read_leaf(layout, &part, TNT_INPUT, output.address, bypasses_output(&part, bypass));
    else
      copy_between_strided(layout, &part);
  }
}

char *tnt_in_place(const tnt_layout *layout, tnt_side side, tnt_range range) {
  overlap part = {0};
  place p;
  if (!next_overlap(layout, range, &part) || part.bytes != range.end - range.begin) return NULL;
  if (leaf_type(part.span, side) != part.span->wire_type) return NULL;
  locate(&p, layout, &part, side);
  return p.is_strided ? NULL : p.address;
}

void tnt_clip(const tnt_layout *layout, tnt_side side, tnt_range range, tnt_layout *clipped) {
  place input, output;
  for (overlap part = {0}; next_overlap(layout, range, &part);) {
    locate(&input, layout, &part, side);
    locate(&output, layout, &part, TNT_OUTPUT);
    tnt_span *span = &clipped->spans[clipped->count++];
    *span = *part.span;
    span->input = input.address;
    span->input_type = leaf_type(part.span, side);
    span->output = output.address;
    span->views[TNT_INPUT] = input.is_strided ? part.span->views[side] : NULL;
    span->views[TNT_OUTPUT] = output.is_strided ? part.span->views[TNT_OUTPUT] : NULL;
    span->before += part.in_span;
    span->after += span->bytes - part.in_span - part.bytes;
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

// For leaves that a kernel cannot use as they lie.
static void reduce_in_blocks(const tnt_layout *layout, const overlap *whole,
                             const tnt_operands *operands) {
  _Alignas(TNT_LINE) char block[BLOCK_BYTES];
  for (size_t at = 0; at < whole->bytes; at += sizeof block) {
    overlap part = piece_of(whole, at, sizeof block);
    if (reads_leaves(operands)) read_leaf(layout, &part, operands->side, block, false);
    if (operands->count)
      run_kernel(&part, operands, block, block, TNT_CACHED);
    else
      fill_identity(block, &part, operands->op);
    if (operands->to_output) write_leaf(layout, &part, block, false);
  }
}

void tnt_reduce_with(const tnt_layout *layout, tnt_range range, const tnt_operands *operands,
                     tnt_bypass bypass) {
  uint64_t mode = tnt_enter_default_float_mode();
  place own, output;
  for (overlap part = {0}; next_overlap(layout, range, &part);) {
    locate(&own, layout, &part, operands->side);
    locate(&output, layout, &part, TNT_OUTPUT);
    bool is_plain = part.span->input_type == part.span->wire_type && !own.is_strided;
    if (!operands->count && !(operands->to_output && output.is_strided))
      fill_identity(operands->to_output ? output.address : operands->to_wire + part.in_range, &part,
                    operands->op);
    else if (is_plain && !output.is_strided)
      run_kernel(&part, operands, own.address, output.address, bypass);
    else
      reduce_in_blocks(layout, &part, operands);
  }
  tnt_restore_float_mode(mode);
}

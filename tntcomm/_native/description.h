// A *description* says what a rank passed to a collective, as 64-bit words: the call, then the
// value's nodes in pre-order. `_arrays/description.py` reads it and defines the format. Words that
// the ranks must agree on are also folded into a signature, and as a rule only that travels.
#ifndef TNT_DESCRIPTION_H
#define TNT_DESCRIPTION_H

#include <stdlib.h>
#include <string.h>

#include "types.h"

enum { TNT_INLINE_WORDS = 8 };

// The tags of two kinds of node, and the two axes that are no number.
enum { TNT_NONE_TAG = 0, TNT_ARRAY_TAG = 12, TNT_FLATTENED = 254, TNT_NO_AXIS = 255 };

// These may be added to an array's kind. Ranks may differ in them.
enum { TNT_IS_ON_GPU = 1 << 8, TNT_IS_FORTRAN = 1 << 9 };

// Its words may lie within it, so it must not be moved.
typedef struct {
  uint64_t *words;
  size_t count, capacity;
  bool out_of_memory;
  // Signatures of the containers, of the leaves, and of the lengths that may differ by rank.
  uint64_t structure, contents, lengths;
  uint64_t inline_words[TNT_INLINE_WORDS];
} tnt_description;

// Leaves the first word for the call.
static inline void tnt_begin_description(tnt_description *d) {
  d->words = d->inline_words;
  d->count = 1;
  d->capacity = TNT_INLINE_WORDS;
  d->out_of_memory = false;
  d->words[0] = d->structure = d->contents = d->lengths = 0;
}

// One to one in either argument, so a difference in a single word always shows.
static inline uint64_t tnt_mix(uint64_t signature, uint64_t word) {
  uint64_t mixed = (signature ^ word) * 0x9e3779b97f4a7c15 + 1;
  mixed = (mixed ^ mixed >> 32) * 0xd6e8feb86659fd93;
  return mixed ^ mixed >> 32;
}

static inline uint64_t tnt_mix_words(uint64_t signature, const uint64_t *words, size_t count) {
  for (size_t i = 0; i < count; i++) signature = tnt_mix(signature, words[i]);
  return signature;
}

static inline void tnt_free_description(tnt_description *d) {
  if (d->words != d->inline_words) free(d->words);
}

static inline bool tnt_reserve_words(tnt_description *d, size_t words) {
  if (d->count + words <= d->capacity) return true;
  size_t capacity = tnt_max(2 * (d->count + words), 128);
  uint64_t *grown = malloc(capacity * sizeof *grown);
  if (!grown) {
    d->out_of_memory = true;
    return false;
  }
  memcpy(grown, d->words, d->count * sizeof *grown);
  tnt_free_description(d);
  d->words = grown;
  d->capacity = capacity;
  return true;
}

static inline void tnt_write_word(tnt_description *d, uint64_t word) {
  if (tnt_reserve_words(d, 1)) d->words[d->count++] = word;
}

// Pads with zeros to a whole word.
static inline void tnt_write_bytes(tnt_description *d, const char *bytes, size_t length) {
  size_t words = tnt_divide_up(length, sizeof(uint64_t));
  if (!words || !tnt_reserve_words(d, words)) return;
  d->words[d->count + words - 1] = 0;
  memcpy(d->words + d->count, bytes, length);
  d->count += words;
}

// Folds the words from `start` on into a signature.
static inline void tnt_hash(const tnt_description *d, uint64_t *signature, size_t start) {
  *signature = tnt_mix_words(*signature, d->words + start, d->count - start);
}

static inline void tnt_describe_none(tnt_description *d) {
  tnt_write_word(d, TNT_NONE_TAG);
  d->structure = tnt_mix(d->structure, TNT_NONE_TAG);
}

// `axis` is the one along which lengths may differ, TNT_FLATTENED or TNT_NO_AXIS.
static inline void tnt_describe_array(tnt_description *d, tnt_type type, unsigned kind, int ndim,
                                      const intptr_t *shape, int axis) {
  uint64_t head = TNT_ARRAY_TAG | (uint64_t)type << 8 | (uint64_t)axis << 24;
  uint64_t rank = (uint64_t)ndim << 16, elements = 1;
  tnt_write_word(d, head | rank | (uint64_t)kind << 32);
  d->structure = tnt_mix(d->structure, TNT_ARRAY_TAG);
  d->contents = tnt_mix(d->contents, axis == TNT_FLATTENED ? head : head | rank);
  for (int i = 0; i < ndim; i++) {
    uint64_t length = (uint64_t)shape[i];
    tnt_write_word(d, length);
    elements *= length;
    if (i == axis)
      d->lengths = tnt_mix(d->lengths, length);
    else if (axis != TNT_FLATTENED)
      d->contents = tnt_mix(d->contents, length);
  }
  if (axis == TNT_FLATTENED) d->lengths = tnt_mix(d->lengths, elements);
}

// Ranks may differ in which leaves they have on a GPU, but must then find out.
static inline void tnt_describe_on_gpu(tnt_description *d, size_t leaf) {
  d->lengths = tnt_mix(d->lengths, ~(uint64_t)leaf);
}

// The signature of all that the ranks' values must agree on. Never 0.
static inline uint64_t tnt_form(const tnt_description *d) {
  uint64_t form = tnt_mix(d->structure * 3, d->contents);
  return form ? form : 1;
}

#endif

// A *description* says what a rank passed to a collective, as 64-bit words: the call, then the
// value's nodes in pre-order. `_arrays/description.py` reads it and defines the format. Words that
// the ranks must agree on are also folded into a signature, and as a rule only that travels.
#ifndef TNT_DESCRIPTION_H
#define TNT_DESCRIPTION_H

#include <stdlib.h>
#include <string.h>

#include "types.h"

enum { TNT_INLINE_WORDS = 8 };

// A zeroed description is empty. It must not be moved once written to.
typedef struct {
  uint64_t *words;
  size_t count, capacity;
  bool out_of_memory;
  uint64_t inline_words[TNT_INLINE_WORDS];
} tnt_description;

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

static inline bool tnt_make_room(tnt_description *d, size_t words) {
  if (!d->words) {
    d->words = d->inline_words;
    d->capacity = TNT_INLINE_WORDS;
  }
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
  if (tnt_make_room(d, 1)) d->words[d->count++] = word;
}

// Pads with zeros to a whole word.
static inline void tnt_write_bytes(tnt_description *d, const char *bytes, size_t length) {
  size_t words = tnt_divide_up(length, sizeof(uint64_t));
  if (!words || !tnt_make_room(d, words)) return;
  d->words[d->count + words - 1] = 0;
  memcpy(d->words + d->count, bytes, length);
  d->count += words;
}

#endif

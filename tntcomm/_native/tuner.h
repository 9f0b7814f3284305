// Chooses by the clock between two ways to move the same bytes.
//
// Between cores that share a cache, two copies through a ring take half the time of the kernel's
// single copy. Between cores that do not, they take twice as long; and the scheduler moves ranks.
#ifndef TNT_TUNER_H
#define TNT_TUNER_H

#include "types.h"

enum { TNT_TRIAL_PERIOD = 64, TNT_TUNED_SIZES = 12 };

// Each doubling from the smallest size has a tuner of its own.
static inline size_t tnt_size_class(size_t bytes, size_t smallest) {
  return tnt_min((size_t)(63 - __builtin_clzl(bytes / smallest | 1)), TNT_TUNED_SIZES - 1);
}

// For transfers of one kind and about one size. Zeroed, it is ready for use.
typedef struct {
  float nanoseconds[2]; // for a byte, by choice
  unsigned transfers;
  bool choice, last_choice; // of the next transfer, and of the last that was timed
} tnt_tuner;

// The choice for the transfer after the one that begins now. A trial is two transfers, as the first
// finds the caches as the other way left them.
static inline bool tnt_next_choice(tnt_tuner *tuner) {
  unsigned next = ++tuner->transfers;
  if (next < 4) return next >= 2;
  bool better = tuner->nanoseconds[1] < tuner->nanoseconds[0];
  return better != (next % TNT_TRIAL_PERIOD >= TNT_TRIAL_PERIOD - 2);
}

static inline void tnt_note_time(tnt_tuner *tuner, bool choice, int64_t nanoseconds, size_t bytes) {
  float sample = (float)nanoseconds / (float)bytes, *known = &tuner->nanoseconds[choice];
  // A slow sample may be an interruption, and a quick one cannot.
  bool is_doubtful = choice == tuner->last_choice && *known > 0 && sample > *known * 1.1f;
  *known = is_doubtful ? *known * 1.1f : sample;
  tuner->last_choice = choice;
}

#endif

// Chooses by the clock among the ways to move the same bytes between two cores.
//
// Between cores that share a cache, two copies through it take half the time of any other way.
// Between cores that do not, they take twice as long; and the scheduler moves ranks.
#ifndef TNT_TUNER_H
#define TNT_TUNER_H

#include "layout.h"

// A *way* is a set of tnt_bypass flags, or this.
enum { TNT_BY_CMA = 4, TNT_WAYS };

enum {
  TNT_SMALLEST_TUNED_BYTES = 4 << 10, // below this, reading the clock costs more than it can gain
  TNT_TUNED_SIZES = 16,
  // A shorter result may stay in a core's own caches, where its reader will want it.
  TNT_SMALLEST_BYPASSED_OUTPUT_BYTES = 2 << 20,
};

// For transfers of one kind and about one size. Zeroed, it is ready for use.
typedef struct {
  float nanoseconds[TNT_WAYS]; // for a byte; 0 if not yet known
  float last_sample;
  float trial_cost; // how much longer the trial in hand has taken, counted in transfers
  unsigned trials, until_trial, trial_length;
  bool is_on_trial;
  uint8_t next_way; // that this rank would choose
  uint8_t last_way; // of the last transfer that was timed
  uint8_t way;      // that the ranks have agreed on
} tnt_tuner;

// Each doubling has a tuner of its own.
static inline size_t tnt_size_class(size_t bytes) {
  size_t doublings = (size_t)(63 - __builtin_clzl(bytes / TNT_SMALLEST_TUNED_BYTES | 1));
  return tnt_min(doublings, TNT_TUNED_SIZES - 1);
}

// Tests set this to a bit for one way, on all ranks. Each transfer that can take that way then
// does.
extern unsigned tnt_forced_ways;

static inline unsigned tnt_unless_forced(unsigned ways) {
  return ways & tnt_forced_ways ? ways & tnt_forced_ways : ways;
}

// Returns a bit for each way that is worth trying.
unsigned tnt_ways_for(size_t bytes, bool may_use_cma);

// Mostly the quickest of `ways`, and now and then another on trial.
static inline unsigned tnt_next_way(const tnt_tuner *tuner, unsigned ways) {
  return ways >> tuner->next_way & 1 ? tuner->next_way : (unsigned)__builtin_ctz(ways);
}

// For a writer that has timed only itself: its reader takes longer over data that is in no cache.
static inline int64_t tnt_with_reader(unsigned way, int64_t nanoseconds) {
  return way & TNT_BYPASS_WIRE ? nanoseconds * 7 / 4 : nanoseconds;
}

void tnt_note_time(tnt_tuner *tuner, unsigned ways, unsigned way, int64_t nanoseconds,
                   size_t bytes);

#endif

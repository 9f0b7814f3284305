#include "tuner.h"

enum {
  TRIALS_APART = 32,
  // A shorter result may stay in a core's own caches, where its reader will want it.
  SMALLEST_BYPASSED_OUTPUT_BYTES = 2 << 20,
  // A shorter trial takes two transfers, as the first finds the caches as another way left them.
  SINGLE_TRIAL_BYTES = 4 << 20,
};

unsigned tnt_ways_for(size_t bytes, bool may_use_cma) {
  unsigned staged = 1 << TNT_CACHED | 1 << TNT_BYPASS_WIRE;
  if (bytes >= SMALLEST_BYPASSED_OUTPUT_BYTES)
    staged = 1 << TNT_CACHED | 1 << TNT_BYPASS_OUTPUT | 1 << (TNT_BYPASS_WIRE | TNT_BYPASS_OUTPUT);
  return staged | (unsigned)may_use_cma << TNT_BY_CMA;
}

static unsigned nth_way(unsigned ways, unsigned n) {
  for (n %= (unsigned)__builtin_popcount(ways); n; n--) ways &= ways - 1;
  return (unsigned)__builtin_ctz(ways);
}

unsigned tnt_next_way(const tnt_tuner *tuner, unsigned ways, size_t bytes) {
  unsigned turn = bytes < SINGLE_TRIAL_BYTES ? tuner->transfers / 2 : tuner->transfers;
  // The first way is tried twice, as the very first transfer finds everything cold.
  if (turn <= TNT_WAYS && turn <= (unsigned)__builtin_popcount(ways)) return nth_way(ways, turn);
  if (turn % TRIALS_APART == 0) return nth_way(ways, turn / TRIALS_APART);
  const float *times = tuner->nanoseconds;
  unsigned best = (unsigned)__builtin_ctz(ways);
  for (unsigned way = best + 1; way < TNT_WAYS; way++)
    if (ways >> way & 1 && times[way] > 0 && times[way] < times[best]) best = way;
  return best;
}

void tnt_note_time(tnt_tuner *tuner, unsigned way, int64_t nanoseconds, size_t bytes) {
  float sample = (float)nanoseconds / (float)bytes, *known = &tuner->nanoseconds[way];
  // A slow sample may be an interruption, and a quick one cannot.
  bool is_doubtful = way == tuner->last_way && *known > 0 && sample > *known * 1.15f;
  *known = is_doubtful ? *known * 1.15f : sample;
  tuner->last_way = (uint8_t)way;
  tuner->transfers++;
}

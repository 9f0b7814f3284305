#include "tuner.h"

enum {
  // Trials are spaced so that they take about one part in this many.
  TRIAL_SHARE = 40,
  FEWEST_APART = 16,
  MOST_APART = 1024,
  // Trials cost more than a short run of transfers could gain from them.
  UNTRIED_TRANSFERS = 12,
  LONGEST_TRIAL = 8,
};

unsigned tnt_forced_ways;

unsigned tnt_ways_for(size_t bytes, bool may_use_cma) {
  unsigned buffered = 1 << TNT_CACHED | 1 << TNT_BYPASS_WIRE;
  if (bytes >= TNT_SMALLEST_BYPASSED_OUTPUT_BYTES)
    buffered =
        1 << TNT_CACHED | 1 << TNT_BYPASS_OUTPUT | 1 << (TNT_BYPASS_WIRE | TNT_BYPASS_OUTPUT);
  return tnt_unless_forced(buffered | (unsigned)may_use_cma << TNT_BY_CMA);
}

// A rank may be moved at any time. A way that leaves the caches out then stays as slow as it was,
// while the first may become three times as quick. So it must win by a margin.
static float weighed_time(const tnt_tuner *tuner, unsigned way) {
  bool leaves_caches = way == TNT_BYPASS_WIRE || way == TNT_BY_CMA;
  return tuner->nanoseconds[way] * (leaves_caches ? 1.25f : 1);
}

static uint8_t quickest(const tnt_tuner *tuner, unsigned ways) {
  uint8_t best = (uint8_t)__builtin_ctz(ways);
  for (uint8_t way = best + 1; way < TNT_WAYS; way++)
    if (ways >> way & 1 && tuner->nanoseconds[way] > 0 &&
        weighed_time(tuner, way) < weighed_time(tuner, best))
      best = way;
  return best;
}

static uint8_t nth_way(unsigned ways, unsigned n) {
  for (n %= (unsigned)__builtin_popcount(ways); n; n--) ways &= ways - 1;
  return (uint8_t)__builtin_ctz(ways);
}

// After the first transfers, each way is tried, from the last.
// Later every other trial is of the first way, whose speed changes most when a rank is moved.
static void begin_trial(tnt_tuner *tuner, unsigned ways) {
  unsigned trial = ++tuner->trials, others = ways & ~(1u << quickest(tuner, ways));
  unsigned count = (unsigned)__builtin_popcount(ways);
  if (trial <= count || !others)
    tuner->next_way = nth_way(ways, count - trial % count);
  else
    tuner->next_way = nth_way(others, trial % 2 ? trial / 2 : 0);
  tuner->is_on_trial = true;
  tuner->trial_length = 0;
  tuner->trial_cost = 0;
}

// A way finds the caches as another has left them, so its trial lasts while it keeps gaining.
static bool is_trial_over(tnt_tuner *tuner, float sample, size_t bytes) {
  if (++tuner->trial_length == 1) return bytes > tnt_cached_result_bytes;
  return tuner->trial_length == LONGEST_TRIAL || sample > tuner->last_sample * 0.9f;
}

void tnt_note_time(tnt_tuner *tuner, unsigned ways, unsigned way, int64_t nanoseconds,
                   size_t bytes) {
  float sample = (float)(nanoseconds + 1) / (float)bytes, *known = &tuner->nanoseconds[way];
  // A slow sample may be an interruption or a cold cache, and a quick one cannot.
  float most = way == tuner->last_way ? *known * 1.15f : *known;
  *known = *known > 0 && sample > most ? most : sample;
  uint8_t best = quickest(tuner, ways);
  if (!tuner->last_sample && bytes < tnt_cached_result_bytes)
    tuner->until_trial = UNTRIED_TRANSFERS;
  if (tuner->is_on_trial && way == tnt_next_way(tuner, ways)) {
    if (sample > tuner->nanoseconds[best])
      tuner->trial_cost += sample / tuner->nanoseconds[best] - 1;
    tuner->is_on_trial = !is_trial_over(tuner, sample, bytes);
    // The quickest way then has to win the caches back, which costs about as much again.
    float apart = 2 * TRIAL_SHARE * tuner->trial_cost;
    tuner->until_trial = apart < MOST_APART ? (unsigned)apart + FEWEST_APART : MOST_APART;
    if (tuner->trials < (unsigned)__builtin_popcount(ways)) tuner->until_trial = 0;
  }
  tuner->last_way = (uint8_t)way;
  tuner->last_sample = sample;
  if (tuner->is_on_trial) return;
  tuner->next_way = best;
  if (!tuner->until_trial--) begin_trial(tuner, ways);
}

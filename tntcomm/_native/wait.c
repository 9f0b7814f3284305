#define _GNU_SOURCE
#include "wait.h"

#include <limits.h>
#include <linux/futex.h>
#include <sched.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

enum {
  SECOND = 1000000000,
  // Reading the clock would delay the shortest waits, so these polls go without.
  UNTIMED_POLLS = 64,
  // Waking a sleeper takes tens of microseconds; a rank with a core to itself outwaits that.
  SPIN_NS = 300000,
  BACKGROUND_SPIN_NS = 10000,
  // Measured with `tntcomm bench -n 4` on 2 cores.
  YIELDS = 20,
  // Measured with `benchmarks/cluster_speed.py`.
  POLL_NS = 2000000,
  // A yield this slow gave a whole time slice to another process. A sleeper is woken at once.
  SLOW_YIELD_NS = 1000000,
  // A yield this slow let another process run: ranks in other containers may share these cores.
  TAKEN_YIELD_NS = 6000,
  // One slow yield may have gone to a rank that computes, so only a run of them stops the yielding.
  FORGIVING_YIELDS = 10,
  // A ban is counted in sleeps, so that the few long waits of a start-up cost only a few more.
  SHORTEST_BAN = 4,
  LONGEST_BAN = 16384,
  LONGEST_BAN_NS = 200000000,
  SHORTEST_SLEEP_NS = 20000,
  LONG_SLEEP_NS = 1000000,
  LONGEST_SLEEP_NS = 4000000, // each waking costs a virtual machine tens of microseconds
};

#define PEEK(word) atomic_load_explicit(word, memory_order_relaxed)
#define POKE(word, value) atomic_store_explicit(word, value, memory_order_relaxed)

static _Atomic int64_t no_yield_until;
static _Atomic int last_ban, ban_left, quick_yields, yields_until_alone;
static _Thread_local bool is_in_background;

void tnt_enter_background(void) { is_in_background = true; }
bool tnt_is_in_background(void) { return is_in_background; }

static struct timespec duration(int64_t nanoseconds) {
  return (struct timespec){nanoseconds / SECOND, nanoseconds % SECOND};
}

int64_t tnt_now(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return (int64_t)now.tv_sec * SECOND + now.tv_nsec;
}

uint32_t tnt_listen(tnt_doorbell *doorbell) {
  atomic_fetch_add(&doorbell->listeners, 1);
  atomic_thread_fence(memory_order_seq_cst);
  return atomic_load(&doorbell->rings);
}

void tnt_sleep(tnt_doorbell *doorbell, uint32_t heard, int64_t nanoseconds) {
  struct timespec timeout = duration(nanoseconds);
  if (nanoseconds) syscall(SYS_futex, &doorbell->rings, FUTEX_WAIT, heard, &timeout, NULL, 0);
  atomic_fetch_sub(&doorbell->listeners, 1);
}

void tnt_wake_listeners(tnt_doorbell *doorbell) {
  atomic_fetch_add(&doorbell->rings, 1);
  syscall(SYS_futex, &doorbell->rings, FUTEX_WAKE, INT_MAX, NULL, NULL, 0);
}

void tnt_nap(int64_t nanoseconds) {
  struct timespec timeout = duration(nanoseconds);
  if (nanoseconds) nanosleep(&timeout, NULL);
}

static int64_t spin(void) {
  tnt_pause();
  return 0;
}

// Threads may lose one another's updates here, which does no harm.
static void judge_yield(int64_t began, int64_t ended) {
  int left = PEEK(&yields_until_alone), quick = PEEK(&quick_yields);
  POKE(&yields_until_alone, ended - began > TAKEN_YIELD_NS ? YIELDS / 2 : left - (left > 0));
  bool is_slow = ended - began > SLOW_YIELD_NS;
  POKE(&quick_yields, is_slow ? 0 : quick + (quick < FORGIVING_YIELDS));
  if (!is_slow) return;
  int ban = quick < FORGIVING_YIELDS ? PEEK(&last_ban) * 4 : PEEK(&last_ban) / 4;
  ban = (int)tnt_min(tnt_max((size_t)ban, SHORTEST_BAN), LONGEST_BAN);
  POKE(&last_ban, ban);
  POKE(&ban_left, ban);
  POKE(&no_yield_until, ended + LONGEST_BAN_NS);
}

static bool try_yield(int64_t now) {
  int left = PEEK(&ban_left);
  if (left && now < PEEK(&no_yield_until)) {
    POKE(&ban_left, left - 1);
    return false;
  }
  sched_yield();
  judge_yield(now, tnt_now());
  return true;
}

int64_t tnt_back_off(tnt_backoff *backoff, tnt_wait_policy policy, bool has_doorbell) {
  unsigned polls = backoff->polls++;
  bool is_alone = !PEEK(&yields_until_alone);
  if (policy == TNT_OWN_CORE && is_alone && polls < UNTIMED_POLLS) return spin();
  int64_t now = tnt_now();
  if (!backoff->since) backoff->since = now;
  int64_t waited = now - backoff->since;
  bool yields = has_doorbell ? polls < YIELDS : waited < POLL_NS;
  if (policy == TNT_OVERSUBSCRIBED && yields && try_yield(now)) return 0;
  if (policy == TNT_BACKGROUND && waited < BACKGROUND_SPIN_NS) return spin();
  if (policy == TNT_OWN_CORE && waited < (has_doorbell ? SPIN_NS : POLL_NS)) {
    // The scheduler may have put the awaited rank on this very core.
    if ((is_alone && polls % UNTIMED_POLLS) || try_yield(now)) return spin();
  }
  // Nothing rings for a transport's message, so sleep in proportion to the wait so far.
  size_t sleep = tnt_min(tnt_max((size_t)waited / 8, SHORTEST_SLEEP_NS), LONG_SLEEP_NS);
  return (int64_t)tnt_min(tnt_max((size_t)waited / 128, sleep), LONGEST_SLEEP_NS);
}

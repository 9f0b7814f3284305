// How threads and processes wait for one another.
#ifndef TNT_WAIT_H
#define TNT_WAIT_H

#include <stdatomic.h>

#include "types.h"

int64_t tnt_now(void); // monotonic nanoseconds

// A doorbell wakes sleepers in any process that maps it. To miss no ring: listen, test the
// condition, then sleep, for no time if it holds. A zeroed doorbell is ready for use.
typedef struct {
  _Atomic uint32_t rings, listeners;
} tnt_doorbell;

uint32_t tnt_listen(tnt_doorbell *doorbell);
void tnt_sleep(tnt_doorbell *doorbell, uint32_t heard, int64_t nanoseconds);
void tnt_wake_listeners(tnt_doorbell *doorbell);

static inline bool tnt_has_listeners(tnt_doorbell *doorbell) {
  atomic_thread_fence(memory_order_seq_cst);
  return atomic_load_explicit(&doorbell->listeners, memory_order_relaxed) != 0;
}

static inline void tnt_ring(tnt_doorbell *doorbell) {
  if (tnt_has_listeners(doorbell)) tnt_wake_listeners(doorbell);
}

typedef enum {
  TNT_OWN_CORE,       // spin, then sleep
  TNT_OVERSUBSCRIBED, // more ranks than cores: yield, then sleep
  TNT_BACKGROUND,     // the core belongs to the user's computation: sleep almost at once
} tnt_wait_policy;

// One stretch of waiting. Zero it when something has moved.
typedef struct {
  unsigned polls;
  int64_t since;
} tnt_backoff;

enum { TNT_MANY_POLLS = 1000 }; // beyond which only the time counts

// Call after a poll that found nothing. Returns 0 to poll again, else the nanoseconds to sleep.
// Where no doorbell will ring, it polls for longer.
int64_t tnt_back_off(tnt_backoff *backoff, tnt_wait_policy policy, bool has_doorbell);
void tnt_nap(int64_t nanoseconds);

// The progress thread calls the first as it starts.
void tnt_enter_background(void);
bool tnt_is_in_background(void);

static inline void tnt_pause(void) {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  __asm__ volatile("isb"); // on most cores, `yield` takes no time at all
#endif
}

// Atomics for Cython, which has no way to declare them.
static inline int tnt_load(const int *word) { return __atomic_load_n(word, __ATOMIC_ACQUIRE); }
static inline void tnt_store(int *word, int value) {
  __atomic_store_n(word, value, __ATOMIC_RELEASE);
}
static inline int64_t tnt_load_long(const int64_t *word) {
  return __atomic_load_n(word, __ATOMIC_ACQUIRE);
}
static inline void tnt_store_long(int64_t *word, int64_t value) {
  __atomic_store_n(word, value, __ATOMIC_RELEASE);
}
static inline int tnt_add(int *word, int value) {
  return __atomic_add_fetch(word, value, __ATOMIC_SEQ_CST);
}
static inline bool tnt_try_lock(int *lock) {
  return !__atomic_exchange_n(lock, 1, __ATOMIC_SEQ_CST);
}
static inline void tnt_unlock(int *lock) { tnt_store(lock, 0); }

// For locks that are held for a few instructions.
static inline void tnt_lock(int *lock) {
  for (tnt_backoff backoff = {0}; !tnt_try_lock(lock);)
    tnt_nap(tnt_back_off(&backoff, TNT_BACKGROUND, false));
}

#endif

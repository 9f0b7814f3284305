// Two processes pass one cache line back and forth. No agreement can cost less than half a trip.
#include <stdatomic.h>

void bounce(_Atomic long *line, int rank, int trips) {
  for (int trip = 0; trip < trips; trip++) {
    long count;
    while ((count = atomic_load_explicit(line, memory_order_acquire)) % 2 != rank) continue;
    atomic_store_explicit(line, count + 1, memory_order_release);
  }
}

// Overwrites the results of a call that has failed after it returned, before later work reads them.
#include "elements.cuh"

// One block, as it usually has nothing to do. Bytes of all ones are NaN in every float format.
extern "C" __global__ void __launch_bounds__(TNT_BLOCK_THREADS)
    tnt_spoil_results(TNT_IN_PLACE tnt_results results) {
  using namespace tnt;
  using Access = Run<u64, 2>;
  if (!*results.has_failed) return;
  for (u32 index = 0; index < results.count; index++) {
    char *start = results.starts[index];
    const u64 bytes = results.bytes[index];
    const u64 runs = is_aligned_for<Access>(start) ? bytes / ACCESS_BYTES : 0;
    for (u64 run = threadIdx.x; run < runs; run += TNT_BLOCK_THREADS)
      reinterpret_cast<Access *>(start)[run] = Access{{~u64{0}, ~u64{0}}};
    for (u64 i = runs * ACCESS_BYTES + threadIdx.x; i < bytes; i += TNT_BLOCK_THREADS)
      start[i] = static_cast<char>(0xff);
  }
}

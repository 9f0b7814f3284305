// Packs or unpacks a whole value in one launch. Each leaf is a *move* in a table, and a pack
// differs from an unpack only in which end of its moves is the wire buffer.
#include "elements.cuh"

namespace tnt {

// Applies `change` to this block's tile: N elements at a time, then one at a time.
template <class From, class To, int N, int TILE, class Change>
__device__ inline void move_tile(const tnt_move &move, u64 tile, Change change) {
  using Loaded = Run<From, N>;
  using Stored = Run<To, N>;
  // All of a thread's loads come before its stores, so that they are in flight together.
  constexpr u32 BATCH = sizeof(Loaded) <= ACCESS_BYTES ? TILE / N / TNT_BLOCK_THREADS : 1;
  constexpr u32 DEPTH = BATCH < 4 ? BATCH : 4;
  const From *from = reinterpret_cast<const From *>(move.source) + tile * TILE;
  To *to = reinterpret_cast<To *>(move.target) + tile * TILE;
  const u64 left = move.count - tile * TILE;
  const u32 count = left < TILE ? static_cast<u32>(left) : TILE;
  const bool aligned = is_aligned_for<Loaded>(move.source) && is_aligned_for<Stored>(move.target);
  const u32 runs = aligned ? count / N : 0;

  for (u32 first = threadIdx.x; first < runs; first += DEPTH * TNT_BLOCK_THREADS) {
    Loaded loaded[DEPTH] = {};
    for (u32 d = 0; d < DEPTH; d++) {
      const u32 run = first + d * TNT_BLOCK_THREADS;
      if (run < runs) loaded[d] = reinterpret_cast<const Loaded *>(from)[run];
    }
    for (u32 d = 0; d < DEPTH; d++) {
      const u32 run = first + d * TNT_BLOCK_THREADS;
      Stored stored;
      for (int i = 0; i < N; i++) stored.at[i] = change(loaded[d].at[i]);
      if (run < runs) reinterpret_cast<Stored *>(to)[run] = stored;
    }
  }
  for (u32 i = runs * N + threadIdx.x; i < count; i += TNT_BLOCK_THREADS) to[i] = change(from[i]);
}

// Copies whole words as runs, and the bytes after the last word one by one.
template <class Word> __device__ inline void copy_words(tnt_move move, u64 tile) {
  const u64 odd = move.count - move.count % sizeof(Word) + threadIdx.x;
  if (odd < move.count && odd / TNT_TILE_BYTES == tile) move.target[odd] = move.source[odd];
  move.count /= sizeof(Word);
  move_tile<Word, Word, ACCESS_BYTES / sizeof(Word), TNT_TILE_BYTES / sizeof(Word)>(
      move, tile, [](Word word) { return word; });
}

__device__ inline void copy(const tnt_move &move, u64 tile) {
  if (is_aligned_for<u32>(move.source) && is_aligned_for<u32>(move.target))
    copy_words<u32>(move, tile);
  else
    copy_words<u8>(move, tile);
}

template <class From, class To> __device__ inline void convert(const tnt_move &move, u64 tile) {
  using Wide = decltype(widen(To{}));
  const Wide divisor = move.divisor;
  move_tile<From, To, 8, TNT_TILE_ELEMENTS>(move, tile, [divisor](From element) {
    const Wide wide = static_cast<Wide>(widen(element));
    To result;
    narrow(divisor == 1 ? wide : wide / divisor, result);
    return result;
  });
}

template <class From> __device__ inline void convert_float(const tnt_move &move, u64 tile) {
  switch (move.target_type) {
  case TNT_FLOAT16: return convert<From, Half>(move, tile);
  case TNT_BFLOAT16: return convert<From, Bfloat>(move, tile);
  case TNT_FLOAT32: return convert<From, float>(move, tile);
  case TNT_FLOAT64: return convert<From, double>(move, tile);
  }
}

} // namespace tnt

// One block for each tile. No move is empty, and complex numbers come as pairs of reals.
extern "C" __global__ void __launch_bounds__(TNT_BLOCK_THREADS, 4)
    tnt_move_leaves(const tnt_move *moves, unsigned count) {
  using namespace tnt;
  u32 low = 0, high = count;
  while (high - low > 1) {
    const u32 middle = low + (high - low) / 2;
    (moves[middle].first_tile <= blockIdx.x ? low : high) = middle;
  }
  const tnt_move move = moves[low];
  const u64 tile = blockIdx.x - move.first_tile;
  switch (move.source_type) {
  case TNT_OPAQUE: return copy(move, tile);
  case TNT_BOOL: return convert<Bool, double>(move, tile);
  case TNT_INT8: return convert<i8, double>(move, tile);
  case TNT_UINT8: return convert<u8, double>(move, tile);
  case TNT_INT16: return convert<i16, double>(move, tile);
  case TNT_UINT16: return convert<u16, double>(move, tile);
  case TNT_INT32: return convert<i32, double>(move, tile);
  case TNT_UINT32: return convert<u32, double>(move, tile);
  case TNT_INT64: return convert<i64, double>(move, tile);
  case TNT_UINT64: return convert<u64, double>(move, tile);
  case TNT_FLOAT16: return convert_float<Half>(move, tile);
  case TNT_BFLOAT16: return convert_float<Bfloat>(move, tile);
  case TNT_FLOAT32: return convert_float<float>(move, tile);
  case TNT_FLOAT64: return convert_float<double>(move, tile);
  }
}

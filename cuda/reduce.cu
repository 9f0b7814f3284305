// Combines any number of buffers, for every type and op. The rules are those of the host's
// kernels_template.h.
#include "elements.cuh"

namespace tnt {

__device__ inline const char *operand(const tnt_fold &fold, u32 index) {
  return fold.count > TNT_INLINE_OPERANDS ? fold.table[index] : fold.operands[index];
}

// `load` turns an element and its weight into what `combine` takes, and `store` turns that back.
template <class T, u32 N, class Load, class Combine, class Store>
__device__ inline void fold_run(const tnt_fold &fold, u64 at, Load load, Combine combine,
                                Store store) {
  using Access = Run<T, N>;
  Access raw = *reinterpret_cast<const Access *>(operand(fold, 0) + at);
  decltype(load(T{}, 1)) so_far[N];
  for (u32 i = 0; i < N; i++) so_far[i] = load(raw.at[i], fold.first_weight);
  for (u32 index = 1; index < fold.count; index++) {
    raw = *reinterpret_cast<const Access *>(operand(fold, index) + at);
    for (u32 i = 0; i < N; i++) so_far[i] = combine(so_far[i], load(raw.at[i], fold.other_weight));
  }
  for (u32 i = 0; i < N; i++) raw.at[i] = store(so_far[i]);
  *reinterpret_cast<Access *>(fold.output + at) = raw;
}

__device__ inline u64 tile_start() { return u64{blockIdx.x} * TNT_TILE_BYTES; }

__device__ inline u32 tile_bytes(const tnt_fold &fold) {
  const u64 left = fold.bytes - tile_start();
  return static_cast<u32>(left < TNT_TILE_BYTES ? left : u64{TNT_TILE_BYTES});
}

template <class T, class... Rules>
__device__ inline void fold_tile(const tnt_fold &fold, Rules... rules) {
  constexpr u32 N = ACCESS_BYTES / sizeof(T);
  const u32 count = tile_bytes(fold) / sizeof(T), runs = fold.is_aligned ? count / N : 0;
  for (u32 run = threadIdx.x; run < runs; run += TNT_BLOCK_THREADS)
    fold_run<T, N>(fold, tile_start() + run * ACCESS_BYTES, rules...);
  for (u32 i = runs * N + threadIdx.x; i < count; i += TNT_BLOCK_THREADS)
    fold_run<T, 1>(fold, tile_start() + i * sizeof(T), rules...);
}

__device__ inline bool is_logical(int op) { return op == TNT_AND || op == TNT_OR; }
__device__ inline bool logical(int op, bool a, bool b) { return op == TNT_AND ? a && b : a || b; }

template <class T>
__device__ inline void reduce_integers(const tnt_fold &fold, int op, bool is_truth) {
  fold_tile<T>(
      fold, [is_truth](T x, float) { return is_truth ? static_cast<T>(x != 0) : x; },
      [op](T a, T b) {
        // Unsigned arithmetic wraps, and gives signed integers their bits too.
        if (op == TNT_SUM) return static_cast<T>(static_cast<u64>(a) + static_cast<u64>(b));
        if (op == TNT_PROD) return static_cast<T>(static_cast<u64>(a) * static_cast<u64>(b));
        if (op == TNT_MIN || op == TNT_MAX) return (op == TNT_MIN ? b < a : b > a) ? b : a;
        if (op == TNT_AND || op == TNT_BITAND) return static_cast<T>(a & b);
        return static_cast<T>(op == TNT_BITXOR ? a ^ b : a | b);
      },
      [](T x) { return x; });
}

template <class T> __device__ inline void reduce_floats(const tnt_fold &fold) {
  using Wide = decltype(widen(T{}));
  const int op = fold.op;
  const Wide divisor = fold.divisor;
  fold_tile<T>(
      fold,
      [op](T x, float weight) -> Wide {
        if (is_logical(op)) return widen(x) != 0;
        return op == TNT_MEAN && sizeof(T) == 2 ? widen(x) * weight : widen(x);
      },
      [op](Wide a, Wide b) -> Wide {
        if (op == TNT_SUM || op == TNT_MEAN) return a + b;
        if (op == TNT_PROD) return a * b;
        if (is_logical(op)) return logical(op, a != 0, b != 0);
        return (op == TNT_MIN ? b < a : b > a) || b != b ? b : a;
      },
      [op, divisor](Wide x) {
        T result;
        narrow(op == TNT_MEAN ? x / divisor : x, result);
        return result;
      });
}

template <class Real> __device__ inline bool has_nan(Complex<Real> z) {
  return z.re != z.re || z.im != z.im;
}

template <class Real> __device__ inline bool is_below(Complex<Real> a, Complex<Real> b) {
  return a.re == b.re ? a.im < b.im : a.re < b.re;
}

template <class Real> __device__ inline void reduce_complex(const tnt_fold &fold) {
  using T = Complex<Real>;
  const int op = fold.op;
  fold_tile<T>(
      fold,
      [op](T z, float) {
        return is_logical(op) ? T{static_cast<Real>(z.re != 0 || z.im != 0), 0} : z;
      },
      [op](T a, T b) {
        if (op == TNT_PROD)
          return T{canonical(a.re * b.re - a.im * b.im), canonical(a.re * b.im + a.im * b.re)};
        if (is_logical(op)) return T{static_cast<Real>(logical(op, a.re != 0, b.re != 0)), 0};
        const bool b_wins = op == TNT_MIN ? is_below(b, a) : is_below(a, b);
        return !has_nan(a) && (has_nan(b) || b_wins) ? b : a;
      },
      [](T z) { return z; });
}

__device__ inline void fill_identity(const tnt_fold &fold) {
  for (u32 i = threadIdx.x; i < tile_bytes(fold); i += TNT_BLOCK_THREADS)
    fold.output[tile_start() + i] = fold.identity[i % sizeof fold.identity];
}

} // namespace tnt

// One block for each tile. Complex numbers that are added come as pairs of reals.
extern "C" __global__ void __launch_bounds__(TNT_BLOCK_THREADS, 4)
    tnt_fold_operands(TNT_IN_PLACE tnt_fold fold) {
  using namespace tnt;
  if (!fold.count) return fill_identity(fold);
  int op = fold.op;
  const bool is_truth = fold.type == TNT_BOOL || is_logical(op);
  if (fold.type == TNT_BOOL && (op == TNT_MIN || op == TNT_MAX))
    op = op == TNT_MIN ? TNT_AND : TNT_OR;
  switch (fold.type) {
  case TNT_INT8: return reduce_integers<i8>(fold, op, is_truth);
  case TNT_BOOL:
  case TNT_UINT8: return reduce_integers<u8>(fold, op, is_truth);
  case TNT_INT16: return reduce_integers<i16>(fold, op, is_truth);
  case TNT_UINT16: return reduce_integers<u16>(fold, op, is_truth);
  case TNT_INT32: return reduce_integers<i32>(fold, op, is_truth);
  case TNT_UINT32: return reduce_integers<u32>(fold, op, is_truth);
  case TNT_INT64: return reduce_integers<i64>(fold, op, is_truth);
  case TNT_UINT64: return reduce_integers<u64>(fold, op, is_truth);
  case TNT_FLOAT16: return reduce_floats<Half>(fold);
  case TNT_BFLOAT16: return reduce_floats<Bfloat>(fold);
  case TNT_FLOAT32: return reduce_floats<float>(fold);
  case TNT_FLOAT64: return reduce_floats<double>(fold);
  case TNT_COMPLEX64: return reduce_complex<float>(fold);
  case TNT_COMPLEX128: return reduce_complex<double>(fold);
  }
}

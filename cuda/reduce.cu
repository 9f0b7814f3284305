// Combines two buffers, for every type and op. The rules are those of the host's
// kernels_template.h.
#include "elements.cuh"

namespace tnt {

template <class T, class Combine>
__device__ inline void combine_tile(const tnt_pair &pair, Combine combine) {
  constexpr u32 N = ACCESS_BYTES / sizeof(T);
  using Access = Run<T, N>;
  const u64 start = u64{blockIdx.x} * TNT_TILE_BYTES, left = pair.bytes - start;
  const u32 count =
      static_cast<u32>(left < TNT_TILE_BYTES ? left : u64{TNT_TILE_BYTES}) / sizeof(T);
  const T *first = reinterpret_cast<const T *>(pair.first + start);
  const T *second = reinterpret_cast<const T *>(pair.second + start);
  T *output = reinterpret_cast<T *>(pair.output + start);
  const bool aligned = is_aligned_for<Access>(pair.first) && is_aligned_for<Access>(pair.second) &&
                       is_aligned_for<Access>(pair.output);
  const u32 runs = aligned ? count / N : 0;

  for (u32 run = threadIdx.x; run < runs; run += TNT_BLOCK_THREADS) {
    Access a = reinterpret_cast<const Access *>(first)[run];
    const Access b = reinterpret_cast<const Access *>(second)[run];
    for (u32 i = 0; i < N; i++) a.at[i] = combine(a.at[i], b.at[i]);
    reinterpret_cast<Access *>(output)[run] = a;
  }
  for (u32 i = runs * N + threadIdx.x; i < count; i += TNT_BLOCK_THREADS)
    output[i] = combine(first[i], second[i]);
}

__device__ inline bool logical(int op, bool a, bool b) { return op == TNT_AND ? a && b : a || b; }

template <class T> __device__ inline void reduce_integers(const tnt_pair &pair) {
  const int op = pair.op;
  combine_tile<T>(pair, [op](T a, T b) {
    // Unsigned arithmetic wraps, and gives signed integers their bits too.
    if (op == TNT_SUM) return static_cast<T>(static_cast<u64>(a) + static_cast<u64>(b));
    if (op == TNT_PROD) return static_cast<T>(static_cast<u64>(a) * static_cast<u64>(b));
    if (op == TNT_MIN || op == TNT_MAX) return (op == TNT_MIN ? b < a : b > a) ? b : a;
    if (op == TNT_AND || op == TNT_OR) return static_cast<T>(logical(op, a != 0, b != 0));
    return static_cast<T>(op == TNT_BITAND ? a & b : op == TNT_BITOR ? a | b : a ^ b);
  });
}

template <class T> __device__ inline void reduce_floats(const tnt_pair &pair) {
  combine_tile<T>(pair, [pair](T first, T second) {
    auto a = widen(first), b = widen(second);
    switch (pair.op) {
    case TNT_SUM: a = a + b; break;
    case TNT_MEAN:
      a = (sizeof(T) == 2 ? a * pair.first_weight + b * pair.second_weight : a + b) / pair.divisor;
      break;
    case TNT_PROD: a = a * b; break;
    case TNT_MIN: a = b < a || b != b ? b : a; break;
    case TNT_MAX: a = b > a || b != b ? b : a; break;
    default: a = logical(pair.op, a != 0, b != 0);
    }
    narrow(a, first);
    return first;
  });
}

template <class Real> __device__ inline bool has_nan(Complex<Real> z) {
  return z.re != z.re || z.im != z.im;
}

template <class Real> __device__ inline bool is_below(Complex<Real> a, Complex<Real> b) {
  return a.re == b.re ? a.im < b.im : a.re < b.re;
}

template <class Real> __device__ inline void reduce_complex(const tnt_pair &pair) {
  using T = Complex<Real>;
  const int op = pair.op;
  if (op == TNT_SUM || op == TNT_MEAN) return reduce_floats<Real>(pair);
  combine_tile<T>(pair, [op](T a, T b) {
    if (op == TNT_PROD)
      return T{canonical(a.re * b.re - a.im * b.im), canonical(a.re * b.im + a.im * b.re)};
    if (op == TNT_AND || op == TNT_OR)
      return T{static_cast<Real>(logical(op, a.re != 0 || a.im != 0, b.re != 0 || b.im != 0)), 0};
    const bool b_wins = op == TNT_MIN ? is_below(b, a) : is_below(a, b);
    return !has_nan(a) && (has_nan(b) || b_wins) ? b : a;
  });
}

} // namespace tnt

// One block for each tile.
extern "C" __global__ void __launch_bounds__(TNT_BLOCK_THREADS) tnt_reduce_pair(tnt_pair pair) {
  using namespace tnt;
  if (pair.type == TNT_BOOL) {
    if (pair.op == TNT_BITXOR)
      return combine_tile<u8>(pair, [](u8 a, u8 b) { return static_cast<u8>(!a != !b); });
    pair.op = pair.op == TNT_MIN || pair.op == TNT_AND || pair.op == TNT_BITAND ? TNT_AND : TNT_OR;
    pair.type = TNT_UINT8;
  }
  switch (pair.type) {
  case TNT_INT8: return reduce_integers<i8>(pair);
  case TNT_UINT8: return reduce_integers<u8>(pair);
  case TNT_INT16: return reduce_integers<i16>(pair);
  case TNT_UINT16: return reduce_integers<u16>(pair);
  case TNT_INT32: return reduce_integers<i32>(pair);
  case TNT_UINT32: return reduce_integers<u32>(pair);
  case TNT_INT64: return reduce_integers<i64>(pair);
  case TNT_UINT64: return reduce_integers<u64>(pair);
  case TNT_FLOAT16: return reduce_floats<Half>(pair);
  case TNT_BFLOAT16: return reduce_floats<Bfloat>(pair);
  case TNT_FLOAT32: return reduce_floats<float>(pair);
  case TNT_FLOAT64: return reduce_floats<double>(pair);
  case TNT_COMPLEX64: return reduce_complex<float>(pair);
  case TNT_COMPLEX128: return reduce_complex<double>(pair);
  }
}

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

__device__ inline bool logical(int op, bool a, bool b) { return op == AND ? a && b : a || b; }

template <class T> __device__ inline void reduce_integers(const tnt_pair &pair) {
  const int op = pair.op;
  combine_tile<T>(pair, [op](T a, T b) {
    // Unsigned arithmetic wraps, and gives signed integers their bits too.
    if (op == SUM) return static_cast<T>(static_cast<u64>(a) + static_cast<u64>(b));
    if (op == PROD) return static_cast<T>(static_cast<u64>(a) * static_cast<u64>(b));
    if (op == MIN || op == MAX) return (op == MIN ? b < a : b > a) ? b : a;
    return static_cast<T>(logical(op, a != 0, b != 0));
  });
}

template <class T> __device__ inline void reduce_floats(const tnt_pair &pair) {
  combine_tile<T>(pair, [pair](T first, T second) {
    auto a = widen(first), b = widen(second);
    switch (pair.op) {
    case SUM: a = a + b; break;
    case MEAN:
      a = (sizeof(T) == 2 ? a * pair.first_weight + b * pair.second_weight : a + b) / pair.divisor;
      break;
    case PROD: a = a * b; break;
    case MIN: a = b < a || b != b ? b : a; break;
    case MAX: a = b > a || b != b ? b : a; break;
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
  if (op == SUM || op == MEAN) return reduce_floats<Real>(pair);
  combine_tile<T>(pair, [op](T a, T b) {
    if (op == PROD)
      return T{canonical(a.re * b.re - a.im * b.im), canonical(a.re * b.im + a.im * b.re)};
    if (op == AND || op == OR)
      return T{static_cast<Real>(logical(op, a.re != 0 || a.im != 0, b.re != 0 || b.im != 0)), 0};
    const bool b_wins = op == MIN ? is_below(b, a) : is_below(a, b);
    return !has_nan(a) && (has_nan(b) || b_wins) ? b : a;
  });
}

} // namespace tnt

// One block for each tile.
extern "C" __global__ void __launch_bounds__(TNT_BLOCK_THREADS) tnt_reduce_pair(tnt_pair pair) {
  using namespace tnt;
  if (pair.type == BOOL) {
    pair.op = pair.op == MIN || pair.op == AND ? AND : OR;
    pair.type = UINT8;
  }
  switch (pair.type) {
  case INT8: return reduce_integers<i8>(pair);
  case UINT8: return reduce_integers<u8>(pair);
  case INT16: return reduce_integers<i16>(pair);
  case UINT16: return reduce_integers<u16>(pair);
  case INT32: return reduce_integers<i32>(pair);
  case UINT32: return reduce_integers<u32>(pair);
  case INT64: return reduce_integers<i64>(pair);
  case UINT64: return reduce_integers<u64>(pair);
  case FLOAT16: return reduce_floats<Half>(pair);
  case BFLOAT16: return reduce_floats<Bfloat>(pair);
  case FLOAT32: return reduce_floats<float>(pair);
  case FLOAT64: return reduce_floats<double>(pair);
  case COMPLEX64: return reduce_complex<float>(pair);
  case COMPLEX128: return reduce_complex<double>(pair);
  }
}

// Element types and their conversions, with the same bits as the host's kernels.
// Without __CUDA_ARCH__ all of cuda/ is ordinary C++, which is how the tests run it on a host.
#pragma once

#include "arguments.h"
#include "codes.h"

// It lets a kernel take an argument's address without a copy, and needs Volta or later.
#if __CUDA_ARCH__ >= 700
#define TNT_IN_PLACE const __grid_constant__
#else
#define TNT_IN_PLACE const
#endif

namespace tnt {

using i8 = signed char;
using u8 = unsigned char;
using i16 = short;
using u16 = unsigned short;
using i32 = int;
using u32 = unsigned;
using i64 = long long;
using u64 = unsigned long long;

struct Bool {
  u8 bits;
};
struct Half {
  u16 bits;
};
struct Bfloat {
  u16 bits;
};
template <class Real> struct Complex {
  Real re, im;
};

enum { ACCESS_BYTES = 16 };

// A run of elements that is loaded or stored in as few accesses as its size allows.
template <class T, int N>
struct alignas(N * sizeof(T) < ACCESS_BYTES ? N * sizeof(T) : u64{ACCESS_BYTES}) Run {
  T at[N];
};

template <class T> __device__ inline bool is_aligned_for(const char *address) {
  return reinterpret_cast<u64>(address) % alignof(T) == 0;
}

template <class To, class From> __device__ inline To same_bits(From value) {
  To result;
  memcpy(&result, &value, sizeof result);
  return result;
}

// Every NaN that arithmetic gives is this one.
__device__ inline float canonical(float x) { return x != x ? same_bits<float>(0x7fc00000u) : x; }
__device__ inline double canonical(double x) {
  return x != x ? same_bits<double>(0x7ff8000000000000ull) : x;
}

// `widen` gives the type in which arithmetic on an element is done, and `narrow` goes back.
template <class Integer> __device__ inline double widen(Integer x) {
  return static_cast<double>(x);
}
__device__ inline double widen(Bool x) { return x.bits != 0; }
__device__ inline float widen(float x) { return x; }
__device__ inline float widen(Bfloat x) { return same_bits<float>(u32{x.bits} << 16); }
__device__ inline float widen(Half x) {
#ifdef __CUDA_ARCH__
  float wide;
  asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(x.bits));
  return wide;
#else
  return same_bits<_Float16>(x.bits);
#endif
}

__device__ inline void narrow(double x, double &to) { to = canonical(x); }
__device__ inline void narrow(float x, float &to) { to = canonical(x); }
__device__ inline void narrow(float x, Bfloat &to) {
  u32 bits = same_bits<u32>(canonical(x));
  to.bits = static_cast<u16>((bits + 0x7fff + (bits >> 16 & 1)) >> 16);
}
__device__ inline void narrow(float x, Half &to) {
#ifdef __CUDA_ARCH__
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(to.bits) : "f"(x));
#else
  to.bits = same_bits<u16>(static_cast<_Float16>(x));
#endif
  if (x != x) to.bits = 0x7e00;
}

} // namespace tnt

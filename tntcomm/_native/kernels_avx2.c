#include "types.h"

#ifdef __x86_64__
#include <immintrin.h>
#include <math.h>
#include <string.h>

#ifdef __clang__
#pragma clang attribute push(__attribute__((target("avx2,f16c"))), apply_to = function)
#else
#pragma GCC target("avx2,f16c")
#endif

#define VECTOR_BYTES 32
#define KERNELS tnt_avx2_kernels
#define KERNELS_NAME "avx2"
#define STREAM(to, v) _mm256_stream_si256((__m256i *)(to), (__m256i)(v))
#define WIDEN_F16(v) _mm256_cvtph_ps((__m128i)(v))
#define NARROW_F16(v) _mm256_cvtps_ph((__m256)(v), _MM_FROUND_TO_NEAREST_INT)
#include "kernels_template.h"

#ifdef __clang__
#pragma clang attribute pop
#endif
#endif

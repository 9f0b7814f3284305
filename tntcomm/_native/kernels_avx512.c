#include "types.h"

#ifdef __x86_64__
#include <immintrin.h>
#include <math.h>
#include <string.h>

#ifdef __clang__
#pragma clang attribute push(__attribute__((target("avx512f,avx512bw,avx512dq"))),                 \
                             apply_to = function)
#else
#pragma GCC target("avx512f,avx512bw,avx512dq")
#endif

#define VECTOR_BYTES 64
#define KERNELS tnt_avx512_kernels
#define KERNELS_NAME "avx512"
#define STREAM(to, v) _mm512_stream_si512((__m512i *)(to), (__m512i)(v))
#define WIDEN_F16(v) _mm512_cvtph_ps((__m256i)(v))
#define NARROW_F16(v) _mm512_cvtps_ph((__m512)(v), _MM_FROUND_TO_NEAREST_INT)
#include "kernels_template.h"

#ifdef __clang__
#pragma clang attribute pop
#endif
#endif

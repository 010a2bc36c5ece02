/* x86-64 with AVX-512 and VNNI. */
#include "engine.h"
#if ON_X86_64 && BUILDS(avx512)
#include <immintrin.h>
TARGET_BEGIN("avx2,fma,avx512f,avx512bw,avx512dq,avx512vl,avx512vnni")

#define PATH avx512
#define LANES 16
#include "simd.h"

INLINE vfloat vfma(vfloat a, vfloat b, vfloat c) { return _mm512_fmadd_ps(a, b, c); }
INLINE vfloat vmax(vfloat a, vfloat b) { return _mm512_max_ps(a, b); }
INLINE vfloat vmin(vfloat a, vfloat b) { return _mm512_min_ps(a, b); }
INLINE vfloat vsqrt(vfloat x) { return _mm512_sqrt_ps(x); }
INLINE vfloat vround(vfloat x) { return _mm512_roundscale_ps(x, _MM_FROUND_TO_NEAREST_INT); }
INLINE vfloat vfloor(vfloat x) { return _mm512_roundscale_ps(x, _MM_FROUND_TO_NEG_INF); }
INLINE vfloat vif_less(vfloat a, vfloat b, vfloat yes, vfloat no) {
  return _mm512_mask_blend_ps(_mm512_cmp_ps_mask(a, b, _CMP_LT_OQ), no, yes);
}
INLINE vfloat vif_equal(vfloat a, vfloat b, vfloat yes, vfloat no) {
  return _mm512_mask_blend_ps(_mm512_cmp_ps_mask(a, b, _CMP_EQ_OQ), no, yes);
}
INLINE vfloat lanes_from(vfloat x, int start) {
  if (start == 8) return _mm512_shuffle_f32x4(x, x, 0xEE);
  if (start == 4) return _mm512_shuffle_f32x4(x, x, 0x55);
  return start == 2 ? _mm512_permute_ps(x, 0xEE) : _mm512_permute_ps(x, 0x55);
}

INLINE __mmask16 first(int n) { return (__mmask16)((1u << n) - 1); }
INLINE vint load_32(const void *from, int n) {
  return (vint)(n == LANES ? _mm512_loadu_si512(from) : _mm512_maskz_loadu_epi32(first(n), from));
}
INLINE vint load_16(const void *from, int n) {
  return (vint)_mm512_cvtepu16_epi32(n == LANES ? _mm256_loadu_si256(from)
                                                : _mm256_maskz_loadu_epi16(first(n), from));
}
INLINE vint load_8(const void *from, int n) {
  return (vint)_mm512_cvtepu8_epi32(n == LANES ? _mm_loadu_si128(from)
                                               : _mm_maskz_loadu_epi8(first(n), from));
}
INLINE void store_32(void *to, vint x, int n) {
  /* A later load cannot be served from a masked store until it reaches the cache. */
  if (n == LANES || n == 1) memcpy(to, &x, (size_t)n * 4);
  else _mm512_mask_storeu_epi32(to, first(n), (__m512i)x);
}
INLINE void store_16(void *to, vint x, int n) {
  if (n == LANES) _mm256_storeu_si256(to, _mm512_cvtepi32_epi16((__m512i)x));
  else _mm512_mask_cvtepi32_storeu_epi16(to, first(n), (__m512i)x);
}
INLINE void store_8(void *to, vint x, int n) {
  if (n == LANES) _mm_storeu_si128(to, _mm512_cvtepi32_epi8((__m512i)x));
  else _mm512_mask_cvtepi32_storeu_epi8(to, first(n), (__m512i)x);
}

/* VNNI multiplies unsigned by signed bytes. Flipping a weight's top bit adds 128 to it. */
#define excess_of(x, inputs) times_128(x, inputs)
INLINE uint32_t times_128(const int8_t *x, int inputs) {
  __m512i sums = _mm512_setzero_si512();
  for (int k = 0; k < inputs; k += 4 * LANES) {
    const vint four_each = load_32(x + k, inputs - k < 4 * LANES ? (inputs - k) / 4 : LANES);
    sums = _mm512_dpbusd_epi32(sums, _mm512_set1_epi8(-128), (__m512i)four_each);
  }
  return (uint32_t)_mm512_reduce_add_epi32(sums);
}
enum { SUMS = 2, EVENTS_AT_ONCE = 8 };
INLINE void add_square(vint *sums, const int8_t *x, const int8_t *w, int bits) {
  UNROLLED for (int j = 0; j < 4; j++) {
    const vint weights = LOAD_WEIGHTS(w, 64 * j, bits) ^ 0x80808080u;
    const vint four_inputs = splat_int(word_at(x + 4 * j));
    const __m512i sum = (__m512i)sums[j % SUMS];
    sums[j % SUMS] = (vint)_mm512_dpbusd_epi32(sum, (__m512i)weights, (__m512i)four_inputs);
  }
}
INLINE vint total_of(const vint *sums, int part) { return sums[part] + sums[1]; }

#include "step.inc"
TARGET_END
#endif

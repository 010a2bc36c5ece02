/* x86-64 with AVX2 and FMA. */
#include "engine.h"
#if ON_X86_64 && BUILDS(avx2)
#include <immintrin.h>
TARGET_BEGIN("avx2,fma")

#define PATH avx2
#define LANES 8
#include "simd.h"

INLINE vfloat vfma(vfloat a, vfloat b, vfloat c) { return _mm256_fmadd_ps(a, b, c); }
INLINE vfloat vmax(vfloat a, vfloat b) { return _mm256_max_ps(a, b); }
INLINE vfloat vmin(vfloat a, vfloat b) { return _mm256_min_ps(a, b); }
INLINE vfloat vsqrt(vfloat x) { return _mm256_sqrt_ps(x); }
INLINE vfloat vround(vfloat x) { return _mm256_round_ps(x, _MM_FROUND_TO_NEAREST_INT); }
INLINE vfloat vfloor(vfloat x) { return _mm256_round_ps(x, _MM_FROUND_TO_NEG_INF); }
INLINE vfloat vif_less(vfloat a, vfloat b, vfloat yes, vfloat no) {
  return _mm256_blendv_ps(no, yes, _mm256_cmp_ps(a, b, _CMP_LT_OQ));
}
INLINE vfloat vif_equal(vfloat a, vfloat b, vfloat yes, vfloat no) {
  return _mm256_blendv_ps(no, yes, _mm256_cmp_ps(a, b, _CMP_EQ_OQ));
}
INLINE vfloat lanes_from(vfloat x, int start) {
  if (start == 4) return _mm256_permute2f128_ps(x, x, 0x11);
  return start == 2 ? _mm256_permute_ps(x, 0xEE) : _mm256_permute_ps(x, 0x55);
}

INLINE vint load_all_32(const void *from) { return (vint)_mm256_loadu_si256(from); }
INLINE vint load_all_16(const void *from) {
  return (vint)_mm256_cvtepu16_epi32(_mm_loadu_si128(from));
}
INLINE vint load_all_8(const void *from) { return (vint)_mm256_cvtepu8_epi32(_mm_loadl_epi64(from)); }
INLINE __m128i narrowed(vint x) { /* each lane must be below 65536 */
  return _mm_packus_epi32(_mm256_castsi256_si128((__m256i)x), _mm256_extracti128_si256((__m256i)x, 1));
}
INLINE void store_all_32(void *to, vint x) { _mm256_storeu_si256(to, (__m256i)x); }
INLINE void store_all_16(void *to, vint x) { _mm_storeu_si128(to, narrowed(x)); }
INLINE void store_all_8(void *to, vint x) {
  const __m128i words = narrowed(x & 0xFF);
  _mm_storel_epi64(to, _mm_packus_epi16(words, words));
}
/* Part of a vector moves in pieces of four, two and one lanes. Through a copy in memory each load
 * would wait for the stores before it, and masked stores are slow on AMD. */
INLINE __m128i load_half(const char *from, int n) {
  if (n >= 4) return _mm_loadu_si128((const void *)from);
  if (n == 1) return _mm_cvtsi32_si128((int)word_at(from));
  const __m128i pair = _mm_loadl_epi64((const void *)from);
  return n == 2 ? pair : _mm_insert_epi32(pair, (int)word_at(from + 8), 2);
}
INLINE void store_half(char *to, __m128i x, int n) {
  const int last = n == 1 ? _mm_cvtsi128_si32(x) : _mm_extract_epi32(x, 2);
  if (n >= 4) _mm_storeu_si128((void *)to, x);
  else if (n >= 2) _mm_storel_epi64((void *)to, x);
  if (n == 1 || n == 3) memcpy(to + 4 * (n - 1), &last, 4);
}
INLINE vint load_32(const void *from, int n) {
  if (n == LANES) return load_all_32(from);
  const __m128i high = n > 4 ? load_half((const char *)from + 16, n - 4) : _mm_setzero_si128();
  return (vint)_mm256_set_m128i(high, load_half(from, n));
}
INLINE void store_32(void *to, vint x, int n) {
  if (n == LANES) store_all_32(to, x);
  else store_half(to, _mm256_castsi256_si128((__m256i)x), n);
  if (n > 4 && n < LANES) store_half((char *)to + 16, _mm256_extracti128_si256((__m256i)x, 1), n - 4);
}
PARTIAL_BY_COPY(16, uint16_t)
PARTIAL_BY_COPY(8, uint8_t)

/* The byte product takes one unsigned factor and saturates at 16 bits. With the input's sign moved
 * to the weight, a pair adds up to at most 2 * 127 * 127, which fits. */
enum { SUMS = 2, EVENTS_AT_ONCE = 1 };
INLINE void add_square(vint *sums, const int8_t *x, const int8_t *w, int bits) {
  UNROLLED for (int j = 0; j < 8; j++) {
    const __m256i four_inputs = (__m256i)splat_int(word_at(x + j / 2 * 4));
    const __m256i weights = _mm256_sign_epi8((__m256i)LOAD_WEIGHTS(w, 32 * j, bits), four_inputs);
    const __m256i pairs = _mm256_maddubs_epi16(_mm256_abs_epi8(four_inputs), weights);
    sums[j % 2] += (vint)_mm256_madd_epi16(pairs, _mm256_set1_epi16(1));
  }
}
INLINE vint total_of(const vint *sums, int part) { return sums[part]; }

#include "step.inc"
TARGET_END
#endif

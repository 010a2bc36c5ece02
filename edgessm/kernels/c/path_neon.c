/* Any 64-bit Arm, such as Jetson Xavier. */
#include "engine.h"
#if ON_AARCH64 && BUILDS(neon)
#include <arm_neon.h>

#define PATH neon
#include "neon.h"

/* Two byte products fit in 16 bits. They are widened in pairs, which leaves two sums per output. */
enum { SUMS = 8, EVENTS_AT_ONCE = 1 };
INLINE void add_square(vint *sums, const int8_t *x, const int8_t *w, int bits) {
  UNROLLED for (int at = 0; at < TILE; at += 8) {
    const int8x16_t early = (int8x16_t)splat_int(word_at(x + at));
    const int8x16_t late = (int8x16_t)splat_int(word_at(x + at + 4));
    UNROLLED for (int j = 0; j < 4; j++) {
      const int8x16_t a = (int8x16_t)LOAD_WEIGHTS(w, TILE * at + 16 * j, bits);
      const int8x16_t b = (int8x16_t)LOAD_WEIGHTS(w, TILE * at + 16 * j + 64, bits);
      const int16x8_t first = vmull_s8(vget_low_s8(a), vget_low_s8(early));
      const int16x8_t low = vmlal_s8(first, vget_low_s8(b), vget_low_s8(late));
      const int16x8_t high = vmlal_high_s8(vmull_high_s8(a, early), b, late);
      sums[2 * j] = (vint)vpadalq_s16((int32x4_t)sums[2 * j], low);
      sums[2 * j + 1] = (vint)vpadalq_s16((int32x4_t)sums[2 * j + 1], high);
    }
  }
}
INLINE vint total_of(const vint *sums, int part) {
  return vpaddq_u32(sums[2 * part], sums[2 * part + 1]);
}

#include "step.inc"
#endif

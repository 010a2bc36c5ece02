/* Any 64-bit Arm, such as Jetson Xavier. */
#include "engine.h"
#if ON_AARCH64
#include <arm_neon.h>

#define PATH neon
#include "neon.h"

/* Two byte products fit in 16 bits. They are widened in pairs, which leaves two sums per output. */
INLINE void panel_sums(vint *sums, const int8_t *x, const int8_t *w, int inputs, int bits) {
  int32x4_t halves[4][2] = {{{0}}};
  for (int k = 0; k < inputs; k += TILE, w += SQUARE_BYTES(bits)) {
    UNROLLED for (int at = 0; at < TILE; at += 8) {
      const int8x16_t early = (int8x16_t)splat_int(word_at(x + k + at));
      const int8x16_t late = (int8x16_t)splat_int(word_at(x + k + at + 4));
      UNROLLED for (int j = 0; j < 4; j++) {
        const int8x16_t a = (int8x16_t)LOAD_WEIGHTS(w, TILE * at + 16 * j, bits);
        const int8x16_t b = (int8x16_t)LOAD_WEIGHTS(w, TILE * at + 16 * j + 64, bits);
        const int16x8_t low = vmull_s8(vget_low_s8(a), vget_low_s8(early));
        halves[j][0] = vpadalq_s16(halves[j][0], vmlal_s8(low, vget_low_s8(b), vget_low_s8(late)));
        halves[j][1] = vpadalq_s16(halves[j][1], vmlal_high_s8(vmull_high_s8(a, early), b, late));
      }
    }
  }
  UNROLLED for (int j = 0; j < 4; j++) sums[j] += (vint)vpaddq_s32(halves[j][0], halves[j][1]);
}

#include "step.inc"
#endif

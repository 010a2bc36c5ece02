/* Any 64-bit Arm, such as Jetson Xavier. */
#include "engine.h"
#if ON_AARCH64
#include <arm_neon.h>

#define PATH neon
#include "neon.h"

/* Two byte products fit in 16 bits. They are widened in pairs, which leaves two sums per output. */
static void panels_int8(float *y, const int8_t *x, const int8_t *w, int panels, int inputs) {
  for (int panel = 0; panel < panels; panel++) {
    int32x4_t sums[8] = {{0}};
    for (int k = 0; k < inputs; k += 8, w += 8 * TILE) {
      const int8x8_t early = vreinterpret_s8_u32(vdup_n_u32(word_at(x + k)));
      const int8x8_t late = vreinterpret_s8_u32(vdup_n_u32(word_at(x + k + 4)));
      UNROLLED for (int j = 0; j < 8; j++) {
        const int16x8_t products = vmull_s8(vld1_s8(w + 8 * j), early);
        sums[j] = vpadalq_s16(sums[j], vmlal_s8(products, vld1_s8(w + 8 * j + 64), late));
      }
    }
    UNROLLED for (int j = 0; j < 4; j++)
      vst1q_f32(y + panel * TILE + LANES * j, vcvtq_f32_s32(vpaddq_s32(sums[2 * j], sums[2 * j + 1])));
  }
}

#include "step.inc"
#endif

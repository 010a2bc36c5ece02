/* 64-bit Arm with the dot-product instructions, such as Jetson Orin and Thor. */
#include "engine.h"
#if ON_AARCH64
#include <arm_neon.h>
#ifdef __clang__
TARGET_BEGIN("dotprod")
#else
TARGET_BEGIN("arch=armv8.2-a+dotprod")
#endif

#define PATH neon_dot
#include "neon.h"

static void panels_int8(float *y, const int8_t *x, const int8_t *w, int panels, int inputs) {
  for (int panel = 0; panel < panels; panel++) {
    int32x4_t sums[4] = {{0}};
    for (int k = 0; k < inputs; k += TILE, w += TILE * TILE) {
      const int8x16_t values = vld1q_s8(x + k);
      UNROLLED for (int j = 0; j < 4; j++) {
        sums[j] = vdotq_laneq_s32(sums[j], vld1q_s8(w + 16 * j), values, 0);
        sums[j] = vdotq_laneq_s32(sums[j], vld1q_s8(w + 16 * j + 64), values, 1);
        sums[j] = vdotq_laneq_s32(sums[j], vld1q_s8(w + 16 * j + 128), values, 2);
        sums[j] = vdotq_laneq_s32(sums[j], vld1q_s8(w + 16 * j + 192), values, 3);
      }
    }
    UNROLLED for (int j = 0; j < 4; j++)
      vst1q_f32(y + panel * TILE + LANES * j, vcvtq_f32_s32(sums[j]));
  }
}

#include "step.inc"
TARGET_END
#endif

/* 64-bit Arm with the dot-product instructions, such as Jetson Orin and Thor. */
#include "engine.h"
#if ON_AARCH64 && BUILDS(neon_dot)
#include <arm_neon.h>
#ifdef __clang__
TARGET_BEGIN("dotprod")
#else
TARGET_BEGIN("arch=armv8.2-a+dotprod")
#endif

#define PATH neon_dot
#include "neon.h"

#define DOT(j, lane) \
  sums[j] = (vint)vdotq_laneq_s32((int32x4_t)sums[j],  \
                                  (int8x16_t)LOAD_WEIGHTS(w, 64 * lane + 16 * j, bits), values, lane)
enum { SUMS = 4, EVENTS_AT_ONCE = 2 };
INLINE void add_square(vint *sums, const int8_t *x, const int8_t *w, int bits) {
  const int8x16_t values = vld1q_s8(x);
  UNROLLED for (int j = 0; j < 4; j++) DOT(j, 0), DOT(j, 1), DOT(j, 2), DOT(j, 3);
}
INLINE vint total_of(const vint *sums, int part) { return sums[part]; }

#include "step.inc"
TARGET_END
#endif

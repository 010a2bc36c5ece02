/* The primitives of both 64-bit Arm paths. */

#define LANES 4
#include "simd.h"

INLINE vfloat vfma(vfloat a, vfloat b, vfloat c) { return vfmaq_f32(c, a, b); }
INLINE vfloat vsqrt(vfloat x) { return vsqrtq_f32(x); }
INLINE vfloat vround(vfloat x) { return vrndnq_f32(x); }
INLINE vfloat vfloor(vfloat x) { return vrndmq_f32(x); }
INLINE vfloat vif_less(vfloat a, vfloat b, vfloat yes, vfloat no) {
  return vbslq_f32(vcltq_f32(a, b), yes, no);
}
INLINE vfloat vif_equal(vfloat a, vfloat b, vfloat yes, vfloat no) {
  return vbslq_f32(vceqq_f32(a, b), yes, no);
}
/* Arm's own maximum and minimum differ from x86's on NaN and on zeros of either sign. */
INLINE vfloat vmax(vfloat a, vfloat b) { return vif_less(b, a, a, b); }
INLINE vfloat vmin(vfloat a, vfloat b) { return vif_less(a, b, a, b); }
#define clamped(x, low, high) vminq_f32(splat(high), vmaxq_f32(splat(low), x)) /* here they agree */
INLINE vfloat lanes_from(vfloat x, int start) {
  return start == 2 ? vextq_f32(x, x, 2) : vextq_f32(x, x, 1);
}

INLINE vint load_all_32(const void *from) { return (vint)vld1q_u8(from); }
INLINE vint load_all_16(const void *from) { return vmovl_u16(vreinterpret_u16_u8(vld1_u8(from))); }
INLINE vint load_all_8(const void *from) {
  return vmovl_u16(vget_low_u16(vmovl_u8(vreinterpret_u8_u32(vdup_n_u32(word_at(from))))));
}
INLINE void store_all_32(void *to, vint x) { vst1q_u8(to, (uint8x16_t)x); }
INLINE void store_all_16(void *to, vint x) { vst1_u8(to, vreinterpret_u8_u16(vmovn_u32(x))); }
INLINE void store_all_8(void *to, vint x) {
  const uint8x8_t low_bytes = vqtbl1_u8((uint8x16_t)x, vcreate_u8(0x0C080400));
  memcpy(to, &low_bytes, LANES);
}
PARTIAL_BY_COPY(32, uint32_t)
PARTIAL_BY_COPY(16, uint16_t)
PARTIAL_BY_COPY(8, uint8_t)

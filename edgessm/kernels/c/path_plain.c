/* Any little-endian machine, in standard C. These definitions are what the other paths match. */
#include "engine.h"
#if BUILDS(plain)

#define PATH plain
#include "scalar.h"

INLINE vint bits_of(vfloat x) { return word_at(&x); }
INLINE vfloat from_bits(vint x) { return (union { vint bits; vfloat value; }){x}.value; }
INLINE vfloat lanes_from(vfloat x, int start) { return (void)start, x; } /* moves lanes down */

/* Each lane holds an element of 32, 16 or 8 bits in its low end. Only the first n are touched. */
#define LOAD_AND_STORE(size)                                                                   \
  INLINE vint load_##size(const void *from, int n) {                                           \
    uint##size##_t x;                                                                          \
    return (void)n, memcpy(&x, from, sizeof x), x;                                             \
  }                                                                                            \
  INLINE void store_##size(void *to, vint x, int n) { (void)n, memcpy(to, &x, size / 8); }
LOAD_AND_STORE(32)
LOAD_AND_STORE(16)
LOAD_AND_STORE(8)

/* An integer product keeps SUMS running vectors for each panel of TILE outputs, and has the registers
 * for so many events and panels at once. `total_of` gives each vector of outputs from them. */
enum { SUMS = TILE, EVENTS_AT_ONCE = 1 };
INLINE void add_square(vint *sums, const int8_t *x, const int8_t *w, int bits) {
  for (int at = 0; at < TILE * TILE; at += 4) {
    const vint weights = LOAD_WEIGHTS(w, at, bits);
    for (int j = 0; j < 4; j++)
      sums[at / 4 % TILE] += (vint)((int8_t)(weights >> 8 * j) * x[at / 64 * 4 + j]);
  }
}
INLINE vint total_of(const vint *sums, int part) { return sums[part]; }

#include "step.inc"
#endif

/* The kernels that are not generated: matrix products, lookups and sums across lanes.
 * Their order of addition depends on TILE, never on LANES. */

INLINE int padded(int count) { return (count + TILE - 1) / TILE * TILE; }

INLINE void fill(float *to, float value, int count) {
  for (int i = 0; i < count; i += LANES) store_float32(to + i, splat(value), LANES);
}

/* Folds each row of TILE running values in halves: first whole vectors, then within one. */
#define DEFINE_FOLD(name, combined)                                                           \
  INLINE void name(float *results, const float *lanes, int rows) {                            \
    for (int row = 0; row < rows; row++, lanes += TILE) {                                     \
      vfloat rest[TILE / LANES];                                                              \
      memcpy(rest, lanes, sizeof rest);                                                       \
      UNROLLED for (int width = TILE / 2; width > 0; width /= 2) {                            \
        UNROLLED for (int j = 0; j * LANES < width; j++) {                                    \
          const vfloat a = rest[j], b = width < LANES ? lanes_from(a, width) : rest[j + width / LANES]; \
          rest[j] = combined;                                                                 \
        }                                                                                     \
      }                                                                                       \
      store_float32(results + row, rest[0], 1);                                               \
    }                                                                                         \
  }
DEFINE_FOLD(fold_sum, a + b)
DEFINE_FOLD(fold_amax, vmax(a, b))

INLINE void lookup(float *row, const int32_t *index, const float *table, int rows, int width) {
  const int32_t wanted = (int32_t)word_at(index);
  const int at = wanted < 0 ? 0 : wanted < rows ? wanted : rows - 1;
  memcpy(row, table + (size_t)at * (size_t)width, (size_t)width * sizeof *row);
}

/* From each of `outer` blocks of [extent][inner], takes the `count` rows at `positions`. */
INLINE void gather(float *to, const float *from, const int32_t *positions, int outer, int extent,
                   int count, int inner) {
  for (int block = 0; block < outer; block++, from += extent * inner)
    for (int at = 0; at < count; at++, to += inner)
      memcpy(to, from + (int)word_at(positions + at) * inner, (size_t)inner * sizeof *to);
}

/* Weights come in panels of [inputs][TILE]. Four sums per output hide the latency of an addition. */
KERNEL void linear(float *y, const float *x, const float *weights, int rows, int outputs, int inputs) {
  enum { PARTS = TILE / LANES };
  for (int row = 0; row < rows; row++, x += inputs) {
    const float *w = weights;
    for (int panel = 0; panel < padded(outputs); panel += TILE, y += TILE) {
      vfloat sums[PARTS][4] = {0};
      int k = 0;
      for (; k + 4 <= inputs; k += 4, w += 4 * TILE) {
        UNROLLED for (int j = 0; j < 4; j++) {
          UNROLLED for (int p = 0; p < PARTS; p++)
            sums[p][j] = vfma(load_float32(w + j * TILE + p * LANES, LANES),
                              broadcast_float32(x + k + j), sums[p][j]);
        }
      }
      for (; k < inputs; k++, w += TILE) {
        UNROLLED for (int p = 0; p < PARTS; p++)
          sums[p][0] = vfma(load_float32(w + p * LANES, LANES), broadcast_float32(x + k), sums[p][0]);
      }
      UNROLLED for (int p = 0; p < PARTS; p++)
        store_float32(y + p * LANES, (sums[p][0] + sums[p][1]) + (sums[p][2] + sums[p][3]), LANES);
    }
  }
}

#ifndef WEIGHT_EXCESS
#define WEIGHT_EXCESS 0 /* what a path's panel_sums adds to every weight */
#endif

INLINE void linear_integer(float *y, const int8_t *x, const int8_t *weights, int rows, int outputs,
                           int inputs, int bits) {
  enum { PARTS = TILE / LANES };
  for (int row = 0; row < rows; row++, x += inputs) {
    int total = 0;
    for (int k = 0; k < inputs; k += TILE)
      for (int j = 0; j < TILE; j++) total += x[k + j];
    const int8_t *w = weights;
    for (int panel = 0; panel < outputs; panel += TILE, y += TILE, w += inputs * TILE * bits / 8) {
      vint sums[PARTS];
      UNROLLED for (int p = 0; p < PARTS; p++) sums[p] = splat_int((uint32_t)-total * WEIGHT_EXCESS);
      panel_sums(sums, x, w, inputs, bits);
      UNROLLED for (int p = 0; p < PARTS; p++)
        store_float32(y + p * LANES, vto_float(vshift_right(sums[p], splat_int(8u - bits))), LANES);
    }
  }
}
#define DEFINE_LINEAR(bits)                                                                    \
  KERNEL void linear_int##bits(float *y, const int8_t *x, const int8_t *weights, int rows,     \
                               int outputs, int inputs) {                                      \
    linear_integer(y, x, weights, rows, padded(outputs), padded(inputs), bits);                \
  }
DEFINE_LINEAR(8)
DEFINE_LINEAR(4)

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

/* The products below run for one event, or for a block of them whose x and y lie `apart` bytes from
 * each other. A panel of TILE outputs' weights then stays in the cache for all of them. */
enum { PARTS = TILE / LANES };

/* A panel is [inputs][TILE]. Four sums per output hide the latency of an addition. */
INLINE void float_panel(float *y, const float *x, const float *w, int inputs) {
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

INLINE void float_product(size_t events, size_t apart, float *y, const float *x, const float *weights,
                          int rows, int outputs, int inputs) {
  for (int row = 0; row < rows; row++, x += inputs)
    for (size_t panel = 0; panel < (size_t)outputs; panel += TILE, y += TILE)
      for (size_t at = 0; at < events; at++)
        float_panel(y + at * apart / 4, x + at * apart / 4, weights + panel * inputs, inputs);
}

#ifndef excess_of
#define excess_of(x, inputs) 0 /* what a path's add_square adds to every sum over these inputs */
#endif

/* One panel at a time: the CPU fetches a single run of addresses faster than two side by side. */
INLINE void integer_panel(size_t events, size_t apart, float *y, const int8_t *x, const int8_t *w,
                          const uint32_t *excess, int inputs, int bits) {
  vint sums[EVENTS_AT_ONCE][SUMS] = {0};
  for (int k = 0; k < inputs; k += TILE, w += SQUARE_BYTES(bits)) {
    UNROLLED for (size_t at = 0; at < events; at++) add_square(sums[at], x + at * apart + k, w, bits);
  }
  UNROLLED for (size_t at = 0; at < events; at++) {
    UNROLLED for (int p = 0; p < PARTS; p++) {
      const vint total = total_of(sums[at], p) - excess[at];
      const vfloat result = vto_float(vshift_right(total, splat_int(8u - bits)));
      store_float32(y + at * apart / 4 + p * LANES, result, LANES);
    }
  }
}

/* Rows share a pass over the weights in pairs, since a 16-bit input is two rows. */
INLINE void integer_product(size_t events, size_t apart, float *y, const int8_t *x,
                            const int8_t *weights, int rows, int outputs, int inputs, int bits) {
  const size_t together = events < EVENTS_AT_ONCE ? events : EVENTS_AT_ONCE;
  for (; rows > 0; rows -= 2, x += 2 * inputs, y += 2 * outputs) {
    const int pair = rows > 1 ? 2 : 1;
    uint32_t excess[2][BLOCK_EVENTS];
    for (int row = 0; row < pair; row++)
      for (size_t at = 0; at < events; at++)
        excess[row][at] = excess_of(x + at * apart + row * inputs, inputs);
    for (int panel = 0; panel < outputs; panel += TILE)
      for (int row = 0; row < pair; row++)
        for (size_t at = 0; at < events; at += together)
          integer_panel(together, apart, y + at * apart / 4 + row * outputs + panel,
                        x + at * apart + row * inputs, weights + (size_t)panel * inputs * bits / 8,
                        excess[row] + at, inputs, bits);
    if (rows == pair) break; /* before the pointers leave their arrays */
  }
}

#define DEFINE_PRODUCT(name, type, product, ...)                                                  \
  KERNEL void name(float *y, const type *x, const type *w, int rows, int outputs, int inputs) {   \
    product(1, 0, y, x, w, rows, padded(outputs), __VA_ARGS__);                                   \
  }                                                                                               \
  KERNEL void name##_block(size_t apart, float *y, const type *x, const type *w, int rows,        \
                           int outputs, int inputs) {                                             \
    product(BLOCK_EVENTS, apart, y, x, w, rows, padded(outputs), __VA_ARGS__);                    \
  }
DEFINE_PRODUCT(linear, float, float_product, inputs)
DEFINE_PRODUCT(linear_int8, int8_t, integer_product, padded(inputs), 8)
DEFINE_PRODUCT(linear_int4, int8_t, integer_product, padded(inputs), 4)

/* The phases that are not generated. They read the C engine's weights and add in its order.
 * Those that exchange values within a warp give work to whole warps only. */

INLINE int padded(int count, int multiple) { return (count + multiple - 1) / multiple * multiple; }
INLINE float at(const float *values, size_t index) { return load_float32(values + index, LANES); }
template <class T> INLINE T from_partner(T x, int distance) {
  return __shfl_xor_sync(0xFFFFFFFFu, x, distance);
}

INLINE void copy_words(void *to, const void *from, int count) {
  EACH(i, count) store_32((uint32_t *)to + i, word_at((const uint32_t *)from + i), LANES);
}

INLINE void fill_words(void *to, uint32_t word, int count) {
  EACH(i, count) store_32((uint32_t *)to + i, word, LANES);
}

/* A CPU refuses an event if a stored float is not finite. Here the host sees only the outputs, and a
 * maximum or a select may drop a NaN. So the step looks for one first, and ends by spoiling both the
 * outputs and the state if it found any. `halves` is 2 for float32 and 1 for bfloat16. */
INLINE void find_not_finite(uint32_t *found, const uint16_t *values, int count, int halves) {
  EACH(i, count)
    if ((load_16(values + (i + 1) * halves - 1, LANES) & 0x7F80u) == 0x7F80u) atomicOr(found, 1u);
}
INLINE void spoil_if(const uint32_t *found, uint16_t *halves, int count) {
  if (word_at(found)) EACH(i, count) store_16(halves + i, 0x7FC0u, LANES);
}

INLINE void lookup(float *row, const int32_t *index, const float *table, int rows, int width) {
  const int wanted = (int32_t)word_at(index);
  copy_words(row, table + (size_t)(wanted < 0 ? 0 : wanted < rows ? wanted : rows - 1) * width, width);
}

/* From each of `outer` blocks of [extent][inner], takes the `count` rows at `positions`. */
INLINE void gather(float *to, const float *from, const int32_t *positions, int outer, int extent,
                   int count, int inner) {
  EACH(i, outer * count * inner) {
    const int row = i / (count * inner) * extent + (int)word_at(positions + i / inner % count);
    store_float32(to + i, at(from, row * inner + i % inner), LANES);
  }
}

/* TILE threads fold a row: each takes every TILE-th term, and then they meet in halves. */
#define FOLD(start, with_term, combined)                                               \
  EACH(i, padded(rows * TILE, WARP)) {                                                 \
    const int row = i / TILE, end = row < rows ? (row + 1) * terms : 0;                \
    float running = start;                                                             \
    for (int k = row * terms + i % TILE; k < end; k += TILE) running = with_term;      \
    UNROLLED for (int distance = TILE / 2; distance > 0; distance /= 2) {              \
      const float other = from_partner(running, distance);                             \
      running = combined;                                                              \
    }                                                                                  \
    if (row < rows && i % TILE == 0) store_float32(results + row, running, LANES);     \
  }
INLINE void fold_add(float *results, const float *a, int rows, int terms) {
  FOLD(0.0f, at(a, k) + running, running + other)
}
INLINE void fold_fma(float *results, const float *a, const float *b, int rows, int terms) {
  FOLD(0.0f, vfma(at(a, k), at(b, k), running), running + other)
}
INLINE void fold_max(float *results, const float *a, int rows, int terms) {
  FOLD(-INFINITY, vmax(at(a, k), running), vmax(running, other))
}

/* Four threads share each output of a matrix product, as the C's four running sums do. A warp has
 * eight neighbouring outputs, so it reads the panels of weights in whole 32-byte sectors. */
struct Share {
  enum { PARTS = 4, NEIGHBOURS = WARP / PARTS };
  int place, row, panel, lane, part;

  __device__ Share(int i, int outputs) {
    place = i / WARP * NEIGHBOURS + i % NEIGHBOURS, part = i % WARP / NEIGHBOURS;
    row = place / outputs, panel = place % outputs / TILE, lane = place % TILE;
  }
  template <class T> __device__ T total(T sum) const {
    sum += from_partner(sum, NEIGHBOURS);
    return sum + from_partner(sum, 2 * NEIGHBOURS);
  }
};

/* Weights come in panels of [inputs][TILE]. `offsets` is null for rows that lie side by side.
 * Otherwise it holds where each row starts in x, and then the place of each input within a row. */
INLINE void linear_indirect(float *y, const float *x, const float *weights, const int32_t *offsets,
                            int rows, int outputs, int inputs) {
  EACH(i, rows * padded(outputs, TILE) * Share::PARTS) {
    const Share my(i, padded(outputs, TILE));
    const float *w = weights + (size_t)my.panel * inputs * TILE + my.lane;
    const float *row = x + (offsets ? word_at(offsets + my.row) : my.row * inputs);
    const int whole = inputs / Share::PARTS * Share::PARTS;
#define TERM(k) vfma(at(w, (k) * TILE), at(row, offsets ? word_at(offsets + rows + (k)) : (k)), sum)
    float sum = 0.0f;
    for (int k = 0; k < whole; k += Share::PARTS) sum = TERM(k + my.part);
    if (my.part == 0)
      for (int k = whole; k < inputs; k++) sum = TERM(k);
#undef TERM
    sum = my.total(sum);
    if (my.part == 0) store_float32(y + my.place, sum, LANES);
  }
}
INLINE void linear(float *y, const float *x, const float *weights, int rows, int outputs, int inputs) {
  linear_indirect(y, x, weights, nullptr, rows, outputs, inputs);
}

/* Weights come in squares of [TILE / 4][TILE][4]. At 4 bits the second half of a square lies in the
 * high nibbles of the first, and the weights are taken 16 times too large. */
INLINE void linear_integer(float *y, const int8_t *x, const int8_t *weights, int rows, int outputs,
                           int inputs, int bits) {
  const int square_bytes = TILE * TILE * bits / 8;
  EACH(i, rows * outputs * Share::PARTS) {
    const Share my(i, outputs);
    const int within = (my.part * TILE + my.lane) * 4;
    const int8_t *w = weights + (size_t)my.panel * (inputs / TILE) * square_bytes + within % square_bytes;
    int sum = 0;
    for (int k = 0; k < inputs; k += TILE, w += square_bytes) {
      uint32_t four = word_at(w);
      if (bits == 4) four = four << (within < square_bytes ? 4 : 0) & 0xF0F0F0F0u;
      sum = __dp4a((int)four, (int)word_at(x + my.row * inputs + k + my.part * 4), sum);
    }
    sum = my.total(sum) >> (8 - bits);
    if (my.part == 0) store_float32(y + my.place, (float)sum, LANES);
  }
}
#define DEFINE_LINEAR(bits)                                                                    \
  INLINE void linear_int##bits(float *y, const int8_t *x, const int8_t *weights, int rows,     \
                               int outputs, int inputs) {                                      \
    linear_integer(y, x, weights, rows, padded(outputs, TILE), padded(inputs, TILE), bits);    \
  }
DEFINE_LINEAR(8)
DEFINE_LINEAR(4)

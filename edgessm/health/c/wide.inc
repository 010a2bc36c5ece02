/* The loops over a whole state. It is included once for each vector width, as WIDTH lanes of ISA. */

#if WIDTH == 1
typedef uint32_t WIDE(words);
typedef float WIDE(floats);
#else
typedef uint32_t WIDE(words) __attribute__((vector_size(4 * WIDTH)));
typedef float WIDE(floats) __attribute__((vector_size(4 * WIDTH)));
#endif
#define PARTS (TILE / WIDTH) /* the vectors in a line */

ISA INLINE digest WIDE(digest_inline)(const unsigned char *bytes, size_t count) {
  static const uint32_t positions[TILE] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  WIDE(words) sums = {0}, weighted = {0}, next;
  const size_t whole = count - count % sizeof next;
  digest d = EMPTY_DIGEST;
  if (whole) {
    PRAGMA(GCC unroll 4) for (size_t at = 0; at < whole; at += sizeof next) {
      memcpy(&next, bytes + at, sizeof next);
      weighted += sums += MIXED(next);
    }
    memcpy(&next, positions, sizeof next);
    weighted = weighted * WIDTH - sums * next;
    uint32_t lanes[2][WIDTH];
    memcpy(lanes[0], &sums, sizeof sums), memcpy(lanes[1], &weighted, sizeof sums);
    d.weighted = d.sum * (uint32_t)(whole / 4);
    for (int lane = 0; lane < WIDTH; lane++) d.sum += lanes[0][lane];
    for (int lane = 0; lane < WIDTH; lane++) d.weighted += lanes[1][lane];
  }
  return extended(d, bytes + whole, count - whole);
}

ISA KERNEL digest WIDE(digest_of)(const unsigned char *bytes, size_t count) {
  return WIDE(digest_inline)(bytes, count);
}

ISA KERNEL void WIDE(digest_spans)(digest *digests, const unsigned char *state) {
  UNROLLED for (int at = 0; at < GUARD_SPANS; at++)
    digests[at] = WIDE(digest_inline)(state + spans[at].start, spans[at].size);
}

ISA KERNEL void WIDE(parity_of)(unsigned char *parity, const unsigned char *state) {
  WIDE(words) parts[PARTS] = {0}, next;
  PRAGMA(GCC unroll 4) for (size_t at = 0; at < GUARD_PARITY_AT; at += LINE_BYTES) {
    UNROLLED for (size_t p = 0; p < PARTS; p++) {
      memcpy(&next, state + at + p * sizeof next, sizeof next);
      parts[p] ^= next;
    }
  }
  memcpy(parity, parts, LINE_BYTES);
}

/* Lanes past the `left` values are zero. */
ISA INLINE WIDE(floats) WIDE(load)(const float *from, size_t left) {
  WIDE(floats) whole, part = {0};
  if (left >= WIDTH) return memcpy(&whole, from, sizeof whole), whole;
  return memcpy(&part, from, left * sizeof *from), part;
}

ISA KERNEL void WIDE(sum_values)(lane_sums *sums, const float *before, const float *after,
                                 size_t count, float ceiling) {
  for (int first = 0; first < TILE; first += WIDTH) {
    WIDE(floats) old_squares = {0}, squares = {0}, products = {0}, old, now;
    WIDE(words) beyond = {0};
    for (size_t at = (size_t)first; at < count; at += TILE) {
      old = WIDE(load)(before + at, count - at), now = WIDE(load)(after + at, count - at);
      old_squares += old * old, squares += now * now, products += old * now;
      beyond += (WIDE(words))(now * now > ceiling * ceiling) & 1;
    }
    memcpy(sums->old_squares + first, &old_squares, sizeof now);
    memcpy(sums->squares + first, &squares, sizeof now);
    memcpy(sums->products + first, &products, sizeof now);
    memcpy(sums->beyond + first, &beyond, sizeof now);
  }
}

#undef PARTS
#undef WIDTH
#undef ISA

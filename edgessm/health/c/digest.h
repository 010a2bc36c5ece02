/* Checksums that are fast enough to take at every event. All vector widths give the same result.
 *
 * A digest finds damage. It is Fletcher's, over 32-bit words: their sum, and their sum weighted by
 * distance from the end. A line of parity undoes it, if it lies within one line. */

typedef struct {
  uint32_t sum, weighted;
} digest;

enum { LINE_BYTES = 64 };

#define EMPTY_DIGEST ((digest){0x9E3779B9u, 0}) /* so that zeroed memory does not pass */

/* Sums that wrap would miss pairs of flipped sign bits, so the high bits are copied down first. */
#define MIXED(word) ((word) ^ (word) >> 15)

/* The digest of what `d` covers, followed by `bytes`. The last word may be short. */
INLINE digest extended(digest d, const unsigned char *bytes, size_t count) {
  for (size_t at = 0; at < count; at += 4) {
    uint32_t word = 0;
    if (at + 4 <= count) word = word_at(bytes + at);
    else for (size_t i = at; i < count; i++) word |= (uint32_t)bytes[i] << 8 * (i - at);
    d.weighted += d.sum += MIXED(word);
  }
  return d;
}

INLINE int same_digest(digest a, digest b) { return a.sum == b.sum && a.weighted == b.weighted; }

INLINE void add_line(unsigned char *to, const unsigned char *line) {
  for (int i = 0; i < LINE_BYTES; i++) to[i] ^= line[i];
}

/* A checksum that is fast enough to take twice per event, and can locate one flipped bit.
 *
 * It is Fletcher's, over 32-bit words: their sum, and their sum weighted by distance from the end.
 * Every vector width gives the same result. */

typedef struct {
  uint32_t sum, weighted;
} digest;

#define EMPTY_DIGEST ((digest){0x9E3779B9u, 0}) /* so that zeroed memory does not pass */

/* Sums that wrap would miss pairs of flipped sign bits, so the high bits are copied down first. */
#define MIXED(word) ((word) ^ (word) >> 15)

/* The last word of a run of bytes may be short. */
INLINE uint32_t word_within(const unsigned char *bytes, size_t at, size_t count) {
  if (at + 4 <= count) return word_at(bytes + at);
  uint32_t word = 0;
  for (size_t i = at; i < count; i++) word |= (uint32_t)bytes[i] << 8 * (i - at);
  return word;
}

/* The digest of what `d` covers, followed by `bytes`. */
INLINE digest extended(digest d, const unsigned char *bytes, size_t count) {
  for (size_t at = 0; at < count; at += 4) {
    const uint32_t word = word_within(bytes, at, count);
    d.weighted += d.sum += MIXED(word);
  }
  return d;
}

#define DEFINE_DIGEST(name, lanes, isa)                                               \
  isa static digest name(const unsigned char *bytes, size_t count) {                  \
    typedef uint32_t words __attribute__((vector_size(4 * lanes)));                   \
    static const uint32_t positions[] = {0, 1, 2,  3,  4,  5,  6,  7,                 \
                                         8, 9, 10, 11, 12, 13, 14, 15};               \
    const size_t whole = count - count % sizeof(words);                               \
    words sums = {0}, weighted = {0}, next;                                           \
    PRAGMA(GCC unroll 4) for (size_t at = 0; at < whole; at += sizeof next) {         \
      memcpy(&next, bytes + at, sizeof next);                                         \
      weighted += sums += MIXED(next);                                                \
    }                                                                                 \
    memcpy(&next, positions, sizeof next);                                            \
    weighted = weighted * lanes - sums * next;                                        \
    digest d = EMPTY_DIGEST;                                                          \
    d.weighted = d.sum * (uint32_t)(whole / 4);                                       \
    for (int lane = 0; lane < lanes; lane++) d.sum += sums[lane];                     \
    for (int lane = 0; lane < lanes; lane++) d.weighted += weighted[lane];            \
    return extended(d, bytes + whole, count - whole);                                 \
  }

#if ON_X86_64
DEFINE_DIGEST(digest_by_16, 16, __attribute__((target("avx512f"))))
DEFINE_DIGEST(digest_by_8, 8, __attribute__((target("avx2"))))
#endif
#ifdef __GNUC__
DEFINE_DIGEST(digest_by_4, 4, )
#endif

/* `lanes` is the most 32-bit lanes that this CPU's vectors may be used with. */
INLINE digest digest_of(const unsigned char *bytes, size_t count, int lanes) {
#if ON_X86_64
  if (lanes == 16 && count >= 64) return digest_by_16(bytes, count);
  if (lanes >= 8 && count >= 32) return digest_by_8(bytes, count);
#endif
#ifdef __GNUC__
  if (lanes >= 4 && count >= 32) return digest_by_4(bytes, count);
#endif
  return (void)lanes, extended(EMPTY_DIGEST, bytes, count);
}

INLINE int same_digest(digest a, digest b) { return a.sum == b.sum && a.weighted == b.weighted; }

/* If one flipped bit, and no other, turns `expected` into `found`, flips it back and returns 1. */
KERNEL int repair_bit(unsigned char *bytes, size_t count, digest found, digest expected) {
  const uint64_t changed =
      (uint64_t)(found.sum ^ expected.sum) << 32 | (found.weighted ^ expected.weighted);
  if ((changed & (changed - 1)) == 0) return 1; /* the bit is in the digest: data would move both */
  const uint32_t excess = found.sum - expected.sum;
  const size_t words = (count + 3) / 4;
  size_t suspects = 0, culprit = 0;
  for (size_t at = 0; at < words; at++) {
    if ((uint32_t)(words - at) * excess != found.weighted - expected.weighted) continue;
    const uint32_t word = word_within(bytes, 4 * at, count);
    for (size_t bit = 32 * at; bit < 32 * at + 32 && bit < 8 * count; bit++)
      if (MIXED(word) - MIXED(word ^ 1u << bit % 32) == excess) suspects++, culprit = bit;
  }
  if (suspects == 1) bytes[culprit / 8] ^= (unsigned char)(1u << culprit % 8);
  return suspects == 1;
}

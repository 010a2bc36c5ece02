/* The primitives that GNU vector extensions give every SIMD path. Define LANES first. */

typedef float vfloat __attribute__((vector_size(4 * LANES)));
typedef uint32_t vint __attribute__((vector_size(4 * LANES))); /* unsigned, so that it wraps */
typedef int32_t vsigned __attribute__((vector_size(4 * LANES)));

INLINE vfloat splat(float x) { return x - (vfloat){0}; }
INLINE vint splat_int(uint32_t x) { return x + (vint){0}; }
INLINE vint bits_of(vfloat x) { return (vint)x; }
INLINE vfloat from_bits(vint x) { return (vfloat)x; }
INLINE vfloat vto_float(vint x) { return __builtin_convertvector((vsigned)x, vfloat); }
INLINE vint vshift_right(vint x, vint count) { return (vint)((vsigned)x >> (vsigned)count); }

/* Loads and stores of the first n lanes, for a path that has only whole ones. */
#define PARTIAL_BY_COPY(size, type)                             \
  INLINE vint load_##size(const void *from, int n) {            \
    if (n == LANES) return load_all_##size(from);               \
    type lanes[LANES] = {0};                                    \
    memcpy(lanes, from, (size_t)n * sizeof(type));              \
    return load_all_##size(lanes);                              \
  }                                                             \
  INLINE void store_##size(void *to, vint x, int n) {           \
    type lanes[LANES];                                          \
    store_all_##size(n == LANES ? to : lanes, x);               \
    if (n < LANES) memcpy(to, lanes, (size_t)n * sizeof(type)); \
  }

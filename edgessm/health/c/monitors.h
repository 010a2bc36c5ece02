/* What the monitors read from a state and from the model's surprise. They need no float twin. */

enum { NORM, SATURATION, COSINE, READINGS };

/* One recurrent tensor among the decoded values. */
typedef struct {
  uint32_t first, count, layer;
  float ceiling; /* a magnitude that few of its values reach in a healthy session */
  float limits[READINGS];
} watch;

/* A one-sided CUSUM: it adds up how far each surprise lies above `slack`, counting `most` at most. */
typedef struct {
  float slack, most, limit;
} change_detector;

/* Sums run in 8 lanes, in one order on every CPU, so that all take the same actions. */
enum { SUM_LANES = 8 };
typedef struct {
  float old_squares[SUM_LANES], squares[SUM_LANES], products[SUM_LANES], beyond[SUM_LANES];
} lane_sums;

INLINE void add_to_lane(lane_sums *sums, int lane, float before, float after, float ceiling) {
  sums->old_squares[lane] += before * before;
  sums->squares[lane] += after * after;
  sums->products[lane] += before * after;
  sums->beyond[lane] += fabsf(after) > ceiling ? 1.0f : 0.0f;
}

INLINE float total(const float lanes[SUM_LANES]) {
  float sum = 0;
  for (int lane = 0; lane < SUM_LANES; lane++) sum += lanes[lane];
  return sum;
}

/* Updates `readings` from the values before and after one event. */
INLINE void read_tensor(float readings[READINGS], const watch *w, const float *before,
                        const float *after) {
  lane_sums sums = {{0}, {0}, {0}, {0}};
  before += w->first, after += w->first;
  uint32_t at = 0;
  for (; at + SUM_LANES <= w->count; at += SUM_LANES, before += SUM_LANES, after += SUM_LANES)
    for (int lane = 0; lane < SUM_LANES; lane++)
      add_to_lane(&sums, lane, before[lane], after[lane], w->ceiling);
  for (; at < w->count; at++) add_to_lane(&sums, 0, *before++, *after++, w->ceiling);

  const float history = total(sums.old_squares), now = total(sums.squares);
  const float product = total(sums.products), update = now - 2 * product + history;
  const float cosine = (product - history) / (sqrtf(history) * sqrtf(update));
  readings[NORM] = now < INFINITY ? sqrtf(now / (float)w->count) : INFINITY;
  readings[SATURATION] = total(sums.beyond) / (float)w->count;
  /* One event's cosine is mostly noise. With no history or no update, there is none. */
  if (fabsf(cosine) <= 1) readings[COSINE] += 0.25f * (cosine - readings[COSINE]);
}

INLINE float next_change(float change, float surprise, const change_detector *detector) {
  const float excess = surprise - detector->slack;
  change += excess < detector->most ? excess : detector->most;
  return change < 0 ? 0 : change < detector->limit ? change : detector->limit;
}

/* What a policy keeps beside the model's state, and the ways in which it recovers that state.
 *
 * This layer sees only bytes and a step function. "guard_shape.h" says where things lie. */

/* A monitor pass needs two decoded states. Recovery needs a stored one, and an event to replay. */
typedef struct {
  _Alignas(64) float before[GUARD_VALUES];
  _Alignas(64) float after[GUARD_VALUES];
  _Alignas(64) unsigned char model[GUARD_MODEL_ROOM];
  _Alignas(8) unsigned char event[GUARD_EVENT_BYTES + 8];
  float outputs[GUARD_OUTPUTS];
} policy_workspace;

/* The model without a policy. `step` returns 0, a refusal, or GUARD_NOT_FINITE_CODE. */
typedef struct {
  const void *model;
  int (*step)(const void *model, void *state, const void *event, void *outputs);
  void (*decode)(const void *model, const void *state, void *values);
  const unsigned char *initial;
  int lanes;
  policy_workspace *work;
} guarded;

typedef struct {
  uint32_t events; /* since the last periodic reset, or the last monitor pass */
  uint32_t strikes; /* monitor passes in a row that found a reading past its limit */
  uint32_t held; /* the layers that were recovered and have not passed the monitors since */
  uint32_t logged; /* events since the snapshot */
  uint32_t action, reason, layers; /* for the next outputs to report */
  float change;
  digest spare; /* of the snapshot or standby, and of the log after it */
  float readings[GUARD_WATCH_ROOM][READINGS];
} tally;

typedef struct MAY_ALIAS {
  unsigned char model[GUARD_MODEL_ROOM];
  tally tally;
  digest digests[GUARD_SPANS];
} guard_stream;
_Static_assert(sizeof(guard_stream) <= GUARD_PARITY_AT, "the manifest leaves room for the tally");

/* A line of parity follows. Only rollback and standby have the bytes after that. */
INLINE unsigned char *spare_of(guard_stream *s) {
  return (unsigned char *)s + GUARD_PARITY_AT + LINE_BYTES;
}
INLINE size_t log_end(const guard_stream *s) {
  return GUARD_MODEL_ROOM + (size_t)s->tally.logged * GUARD_EVENT_BYTES;
}
INLINE int has_spare(const policy *p) { return p->kind == ROLLBACK || p->kind == STANDBY; }
INLINE int has_monitors(const policy *p) { return p->kind == ADAPTIVE || has_spare(p); }

INLINE void seal(const guarded *g, guard_stream *s) {
  unsigned char *bytes = (unsigned char *)s;
  BY_WIDTH(g->lanes, digest_spans)(s->digests, bytes);
  BY_WIDTH(g->lanes, parity_of)(bytes + GUARD_PARITY_AT, bytes);
}

/* The layers that do not match their digests. */
INLINE uint32_t damaged_layers(const guarded *g, const guard_stream *s) {
  digest found[GUARD_SPANS];
  BY_WIDTH(g->lanes, digest_spans)(found, (const unsigned char *)s);
  uint32_t layers = 0;
  UNROLLED for (int at = 0; at < GUARD_SPANS; at++)
    if (!same_digest(found[at], s->digests[at])) layers |= spans[at].layer;
  return layers;
}

INLINE int span_is_whole(const guarded *g, const guard_stream *s, int at) {
  const unsigned char *bytes = (const unsigned char *)s + spans[at].start;
  return same_digest(BY_WIDTH(g->lanes, digest_of)(bytes, spans[at].size), s->digests[at]);
}

/* The parity says which bits of a line have changed, and the digests which line that was. */
KERNEL int repair_line(const guarded *g, guard_stream *s) {
  unsigned char *bytes = (unsigned char *)s, changed[LINE_BYTES];
  BY_WIDTH(g->lanes, parity_of)(changed, bytes);
  add_line(changed, bytes + GUARD_PARITY_AT);
  int first = 0;
  while (first < GUARD_SPANS - 1 && span_is_whole(g, s, first)) first++;
  const size_t start = spans[first].start, stop = start + spans[first].size;
  for (size_t at = start - start % LINE_BYTES; at < GUARD_PARITY_AT; at += LINE_BYTES) {
    if (at >= stop && at + LINE_BYTES <= offsetof(guard_stream, digests)) continue;
    add_line(bytes + at, changed);
    if (span_is_whole(g, s, first) && !damaged_layers(g, s)) return 1;
    add_line(bytes + at, changed);
  }
  return 0;
}

INLINE digest digest_of_spare(const guarded *g, guard_stream *s) {
  return BY_WIDTH(g->lanes, digest_of)(spare_of(s), log_end(s));
}

INLINE int spare_is_whole(const guarded *g, guard_stream *s) {
  return s->tally.logged <= GUARD_LOG_EVENTS && same_digest(s->tally.spare, digest_of_spare(g, s));
}

KERNEL void renew_spare(const guarded *g, guard_stream *s) {
  memcpy(spare_of(s), s->model, GUARD_MODEL_ROOM);
  s->tally.logged = 0;
  s->tally.spare = digest_of_spare(g, s);
}

/* Of several actions at one event, the most drastic is reported. */
INLINE void note(guard_stream *s, uint32_t action, uint32_t reason, uint32_t layers) {
  if (action > s->tally.action) s->tally.action = action, s->tally.reason = reason;
  s->tally.layers |= layers & ALL_LAYERS;
}

KERNEL void reset_layers(const guarded *g, unsigned char *model, uint32_t layers) {
  for (const span *part = spans; part < spans + GUARD_SPANS; part++)
    if (part->layer & layers & ~TALLY)
      memcpy(model + part->start, g->initial + part->start, part->size);
}

/* Rebuilds the state from the snapshot and the log, or from the standby. Returns 0 if it cannot. */
KERNEL int from_spare(const guarded *g, const policy *p, guard_stream *s, unsigned char *model) {
  if (!has_spare(p) || !spare_is_whole(g, s)) return 0;
  memcpy(model, spare_of(s), GUARD_MODEL_ROOM);
  unsigned char *event = g->work->event;
  for (size_t at = GUARD_MODEL_ROOM; at < log_end(s); at += GUARD_EVENT_BYTES) {
    memcpy(event, spare_of(s) + at, GUARD_EVENT_BYTES);
    if (g->step(g->model, model, event, g->work->outputs)) return 0;
  }
  return 1;
}

/* Returns 0 if there is no second copy, or if it agrees with a state that alarmed a monitor: then
 * the events are to blame. */
KERNEL int restore(const guarded *g, const policy *p, guard_stream *s, uint32_t reason, uint32_t layers) {
  unsigned char *other = g->work->model;
  if (!from_spare(g, p, s, other)) return 0;
  if (reason != CHECKSUM_REASON && memcmp(other, s->model, GUARD_MODEL_ROOM) == 0) return 0;
  memcpy(s->model, other, GUARD_MODEL_ROOM);
  note(s, p->kind == ROLLBACK ? DID_ROLLBACK : DID_TAKEOVER, reason, layers);
  renew_spare(g, s);
  return 1;
}

KERNEL void recover(const guarded *g, const policy *p, guard_stream *s, uint32_t reason, uint32_t layers) {
  if (restore(g, p, s, reason, layers)) return;
  reset_layers(g, s->model, layers);
  note(s, DID_RESET, reason, layers);
  if (has_spare(p)) renew_spare(g, s);
}

KERNEL void mend_damage(const guarded *g, const policy *p, guard_stream *s, uint32_t layers) {
  if (layers && repair_line(g, s)) {
    note(s, DID_REPAIR, CHECKSUM_REASON, layers);
  } else if (layers) {
    if (layers & TALLY) memset(&s->tally, 0, sizeof s->tally);
    recover(g, p, s, CHECKSUM_REASON, layers);
  }
  if (has_spare(p) && !spare_is_whole(g, s)) renew_spare(g, s), note(s, DID_REPAIR, CHECKSUM_REASON, 0);
  seal(g, s);
}

/* Checks the stored bytes, and recovers what has changed since the last event. */
INLINE void mend_guarded(const guarded *g, const policy *p, guard_stream *s) {
  if (!has_monitors(p)) return;
  const uint32_t layers = damaged_layers(g, s);
  if (layers || (has_spare(p) && !spare_is_whole(g, s))) mend_damage(g, p, s, layers);
}

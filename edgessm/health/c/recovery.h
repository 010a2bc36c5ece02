/* What a policy keeps beside the model's state, and the cures that it has.
 *
 * This layer sees only bytes and a step function. "guard_shape.h" says where things lie. */

/* The model without a policy. `step` returns 0, a refusal, or GUARD_NOT_FINITE. */
typedef struct {
  const void *model;
  int (*step)(const void *model, void *state, const void *event, void *outputs);
  void (*decode)(const void *model, const void *state, void *values);
  const unsigned char *initial;
  int lanes;
} guarded;

typedef struct {
  uint32_t events; /* since the last periodic reset, or the last look */
  uint32_t strikes; /* looks in a row that found a reading past its limit */
  uint32_t held; /* the layers that were cured and have not looked healthy since */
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
} guard_state;
_Static_assert(sizeof(guard_state) <= GUARD_SPARE_AT, "the manifest leaves room for the tally");

/* Only rollback and standby have these bytes. */
INLINE unsigned char *spare_of(guard_state *s) { return (unsigned char *)s + GUARD_SPARE_AT; }
INLINE size_t log_end(const guard_state *s) {
  return GUARD_MODEL_ROOM + (size_t)s->tally.logged * GUARD_EVENT_BYTES;
}
INLINE int has_spare(const policy *p) { return p->kind == ROLLBACK || p->kind == STANDBY; }
INLINE int has_monitors(const policy *p) { return p->kind == ADAPTIVE || has_spare(p); }

INLINE digest digest_of_span(const guarded *g, const guard_state *s, int at) {
  return digest_of((const unsigned char *)s + spans[at].start, spans[at].size, g->lanes);
}

INLINE void seal(const guarded *g, guard_state *s) {
  UNROLLED for (int at = 0; at < GUARD_SPANS; at++) s->digests[at] = digest_of_span(g, s, at);
}

INLINE void seal_spare(const guarded *g, guard_state *s) {
  s->tally.spare = digest_of(spare_of(s), log_end(s), g->lanes);
}

INLINE int spare_is_whole(const guarded *g, guard_state *s) {
  return s->tally.logged <= GUARD_LOG_EVENTS &&
         same_digest(s->tally.spare, digest_of(spare_of(s), log_end(s), g->lanes));
}

KERNEL void renew_spare(const guarded *g, guard_state *s) {
  memcpy(spare_of(s), s->model, GUARD_MODEL_ROOM);
  s->tally.logged = 0;
  seal_spare(g, s);
}

/* Of several actions at one event, the most drastic is reported. */
INLINE void note(guard_state *s, uint32_t action, uint32_t reason, uint32_t layers) {
  if (action > s->tally.action) s->tally.action = action, s->tally.reason = reason;
  s->tally.layers |= layers & ALL_LAYERS;
}

KERNEL void reset_layers(const guarded *g, unsigned char *model, uint32_t layers) {
  for (const span *part = spans; part < spans + GUARD_SPANS; part++)
    if (part->layer & layers & ~TALLY)
      memcpy(model + part->start, g->initial + part->start, part->size);
}

/* The state as the snapshot and the log, or the standby, have it. Returns 0 if they are no use. */
KERNEL int recovered(const guarded *g, const policy *p, guard_state *s, unsigned char *model) {
  if (!has_spare(p) || !spare_is_whole(g, s)) return 0;
  memcpy(model, spare_of(s), GUARD_MODEL_ROOM);
  _Alignas(8) unsigned char event[GUARD_EVENT_BYTES + 8];
  float outputs[GUARD_OUTPUTS];
  for (size_t at = GUARD_MODEL_ROOM; at < log_end(s); at += GUARD_EVENT_BYTES) {
    memcpy(event, spare_of(s) + at, GUARD_EVENT_BYTES);
    if (g->step(g->model, model, event, outputs)) return 0;
  }
  return 1;
}

/* If the second copy agrees with a state that alarmed a monitor, the events are to blame, and only
 * forgetting them helps. */
KERNEL void cure(const guarded *g, const policy *p, guard_state *s, uint32_t reason, uint32_t layers) {
  _Alignas(64) unsigned char other[GUARD_MODEL_ROOM];
  if (recovered(g, p, s, other) && (reason == BY_CHECKSUM || memcmp(other, s->model, sizeof other))) {
    memcpy(s->model, other, sizeof other);
    note(s, p->kind == ROLLBACK ? DID_ROLLBACK : DID_TAKEOVER, reason, layers);
  } else {
    reset_layers(g, s->model, layers);
    note(s, DID_RESET, reason, layers);
  }
  if (has_spare(p)) renew_spare(g, s);
}

KERNEL void mend_damage(const guarded *g, const policy *p, guard_state *s) {
  uint32_t repaired = 0, damaged = 0;
  for (int at = 0; at < GUARD_SPANS; at++) {
    const digest found = digest_of_span(g, s, at);
    if (same_digest(found, s->digests[at])) continue;
    unsigned char *bytes = (unsigned char *)s + spans[at].start;
    *(repair_bit(bytes, spans[at].size, found, s->digests[at]) ? &repaired : &damaged) |= spans[at].layer;
  }
  if (damaged & TALLY) memset(&s->tally, 0, sizeof s->tally);
  if (repaired) note(s, DID_REPAIR, BY_CHECKSUM, repaired);
  if (damaged) cure(g, p, s, BY_CHECKSUM, damaged);
  if (has_spare(p) && !spare_is_whole(g, s)) renew_spare(g, s), note(s, DID_REPAIR, BY_CHECKSUM, 0);
  seal(g, s);
}

/* Checks the stored bytes, and cures what has changed since the last event. */
INLINE void guard_mend(const guarded *g, const policy *p, guard_state *s) {
  if (!has_monitors(p)) return;
  int whole = !has_spare(p) || spare_is_whole(g, s);
  UNROLLED for (int at = 0; at < GUARD_SPANS; at++)
    whole &= same_digest(digest_of_span(g, s, at), s->digests[at]);
  if (!whole) mend_damage(g, p, s);
}

/* Gives damaged weights and saved states to the loaders of the bundle "log". Each lies in a block
 * of exactly its size, so that the sanitizers see any read past it. Prints how many were refused. */
#include <assert.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "log.h"

enum { TRIALS = 1000, SEAL_BYTES = 32 };

static _Alignas(64) unsigned char weights[LOG_WEIGHTS_BYTES];
static unsigned char saved[LOG_SAVED_BYTES];

/* A copy that is shorter, longer, or has one bit changed, in its seal or anywhere. */
static unsigned char *damaged(const unsigned char *whole, size_t *size, int trial) {
  const size_t full = *size, sizes[] = {(size_t)trial / 5 % 64, rand() % full, full + 1, full, full};
  *size = sizes[trial % 5];
  unsigned char *copy = calloc(*size, 1);
  if (*size) memcpy(copy, whole, *size < full ? *size : full);
  if (*size == full) copy[rand() % (trial % 2 ? SEAL_BYTES : full)] ^= 1 << rand() % 8;
  return copy;
}

int main(int argc, char **argv) {
  FILE *file = fopen(argv[argc - 1], "rb");
  assert(fread(weights, 1, sizeof weights, file) == sizeof weights);
  fclose(file);
  log_model model, other;
  log_state state, before;
  log_outputs outputs;
  assert(log_init(&model, weights, sizeof weights) == LOG_OK);
  log_reset(&model, &state);
  log_save(&state, saved);
  memcpy(&before, &state, sizeof state);

  int refused = 0;
  for (int trial = 0; trial < TRIALS; trial++) {
    size_t weights_size = sizeof weights, saved_size = sizeof saved;
    unsigned char *bad_weights = damaged(weights, &weights_size, trial);
    unsigned char *bad_saved = damaged(saved, &saved_size, trial);
    refused += log_init(&other, bad_weights, weights_size) == LOG_BAD_WEIGHTS;
    refused += log_load(&state, bad_saved, saved_size) == LOG_BAD_SAVED_STATE;
    assert(memcmp(&state, &before, LOG_STATE_BYTES) == 0);
    free(bad_weights), free(bad_saved);
  }
  assert(log_init(&other, NULL, sizeof weights) == LOG_BAD_WEIGHTS);
  assert(log_load(&state, NULL, sizeof saved) == LOG_BAD_SAVED_STATE);

  /* A checksum says nothing about who wrote a state, so any bytes must be safe to step from. */
  for (int trial = 0; trial < TRIALS; trial++) {
    unsigned char *bytes = (unsigned char *)&before;
    for (int count = 0; count < 4; count++) bytes[rand() % LOG_STATE_BYTES] = (unsigned char)rand();
    log_save(&before, saved);
    assert(log_load(&state, saved, sizeof saved) == LOG_OK);
    log_step(&model, &state, &(log_event){.time = 1, .time_is_gap = 1}, &outputs);
    if (trial % 50 == 0) log_reset(&model, &before);
  }
  printf("%d of %d\n", refused, 2 * TRIALS);
}

/* Damages a stream's state, and prints each report and a final output, on the path in argv[2]. */
#include <stdio.h>
#include <string.h>

#include "guarded.h"

int main(int argc, char **argv) {
  static _Alignas(64) unsigned char weights[GUARDED_WEIGHTS_BYTES];
  static guarded_state state;
  FILE *file = argc == 3 ? fopen(argv[1], "rb") : NULL;
  guarded_model model;
  if (!file || guarded_init(&model, weights, fread(weights, 1, sizeof weights, file))) return 2;
  if (fclose(file) || guarded_use_path(&model, argv[2])) return 2;

  guarded_outputs out;
  guarded_reset(&model, &state);
  for (int i = 0; i < 100; i++) {
    if (i == 40) ((unsigned char *)&state)[7] ^= 16;
    if (i == 50) memset(&state, 0x55, 200);
    const guarded_event event = {.time = 0.5 * i, .type = i % 5};
    if (guarded_step(&model, &state, &event, &out)) return 1;
    if (out.action != GUARDED_ACTION_NONE)
      printf("%d %s %s\n", i, guarded_explain_action(out.action), guarded_explain_reason(out.reason));
  }
  printf("%.9g\n", out.surprise);
  return 0;
}

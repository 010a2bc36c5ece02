// A user's program. It replays events from a file, tries bad input, and writes what it got.
#include <cmath>
#include <cstring>
#include <ctime>
#include <fstream>
#include <iostream>
#include <iterator>
#include <vector>

#include "log.h"

#define REQUIRE(condition) \
  if (!(condition)) return std::cerr << "failed: " #condition "\n", 1

static std::vector<char> contents(const char *path) {
  std::ifstream file(path, std::ios::binary);
  return {std::istreambuf_iterator<char>(file), {}};
}

int main(int, char **argv) {  // weights, path, events, results
  std::vector<char> weights = contents(argv[1]), bytes = contents(argv[3]);
  log_model model;
  REQUIRE(log_init(&model, weights.data(), weights.size() - 4) == LOG_BAD_WEIGHTS);
  weights[1000] ^= 1;
  REQUIRE(log_init(&model, weights.data(), weights.size()) == LOG_BAD_WEIGHTS);
  weights[1000] ^= 1;
  REQUIRE(log_init(&model, weights.data(), weights.size()) == LOG_OK);
  REQUIRE(log_use_path(&model, "abacus") == LOG_BAD_PATH);
  REQUIRE(log_use_path(&model, argv[2]) == LOG_OK);

  std::vector<log_event> events(bytes.size() / sizeof(log_event));
  std::memcpy(events.data(), bytes.data(), bytes.size());
  std::vector<log_outputs> outputs(events.size());
  log_state state;
  log_reset(&model, &state);
  REQUIRE(log_run(&model, &state, events.data(), outputs.data(), events.size()) == events.size());

  const double now = events.back().time;
  const struct { log_event event; log_status status; } refused[] = {
      {{now, 0, 5}, LOG_BAD_ID},           {{now, 0, -1}, LOG_BAD_ID},
      {{NAN, 0, 1}, LOG_NOT_FINITE},       {{INFINITY, 1, 1}, LOG_NOT_FINITE},
      {{1e300, 0, 1}, LOG_NOT_FINITE},     {{now - 1e-3, 0, 1}, LOG_TIME_REVERSED},
      {{-1e-9, 1, 1}, LOG_TIME_REVERSED}};
  for (const auto &bad : refused)
    REQUIRE(log_step(&model, &state, &bad.event, &outputs[0]) == bad.status);
  log_forecast forecast;
  REQUIRE(log_peek(&model, &state, -1, &forecast) == LOG_TIME_REVERSED);
  REQUIRE(log_peek(&model, &state, 2.5, &forecast) == LOG_OK);

  unsigned char saved[LOG_SAVED_BYTES];
  log_save(&state, saved);
  for (size_t at : {size_t{0}, size_t{8}, size_t{12}, size_t{28}, sizeof saved - 1}) {
    saved[at] ^= 4;
    REQUIRE(log_load(&state, saved, sizeof saved) == LOG_BAD_SAVED_STATE);
    saved[at] ^= 4;
  }
  REQUIRE(log_load(&state, saved, 10) == LOG_BAD_SAVED_STATE);
  REQUIRE(log_load(&state, saved, sizeof saved) == LOG_OK);
  log_save(&state, saved);

  std::ofstream results(argv[4], std::ios::binary);
  results.write(reinterpret_cast<char *>(outputs.data()), outputs.size() * sizeof(log_outputs));
  results.write(reinterpret_cast<char *>(&forecast), sizeof forecast);
  results.write(reinterpret_cast<char *>(saved), sizeof saved);
}

/* An early output is copied back and read while the rest of the network still computes. No stream or event is the
 * caller's to manage: MXPredGetOutput waits for just that output.   Usage: early_output [cpu|gpu] [trace.json] */
#include "tower.h"

int main(int argc, char **argv) {
  const MXPredOptions options = options_from(argc, argv);
  Tower tower = tower_for(&options, 64);
  tower.early_layer = 2;
  const uint32_t size = tower_size(tower);
  PredictorHandle predictor = tower_create(tower, &options);
  MXPredProfilerHandle profiler;
  CHECK(MXPredProfilerCreate(&profiler));
  float *input = tower_input(tower, 0), *early = tower_input(tower, 0), *late = tower_input(tower, 0);

  /* One pass to warm up, one to time, and one to profile. */
  for (int pass = 0; pass < 3; pass++) {
    if (pass == 2) CHECK(MXPredSetProfiler(predictor, profiler));
    int late_was_ready;
    CHECK(MXPredSetInput(predictor, "data", input, size));
    const double start = now_us();
    CHECK(MXPredForward(predictor));
    CHECK(MXPredGetOutput(predictor, 0, early, size));
    const double early_us = now_us() - start;
    CHECK(MXPredIsOutputReady(predictor, 1, &late_was_ready));
    CHECK(MXPredGetOutput(predictor, 1, late, size));
    const double late_us = now_us() - start;
    REQUIRE(tower_holds(tower, early, tower.early_layer) && tower_holds(tower, late, tower.layers));
    if (pass != 1) continue;
    printf("output 0 was read after %.0f us, when output 1 was %s\n", early_us,
           late_was_ready ? "ready too" : "still being computed");
    printf("output 1 was read after %.0f us\n", late_us);
  }
  if (argc > 2) report_profile(profiler, argc, argv);

  CHECK(MXPredFree(predictor) | MXPredProfilerFree(profiler));
  free(input);
  free(early);
  free(late);
  return 0;
}

/* A network in two parts, and how to time each. A clock around the calls gives the first part nothing and the second
 * everything; MXPredGetRunTime gives each its own.   Usage: chained_parts [cpu|gpu] [trace.json] */
#include "tower.h"

static void print_times(const char *name, PredictorHandle part, double clock_us) {
  double queued_us, compute_us;
  CHECK(MXPredGetRunTime(part, &queued_us, &compute_us));
  printf("%-18s %10.0f %10.0f %10.0f\n", name, clock_us, queued_us, compute_us);
}

int main(int argc, char **argv) {
  MXPredOptions options = options_from(argc, argv);
  const Tower front = tower_for(&options, 9), back = tower_for(&options, 3);
  const uint32_t size = tower_size(front), intermediate = 0;
  PredictorHandle second = tower_create(back, &options);
  options.lazy_outputs = &intermediate; /* Nobody reads it, so it need never leave the GPU. */
  options.num_lazy_outputs = 1;
  PredictorHandle first = tower_create(front, &options);
  MXPredProfilerHandle profiler;
  CHECK(MXPredProfilerCreate(&profiler));
  float *input = tower_input(front, 0), *answer = tower_input(back, 0);

  /* One pass to warm up, one to time, and one to profile, which slows it a little. */
  for (int pass = 0; pass < 3; pass++) {
    if (pass == 2) CHECK(MXPredSetProfiler(first, profiler) | MXPredSetProfiler(second, profiler));
    CHECK(MXPredSetInput(first, "data", input, size));
    const double start = now_us();
    CHECK(MXPredForward(first));
    const double between = now_us();
    CHECK(MXPredSetInputFromOutput(second, "data", first, 0));
    CHECK(MXPredForward(second));
    CHECK(MXPredGetOutput(second, 0, answer, size));
    const double end = now_us();
    REQUIRE(tower_holds(back, answer, front.layers + back.layers));
    if (pass != 1) continue;
    printf("%-18s %10s %10s %10s\n", "microseconds", "by clock", "queued", "computing");
    print_times("first, 9 layers", first, between - start);
    print_times("second, 3 layers", second, end - between);
  }

  /* On a GPU the input goes up and the answer comes down, with no copy between the parts. */
  const char *table;
  CHECK(MXPredProfilerGetTable(profiler, &table));
  REQUIRE(occurrences(table, "upload") <= 1 && occurrences(table, "download") <= 1);
  report_profile(profiler, argc, argv);

  CHECK(MXPredFree(first) | MXPredFree(second) | MXPredProfilerFree(profiler));
  free(input);
  free(answer);
  return 0;
}

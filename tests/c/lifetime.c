/* Rounds of create, reshape, run and free leave memory, threads and descriptors flat.
 * Usage: lifetime [cpu|gpu] [rounds] */
#include "support.h"

static void count_call(PredictorHandle predictor, int status, void *calls) {
  (void)predictor, (void)status;
  ++*(long *)calls;
}

static void round_trip(const MXPredOptions *options, int round, long *calls) {
  Tower tower = {2, 16, 2, 0};
  PredictorHandle original = tower_create(tower, options), reshaped;
  tower.batch = 1 + (uint32_t)round % 40;
  const char *key = "data";
  const uint32_t ends[] = {0, 2}, shape[] = {tower.batch, tower.width};
  int fd;
  CHECK(MXPredReshape(1, &key, ends, shape, original, &reshaped));
  CHECK(MXPredGetEventFd(reshaped, &fd));
  CHECK(MXPredForwardAsync(original, count_call, calls));
  CHECK(MXPredFree(original));
  run_tower(reshaped, tower, round);
  CHECK(MXPredFree(reshaped));
}

int main(int argc, char **argv) {
  const MXPredOptions options = options_from(argc, argv);
  const int rounds = argc > 2 ? atoi(argv[2]) : 5000, warm_up = 500;
  long calls = 0;
  for (int round = 0; round < warm_up; round++) round_trip(&options, round, &calls);
  const Usage before = usage();
  for (int round = 0; round < rounds; round++) round_trip(&options, round, &calls);
  REQUIRE(calls == warm_up + rounds);
  printf("%d rounds: ", rounds);
  require_flat(before, 1024);
  return 0;
}

/* Many requests from one thread: a clone for each in flight, and poll() on their descriptors.
 * Usage: event_loop [cpu|gpu] */
#include <poll.h>

#include "tower.h"

enum { IN_FLIGHT = 4, REQUESTS = 24 };

static void submit(PredictorHandle clone, Tower tower, float *scratch, int request) {
  tower_fill(tower, scratch, request);
  CHECK(MXPredSetInput(clone, "data", scratch, tower_size(tower)));
  CHECK(MXPredForwardAsync(clone, NULL, NULL));
}

int main(int argc, char **argv) {
  MXPredOptions options = options_from(argc, argv);
  options.num_threads = 1; /* The cores are shared out among the requests, and not within each. */
  const Tower tower = tower_for(&options, 2);
  float *data = tower_input(tower, 0);

  PredictorHandle clones[IN_FLIGHT] = {tower_create(tower, &options)};
  struct pollfd watched[IN_FLIGHT];
  int serving[IN_FLIGHT], submitted = 0;
  for (int i = 0; i < IN_FLIGHT; i++) {
    if (i > 0) CHECK(MXPredClone(clones[0], &clones[i]));
    CHECK(MXPredGetEventFd(clones[i], &watched[i].fd));
    watched[i].events = POLLIN;
    submit(clones[i], tower, data, serving[i] = submitted++);
  }

  for (int answered = 0; answered < REQUESTS;) {
    REQUIRE(poll(watched, IN_FLIGHT, -1) > 0);
    for (int i = 0; i < IN_FLIGHT; i++) {
      int ready = 0;
      if (watched[i].revents) CHECK(MXPredIsReady(clones[i], &ready)); /* This clears the descriptor. */
      if (!ready) continue;
      CHECK(MXPredGetOutput(clones[i], 0, data, tower_size(tower)));
      REQUIRE(tower_holds(tower, data, serving[i] + tower.layers));
      answered++;
      if (submitted < REQUESTS) submit(clones[i], tower, data, serving[i] = submitted++);
    }
  }
  printf("one thread served %d requests, %d at a time\n", REQUESTS, IN_FLIGHT);

  for (int i = 0; i < IN_FLIGHT; i++) CHECK(MXPredFree(clones[i]));
  free(data);
  return 0;
}

/* Three ways to get an answer: block, poll, or be called back.   Usage: three_ways [cpu|gpu] */
#include <pthread.h>
#include <unistd.h>

#include "tower.h"

typedef struct Request {
  float *answer;
  uint32_t size;
  int done;
  pthread_mutex_t lock;
  pthread_cond_t changed;
} Request;

/* Runs on a thread of the library's. The run has finished, so reading it does not wait. */
static void on_finished(PredictorHandle predictor, int status, void *user_data) {
  Request *request = user_data;
  CHECK(status);
  CHECK(MXPredGetOutput(predictor, 0, request->answer, request->size));
  pthread_mutex_lock(&request->lock);
  request->done = 1;
  pthread_cond_signal(&request->changed);
  pthread_mutex_unlock(&request->lock);
}

int main(int argc, char **argv) {
  const MXPredOptions options = options_from(argc, argv);
  const Tower tower = tower_for(&options, 16);
  const uint32_t size = tower_size(tower);
  PredictorHandle predictor = tower_create(tower, &options);
  float *data = tower_input(tower, 1);

  CHECK(MXPredSetInput(predictor, "data", data, size));
  const double start = now_us();
  CHECK(MXPredForward(predictor));
  const double submitted = now_us();
  CHECK(MXPredGetOutput(predictor, 0, data, size));
  printf("blocking: forward took %.0f us, and the wait %.0f us\n", submitted - start, now_us() - submitted);
  REQUIRE(tower_holds(tower, data, 1 + tower.layers));

  tower_fill(tower, data, 2);
  CHECK(MXPredSetInput(predictor, "data", data, size));
  CHECK(MXPredForward(predictor));
  int chores = 0;
  for (int ready; CHECK(MXPredIsReady(predictor, &ready)), !ready; chores++) usleep(100);
  CHECK(MXPredGetOutput(predictor, 0, data, size));
  printf("polling:  %d other chores were done meanwhile\n", chores);
  REQUIRE(tower_holds(tower, data, 2 + tower.layers));

  tower_fill(tower, data, 3);
  Request request = {data, size, 0, PTHREAD_MUTEX_INITIALIZER, PTHREAD_COND_INITIALIZER};
  CHECK(MXPredSetInput(predictor, "data", data, size));
  CHECK(MXPredForwardAsync(predictor, on_finished, &request));
  pthread_mutex_lock(&request.lock);
  while (!request.done) pthread_cond_wait(&request.changed, &request.lock);
  pthread_mutex_unlock(&request.lock);
  printf("callback: the answer was delivered\n");
  REQUIRE(tower_holds(tower, data, 3 + tower.layers));

  CHECK(MXPredFree(predictor));
  free(data);
  return 0;
}

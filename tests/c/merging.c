/* Eight threads keep requests in flight on handles that merge them and run them side by side. Some requests are bad,
 * some are cancelled, and handles are freed under them. Each must get its own answer or its own failure, the counters
 * must add up, and memory must stay flat.   Usage: merging [cpu|gpu] [requests] */
#include <poll.h>
#include <pthread.h>
#include <stdatomic.h>

#include "support.h"

enum { THREADS = 8, IN_FLIGHT = 6, WIDTH = 8, MOST_ROWS = 3, MOST_LENGTH = 2 };

/* Looks indices up in the tower's weight, whose row i has its one 1 in column i + 1. */
static const char SYMBOL[] =
    "{\"nodes\":[{\"op\":\"null\",\"name\":\"ids\",\"inputs\":[]},{\"op\":\"null\",\"name\":\"turn\",\"inputs\":[]},"
    "{\"op\":\"take\",\"name\":\"rows\",\"attrs\":{\"mode\":\"raise\"},\"inputs\":[[1,0,0],[0,0,0]]}],"
    "\"arg_nodes\":[0,1],\"heads\":[[2,0,0]]}";

typedef struct Request {
  MXPredRunHandle run;
  uint32_t shape[2];
  float ids[MOST_ROWS * MOST_LENGTH];
  int is_bad, may_be_cancelled;
} Request;

/* The first is never freed or cancelled as a whole, so that its requests' fates are known. */
static _Atomic(PredictorHandle) handles[2];
static atomic_long submitted, target, owed, answered, refused;

/* Checks the request's answer or failure, and frees it. */
static void conclude(Request *request) {
  MXPredTensor y;
  if (MXPredRunGetOutput(request->run, 0, &y) == 0) {
    REQUIRE(!request->is_bad && y.ndim == 3 && y.shape[0] == request->shape[0] && y.shape[1] == request->shape[1]);
    for (uint32_t i = 0; i < y.shape[0] * y.shape[1] * WIDTH; i++) {
      REQUIRE(((const float *)y.data)[i] == (i % WIDTH == ((uint32_t)request->ids[i / WIDTH] + 1) % WIDTH));
    }
    answered++;
  } else if (MXPredGetLastErrorCode() == MXPRED_ERROR_CANCELLED) {
    REQUIRE(request->may_be_cancelled);
  } else {
    REQUIRE(request->is_bad && strstr(MXGetLastError(), "out of range"));
    refused++;
  }
  CHECK(MXPredRunFree(request->run));
  free(request);
  owed--;
}

static void on_finished(MXPredRunHandle run, int status, void *request) {
  (void)run, (void)status;
  conclude(request);
}

/* NULL if the handle has just been freed. */
static Request *submit(unsigned *state) {
  Request *request = calloc(1, sizeof(Request));
  REQUIRE(request);
  request->shape[0] = 1 + (uint32_t)rand_r(state) % MOST_ROWS;
  request->shape[1] = 1 + (uint32_t)rand_r(state) % MOST_LENGTH;
  for (int i = 0; i < MOST_ROWS * MOST_LENGTH; i++) request->ids[i] = (float)(rand_r(state) % WIDTH);
  request->is_bad = rand_r(state) % 50 == 0;
  if (request->is_bad) request->ids[0] = 99;
  const int is_exposed = request->may_be_cancelled = rand_r(state) % 4 == 0;
  const MXPredTensor input = {"ids", MXPRED_DTYPE_F32, 2, request->shape, request->ids};
  if (MXPredSubmit(handles[is_exposed], &input, 1, -1, &request->run) != 0) {
    REQUIRE(is_exposed && MXPredGetLastErrorCode() == MXPRED_ERROR_INVALID_HANDLE);
    free(request);
    return NULL;
  }
  submitted++;
  owed++;
  return request;
}

static void renew_exposed_handle(void) {
  PredictorHandle fresh;
  CHECK(MXPredClone(handles[0], &fresh));
  CHECK(MXPredFree(atomic_exchange(&handles[1], fresh)));
}

static void *work(void *random_state) {
  unsigned *state = random_state;
  while (submitted < target) {
    Request *requests[IN_FLIGHT];
    for (int i = 0; i < IN_FLIGHT; i++) requests[i] = submit(state);
    const int upset = rand_r(state) % 200;
    if (upset == 0) renew_exposed_handle();
    if (upset == 1) (void)MXPredCancel(handles[1]); /* Another thread may just have freed it. */
    if (upset >= 190) CHECK(MXPredFlush(handles[0]));
    for (int i = 0; i < IN_FLIGHT; i++) {
      if (!requests[i]) continue;
      const int way = rand_r(state) % 20;
      if (way == 0) {
        requests[i]->may_be_cancelled = 1;
        CHECK(MXPredRunCancel(requests[i]->run));
      }
      if (way % 4 == 1) CHECK(MXPredRunSetCallback(requests[i]->run, on_finished, requests[i]));
      else conclude(requests[i]);
    }
  }
  return NULL;
}

static void storm(long until) {
  static unsigned states[THREADS] = {1, 2, 3, 4, 5, 6, 7, 8};
  pthread_t threads[THREADS];
  target = until;
  for (int i = 0; i < THREADS; i++) REQUIRE(pthread_create(&threads[i], NULL, work, &states[i]) == 0);
  for (int i = 0; i < THREADS; i++) REQUIRE(pthread_join(threads[i], NULL) == 0);
  for (int tries = 0; owed > 0; tries++) REQUIRE(poll(NULL, 0, 10) == 0 && tries < 30000);
  renew_exposed_handle();
}

int main(int argc, char **argv) {
  MXPredOptions options = options_from(argc, argv);
  options.max_batch = 16;
  options.max_delay_us = 200;
  options.parallel_runs = 2;
  options.num_threads = 4;
  const long total = argc > 2 ? atol(argv[2]) : 40000;
  size_t size;
  char *weights = tower_weights((Tower){1, WIDTH, 1, 0}, &size);
  const MXPredTensorInfo input = {"ids", MXPRED_DTYPE_F32, 2, (const uint32_t[]){1, 1}};
  PredictorHandle steady;
  CHECK(MXPredCreateWithOptions(SYMBOL, weights, size, &input, 1, &options, &steady));
  free(weights);
  handles[0] = steady;
  renew_exposed_handle();

  storm(total / 4);
  const Usage before = usage();
  storm(total);

  MXPredStatistics counts;
  CHECK(MXPredGetStatistics(steady, &counts, sizeof counts));
  printf("%ld requests, %ld answered, %ld refused, %.1f a batch: ", (long)submitted, (long)answered, (long)refused,
         (double)counts.succeeded / (double)counts.batches);
  REQUIRE(answered > total / 2 && refused > total / 100 && counts.failed > 0 && counts.cancelled > 0);
  REQUIRE(counts.submitted == counts.succeeded + counts.failed + counts.cancelled);
  REQUIRE(counts.succeeded > 2 * counts.batches && counts.batch_sizes[2] > 0 && counts.batch_sizes[5] == 0);
  REQUIRE(counts.queued_us > 0 && counts.compute_us > 0);
  REFUSED(MXPredGetStatistics(steady, NULL, sizeof counts), INVALID_ARGUMENT, "out");
  REFUSED(MXPredGetStatistics(steady, &counts, 0), INVALID_ARGUMENT, "size");
#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
  require_flat(before, 1 << 20); /* A sanitizer holds freed memory back, and finds leaks by itself. */
#else
  require_flat(before, 4096);
#endif
  CHECK(MXPredFree(handles[1]));
  CHECK(MXPredFree(steady));
  return 0;
}

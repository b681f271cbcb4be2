/* What arrays and executors promise beyond MXNet's answers, which executor_client.c holds them to. */
#include <math.h>
#include <pthread.h>
#include <stdatomic.h>

#include <mxnet/c_api.h>

#include "support.h"

static const Tower SMALL = {2, 8, 3, 0}, SLOW = {64, 256, 20, 0};
static int dev_type;

typedef struct Bound {
  ExecutorHandle executor;
  NDArrayHandle data, weight, output;
} Bound;

static NDArrayHandle matrix(uint32_t rows, uint32_t columns) {
  NDArrayHandle array;
  CHECK(MXNDArrayCreate((const uint32_t[]){rows, columns}, 2, dev_type, 0, 0, &array));
  return array;
}

static void set(Tower tower, NDArrayHandle array, int seed) {
  float *values = tower_input(tower, seed);
  CHECK(MXNDArraySyncCopyFromCPU(array, values, tower_size(tower)));
  free(values);
}

static int holds(Tower tower, NDArrayHandle array, int seed) {
  float *values = tower_input(tower, 0);
  CHECK(MXNDArraySyncCopyToCPU(array, values, tower_size(tower)));
  const int is_so = tower_holds(tower, values, seed);
  free(values);
  return is_so;
}

static int is_ready(NDArrayHandle array) {
  int ready;
  CHECK(MXPredArrayIsReady(array, &ready));
  return ready;
}

static Bound bind_tower(Tower tower) {
  size_t size;
  char *json = tower_symbol(tower), *weights = tower_weights(tower, &size);
  SymbolHandle symbol;
  NDArrayHandle *list;
  uint32_t count;
  const char **keys;
  CHECK(MXSymbolCreateFromJSON(json, &symbol) || MXNDArrayLoadFromBuffer(weights, size, &count, &list, &count, &keys));
  Bound bound = {NULL, matrix(tower.batch, tower.width), list[0], NULL};
  NDArrayHandle arguments[] = {bound.data, bound.weight}, swapped[] = {bound.weight, bound.data};
  REFUSED(MXExecutorBind(symbol, dev_type, 0, 1, arguments, NULL, NULL, 0, NULL, &bound.executor), INVALID_ARGUMENT, "2 arguments");
  REFUSED(MXExecutorBind(symbol, dev_type, 0, 2, swapped, NULL, NULL, 0, NULL, &bound.executor), INVALID_MODEL, "fc1");
  CHECK(MXExecutorBind(symbol, dev_type, 0, 2, arguments, NULL, NULL, 0, NULL, &bound.executor) || MXSymbolFree(symbol));
  CHECK(MXExecutorOutputs(bound.executor, &count, &list));
  bound.output = list[0];
  free(json);
  free(weights);
  return bound;
}

static void release(Bound bound) {
  CHECK(MXExecutorFree(bound.executor) | MXNDArrayFree(bound.data) | MXNDArrayFree(bound.weight) | MXNDArrayFree(bound.output));
}

/* With at most one input, one output and one attribute. */
static int invoke(const char *name, NDArrayHandle input, NDArrayHandle output, const char *key, const char *value) {
  OpHandle op;
  NDArrayHandle *outputs = &output;
  int count = 1;
  CHECK(NNGetOpHandle(name, &op));
  return MXImperativeInvoke(op, input != NULL, &input, &count, &outputs, key != NULL, &key, &value);
}

static void count_call(NDArrayHandle array, int status, void *calls) {
  REQUIRE(status == 0 && is_ready(array));
  ++*(atomic_int *)calls;
}

static void await_calls(atomic_int *calls, int count) {
  while (*calls < count) usleep(200);
}

/* Each run reads the output of the one before it, and nothing waits until the end. */
static void forward_queues(void) {
  Bound bound = bind_tower(SLOW);
  atomic_int calls = 0;
  REQUIRE(is_ready(bound.output));
  set(SLOW, bound.data, 1);
  int was_pending = 0;
  for (int run = 0; run < 3; run++) {
    CHECK(MXExecutorForward(bound.executor, 0) || invoke("_copyto", bound.output, bound.data, NULL, NULL));
    was_pending |= !is_ready(bound.data);
  }
  CHECK(MXPredArraySetCallback(bound.output, count_call, &calls) | MXPredArraySetCallback(bound.data, count_call, &calls));
  CHECK(invoke("_set_value", NULL, bound.weight, "src", "0") || MXExecutorFree(bound.executor));
  REFUSED(MXExecutorForward(bound.executor, 0), INVALID_HANDLE, "executor");
  bound.executor = NULL;
  await_calls(&calls, 2);
  REQUIRE(was_pending && holds(SLOW, bound.output, 1 + 3 * SLOW.layers));
  CHECK(MXPredArraySetCallback(bound.output, count_call, &calls));
  REQUIRE(calls == 3);
  release(bound);
}

/* A program that holds an output's address sees the answer arrive there without another call. */
static void addresses_are_filled(void) {
  Bound bound = bind_tower(SMALL);
  volatile float *last;
  CHECK(MXNDArrayGetData(bound.output, (void **)&last));
  last += 15;
  set(SMALL, bound.data, 2);
  CHECK(MXExecutorForward(bound.executor, 0));
  while (*last == 0) usleep(200);
  REQUIRE(*last == tower_value(SMALL, 15, 2 + SMALL.layers));
  release(bound);
}

static void expect_failure(NDArrayHandle array, int status, void *calls) {
  REQUIRE(status == MXPRED_ERROR_RUN_FAILED && strstr(MXGetLastError(), "take"));
  REFUSED(MXNDArrayWaitToRead(array), RUN_FAILED, "take");
  ++*(atomic_int *)calls;
}

static void failures(void) {
  Bound bound = bind_tower(SMALL);
  OpHandle op;
  REFUSED(MXExecutorForward(bound.executor, 1), UNSUPPORTED, "training");
  REFUSED(MXNDArrayWaitToRead(bound.output), UNSUPPORTED, "training");
  REFUSED(MXExecutorBackward(bound.executor, 0, NULL), UNSUPPORTED, "training");
  REFUSED(NNGetOpHandle("sgd_update", &op), UNSUPPORTED, "training");
  REFUSED(MXDataIterBeforeFirst(NULL), UNSUPPORTED, "iterators");

  NDArrayHandle inputs[] = {bound.weight, matrix(1, 2)}, *outputs = NULL, view;
  const char *key = "mode", *value = "raise";
  int count = 0;
  atomic_int calls = 0;
  CHECK(invoke("_set_value", NULL, inputs[1], "src", "8") || NNGetOpHandle("take", &op));
  CHECK(MXImperativeInvoke(op, 2, inputs, &count, &outputs, 1, &key, &value));
  NDArrayHandle taken = outputs[0];
  CHECK(MXNDArrayReshape(taken, 2, (int[]){2, -1}, &view) || invoke("relu", view, bound.data, NULL, NULL) ||
        MXPredArraySetCallback(bound.data, expect_failure, &calls));
  await_calls(&calls, 1);

  REFUSED(invoke("relu", bound.weight, bound.data, NULL, NULL), INVALID_ARGUMENT, "shape");
  REFUSED(invoke("_copyto", bound.weight, bound.data, NULL, NULL), INVALID_ARGUMENT, "shape");
  REFUSED(invoke("clip", bound.weight, bound.weight, "colour", "1"), UNSUPPORTED, "colour");
  REFUSED(invoke("_set_value", NULL, bound.data, "src", "one"), INVALID_ARGUMENT, "one");
  REFUSED(MXNDArraySlice(bound.data, 1, 3, &view), INVALID_ARGUMENT, "rows");
  REFUSED(MXNDArrayReshape(bound.data, 1, (int[]){17}, &view), INVALID_ARGUMENT, "17");
  REFUSED(MXNDArraySyncCopyFromCPU(bound.data, &count, 1), INVALID_ARGUMENT, "16 elements");
  REFUSED(MXExecutorForward(bound.data, 0), INVALID_HANDLE, "executor");
  REQUIRE(MXNDArrayCreate((const uint32_t[]){1u << 31, 1u << 31, 4}, 3, 1, 0, 0, &view) == -1);

  set(SMALL, bound.data, 0);
  CHECK(MXExecutorForward(bound.executor, 0));
  REQUIRE(holds(SMALL, bound.output, SMALL.layers));
  CHECK(MXNDArrayFree(inputs[1]) | MXNDArrayFree(taken) | MXNDArrayFree(view));
  release(bound);
}

static void random_fills(void) {
  enum { COUNT = 10000 };
  NDArrayHandle array = matrix(1, COUNT);
  const struct {
    const char *name, *key;
    double mean, variance;
  } fills[] = {{"_random_uniform", "high", 1.5, 0.75}, {"_random_normal", "loc", 3, 1}};
  for (int which = 0; which < 2; which++) {
    const float *values;
    double mean = 0, variance = 0;
    CHECK(invoke(fills[which].name, NULL, array, fills[which].key, "3") || MXNDArrayGetData(array, (void **)&values));
    for (int i = 0; i < COUNT; i++) mean += values[i] / COUNT;
    for (int i = 0; i < COUNT; i++) variance += (values[i] - mean) * (values[i] - mean) / COUNT;
    REQUIRE(fabs(mean - fills[which].mean) < 0.05 && fabs(variance - fills[which].variance) < 0.05);
  }
  CHECK(MXNDArrayFree(array));
}

static void forward_again(NDArrayHandle array, int status, void *bound) {
  (void)array;
  REQUIRE(status == 0);
  /* The executor may be gone by now. */
  REQUIRE(MXExecutorForward(bound, 0) == 0 || MXPredGetLastErrorCode() == MXPRED_ERROR_INVALID_HANDLE);
}

/* All threads share one compiled operator, and each one's callbacks share its executor with it. */
static void *keep_busy(void *unused) {
  Bound bound = bind_tower(SMALL);
  NDArrayHandle result = matrix(SMALL.batch, SMALL.width);
  set(SMALL, bound.data, 3);
  for (int round = 0; round < 200; round++) {
    CHECK(MXExecutorForward(bound.executor, 0) || MXPredArraySetCallback(bound.output, forward_again, bound.executor));
    CHECK(invoke("relu", bound.output, result, NULL, NULL));
    REQUIRE(round % 10 || holds(SMALL, result, 3 + SMALL.layers));
  }
  CHECK(MXNDArrayFree(result));
  release(bound);
  return unused;
}

int main(int argc, char **argv) {
  dev_type = options_from(argc, argv).dev_type;
  forward_queues();
  addresses_are_filled();
  failures();
  random_fills();
  pthread_t threads[3];
  for (int i = 0; i < 3; i++) REQUIRE(pthread_create(&threads[i], NULL, keep_busy, NULL) == 0);
  for (int i = 0; i < 3; i++) REQUIRE(pthread_join(threads[i], NULL) == 0);
  return MXNotifyShutdown();
}

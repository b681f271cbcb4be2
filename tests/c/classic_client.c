/* A program that knows only MXNet's own header and its 17 functions, and prints what they give. `make drop-in` links
 * it to the real MXNet and then swaps the library under it. */
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <mxnet/c_predict_api.h>

#define OK(call) ((call) == 0 ? (void)0 : (fprintf(stderr, "line %d: %s\n", __LINE__, MXGetLastError()), exit(1)))

static const char SYMBOL[] =
    "{\"nodes\":[{\"op\":\"null\",\"name\":\"data\",\"inputs\":[]},{\"op\":\"null\",\"name\":\"w\",\"inputs\":[]},"
    "{\"op\":\"FullyConnected\",\"name\":\"fc\",\"attrs\":{\"num_hidden\":\"2\",\"no_bias\":\"True\"},"
    "\"inputs\":[[0,0,0],[1,0,0]]},{\"op\":\"softmax\",\"name\":\"odds\",\"inputs\":[[2,0,0]]}],"
    "\"arg_nodes\":[0,1],\"heads\":[[3,0,0]],\"attrs\":{\"mxnet_version\":[\"int\",10901]}}";

/* A .params file with one 2x3 array. */
static const struct __attribute__((packed)) {
  uint64_t magic, reserved, arrays;
  uint32_t layout, storage, ndim;
  int64_t shape[2];
  int32_t dev_type, dev_id, dtype;
  float values[6];
  uint64_t keys, key_length;
  char key[5];
} PARAMS = {0x112, 0, 1, 0xF993FAC9, 0, 2, {2, 3}, 1, 0, 0, {0.5f, -1, 0.25f, 1, 0.5f, -0.5f},
            1, 5, {'a', 'r', 'g', ':', 'w'}};

static const float DATA[] = {1, 2, 3, 2, 0, 1};
static const char *KEYS[] = {"data"};
static const uint32_t ENDS[] = {0, 2}, ONE_ROW[] = {1, 3}, TWO_ROWS[] = {2, 3};

#define MODEL SYMBOL, &PARAMS, sizeof PARAMS, 1, 0, 1, KEYS, ENDS, TWO_ROWS

static void print_output(const char *title, PredictorHandle predictor) {
  uint32_t *shape, ndim;
  int dtype;
  float values[4];
  OK(MXPredGetOutputShape(predictor, 0, &shape, &ndim));
  OK(MXPredGetOutputType(predictor, 0, &dtype));
  OK(MXPredGetOutput(predictor, 0, values, shape[0] * shape[1]));
  printf("%s: type %d, %u axes, %ux%u:", title, dtype, ndim, shape[0], shape[1]);
  for (uint32_t i = 0; i < shape[0] * shape[1]; i++) printf(" %.4f", values[i]);
  puts("");
}

static void run(const char *title, PredictorHandle predictor, uint32_t size) {
  OK(MXPredSetInput(predictor, "data", DATA, size));
  OK(MXPredForward(predictor));
  print_output(title, predictor);
}

static void remember(const char *name, NDArrayHandle array, void *last) {
  (void)array;
  snprintf(last, 32, "%s", name);
}

int main(void) {
  PredictorHandle plain, typed, inner, several[2], reshaped;
  const int float32 = 0;
  const char *layer = "fc";
  char last[32] = "";
  OK(MXPredCreate(MODEL, &plain));
  OK(MXPredCreateEx(MODEL, 1, KEYS, &float32, &typed));
  OK(MXPredCreatePartialOut(MODEL, 1, &layer, &inner));
  OK(MXPredCreateMultiThread(MODEL, 2, several));
  run("plain", plain, 6);
  run("inner", inner, 6);
  run("one of several", several[1], 6);
  OK(MXPredReshape(1, KEYS, ENDS, ONE_ROW, plain, &reshaped));
  run("reshaped", reshaped, 3);
  printf("an unknown key gives %d\n", MXPredSetInput(reshaped, "dtaa", DATA, 3));

  OK(MXPredSetInput(typed, "data", DATA, 6));
  for (int step = 0, left = 1; left != 0; step++) OK(MXPredPartialForward(typed, step, &left));
  print_output("in steps", typed);
  OK(MXPredSetMonitorCallback(typed, remember, last, false));
  run("monitored", typed, 6);
  printf("the last layer is %s\n", last);

  NDListHandle list;
  uint32_t length, ndim;
  const char *key;
  const float *values;
  const uint32_t *shape;
  OK(MXNDListCreate((const char *)&PARAMS, sizeof PARAMS, &list, &length));
  OK(MXNDListGet(list, 0, &key, &values, &shape, &ndim));
  printf("list of %u: %s, %u axes, %ux%u, ends in %.2f\n", length, key, ndim, shape[0], shape[1], values[5]);
  OK(MXNDListFree(list));

  PredictorHandle all[] = {plain, typed, inner, several[0], several[1], reshaped};
  for (size_t i = 0; i < sizeof all / sizeof *all; i++) OK(MXPredFree(all[i]));
  return 0;
}

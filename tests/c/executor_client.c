/* A program that predicts through MXNet's executor, as its C++ package does, and prints what it gets. It knows only
 * MXNet's own headers: `make drop-in` links it to the real MXNet and then swaps the library under it.
 * Run it in the project's root. */
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <mxnet/c_api.h>
#include <mxnet/c_predict_api.h>

#define OK(call) ((call) == 0 ? (void)0 : (fprintf(stderr, "line %d: %s\n", __LINE__, MXGetLastError()), exit(1)))
#define VARIABLE(name) "{\"op\":\"null\",\"name\":\"" name "\",\"inputs\":[]},"

enum { MOST = 16, CPU = 1 };

static const char SYMBOL[] =
    "{\"nodes\":[" VARIABLE("data") VARIABLE("conv_weight") VARIABLE("conv_bias")
    "{\"op\":\"Convolution\",\"name\":\"conv\",\"inputs\":[[0,0,0],[1,0,0],[2,0,0]],"
    "\"attrs\":{\"kernel\":\"(3, 3)\",\"num_filter\":\"4\",\"num_group\":\"2\"}},"
    VARIABLE("bn_gamma") VARIABLE("bn_beta") VARIABLE("bn_moving_mean") VARIABLE("bn_moving_var")
    "{\"op\":\"BatchNorm\",\"name\":\"bn\",\"inputs\":[[3,0,0],[4,0,0],[5,0,0],[6,0,1],[7,0,1]]},"
    "{\"op\":\"Activation\",\"name\":\"relu\",\"inputs\":[[8,0,0]],\"attrs\":{\"act_type\":\"relu\"}},"
    "{\"op\":\"elemwise_add\",\"name\":\"sum\",\"inputs\":[[9,0,0],[3,0,0]]},"
    VARIABLE("fc_weight") VARIABLE("fc_bias")
    "{\"op\":\"FullyConnected\",\"name\":\"fc\",\"inputs\":[[10,0,0],[11,0,0],[12,0,0]],\"attrs\":{\"num_hidden\":\"3\"}},"
    VARIABLE("softmax_label")
    "{\"op\":\"SoftmaxOutput\",\"name\":\"softmax\",\"inputs\":[[13,0,0],[14,0,0]]}],"
    "\"arg_nodes\":[0,1,2,4,5,6,7,11,12,14],\"heads\":[[15,0,0]],\"attrs\":{\"mxnet_version\":[\"int\",10901]}}";

typedef struct Arrays {
  uint32_t count;
  NDArrayHandle items[MOST];
} Arrays;

static size_t size_of(NDArrayHandle array) {
  int ndim;
  const int *shape;
  size_t size = 1;
  OK(MXNDArrayGetShapeEx(array, &ndim, &shape));
  while (ndim > 0) size *= (size_t)shape[--ndim];
  return size;
}

static void print_shape(int ndim, const int *shape) {
  for (int axis = 0; axis < ndim; axis++) printf("%c%d", axis ? 'x' : ' ', shape[axis]);
}

static void print(const char *title, NDArrayHandle array) {
  int ndim, dtype;
  const int *shape;
  const size_t size = size_of(array);
  float *values = malloc(size * sizeof *values);
  OK(MXNDArraySyncCopyToCPU(array, values, size) || MXNDArrayGetDType(array, &dtype));
  OK(MXNDArrayGetShapeEx(array, &ndim, &shape));
  printf("%s: type %d,", title, dtype);
  print_shape(ndim, shape);
  printf(":");
  for (size_t i = 0; i < size && i < 10; i++) printf(" %.3f", values[i]);
  puts("");
  free(values);
}

static void fill(NDArrayHandle array, int seed, float least) {
  const size_t size = size_of(array);
  float *values = malloc(size * sizeof *values);
  for (size_t i = 0; i < size; i++) values[i] = least + (float)((i * 7 + (size_t)seed * 5) % 17) / 32;
  OK(MXNDArraySyncCopyFromCPU(array, values, size));
  free(values);
}

static void print_names(const char *title, int (*list)(SymbolHandle, uint32_t *, const char ***), SymbolHandle symbol) {
  uint32_t count;
  const char **names;
  OK(list(symbol, &count, &names));
  printf("%s:", title);
  for (uint32_t i = 0; i < count; i++) printf(" %s", names[i]);
  puts("");
}

/* Makes an array for each argument and each auxiliary state, of the shape that follows from that of the data. */
static void make_arrays(SymbolHandle symbol, uint32_t rank, const int *data_shape, Arrays *arguments, Arrays *states) {
  const char *key = "data";
  const uint32_t ends[] = {0, rank};
  uint32_t counts[3];
  const int *ndims[3], **shapes[3];
  int complete;
  OK(MXSymbolInferShapeEx(symbol, 1, &key, ends, data_shape, &counts[0], &ndims[0], &shapes[0], &counts[2], &ndims[2],
                          &shapes[2], &counts[1], &ndims[1], &shapes[1], &complete));
  printf("complete %d, shapes", complete);
  for (int kind = 0; kind < 3; kind++) {
    for (uint32_t i = 0; i < counts[kind]; i++) print_shape(ndims[kind][i], shapes[kind][i]);
    printf(kind < 2 ? ";" : "\n");
  }
  for (int kind = 0; kind < 2; kind++) {
    Arrays *arrays = kind ? states : arguments;
    arrays->count = counts[kind];
    for (uint32_t i = 0; i < counts[kind]; i++) {
      OK(MXNDArrayCreate((const uint32_t *)shapes[kind][i], (uint32_t)ndims[kind][i], CPU, 0, 0, &arrays->items[i]));
    }
  }
}

static ExecutorHandle bind(SymbolHandle symbol, Arrays *arguments, Arrays *states, NDArrayHandle *output) {
  NDArrayHandle gradients[MOST] = {0}, *outputs;
  uint32_t requests[MOST] = {0}, count;
  ExecutorHandle executor;
  OK(MXExecutorBindEX(symbol, CPU, 0, 0, NULL, NULL, NULL, arguments->count, arguments->items, gradients, requests,
                      states->count, states->items, NULL, &executor));
  OK(MXExecutorOutputs(executor, &count, &outputs));
  *output = outputs[0];
  return executor;
}

/* Runs an operator with at most one attribute. A NULL output asks for a new one. */
static NDArrayHandle invoke(const char *name, int count, NDArrayHandle *inputs, NDArrayHandle output, const char *key,
                            const char *value) {
  uint32_t operators, arguments;
  AtomicSymbolCreator *creators;
  OK(MXSymbolListAtomicSymbolCreators(&operators, &creators));
  for (uint32_t i = 0; i < operators; i++) {
    const char *found, *text, **names, **texts;
    OK(MXSymbolGetAtomicSymbolInfo(creators[i], &found, &text, &arguments, &names, &texts, &texts, &text, NULL));
    if (strcmp(found, name) != 0) continue;
    NDArrayHandle *outputs = output ? &output : NULL;
    int output_count = output != NULL;
    OK(MXImperativeInvoke(creators[i], count, inputs, &output_count, &outputs, key != NULL, &key, &value));
    return outputs[0];
  }
  exit(2);
}

static void convolutional_network(void) {
  SymbolHandle symbol, internals, inner;
  OK(MXSymbolCreateFromJSON(SYMBOL, &symbol));
  print_names("arguments", MXSymbolListArguments, symbol);
  print_names("auxiliary states", MXSymbolListAuxiliaryStates, symbol);
  print_names("outputs", MXSymbolListOutputs, symbol);
  Arrays arguments, states;
  make_arrays(symbol, 4, (const int[]){2, 6, 5, 4}, &arguments, &states);
  for (uint32_t i = 0; i < arguments.count; i++) fill(arguments.items[i], (int)i, -0.25f);
  for (uint32_t i = 0; i < states.count; i++) fill(states.items[i], (int)i, 0.125f);
  NDArrayHandle data = arguments.items[0], fc_bias = arguments.items[6], output, row, flat, kept;
  ExecutorHandle executor = bind(symbol, &arguments, &states, &output);

  OK(MXExecutorForward(executor, 0));
  fill(data, 9, 0);
  print("with the data of before the write", output);
  OK(MXExecutorForward(executor, 0) || MXNDArrayCreateNone(&kept));
  invoke("_mul_scalar", 1, &output, kept, "scalar", "100");
  invoke("_minus_scalar", 1, &data, data, "scalar", "0.5");
  OK(MXExecutorForward(executor, 0));
  print("in percent", kept);
  print("centred", output);
  print("classes", invoke("argmax_channel", 1, &output, NULL, NULL, NULL));
  for (int round = 0; round < 4; round++) {
    fill(fc_bias, round, 0);
    OK(MXExecutorForward(executor, 0));
    print("with another bias", output);
  }

  float *data_memory, *output_memory;
  OK(MXNDArrayWaitToWrite(data) || MXNDArrayGetData(data, (void **)&data_memory));
  OK(MXNDArrayGetData(output, (void **)&output_memory));
  for (int i = 0; i < 120; i++) data_memory[i] = 0.75f;
  OK(MXExecutorForward(executor, 0) || MXNDArrayWaitAll());
  printf("through the addresses: %.3f %.3f\n", output_memory[0], output_memory[3]);
  OK(MXNDArraySlice(data, 1, 2, &row));
  invoke("_set_value", 0, NULL, row, "src", "0.25");
  OK(MXExecutorForward(executor, 0) || MXNDArrayReshape(output, 2, (int[]){-1, 2}, &flat) || MXExecutorFree(executor));
  print("with one row set, reshaped", flat);
  OK(MXNDArrayAt(output, 1, &row));
  print("that row", row);

  OK(MXSymbolGetInternals(symbol, &internals) || MXSymbolGetOutput(internals, 8, &inner));
  print_names("internals", MXSymbolListOutputs, internals);
  print_names("arguments of one", MXSymbolListArguments, inner);
  arguments.count = 5;
  executor = bind(inner, &arguments, &states, &output);
  OK(MXExecutorForward(executor, 0));
  print("features", output);
  OK(MXExecutorFree(executor) || MXSymbolFree(inner) || MXSymbolFree(internals) || MXSymbolFree(symbol));
}

static void digits(void) {
  SymbolHandle symbol;
  Arrays arguments, states, stored;
  NDArrayHandle *loaded, output;
  uint32_t key_count, count;
  const char **keys, **names;
  char stored_keys[MOST][64];
  OK(MXNDArrayLoad("models/digits/digits-0000.params", &stored.count, &loaded, &key_count, &keys));
  for (uint32_t i = 0; i < key_count; i++) {
    stored.items[i] = loaded[i];
    snprintf(stored_keys[i], sizeof stored_keys[i], "%s", keys[i] + strlen("arg:"));
  }
  OK(MXSymbolCreateFromFile("models/digits/digits-symbol.json", &symbol));
  make_arrays(symbol, 4, (const int[]){10, 1, 8, 8}, &arguments, &states);
  /* The weights come only after the binding. */
  ExecutorHandle executor = bind(symbol, &arguments, &states, &output);
  for (uint32_t i = 0; i < key_count; i++) {
    OK(MXSymbolListArguments(symbol, &count, &names));
    while (strcmp(names[--count], stored_keys[i]) != 0) continue;
    invoke("_copyto", 1, &stored.items[i], arguments.items[count], NULL, NULL);
  }
  float pixels[10][64];
  FILE *file = fopen("models/digits/held-out.txt", "r");
  printf("the digits are");
  for (int image = 0, truth; image < 10; image++) {
    if (!file || fscanf(file, "%d", &truth) != 1) exit(2);
    for (int at = 0; at < 64; at++) OK(fscanf(file, "%f", &pixels[image][at]) - 1);
    printf(" %d", truth);
  }
  puts("");
  fclose(file);
  OK(MXNDArraySyncCopyFromCPU(arguments.items[0], pixels, 640) || MXExecutorForward(executor, 0));
  print("and are read as", invoke("argmax", 1, &output, NULL, "axis", "1"));
  OK(MXExecutorFree(executor) || MXSymbolFree(symbol));
}

static void show(const char *name, NDArrayHandle array, void *unused) {
  (void)unused;
  printf(" %s(%lu)", name, (unsigned long)size_of(array));
  OK(MXNDArrayFree(array));
}

static void monitor_all(void) {
  static char symbol[4096], weights[1 << 17];
  FILE *symbol_file = fopen("models/digits/digits-symbol.json", "rb");
  FILE *weights_file = fopen("models/digits/digits-0000.params", "rb");
  if (!symbol_file || !weights_file || !fread(symbol, 1, sizeof symbol - 1, symbol_file)) exit(2);
  const int size = (int)fread(weights, 1, sizeof weights, weights_file);
  fclose(symbol_file);
  fclose(weights_file);
  const char *key = "data";
  float values[64] = {0};
  PredictorHandle predictor;
  OK(MXPredCreate(symbol, weights, size, CPU, 0, 1, &key, (uint32_t[]){0, 2}, (uint32_t[]){1, 64}, &predictor));
  OK(MXPredSetInput(predictor, key, values, 64) || MXPredSetMonitorCallback(predictor, show, NULL, true));
  printf("monitored:");
  OK(MXPredForward(predictor) || MXPredGetOutput(predictor, 0, values, 10) || MXPredFree(predictor));
  puts("");
}

int main(void) {
  convolutional_network();
  digits();
  monitor_all();
  return MXNotifyShutdown();
}

/* A network that needs no files, takes as long as one likes, and has answers that are easy to check.
 *
 * Each of its dense layers rotates every row of "data" by one place. So after n layers, row r holds what
 * tower_fill(seed + n) would put there.
 */
#ifndef TOWER_H_
#define TOWER_H_

#include "example.h"

typedef struct Tower {
  uint32_t batch, width;
  int layers;
  /* If not 0, this layer is output 0, and the last one is output 1. */
  int early_layer;
} Tower;

static inline uint32_t tower_size(Tower tower) { return tower.batch * tower.width; }

/* Small whole numbers, which every precision holds exactly. */
static inline float tower_value(Tower tower, uint32_t index, int seed) {
  return (float)((index + index / tower.width + (uint32_t)seed) % tower.width % 251);
}

static inline void tower_fill(Tower tower, float *values, int seed) {
  for (uint32_t i = 0; i < tower_size(tower); i++) values[i] = tower_value(tower, i, seed);
}

static inline float *tower_input(Tower tower, int seed) {
  float *values = (float *)malloc(tower_size(tower) * sizeof(float));
  REQUIRE(values);
  tower_fill(tower, values, seed);
  return values;
}

static inline int tower_holds(Tower tower, const float *values, int seed) {
  for (uint32_t i = 0; i < tower_size(tower); i++) {
    if (values[i] != tower_value(tower, i, seed)) return 0;
  }
  return 1;
}

/* Symbol JSON: nodes 0 and 1 are the input and the weight, and each layer adds a product and a ReLU. */
static inline char *tower_symbol(Tower tower) {
  enum { MOST_BYTES_A_LAYER = 256 };
  char *json = (char *)malloc(((size_t)tower.layers + 1) * MOST_BYTES_A_LAYER), *end = json;
  REQUIRE(json);
  end += sprintf(end, "{\"nodes\":[{\"op\":\"null\",\"name\":\"data\",\"inputs\":[]},"
                      "{\"op\":\"null\",\"name\":\"turn\",\"inputs\":[]}");
  for (int i = 1; i <= tower.layers; i++) {
    end += sprintf(end,
                   ",{\"op\":\"FullyConnected\",\"name\":\"fc%d\",\"attrs\":{\"num_hidden\":\"%u\",\"no_bias\":\"True\"},"
                   "\"inputs\":[[%d,0,0],[1,0,0]]},{\"op\":\"relu\",\"name\":\"relu%d\",\"inputs\":[[%d,0,0]]}",
                   i, tower.width, i == 1 ? 0 : 2 * i - 1, i, 2 * i);
  }
  end += sprintf(end, "],\"arg_nodes\":[0,1],\"heads\":[");
  if (tower.early_layer) end += sprintf(end, "[%d,0,0],", 2 * tower.early_layer + 1);
  sprintf(end, "[%d,0,0]]}", 2 * tower.layers + 1);
  return json;
}

/* A safetensors file, on a little-endian machine: the header's length, the header, and the one weight. */
static inline char *tower_weights(Tower tower, size_t *size) {
  const uint64_t header = 120;
  const size_t width = tower.width, bytes = width * width * sizeof(float);
  char *file = (char *)calloc(*size = sizeof header + header + bytes, 1), *text = file + sizeof header;
  REQUIRE(file);
  memcpy(file, &header, sizeof header);
  int length = sprintf(text, "{\"turn\":{\"dtype\":\"F32\",\"shape\":[%zu,%zu],\"data_offsets\":[0,%zu]}}", width,
                       width, bytes);
  memset(text + length, ' ', header - (size_t)length);
  for (size_t row = 0; row < width; row++) ((float *)(text + header))[row * width + (row + 1) % width] = 1;
  return file;
}

static inline PredictorHandle tower_create(Tower tower, const MXPredOptions *options) {
  size_t size;
  char *symbol = tower_symbol(tower), *weights = tower_weights(tower, &size);
  const uint32_t shape[] = {tower.batch, tower.width};
  const MXPredTensorInfo input = {"data", MXPRED_DTYPE_F32, 2, shape};
  PredictorHandle predictor;
  CHECK(MXPredCreateWithOptions(symbol, weights, size, &input, 1, options, &predictor));
  free(symbol);
  free(weights);
  return predictor;
}

/* A GPU needs far more work than a CPU before a run can be watched. */
static inline Tower tower_for(const MXPredOptions *options, int layers) {
  const int gpu = options->dev_type == MXPRED_DEVICE_CUDA;
  const Tower tower = {gpu ? 2048u : 32u, gpu ? 2048u : 256u, layers, 0};
  return tower;
}

#endif

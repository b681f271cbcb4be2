/* The C functions one by one, with good arguments and bad. It writes its files to the current folder. */
#include <errno.h>
#include <mxnet/c_api.h>
#include <pthread.h>
#ifndef _WIN32
#include <poll.h>
#endif

#include "support.h"

static const Tower TOWER = {2, 8, 3, 1};
static const uint32_t SHAPE[] = {2, 8};
static const MXPredTensorInfo INPUT = {"data", MXPRED_DTYPE_AUTO, 2, SHAPE};
static MXPredOptions defaults;

static void write_model(void) {
  size_t size;
  char *symbol = tower_symbol(TOWER), *weights = tower_weights(TOWER, &size);
  FILE *json = fopen("tower.json", "w"), *file = fopen("tower.safetensors", "wb");
  REQUIRE(json && fputs(symbol, json) >= 0 && fclose(json) == 0);
  REQUIRE(file && fwrite(weights, size, 1, file) == 1 && fclose(file) == 0);
  free(symbol);
  free(weights);
}

static int open_with(const MXPredOptions *options, PredictorHandle *out) {
  return MXPredCreateFromFiles("tower.json", "tower.safetensors", &INPUT, 1, options, out);
}

static void files(void) {
  PredictorHandle p;
  const char *json;
  CHECK(open_with(NULL, &p));
  run_tower(p, TOWER, 1);
  CHECK(MXPredFree(p));
  REFUSED(MXPredCreateFromFiles("tower.json", "absent.params", &INPUT, 1, NULL, &p), IO, "absent.params");
  REFUSED(MXPredCreateFromFiles("tower.json", NULL, &INPUT, 1, NULL, &p), INVALID_ARGUMENT, "weights_path is null");
  CHECK(MXPredDescribeFiles("tower.json", "tower.safetensors", &json));
  REQUIRE(strstr(json, "\"FullyConnected\":3") && strstr(json, "\"name\":\"data\""));
  REQUIRE(strstr(json, "\"weight_bytes\":256"));
}

static void *free_and_reuse(void *predictor) {
  CHECK(MXPredFree(predictor));
  for (int i = 0; i < 8; i++) CHECK(MXPredFree(tower_create((Tower){3, 4, 1, 0}, &defaults)));
  return NULL;
}

static void answers_outlive_a_free_on_another_thread(void) {
  PredictorHandle p = tower_create(TOWER, &defaults);
  MXPredTensorInfo input;
  uint32_t *shape, ndim;
  pthread_t thread;
  CHECK(MXPredGetInputInfo(p, 0, &input));
  CHECK(MXPredGetOutputShape(p, 0, &shape, &ndim));
  REQUIRE(pthread_create(&thread, NULL, free_and_reuse, p) == 0 && pthread_join(thread, NULL) == 0);
  REQUIRE(memcmp(shape, SHAPE, sizeof SHAPE) == 0 && memcmp(input.shape, SHAPE, sizeof SHAPE) == 0);
  REQUIRE(strcmp(input.name, "data") == 0);
}

static void options_can_grow(void) {
  struct {
    MXPredOptions known;
    uint64_t newer;
  } future = {defaults, 0};
  PredictorHandle p;
  future.known.struct_size = sizeof future;
  CHECK(open_with(&future.known, &p));
  CHECK(MXPredFree(p));
  future.newer = 1;
  REFUSED(open_with(&future.known, &p), UNSUPPORTED, "newer version");
  future.known.struct_size = 0;
  REFUSED(open_with(&future.known, &p), INVALID_ARGUMENT, "MXPRED_OPTIONS_INIT");
}

#define BAD_OPTION(change, word)                               \
  do {                                                         \
    MXPredOptions options = defaults;                          \
    PredictorHandle p;                                         \
    change;                                                    \
    REFUSED(open_with(&options, &p), INVALID_ARGUMENT, word);  \
  } while (0)

static void bad_options(void) {
  const uint32_t third = 2;
  BAD_OPTION(options.dev_type = 9, "dev_type is 9");
  BAD_OPTION(options.precision = 77, "precision");
  BAD_OPTION(options.cpu_isa = -1, "cpu_isa");
  BAD_OPTION(options.num_threads = 1u << 30, "threads");
  BAD_OPTION(options.queue_depth = 1u << 30, "queue depth");
  BAD_OPTION(options.num_output_keys = 1, "output_keys is null");
  BAD_OPTION((options.lazy_outputs = &third, options.num_lazy_outputs = 1), "no output 2");
}

static void introspection(void) {
  MXPredOptions options = defaults;
  const char *layer = "fc2";
  options.output_keys = &layer;
  options.num_output_keys = 1;
  PredictorHandle p;
  CHECK(open_with(&options, &p));
  uint32_t count;
  MXPredTensorInfo info;
  REQUIRE(MXPredGetInputCount(p, &count) == 0 && count == 1 && MXPredGetOutputCount(p, &count) == 0 && count == 1);
  CHECK(MXPredGetInputInfo(p, 0, &info));
  REQUIRE(!strcmp(info.name, "data") && info.dtype == MXPRED_DTYPE_F32 && info.ndim == 2 && info.shape[0] == 2);
  CHECK(MXPredGetOutputInfo(p, 0, &info));
  REQUIRE(!strcmp(info.name, "fc2_output") && info.ndim == 2 && info.shape[1] == 8);
  CHECK(MXPredFindInput(p, "turn", &info));
  REQUIRE(!strcmp(info.name, "turn") && info.shape[0] == 8);
  REFUSED(MXPredFindInput(p, "dtaa", &info), INVALID_ARGUMENT, "\"data\"");
  REFUSED(MXPredGetInputInfo(p, 1, &info), INVALID_ARGUMENT, "no input 1");
  REFUSED(MXPredGetOutputInfo(p, 0, NULL), INVALID_ARGUMENT, "info is null");
  CHECK(MXPredFree(p));
  REFUSED(MXPredGetInputCount(p, &count), INVALID_HANDLE, "freed");
  REFUSED(MXPredForward(&count), INVALID_HANDLE, "never came");

  MXPredDeviceInfo device;
  CHECK(MXPredGetDeviceCount(&count));
  CHECK(MXPredGetDeviceInfo(0, &device));
  REQUIRE(device.dev_type == MXPRED_DEVICE_CPU && device.num_threads >= 1 && !strcmp(device.name, "CPU"));
  CHECK(MXPredGetDeviceInfo(count - 1, &device));
  REQUIRE(defaults.dev_type != MXPRED_DEVICE_CUDA || (device.memory_bytes > 0 && device.compute_capability >= 50));
  REFUSED(MXPredGetDeviceInfo(count, &device), INVALID_ARGUMENT, "no device");
  REQUIRE(occurrences(MXPredGetVersion(), ".") >= 2);
}

static void mapped_input(void) {
  PredictorHandle p = tower_create(TOWER, &defaults);
  void *first, *again;
  float answer[16];
  REFUSED(MXPredCommitInput(p, "data"), INVALID_ARGUMENT, "not mapped");
  run_tower(p, TOWER, 0);
  for (int seed = 1; seed < 5; seed++) {
    CHECK(MXPredMapInput(p, "data", &first) | MXPredMapInput(p, "data", &again));
    REQUIRE(first == again);
    tower_fill(TOWER, first, seed);
    CHECK(MXPredForward(p) | MXPredGetOutput(p, 1, answer, 16));
    REQUIRE(tower_holds(TOWER, answer, seed - 1 + TOWER.layers));
    CHECK(MXPredCommitInput(p, "data"));
    CHECK(MXPredForward(p) | MXPredGetOutput(p, 1, answer, 16));
    REQUIRE(tower_holds(TOWER, answer, seed + TOWER.layers));
  }
  if (defaults.dev_type != MXPRED_DEVICE_CUDA) {
    REFUSED(MXPredForwardOnStream(p, NULL), UNSUPPORTED, "GPU");
  }
  CHECK(MXPredMapInput(p, "data", &first) | MXPredFree(p));
}

static void host_memory(void) {
  if (defaults.dev_type == MXPRED_DEVICE_CUDA) return;
  PredictorHandle p = tower_create(TOWER, &defaults);
  /* One float in, so that neither is aligned to more than its elements. */
  _Alignas(64) float memory[1 + 16 + 16];
  float *input = memory + 1, *output = input + 16, copy[16];
  int ready;
  REFUSED(MXPredBindInput(p, "data", input, 15), INVALID_ARGUMENT, "elements");
  REFUSED(MXPredBindInput(p, "data", (char *)input + 1, 16), INVALID_ARGUMENT, "aligned");
  CHECK(MXPredBindInput(p, "data", input, 16) | MXPredBindOutput(p, 1, output, 16));
  for (int seed = 0; seed < 3; seed++) {
    tower_fill(TOWER, input, seed);
    CHECK(MXPredForward(p) || MXPredWait(p, -1, &ready));
    REQUIRE(tower_holds(TOWER, output, seed + TOWER.layers) && tower_holds(TOWER, input, seed));
    CHECK(MXPredGetOutput(p, 1, copy, 16) | MXPredGetOutput(p, 1, output, 16));
    REQUIRE(!memcmp(copy, output, sizeof copy));
  }
  CHECK(MXPredBindOutput(p, 1, input + 15, 16) || MXPredForward(p));
  REFUSED(MXPredGetOutput(p, 1, copy, 16), INVALID_ARGUMENT, "overlaps");
  CHECK(MXPredBindOutput(p, 1, NULL, 0));
  run_tower(p, TOWER, 5);
  REQUIRE(tower_holds(TOWER, output, 2 + TOWER.layers) && tower_holds(TOWER, input, 2));
  CHECK(MXPredFree(p));
}

typedef struct Watch {
  PredictorHandle predictor;
  char names[256];
} Watch;

static void on_layer(const char *name, NDArrayHandle array, void *user_data) {
  Watch *watch = user_data;
  uint32_t ndim;
  const uint32_t *shape;
  int dtype;
  float values[16];
  CHECK(MXNDArrayGetShape(array, &ndim, &shape) | MXNDArrayGetDType(array, &dtype));
  REQUIRE(ndim == 2 && shape[0] == 2 && shape[1] == 8 && dtype == MXPRED_DTYPE_F32);
  REFUSED(MXNDArraySyncCopyToCPU(array, values, 15), INVALID_ARGUMENT, "16 elements");
  CHECK(MXNDArraySyncCopyToCPU(array, values, 16));
  if (!strcmp(name, "fc2_output")) REQUIRE(tower_holds(TOWER, values, 4 + 2));
  REFUSED(MXPredGetOutput(watch->predictor, 0, values, 16), INVALID_ARGUMENT, "monitor");
  REFUSED(MXPredFree(array), INVALID_HANDLE, "predictor");
  CHECK(MXNDArrayFree(array));
  strcat(strcat(watch->names, name), " ");
}

static void monitor(void) {
  Watch watch = {tower_create(TOWER, &defaults), ""};
  CHECK(MXPredSetMonitorCallback(watch.predictor, on_layer, &watch, false));
  run_tower(watch.predictor, TOWER, 4);
  CHECK(MXPredSetMonitorCallback(watch.predictor, NULL, NULL, false));
  run_tower(watch.predictor, TOWER, 5);
  REQUIRE(!strcmp(watch.names, "fc1_output relu1_output fc2_output relu2_output fc3_output relu3_output "));
  CHECK(MXPredFree(watch.predictor));
}

static void partial_forward(void) {
  PredictorHandle p = tower_create(TOWER, &defaults);
  int left, ready;
  REFUSED(MXPredPartialForward(p, 1, &left), NO_RUN, "forward");
  REQUIRE(MXPredPartialForward(p, 0, &left) == 0 && left == 1 && MXPredIsOutputReady(p, 0, &ready) == 0 && ready);
  REQUIRE(MXPredPartialForward(p, 1, &left) == 0 && left == 0 && MXPredIsReady(p, &ready) == 0 && ready);
  CHECK(MXPredFree(p));
}

static void mxnet_profiler(void) {
  const char *keys[] = {"profile_all", "filename"}, *values[] = {"True", "dumped.json"};
  PredictorHandle p = tower_create(TOWER, &defaults);
  CHECK(MXSetProfilerConfig(2, keys, values) | MXSetProfilerState(1));
  run_tower(p, TOWER, 1);
  CHECK(MXProfilePause(1));
  run_tower(p, TOWER, 2);
  CHECK(MXProfilePause(0));
  CHECK(MXPredForward(p));
  CHECK(MXDumpProfile(1));
  static char text[1 << 16];
  FILE *file = fopen("dumped.json", "r");
  REQUIRE(file && fread(text, 1, sizeof text - 1, file) > 0 && fclose(file) == 0);
  REQUIRE(strstr(text, "\"fc2\""));
  REQUIRE(strstr(text, "\"run\":1") && !strstr(text, "\"run\":2") && strstr(text, "\"run\":3"));
  REFUSED(MXSetProfilerState(2), INVALID_ARGUMENT, "state");
  CHECK(MXPredFree(p));
}

#ifndef _WIN32
static void descriptor_and_errno(void) {
  PredictorHandle p = tower_create(TOWER, &defaults);
  struct pollfd watched = {.events = POLLIN};
  int ready;
  errno = EDOM;
  CHECK(MXPredGetEventFd(p, &watched.fd) | MXPredIsReady(p, &ready) | MXPredForward(p) | MXPredWait(p, 1, &ready));
  REQUIRE(errno == EDOM && poll(&watched, 1, -1) == 1);
  REQUIRE(MXPredWait(p, -1, &ready) == 0 && ready && poll(&watched, 1, 0) == 1);
  REQUIRE(MXPredIsReady(p, &ready) == 0 && ready && poll(&watched, 1, 0) == 0);
  CHECK(MXPredFree(p));
}
#endif

int main(int argc, char **argv) {
  defaults = options_from(argc, argv);
  write_model();
  files();
  options_can_grow();
  bad_options();
  introspection();
  answers_outlive_a_free_on_another_thread();
  mapped_input();
  host_memory();
  monitor();
  partial_forward();
  mxnet_profiler();
#ifndef _WIN32
  descriptor_and_errno();
#endif
  return 0;
}

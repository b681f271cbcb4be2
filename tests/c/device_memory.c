/* Inputs and outputs in the caller's own device memory, ordered with its own stream. Needs a GPU.
 * It loads the driver at run time, so that it builds without the CUDA toolkit. */
#include <dlfcn.h>

#include "support.h"

static int (*retain_context)(void **, int), (*set_context)(void *), (*get_context)(void **);
static int (*allocate)(void **, size_t), (*allocate_pinned)(void **, size_t), (*create_stream)(void **, unsigned);
static int (*upload)(void *, const void *, size_t, void *), (*download)(void *, const void *, size_t, void *);
static int (*call_in_stream)(void *, void (*)(void *), void *), (*synchronize)(void *);

static void load(void *driver, const char *name, void *function) {
  void *address = dlsym(driver, name);
  REQUIRE(address);
  memcpy(function, &address, sizeof address);
}

static void load_driver(void) {
  void *driver = dlopen("libcuda.so.1", RTLD_NOW);
  REQUIRE(driver);
  load(driver, "cuDevicePrimaryCtxRetain", &retain_context);
  load(driver, "cuCtxSetCurrent", &set_context);
  load(driver, "cuCtxGetCurrent", &get_context);
  load(driver, "cuMemAlloc_v2", &allocate);
  load(driver, "cuMemAllocHost_v2", &allocate_pinned);
  load(driver, "cuStreamCreate", &create_stream);
  load(driver, "cuMemcpyHtoDAsync_v2", &upload);
  load(driver, "cuMemcpyDtoHAsync_v2", &download);
  load(driver, "cuLaunchHostFunc", &call_in_stream);
  load(driver, "cuStreamSynchronize", &synchronize);
}

/* Holds the stream up, so that a run which ignored it would read the old input. */
static void dawdle(void *unused) {
  (void)unused;
  usleep(30000);
}

int main(void) {
  MXPredOptions options = MXPRED_OPTIONS_INIT;
  options.dev_type = MXPRED_DEVICE_CUDA;
  const Tower tower = tower_for(&options, 32);
  const uint32_t size = tower_size(tower);
  const size_t bytes = size * sizeof(float);
  load_driver();
  PredictorHandle p = tower_create(tower, &options);
  run_tower(p, tower, 0);

  void *context, *stream, *input, *output, *host_in, *host_out;
  REQUIRE(get_context(&context) == 0 && context == NULL);
  REQUIRE(!retain_context(&context, 0) && !set_context(context) && !create_stream(&stream, 1));
  REQUIRE(!allocate(&input, bytes) && !allocate(&output, bytes));
  REQUIRE(!allocate_pinned(&host_in, bytes) && !allocate_pinned(&host_out, bytes));

  float *pageable = tower_input(tower, 0);
  REFUSED(MXPredBindInput(p, "data", input, size - 1), INVALID_ARGUMENT, "elements");
  REFUSED(MXPredBindInput(p, "data", pageable, size), INVALID_ARGUMENT, "data");
  CHECK(MXPredBindInput(p, "data", input, size) | MXPredBindOutput(p, 0, output, size));
  for (int seed = 1; seed < 5; seed++) {
    tower_fill(tower, host_in, seed);
    REQUIRE(!call_in_stream(stream, dawdle, NULL) && !upload(input, host_in, bytes, stream));
    CHECK(MXPredForwardOnStream(p, stream));
    REQUIRE(!download(host_out, output, bytes, stream) && !synchronize(stream));
    REQUIRE(tower_holds(tower, host_out, seed + tower.layers));
    CHECK(MXPredGetOutput(p, 0, pageable, size));
    REQUIRE(tower_holds(tower, pageable, seed + tower.layers));
  }

  CHECK(MXPredBindOutput(p, 0, NULL, 0));
  run_tower(p, tower, 9);
  REQUIRE(!download(host_out, output, bytes, stream) && !synchronize(stream));
  REQUIRE(tower_holds(tower, host_out, 4 + tower.layers));
  free(pageable);
  return MXPredFree(p);
}

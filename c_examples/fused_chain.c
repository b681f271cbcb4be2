/* Does data stay on the device between operators? Five sines and a multiplication are one kernel, with one upload
 * and one download, and the factor is a constant inside it.   Usage: fused_chain [cpu|gpu] [trace.json] */
#include <math.h>

#include "example.h"

#define SINE(name, input) "{\"op\":\"sin\",\"name\":\"" #name "\",\"inputs\":[[" #input ",0,0]]},"

static const char SYMBOL[] =
    "{\"nodes\":[{\"op\":\"null\",\"name\":\"x\",\"inputs\":[]},"
    SINE(sin1, 0) SINE(sin2, 1) SINE(sin3, 2) SINE(sin4, 3) SINE(sin5, 4)
    "{\"op\":\"_mul_scalar\",\"name\":\"scale\",\"attrs\":{\"scalar\":\"2.5\"},\"inputs\":[[5,0,0]]}],"
    "\"arg_nodes\":[0],\"heads\":[[6,0,0]]}";

enum { SIZE = 1 << 16 };
static float x[SIZE], y[SIZE];

int main(int argc, char **argv) {
  const MXPredOptions options = options_from(argc, argv);
  const uint32_t size = SIZE;
  const MXPredTensorInfo input = {"x", MXPRED_DTYPE_F32, 1, &size};
  PredictorHandle predictor;
  MXPredProfilerHandle profiler;
  CHECK(MXPredCreateWithOptions(SYMBOL, NULL, 0, &input, 1, &options, &predictor));
  CHECK(MXPredProfilerCreate(&profiler));
  CHECK(MXPredSetProfiler(predictor, profiler));

  for (int i = 0; i < SIZE; i++) x[i] = (float)i / 4096;
  CHECK(MXPredSetInput(predictor, "x", x, SIZE));
  CHECK(MXPredForward(predictor));
  CHECK(MXPredGetOutput(predictor, 0, y, SIZE));
  for (int i = 0; i < SIZE; i++) REQUIRE(fabs(y[i] - 2.5 * sin(sin(sin(sin(sin(x[i])))))) < 1e-4);

  uint32_t steps, inputs;
  const char *table;
  CHECK(MXPredGetStepCount(predictor, &steps));
  CHECK(MXPredGetInputCount(predictor, &inputs));
  CHECK(MXPredProfilerGetTable(profiler, &table));
  const int uploads = occurrences(table, "upload"), downloads = occurrences(table, "download");
  printf("6 operators; steps: %u, inputs: %u, uploads: %d, downloads: %d\n", steps, inputs, uploads, downloads);
  const int copies = options.dev_type == MXPRED_DEVICE_CUDA;
  REQUIRE(steps == 1 && inputs == 1 && uploads == copies && downloads == copies);
  report_profile(profiler, argc, argv);

  CHECK(MXPredFree(predictor) | MXPredProfilerFree(profiler));
  return 0;
}

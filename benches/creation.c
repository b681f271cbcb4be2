/* How long a network takes from its files, and from a new image size, to its first answer: `make bench-creation`.
 *
 * Usage: creation cpu|gpu SYMBOL WEIGHTS INPUT N C H W [RESHAPES]   (SYMBOL is - for an ONNX model)
 * Run it twice with a fresh MXPRED_CACHE_DIR to see a cold cache and then a warm one.
 */
#include "../c_examples/example.h"

static size_t elements(MXPredTensorInfo info) {
  size_t count = 1;
  for (uint32_t axis = 0; axis < info.ndim; axis++) count *= info.shape[axis];
  return count;
}

static void answer(PredictorHandle predictor, MXPredTensorInfo input) {
  MXPredTensorInfo output;
  CHECK(MXPredGetOutputInfo(predictor, 0, &output));
  float *in = calloc(elements(input), sizeof *in), *out = calloc(elements(output), sizeof(double));
  REQUIRE(in && out);
  CHECK(MXPredSetInput(predictor, input.name, in, (uint32_t)elements(input)));
  CHECK(MXPredForward(predictor));
  CHECK(MXPredGetOutput(predictor, 0, out, (uint32_t)elements(output)));
  free(in);
  free(out);
}

int main(int argc, char **argv) {
  REQUIRE(argc >= 9);
  const MXPredOptions options = options_from(argc, argv);
  uint32_t shape[4];
  for (int axis = 0; axis < 4; axis++) shape[axis] = (uint32_t)atoi(argv[5 + axis]);
  MXPredTensorInfo input = {argv[4], MXPRED_DTYPE_F32, 4, shape};

  /* The first creation of a process also starts the driver. */
  const char *const occasions[] = {"first creation", "second creation"};
  PredictorHandle predictor = NULL;
  for (int i = 0; i < 2; i++) {
    if (predictor) CHECK(MXPredFree(predictor));
    const double start = now_us();
    CHECK(MXPredCreateFromFiles(strcmp(argv[2], "-") ? argv[2] : NULL, argv[3], &input, 1, &options, &predictor));
    answer(predictor, input);
    printf("%-24s %9.1f ms\n", occasions[i], (now_us() - start) / 1e3);
  }
  enum { LATER_ANSWERS = 10 };
  const double later_start = now_us();
  for (int i = 0; i < LATER_ANSWERS; i++) answer(predictor, input);
  printf("%-24s %9.1f ms\n", "a later answer", (now_us() - later_start) / 1e3 / LATER_ANSWERS);

  for (int left = argc > 9 ? atoi(argv[9]) : 0; left > 0; left--) {
    shape[2] = 24 + (uint32_t)rand() % 700;
    shape[3] = 24 + (uint32_t)rand() % 700;
    PredictorHandle reshaped;
    const double start = now_us();
    CHECK(MXPredReshape(1, &input.name, (const uint32_t[]){0, 4}, shape, predictor, &reshaped));
    answer(reshaped, input);
    printf("reshape to %4u x %-4u   %9.1f ms\n", shape[2], shape[3], (now_us() - start) / 1e3);
    CHECK(MXPredFree(reshaped));
  }
  CHECK(MXPredFree(predictor));
  return 0;
}

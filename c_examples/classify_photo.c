/* Prints the five best ImageNet labels for a photograph, with weights straight from a safetensors file.
 * Usage: classify_photo cpu|gpu FOLDER, which `make resnet` fills. */
#include "example.h"
#include "files.h"

enum { SIDE = 224, CLASSES = 1000, SHOWN = 5 };

static float planes[3][SIDE * SIDE], probabilities[CLASSES];
static char labels[CLASSES][256];

static void read_photo(const char *folder) {
  const float mean[] = {0.485f, 0.456f, 0.406f}, deviation[] = {0.229f, 0.224f, 0.225f};
  FILE *file = open_in(folder, "photo.ppm");
  int width, height;
  REQUIRE(fscanf(file, "P6 %d %d 255%*c", &width, &height) == 2 && width == SIDE && height == SIDE);
  for (int at = 0; at < SIDE * SIDE; at++) {
    unsigned char pixel[3];
    REQUIRE(fread(pixel, 1, 3, file) == 3);
    for (int colour = 0; colour < 3; colour++) planes[colour][at] = (pixel[colour] / 255.0f - mean[colour]) / deviation[colour];
  }
  fclose(file);
}

int main(int argc, char **argv) {
  REQUIRE(argc == 3);
  int symbol_size, weights_size;
  char *symbol = read_in(argv[2], "symbol.json", &symbol_size);
  char *weights = read_in(argv[2], "model.safetensors", &weights_size);
  read_photo(argv[2]);

  const char *keys[] = {"data"};
  const uint32_t bounds[] = {0, 4}, shape[] = {1, 3, SIDE, SIDE};
  PredictorHandle predictor;
  CHECK(MXPredCreate(symbol, weights, weights_size, options_from(argc, argv).dev_type, 0, 1, keys, bounds, shape, &predictor));
  free(symbol);
  free(weights);
  CHECK(MXPredSetInput(predictor, "data", &planes[0][0], 3 * SIDE * SIDE));
  CHECK(MXPredForward(predictor));

  /* The network runs meanwhile. */
  FILE *file = open_in(argv[2], "labels.txt");
  for (int label = 0; label < CLASSES; label++) REQUIRE(fgets(labels[label], sizeof labels[label], file));
  fclose(file);

  CHECK(MXPredGetOutput(predictor, 0, probabilities, CLASSES));
  CHECK(MXPredFree(predictor));
  for (int rank = 0; rank < SHOWN; rank++) {
    int best = 0;
    for (int label = 1; label < CLASSES; label++) best = probabilities[label] > probabilities[best] ? label : best;
    printf("%.6f  class %3d  %s", probabilities[best], best, labels[best]);
    probabilities[best] = -1;
  }
  return 0;
}

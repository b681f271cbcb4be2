/* Classifies handwritten digits through MXNet's classic functions.  Usage: digits [cpu|gpu] [FOLDER] */
#include "example.h"
#include "files.h"

enum { IMAGES = 360, SIDE = 8, DIGITS = 10, SHOWN = 7 };

static float pixels[IMAGES][SIDE][SIDE], probabilities[IMAGES][DIGITS];
static int truth[IMAGES];

static void read_images(const char *folder) {
  FILE *file = open_in(folder, "held-out.txt");
  for (int image = 0; image < IMAGES; image++) {
    REQUIRE(fscanf(file, "%d", &truth[image]) == 1);
    for (int at = 0; at < SIDE * SIDE; at++) REQUIRE(fscanf(file, "%f", &pixels[image][at / SIDE][at % SIDE]) == 1);
  }
  fclose(file);
}

static int answer(int image) {
  int best = 0;
  for (int digit = 1; digit < DIGITS; digit++) best = probabilities[image][digit] > probabilities[image][best] ? digit : best;
  return best;
}

static void show_first_images(void) {
  for (int row = 0; row < SIDE; row++) {
    for (int image = 0; image < SHOWN; image++) {
      for (int column = 0; column < SIDE; column++) putchar(" .+##"[(int)pixels[image][row][column] / 4]);
      printf("   ");
    }
    putchar('\n');
  }
  for (int image = 0; image < SHOWN; image++) printf("%d (%3.0f%%)   ", answer(image), 100 * probabilities[image][answer(image)]);
  putchar('\n');
}

int main(int argc, char **argv) {
  const char *folder = argc > 2 ? argv[2] : "models/digits";
  int symbol_size, params_size;
  char *symbol = read_in(folder, "digits-symbol.json", &symbol_size);
  char *params = read_in(folder, "digits-0000.params", &params_size);
  read_images(folder);

  const char *keys[] = {"data"};
  const uint32_t bounds[] = {0, 4}, shape[] = {IMAGES, 1, SIDE, SIDE};
  PredictorHandle predictor;
  CHECK(MXPredCreate(symbol, params, params_size, options_from(argc, argv).dev_type, 0, 1, keys, bounds, shape, &predictor));
  free(symbol);
  free(params);

  /* The first run also starts threads and touches new memory, so the second is the one shown. */
  double start = 0, queued = 0, done = 0;
  for (int run = 0; run < 2; run++) {
    CHECK(MXPredSetInput(predictor, "data", &pixels[0][0][0], IMAGES * SIDE * SIDE));
    start = now_us();
    CHECK(MXPredForward(predictor));
    queued = now_us();
    CHECK(MXPredGetOutput(predictor, 0, &probabilities[0][0], IMAGES * DIGITS));
    done = now_us();
  }
  CHECK(MXPredFree(predictor));

  int right = 0;
  for (int image = 0; image < IMAGES; image++) right += answer(image) == truth[image];
  show_first_images();
  printf("\n%d of %d unseen digits are right.\n", right, IMAGES);
  printf("MXPredForward   %8.1f us: it only queues the run.\n", queued - start);
  printf("MXPredGetOutput %8.1f us: it waits for the result.\n", done - queued);
  REQUIRE(right >= IMAGES * 95 / 100);
  return 0;
}

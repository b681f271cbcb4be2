/* Finds the speech in a WAV file with Silero's voice detector, whose state passes from run to run inside the library.
 *
 *   voice cpu|gpu silero_vad.onnx sound.wav
 *
 * The model is version 5 or later of silero_vad.onnx.
 */
#include "example.h"
#include "wav.h"

/* A run hears 32 ms of new sound, after the last 4 ms of the sound before. */
enum { RATE = 16000, FRAME = 512, CONTEXT = 64, STATE = 128 };
enum { PROBABILITY_OUTPUT, STATE_OUTPUT };

/* Speech starts above one probability, and ends once it has stayed under a lower one for a few frames. */
static const float STARTS_ABOVE = 0.5f, ENDS_UNDER = 0.35f;
enum { FRAMES_OF_PAUSE = 4 };

static PredictorHandle create(const char *model, const MXPredOptions *options) {
  /* Each input gets its shape with its value. */
  PredictorHandle detector;
  CHECK(MXPredCreateFromFiles(NULL, model, NULL, 0, options, &detector));
  const int64_t rate = RATE;
  const uint32_t state_shape[] = {2, 1, STATE};
  const float silence[2 * STATE] = {0};
  CHECK(MXPredSetInputTensor(detector, &(MXPredTensor){"sr", MXPRED_DTYPE_I64, 0, NULL, &rate}));
  CHECK(MXPredSetInputTensor(detector, &(MXPredTensor){"state", MXPRED_DTYPE_F32, 3, state_shape, silence}));
  return detector;
}

static float speech_probability(PredictorHandle detector, Sound sound, size_t frame) {
  /* Before the start and past the end there is silence. */
  float window[CONTEXT + FRAME] = {0};
  for (size_t i = frame == 0 ? CONTEXT : 0; i < CONTEXT + FRAME && frame * FRAME + i - CONTEXT < sound.count; i++) {
    window[i] = sound.samples[frame * FRAME + i - CONTEXT];
  }
  const uint32_t shape[] = {1, CONTEXT + FRAME};
  CHECK(MXPredSetInputTensor(detector, &(MXPredTensor){"input", MXPRED_DTYPE_F32, 2, shape, window}));
  CHECK(MXPredForward(detector));
  /* This does not wait, and on a GPU the state never leaves the device. */
  CHECK(MXPredSetInputFromOutput(detector, "state", detector, STATE_OUTPUT));
  float probability;
  CHECK(MXPredGetOutput(detector, PROBABILITY_OUTPUT, &probability, 1));
  return probability;
}

static double seconds_of(size_t frames) { return (double)frames * FRAME / RATE; }

int main(int argc, char **argv) {
  if (argc != 4) {
    fprintf(stderr, "usage: %s cpu|gpu silero_vad.onnx sound.wav\n", argv[0]);
    return 2;
  }
  const MXPredOptions options = options_from(argc, argv);
  const Sound sound = read_wav(argv[3], RATE);
  PredictorHandle detector = create(argv[2], &options);

  const size_t frames = (sound.count + FRAME - 1) / FRAME;
  size_t start = 0, end = 0, spoken = 0;
  int is_speech = 0;
  for (size_t frame = 0; frame < frames; frame++) {
    const float probability = speech_probability(detector, sound, frame);
    if (!is_speech && probability > STARTS_ABOVE) {
      is_speech = 1;
      start = frame;
    }
    if (probability >= ENDS_UNDER) end = frame + 1;
    if (is_speech && (frame + 1 - end >= FRAMES_OF_PAUSE || frame + 1 == frames)) {
      printf("speech from %7.2f to %7.2f s\n", seconds_of(start), seconds_of(end));
      spoken += end - start;
      is_speech = 0;
    }
  }
  printf("%.2f of %.2f s are speech\n", seconds_of(spoken), seconds_of(frames));

  CHECK(MXPredFree(detector));
  free(sound.samples);
  return 0;
}

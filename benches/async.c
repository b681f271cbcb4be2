/* What the asynchronous machinery costs: `make bench-async`. Times are medians, with the 10th and 90th percentiles.
 *
 * Usage: async [cpu|gpu] [SYMBOL WEIGHTS INPUT SIZE...]
 * With a model it measures how soon forward returns, and the rate of clones that one thread keeps in flight.
 */
#include <pthread.h>
#include <semaphore.h>
#include <sys/wait.h>
#include <unistd.h>

#include "../c_examples/tower.h"

enum { SAMPLES = 4000, MOST_CLONES = 4 };
static double samples[SAMPLES];

static int ascending(const void *a, const void *b) {
  return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

static double report(const char *what, double *values, int count, const char *unit) {
  qsort(values, (size_t)count, sizeof *values, ascending);
  printf("%-52s %10.2f %s  (%.2f to %.2f)\n", what, values[count / 2], unit, values[count / 10],
         values[count * 9 / 10]);
  return values[count / 2];
}

static float in[16], out[16];
static sem_t answered;
static double answered_at;

static void on_finished(PredictorHandle predictor, int status, void *user_data) {
  (void)user_data;
  CHECK(status | MXPredGetOutput(predictor, 0, out, 16));
  answered_at = now_us();
  sem_post(&answered);
}

static void latencies(const MXPredOptions *options) {
  const char *symbol = "{\"nodes\":[{\"op\":\"null\",\"name\":\"x\",\"inputs\":[]},{\"op\":\"relu\",\"name\":\"y\","
                       "\"inputs\":[[0,0,0]]}],\"arg_nodes\":[0],\"heads\":[[1,0,0]]}";
  const uint32_t size = 16;
  const MXPredTensorInfo input = {"x", MXPRED_DTYPE_F32, 1, &size};
  PredictorHandle p;
  CHECK(MXPredCreateWithOptions(symbol, NULL, 0, &input, 1, options, &p));
  REQUIRE(sem_init(&answered, 0, 0) == 0);

  const char *ways[] = {"one operator, by MXPredGetOutput", "one operator, by callback, the caller asleep",
                        "one operator, by callback, the caller spinning", "one operator, by polling"};
  for (int pass = 0; pass < 8; pass++) {
    const int way = pass / 2, by_callback = way == 1 || way == 2, after_rest = pass % 2;
    const int count = after_rest ? 100 : SAMPLES;
    for (int i = 0; i < count; i++) {
      if (after_rest) usleep(3000);
      in[0] = (float)i;
      CHECK(MXPredSetInput(p, "x", in, size));
      const double start = now_us();
      if (by_callback) {
        CHECK(MXPredForwardAsync(p, on_finished, NULL));
        while ((way == 1 ? sem_wait : sem_trywait)(&answered) != 0) continue;
      } else {
        CHECK(MXPredForward(p));
        for (int ready = way == 0; !ready;) CHECK(MXPredIsReady(p, &ready));
        CHECK(MXPredGetOutput(p, 0, out, size));
      }
      samples[i] = (by_callback ? answered_at : now_us()) - start;
      REQUIRE(out[0] == in[0]);
    }
    report(after_rest ? "  the same after 3 ms of rest" : ways[way], samples, count, "us");
  }

  for (int i = 0, ready; i < 200; i++) {
    const double start = now_us();
    for (int call = 0; call < 1000; call++) CHECK(MXPredIsReady(p, &ready));
    samples[i] = now_us() - start;
  }
  report("MXPredIsReady", samples, 200, "ns");

  usleep(100000);
  const clock_t before = clock();
  usleep(1000000);
  printf("%-52s %10.2f %%\n", "a core's use while idle", 100.0 * (double)(clock() - before) / CLOCKS_PER_SEC);
  CHECK(MXPredFree(p));
}

typedef struct Loop {
  PredictorHandle predictor;
  double runs_per_s;
} Loop;

static const Tower WORK = {32, 256, 8, 0};

static void *run_for_a_while(void *argument) {
  Loop *loop = argument;
  float *data = tower_input(WORK, 0);
  const double start = now_us();
  int runs = 0;
  for (; now_us() - start < 200000; runs++) {
    CHECK(MXPredSetInput(loop->predictor, "data", data, tower_size(WORK)));
    CHECK(MXPredForward(loop->predictor));
    CHECK(MXPredGetOutput(loop->predictor, 0, data, tower_size(WORK)));
  }
  loop->runs_per_s = runs * 1e6 / (now_us() - start);
  free(data);
  return NULL;
}

static double two_clones(const MXPredOptions *options) {
  Loop loops[2] = {{tower_create(WORK, options), 0}};
  pthread_t thread;
  CHECK(MXPredClone(loops[0].predictor, &loops[1].predictor));
  REQUIRE(pthread_create(&thread, NULL, run_for_a_while, &loops[1]) == 0);
  run_for_a_while(&loops[0]);
  REQUIRE(pthread_join(thread, NULL) == 0);
  CHECK(MXPredFree(loops[0].predictor) | MXPredFree(loops[1].predictor));
  return loops[0].runs_per_s + loops[1].runs_per_s;
}

static double two_processes(const MXPredOptions *options) {
  int ends[2];
  double other;
  REQUIRE(pipe(ends) == 0);
  const pid_t child = fork();
  Loop loop = {tower_create(WORK, options), 0};
  run_for_a_while(&loop);
  if (child == 0) _exit(write(ends[1], &loop.runs_per_s, sizeof other) < 0);
  REQUIRE(read(ends[0], &other, sizeof other) == sizeof other && waitpid(child, NULL, 0) == child);
  CHECK(MXPredFree(loop.predictor));
  close(ends[0]), close(ends[1]);
  return loop.runs_per_s + other;
}

static void scaling(MXPredOptions options) {
  options.num_threads = 1;
  for (int i = 0; i < 11; i++) samples[i] = 100 * two_clones(&options) / two_processes(&options);
  report("two clones' throughput, of two processes'", samples, 11, "%");
}

static uint32_t count_of(MXPredTensorInfo info) {
  uint32_t count = 1;
  for (uint32_t axis = 0; axis < info.ndim; axis++) count *= info.shape[axis];
  return count;
}

/* A model of the user's, with host memory for its first input and output. */
typedef struct Subject {
  PredictorHandle predictor;
  const char *key;
  float *input, *output;
  uint32_t input_size, output_size;
} Subject;

/* Microseconds a run. A mapped input is left as it is, as if the caller's own preprocessing had written there. */
static double in_flight(const Subject *s, int count, int mapped) {
  PredictorHandle clones[MOST_CLONES];
  for (int i = 0; i < count; i++) CHECK(MXPredClone(s->predictor, &clones[i]));
  const int warm_up = 4 * count;
  double start = 0;
  int run = 0;
  for (; run <= 2 * warm_up || now_us() - start < 300000; run++) {
    PredictorHandle clone = clones[run % count];
    void *buffer;
    if (mapped) CHECK(MXPredMapInput(clone, s->key, &buffer) | MXPredCommitInput(clone, s->key));
    if (!mapped) CHECK(MXPredSetInput(clone, s->key, s->input, s->input_size));
    if (run >= count) CHECK(MXPredGetOutput(clone, 0, s->output, s->output_size));
    CHECK(MXPredForward(clone));
    if (run == warm_up) start = now_us();
  }
  const double each = (now_us() - start) / (run - 1 - warm_up);
  for (int i = 0; i < count; i++) CHECK(MXPredFree(clones[i]));
  return each;
}

/* Microseconds a run when the input stays where it is and the output is never fetched. */
static double without_copies(PredictorHandle p) {
  int ready, runs = 0;
  CHECK(MXPredForward(p) | MXPredForward(p) | MXPredWait(p, -1, &ready));
  const double start = now_us();
  for (; runs < 4 || now_us() - start < 300000; runs++) CHECK(MXPredForward(p));
  CHECK(MXPredWait(p, -1, &ready));
  return (now_us() - start) / runs;
}

static void model(MXPredOptions options, int argc, char **argv) {
  uint32_t shape[8], first = 0;
  MXPredTensorInfo input = {argv[4], MXPRED_DTYPE_F32, 0, shape}, output;
  for (int i = 5; i < argc && input.ndim < 8; i++) shape[input.ndim++] = (uint32_t)atoi(argv[i]);
  Subject s = {.key = input.name, .input_size = count_of(input)};
  CHECK(MXPredCreateFromFiles(argv[2], argv[3], &input, 1, &options, &s.predictor));
  CHECK(MXPredGetOutputInfo(s.predictor, 0, &output));
  s.output_size = count_of(output);
  REQUIRE((s.input = malloc(s.input_size * sizeof(float))) && (s.output = malloc(s.output_size * sizeof(double))));
  for (uint32_t i = 0; i < s.input_size; i++) s.input[i] = (float)(i % 255) / 255;

  static double whole[SAMPLES], compute[SAMPLES];
  int count = 0;
  for (const double begun = now_us(); count < SAMPLES && (count < 20 || now_us() - begun < 5e5); count++) {
    double queued;
    CHECK(MXPredSetInput(s.predictor, s.key, s.input, s.input_size));
    const double start = now_us();
    CHECK(MXPredForward(s.predictor));
    samples[count] = now_us() - start;
    CHECK(MXPredGetOutput(s.predictor, 0, s.output, s.output_size));
    whole[count] = now_us() - start;
    CHECK(MXPredGetRunTime(s.predictor, &queued, &compute[count]));
  }
  const double forward = report("MXPredForward", samples, count, "us");
  const double run = report("submit to answer", whole, count, "us");
  report("compute, by MXPredGetRunTime", compute, count, "us");
  printf("%-52s %10.3f %%\n", "MXPredForward's share of the run", 100 * forward / run);

  if (options.dev_type == MXPRED_DEVICE_CUDA) {
    PredictorHandle lazy;
    options.lazy_outputs = &first;
    options.num_lazy_outputs = 1;
    CHECK(MXPredCreateFromFiles(argv[2], argv[3], &input, 1, &options, &lazy));
    CHECK(MXPredSetInput(lazy, s.key, s.input, s.input_size));
    const double bare = without_copies(lazy);
    printf("%-52s %10.2f us\n", "a run of one handle without copies", bare);
    CHECK(MXPredFree(lazy));
    for (int clones = 2; clones <= MOST_CLONES; clones++) {
      printf("%d clones in flight: %.0f%% of that rate by MXPredSetInput, %.0f%% by MXPredMapInput\n", clones,
             100 * bare / in_flight(&s, clones, 0), 100 * bare / in_flight(&s, clones, 1));
    }
  }
  CHECK(MXPredFree(s.predictor));
  free(s.input);
  free(s.output);
}

int main(int argc, char **argv) {
  const MXPredOptions options = options_from(argc, argv);
  if (argc > 5) {
    model(options, argc, argv);
  } else {
    latencies(&options);
    if (options.dev_type != MXPRED_DEVICE_CUDA) scaling(options);
  }
  return 0;
}

/* What a host program may do to its threads and to itself while it uses the library. */
#define _GNU_SOURCE
#include <fenv.h>
#include <math.h>
#include <mxnet/c_api.h>
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <sys/wait.h>

#include "support.h"

static const Tower TOWER = {2, 8, 3, 1};
/* Large enough to be shared among threads. */
static const Tower WIDE = {64, 128, 3, 0};
static MXPredOptions defaults;

static void float_traps_and_rounding(void) {
  const int traps = FE_INVALID | FE_DIVBYZERO | FE_OVERFLOW;
  /* Many Arm cores have no traps. */
  const int enabled = feenableexcept(traps) == -1 ? 0 : traps;
  REQUIRE(fesetround(FE_UPWARD) == 0);
  const char *symbol = "{\"nodes\": [{\"op\": \"null\", \"name\": \"x\"},"
                       "{\"op\": \"reciprocal\", \"name\": \"y\", \"inputs\": [[0, 0]]}], \"heads\": [[1, 0]]}";
  const char *key = "x";
  const uint32_t ends[] = {0, 1}, shape[] = {2};
  float values[] = {0, 25};
  PredictorHandle p;
  CHECK(MXPredCreate(symbol, NULL, 0, defaults.dev_type, 0, 1, &key, ends, shape, &p));
  CHECK(MXPredSetInput(p, key, values, 2));
  CHECK(MXPredForward(p));
  CHECK(MXPredGetOutput(p, 0, values, 2));
  CHECK(MXPredFree(p) | MXPredFree(tower_create(WIDE, &defaults)));
  REQUIRE(fegetround() == FE_UPWARD && fegetexcept() == enabled);
  REQUIRE(fesetenv(FE_DFL_ENV) == 0);
  REQUIRE(isinf(values[0]) && values[1] == 0.04f);
}

static void *run_and_free(void *predictor) {
  run_tower(predictor, WIDE, 1);
  CHECK(MXPredFree(predictor));
  return predictor;
}

static void *run_while_cancelled(void *predictor) {
  int fd, ready;
  pthread_cancel(pthread_self());
  CHECK(MXPredGetEventFd(predictor, &fd));
  run_tower(predictor, WIDE, 1);
  CHECK(MXPredIsReady(predictor, &ready));
  run_and_free(predictor);
  pthread_testcancel();
  return predictor;
}

static void cancellation_waits_for_the_hosts_own_code(void) {
  PredictorHandle p = tower_create(WIDE, &defaults);
  pthread_t thread;
  void *result;
  REQUIRE(pthread_create(&thread, NULL, run_while_cancelled, p) == 0 && pthread_join(thread, &result) == 0);
  REQUIRE(result == PTHREAD_CANCELED);
  REFUSED(MXPredFree(p), INVALID_HANDLE, "freed");
}

static void a_small_stack_can_wait(void) {
  pthread_attr_t small;
  pthread_t thread;
  const long least = sysconf(_SC_THREAD_STACK_MIN), wanted = 48 << 10;
  REQUIRE(pthread_attr_init(&small) == 0 && pthread_attr_setstacksize(&small, least > wanted ? least : wanted) == 0);
  REQUIRE(pthread_create(&thread, &small, run_and_free, tower_create(WIDE, &defaults)) == 0);
  REQUIRE(pthread_join(thread, NULL) == 0);
}

static void *run_pinned(void *unused) {
  cpu_set_t one;
  CPU_ZERO(&one);
  CPU_SET(sched_getcpu(), &one);
  REQUIRE(sched_setaffinity(0, sizeof one, &one) == 0);
  MXPredOptions options = defaults;
  options.num_threads = 2;
  run_and_free(tower_create(WIDE, &options));
  return unused;
}

/* Whether there are helper threads, and each may use exactly these cores. */
static int helpers_have(const cpu_set_t *expected) {
  int helpers = 0, matches = 0;
  DIR *threads = opendir("/proc/self/task");
  REQUIRE(threads);
  for (struct dirent *entry; (entry = readdir(threads));) {
    char path[300], name[16] = "";
    cpu_set_t cores;
    snprintf(path, sizeof path, "/proc/self/task/%s/comm", entry->d_name);
    FILE *file = fopen(path, "r");
    if (file && fgets(name, sizeof name, file) && strstr(name, "mxpred-cpu")) {
      helpers++;
      matches += sched_getaffinity(atoi(entry->d_name), sizeof cores, &cores) == 0 && CPU_EQUAL(&cores, expected);
    }
    if (file) fclose(file);
  }
  closedir(threads);
  return helpers > 0 && matches == helpers;
}

/* This must be the process's first use of the helpers. */
static void a_pinned_thread_does_not_pin_the_helpers(void) {
  cpu_set_t all;
  pthread_t thread;
  REQUIRE(sched_getaffinity(0, sizeof all, &all) == 0);
  REQUIRE(pthread_create(&thread, NULL, run_pinned, NULL) == 0 && pthread_join(thread, NULL) == 0);
  for (int tries = 0; !helpers_have(&all); tries++) {
    REQUIRE(tries < 1000);
    usleep(10000);
  }
}

static atomic_int stop;

static void take_brief_locks(PredictorHandle predictor) {
  MXPredTensorInfo info;
  CHECK(MXPredFindInput(predictor, "turn", &info) | MXProfilePause(0));
  REFUSED(MXPredCommitInput(predictor, "data"), INVALID_ARGUMENT, "not mapped");
}

static void *keep_busy(void *shared) {
  while (!stop) {
    PredictorHandle own = tower_create(TOWER, &defaults);
    CHECK(MXPredForward(shared) | MXPredForward(own) | MXPredFree(own));
    for (int i = 0; i < 200; i++) take_brief_locks(shared);
  }
  return NULL;
}

/* Whatever locks other threads hold at the time, the child finds them open. */
static void fork_among_busy_threads(void) {
  PredictorHandle p = tower_create(TOWER, &defaults);
  pthread_t threads[2];
  for (int i = 0; i < 2; i++) REQUIRE(pthread_create(&threads[i], NULL, keep_busy, p) == 0);
  for (int round = 0, status; round < 200; round++) {
    const pid_t child = fork();
    if (child == 0) {
      alarm(200);
      take_brief_locks(p);
      run_tower(p, TOWER, round);
      run_tower(tower_create(TOWER, &defaults), TOWER, round);
      _exit(MXPredFree(p));
    }
    REQUIRE(waitpid(child, &status, 0) == child && status == 0);
  }
  stop = 1;
  for (int i = 0; i < 2; i++) REQUIRE(pthread_join(threads[i], NULL) == 0);
  CHECK(MXPredFree(p));
}

static PredictorHandle survivor;

/* Static destructors run after the main thread's own storage is gone. */
static void use_at_exit(void) {
  run_tower(survivor, TOWER, 1);
  if (MXPredFree(survivor) != 0 || MXPredFree(survivor) != -1 || !MXGetLastError()) _exit(1);
}

int main(int argc, char **argv) {
  defaults = options_from(argc, argv);
  if (defaults.dev_type != MXPRED_DEVICE_CUDA) a_pinned_thread_does_not_pin_the_helpers();
  float_traps_and_rounding();
  cancellation_waits_for_the_hosts_own_code();
  if (defaults.dev_type != MXPRED_DEVICE_CUDA) {
    a_small_stack_can_wait();
    fork_among_busy_threads();
  }
  survivor = tower_create(TOWER, &defaults);
  return atexit(use_at_exit);
}

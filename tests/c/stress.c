/* Eight threads make random calls on shared handles. Every answer is verified, every accepted callback comes once and
 * in order, and memory stays flat.   Usage: stress [cpu|gpu] [runs] */
#include <poll.h>
#include <pthread.h>
#include <stdatomic.h>

#include "support.h"

enum { THREADS = 8, SLOTS = 3, WIDTH = 64, MOST_ROWS = 9, SIZE = 2 * WIDTH };
static const Tower TOWER = {2, WIDTH, 2, 1};

/* Its lock makes one step of setting an input and submitting. Every other call races freely. */
typedef struct Slot {
  _Atomic(PredictorHandle) handle;
  pthread_mutex_t lock;
  struct Lineage *lineage;
} Slot;

/* The callbacks of one handle. They never overlap, which the sanitizer sees from the plain `called`. */
typedef struct Lineage {
  long accepted, called;
  atomic_long references;
} Lineage;

typedef struct Ticket {
  Lineage *lineage;
  long number;
  int seed;
} Ticket;

static Slot slots[SLOTS];
static PredictorHandle original;
static atomic_long runs, target, verified, owed;

/* Whether the call succeeded. It may fail only as a race with another thread explains. */
static int succeeded(int status) {
  const int code = status == 0 ? 0 : MXPredGetLastErrorCode();
  if (code == MXPRED_ERROR_CANCELLED || code == MXPRED_ERROR_QUEUE_FULL || code == MXPRED_ERROR_INVALID_HANDLE ||
      code == MXPRED_ERROR_NO_RUN) {
    return 0;
  }
  CHECK(status);
  return 1;
}

/* A negative seed stands for any: the output must still be the whole of one run's. */
static int verify(PredictorHandle handle, uint32_t output, int seed) {
  float values[SIZE];
  if (!succeeded(MXPredGetOutput(handle, output, values, SIZE))) return 0;
  REQUIRE(tower_holds(TOWER, values, seed < 0 ? (int)values[0] : seed + 1 + (int)output));
  verified++;
  return 1;
}

static void release(Lineage *lineage) {
  if (--lineage->references == 0) free(lineage);
}

static void renew(Slot *slot, int wait_for_lock) {
  if ((wait_for_lock ? pthread_mutex_lock : pthread_mutex_trylock)(&slot->lock) != 0) return;
  PredictorHandle fresh, old = slot->handle;
  CHECK(MXPredClone(original, &fresh));
  if (slot->lineage) release(slot->lineage);
  REQUIRE((slot->lineage = calloc(1, sizeof(Lineage))));
  slot->lineage->references = 1;
  slot->handle = fresh;
  pthread_mutex_unlock(&slot->lock);
  CHECK(MXPredFree(old));
}

static void on_finished(PredictorHandle handle, int status, void *user_data) {
  Ticket *ticket = user_data;
  REQUIRE(ticket->number == ticket->lineage->called++);
  REQUIRE(status == 0 || status == MXPRED_ERROR_CANCELLED);
  REQUIRE(verify(handle, 0, ticket->seed) == !status && verify(handle, 1, ticket->seed) == !status);
  if (ticket->number % 97 == 96) succeeded(MXPredCancel(handle));
  if (ticket->number % 61 == 60) renew(&slots[ticket->seed % SLOTS], 0);
  release(ticket->lineage);
  free(ticket);
  owed--;
}

static void submit(Slot *slot, int seed, int with_callback) {
  float input[SIZE];
  tower_fill(TOWER, input, seed);
  pthread_mutex_lock(&slot->lock);
  CHECK(MXPredSetInput(slot->handle, "data", input, SIZE));
  if (with_callback) {
    Ticket *ticket = malloc(sizeof(Ticket));
    REQUIRE(ticket);
    *ticket = (Ticket){slot->lineage, slot->lineage->accepted, seed};
    slot->lineage->references++;
    owed++;
    if (succeeded(MXPredForwardAsync(slot->handle, on_finished, ticket))) {
      slot->lineage->accepted++;
      runs++;
    } else {
      slot->lineage->references--;
      owed--;
      free(ticket);
    }
  } else {
    CHECK(MXPredForward(slot->handle));
    runs++;
    /* With the lock held this run stays the newest. */
    if (seed % 2) verify(slot->handle, (uint32_t)seed / 2 % 2, seed);
  }
  pthread_mutex_unlock(&slot->lock);
}

static void chain(PredictorHandle reader, PredictorHandle source, uint32_t output) {
  if (!succeeded(MXPredSetInputFromOutput(reader, "data", source, output))) return;
  CHECK(MXPredForward(reader));
  CHECK(MXPredSetInputFromOutput(reader, "data", reader, 1));
  float first[SIZE];
  const int whole = succeeded(MXPredGetOutput(reader, 1, first, SIZE));
  CHECK(MXPredForward(reader));
  REQUIRE(verify(reader, 1, whole ? (int)first[0] : -1) == whole);
  runs += 2;
}

/* Checks a request's answer, and frees its run. `user_data` holds its rows and its seed. */
static void on_request_finished(MXPredRunHandle run, int status, void *user_data) {
  const uintptr_t ticket = (uintptr_t)user_data;
  const Tower tower = {(uint32_t)(ticket / WIDTH), WIDTH, TOWER.layers, TOWER.early_layer};
  MXPredTensor output;
  REQUIRE(status == 0 || status == MXPRED_ERROR_CANCELLED);
  if (succeeded(MXPredRunGetOutput(run, 1, &output))) {
    REQUIRE(output.ndim == 2 && output.shape[0] == tower.batch);
    REQUIRE(tower_holds(tower, output.data, (int)(ticket % WIDTH) + 2));
    verified++;
  }
  CHECK(MXPredRunFree(run));
  owed--;
}

/* Submits rows of its own without the slot's lock, and then treats the run in one of several ways. */
static void request(PredictorHandle handle, int seed, int way) {
  const Tower tower = {1 + (uint32_t)seed % MOST_ROWS, WIDTH, TOWER.layers, TOWER.early_layer};
  float input[MOST_ROWS * WIDTH];
  tower_fill(tower, input, seed);
  const uint32_t shape[] = {tower.batch, WIDTH};
  const MXPredTensor tensor = {"data", MXPRED_DTYPE_F32, 2, shape, input};
  MXPredRunHandle run;
  int ready;
  if (!succeeded(MXPredSubmit(handle, &tensor, 1, way % 2 ? -1 : 50, &run))) return;
  runs++;
  if (way % 11 == 0) {
    CHECK(MXPredRunFree(run));
    return;
  }
  if (way % 7 == 0) CHECK(MXPredRunCancel(run));
  if (way % 5 == 0) CHECK(MXPredRunWait(run, way % 4 ? -1 : 0, &ready));
  void *ticket = (void *)(uintptr_t)(tower.batch * WIDTH + (uint32_t)seed);
  owed++;
  if (way % 3 == 0) CHECK(MXPredRunSetCallback(run, on_request_finished, ticket));
  else on_request_finished(run, 0, ticket);
}

static void check_time(PredictorHandle handle) {
  double queued, compute;
  if (succeeded(MXPredGetRunTime(handle, &queued, &compute))) REQUIRE(queued >= 0 && compute > 0);
}

static void *work(void *random_state) {
  unsigned *state = random_state;
  PredictorHandle reader;
  CHECK(MXPredClone(original, &reader));
  while (runs < target) {
    Slot *slot = &slots[rand_r(state) % SLOTS];
    PredictorHandle handle = slot->handle;
    const int choice = rand_r(state) % 1000, seed = rand_r(state) % WIDTH;
    const uint32_t output = (uint32_t)seed % 2;
    const int64_t timeouts[] = {-1, 0, 20};
    int answer;
    if (choice < 350) submit(slot, seed, choice < 200);
    else if (choice < 550) request(handle, seed, choice);
    else if (choice < 700) verify(handle, output, -1);
    else if (choice < 780) chain(reader, handle, output);
    else if (choice < 840) succeeded(MXPredWait(handle, timeouts[seed % 3], &answer));
    else if (choice < 890) succeeded(MXPredIsReady(handle, &answer));
    else if (choice < 930) succeeded(MXPredIsOutputReady(handle, output, &answer));
    else if (choice < 965) check_time(handle);
    else if (choice < 975) succeeded(MXPredGetEventFd(handle, &answer));
    else if (choice < 995) succeeded(MXPredCancel(handle));
    else renew(slot, 1);
  }
  CHECK(MXPredFree(reader));
  return NULL;
}

/* Runs the threads until that many runs were submitted, and leaves idle handles without threads or descriptors. */
static void storm(long until) {
  static unsigned states[THREADS] = {1, 2, 3, 4, 5, 6, 7, 8};
  pthread_t threads[THREADS];
  target = until;
  for (int i = 0; i < THREADS; i++) REQUIRE(pthread_create(&threads[i], NULL, work, &states[i]) == 0);
  for (int i = 0; i < THREADS; i++) REQUIRE(pthread_join(threads[i], NULL) == 0);
  for (int tries = 0; owed > 0; tries++) REQUIRE(poll(NULL, 0, 10) == 0 && tries < 30000);
  for (int i = 0; i < SLOTS; i++) renew(&slots[i], 1);
}

int main(int argc, char **argv) {
  const MXPredOptions options = options_from(argc, argv);
  const long total = argc > 2 ? atol(argv[2]) : 50000;
  original = tower_create(TOWER, &options);
  for (int i = 0; i < SLOTS; i++) {
    pthread_mutex_init(&slots[i].lock, NULL);
    renew(&slots[i], 1);
  }
  storm(total / 4);
  const Usage before = usage();
  storm(total);
  printf("%ld runs, %ld answers verified: ", (long)runs, (long)verified);
  REQUIRE(verified > total / 2);
#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
  require_flat(before, 1 << 20); /* A sanitizer holds freed memory back, and finds leaks by itself. */
#else
  require_flat(before, 4096);
#endif
  for (int i = 0; i < SLOTS; i++) {
    CHECK(MXPredFree(slots[i].handle));
    release(slots[i].lineage);
  }
  CHECK(MXPredFree(original));
  return 0;
}

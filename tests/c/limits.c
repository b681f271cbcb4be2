/* Models at and past the limits, on a thread with a 256 kB stack, under caps on memory and processor time. */
#include <pthread.h>
#include <sys/resource.h>

#include "support.h"

static const uint64_t NO_PARAMS[] = {0x112, 0, 0, 0};
static const char UNARY[] = "{\"nodes\": [{\"op\": \"null\", \"name\": \"x\", \"inputs\": []},"
                            "{\"op\": \"%s\", \"name\": \"y\", \"inputs\": [[0, 0, 0]], \"attrs\": {%s}}],"
                            "\"arg_nodes\": [0], \"heads\": [[1, 0, 0]]}";

static int create(const char *symbol, uint32_t rank, const uint32_t *shape, PredictorHandle *out) {
  const char *key = "x";
  const uint32_t ends[] = {0, rank};
  return MXPredCreate(symbol, NO_PARAMS, sizeof NO_PARAMS, MXPRED_DEVICE_CPU, 0, 1, &key, ends, shape, out);
}

static int create_unary(const char *op, const char *attributes, uint32_t rank, const uint32_t *shape, PredictorHandle *out) {
  char symbol[512];
  snprintf(symbol, sizeof symbol, UNARY, op, attributes);
  return create(symbol, rank, shape, out);
}

/* Adds 1 to its input `links` times. The caller frees it. */
static char *chain(int links) {
  char *symbol = malloc(100 * (size_t)links + 200), *end = symbol;
  REQUIRE(symbol);
  end += sprintf(end, "{\"nodes\": [{\"op\": \"null\", \"name\": \"x\", \"inputs\": []}");
  for (int i = 0; i < links; i++) {
    end += sprintf(end, ",{\"op\":\"_plus_scalar\",\"name\":\"n%d\",\"attrs\":{\"scalar\":\"1\"},\"inputs\":[[%d,0,0]]}", i, i);
  }
  sprintf(end, "], \"arg_nodes\": [0], \"heads\": [[%d, 0, 0]]}", links);
  return symbol;
}

static void long_chains(void) {
  const uint32_t one = 1;
  PredictorHandle predictor;
  for (int links = 10000; links <= 100000; links *= 10) {
    char *symbol = chain(links);
    float value = 0;
    const clock_t start = clock();
    CHECK(create(symbol, 1, &one, &predictor));
    printf("a chain of %d nodes is created in %.2f s\n", links, (double)(clock() - start) / CLOCKS_PER_SEC);
    CHECK(MXPredForward(predictor));
    CHECK(MXPredGetOutput(predictor, 0, &value, 1));
    REQUIRE(value == (float)links);
    CHECK(MXPredFree(predictor));
    free(symbol);
  }
  char *symbol = chain(1000001);
  REFUSED(create(symbol, 1, &one, &predictor), LIMIT_EXCEEDED, "1000000");
  free(symbol);
}

static void deep_nesting(void) {
  enum { DEPTH = 100000 };
  static char symbol[2 * DEPTH + 100] = "{\"nodes\": ";
  const size_t start = strlen(symbol);
  memset(symbol + start, '[', DEPTH);
  memset(symbol + start + DEPTH, ']', DEPTH);
  strcat(symbol, "}");
  const uint32_t one = 1;
  PredictorHandle predictor;
  REFUSED(create(symbol, 1, &one, &predictor), LIMIT_EXCEEDED, "32");
}

static void large_shapes(void) {
  uint32_t ones[33];
  for (int axis = 0; axis < 33; axis++) ones[axis] = 1;
  PredictorHandle predictor;
  CHECK(create_unary("relu", "", 32, ones, &predictor));
  CHECK(MXPredFree(predictor));
  REFUSED(create_unary("relu", "", 33, ones, &predictor), LIMIT_EXCEEDED, "33");

  const uint32_t overflowing[] = {1u << 31, 1u << 31, 1u << 31}, past_any_machine[] = {1u << 20, 1u << 19};
  const uint32_t past_the_cap[] = {1u << 15, 1u << 14};
  REFUSED(create_unary("relu", "", 3, overflowing, &predictor), OUT_OF_MEMORY, "memory");
  REFUSED(create_unary("relu", "", 2, past_any_machine, &predictor), OUT_OF_MEMORY, "memory");
  REFUSED(create_unary("relu", "", 2, past_the_cap, &predictor), OUT_OF_MEMORY, "memory");
  REFUSED(create_unary("tile", "\"reps\": \"(100000, 1000000)\"", 2, ones, &predictor), OUT_OF_MEMORY, "memory");
}

static void set_limit(int resource, rlim_t value) {
  struct rlimit limit;
  REQUIRE(getrlimit(resource, &limit) == 0);
  limit.rlim_cur = value;
  REQUIRE(setrlimit(resource, &limit) == 0);
}

/* It comes first, while there is no stack of an ended thread to reuse. */
static void no_room_for_a_thread(void) {
  const uint32_t one = 1;
  float value = -2;
  long pages = 0;
  PredictorHandle predictor;
  CHECK(create_unary("abs", "", 1, &one, &predictor));
  CHECK(MXPredSetInput(predictor, "x", &value, 1));
  FILE *file = fopen("/proc/self/statm", "r");
  REQUIRE(file && fscanf(file, "%ld", &pages) == 1 && fclose(file) == 0);
  set_limit(RLIMIT_AS, (rlim_t)(pages * sysconf(_SC_PAGESIZE)));
  REFUSED(MXPredForward(predictor), OUT_OF_MEMORY, "thread");
  set_limit(RLIMIT_AS, RLIM_INFINITY);
  CHECK(MXPredForward(predictor));
  CHECK(MXPredGetOutput(predictor, 0, &value, 1));
  REQUIRE(value == 2);
  CHECK(MXPredFree(predictor));
}

static void *on_a_small_stack(void *unused) {
  long_chains();
  deep_nesting();
  large_shapes();
  return unused;
}

int main(void) {
  REQUIRE(setenv("MXPRED_NUM_THREADS", "1", 1) == 0);
  set_limit(RLIMIT_CPU, 120);
  no_room_for_a_thread();
  set_limit(RLIMIT_DATA, (rlim_t)3 << 29);
  pthread_attr_t attributes;
  pthread_t thread;
  REQUIRE(pthread_attr_init(&attributes) == 0 && pthread_attr_setstacksize(&attributes, 256 << 10) == 0);
  REQUIRE(pthread_create(&thread, &attributes, on_a_small_stack, NULL) == 0 && pthread_join(thread, NULL) == 0);
  return 0;
}

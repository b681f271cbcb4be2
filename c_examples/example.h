/* What the examples share: checking, a clock, the device, and the profile. */
#ifndef EXAMPLE_H_
#define EXAMPLE_H_

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include <mxpred.h>

#define REQUIRE(condition) \
  ((condition) ? (void)0 : (fprintf(stderr, "%s:%d: not so: %s\n", __FILE__, __LINE__, #condition), exit(1)))

#define CHECK(call) \
  ((call) == 0 ? (void)0 : (fprintf(stderr, "%s:%d: %s\n", __FILE__, __LINE__, MXGetLastError()), exit(1)))

static inline double now_us(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return (double)time.tv_sec * 1e6 + (double)time.tv_nsec / 1e3;
}

/* Every example takes `cpu` or `gpu` as its first argument. */
static inline MXPredOptions options_from(int argc, char **argv) {
  MXPredOptions options = MXPRED_OPTIONS_INIT;
  options.dev_type = MXPRED_DEVICE_CPU;
  if (argc > 1 && strcmp(argv[1], "gpu") == 0) {
    options.dev_type = MXPRED_DEVICE_CUDA;
  } else if (argc > 1 && strcmp(argv[1], "cpu") != 0) {
    fprintf(stderr, "%s: the device is cpu or gpu, not %s\n", argv[0], argv[1]);
    exit(2);
  }
  return options;
}

static inline int occurrences(const char *text, const char *word) {
  int count = 0;
  for (text = strstr(text, word); text; text = strstr(text + 1, word)) count++;
  return count;
}

/* Prints the table and, if a second argument names a file, writes the trace there for ui.perfetto.dev. */
static inline void report_profile(MXPredProfilerHandle profiler, int argc, char **argv) {
  const char *text;
  CHECK(MXPredProfilerGetTable(profiler, &text));
  printf("\n%s", text);
  if (argc > 2) {
    CHECK(MXPredProfilerGetTrace(profiler, &text));
    FILE *file = fopen(argv[2], "w");
    REQUIRE(file && fputs(text, file) >= 0 && fclose(file) == 0);
  }
}

#endif

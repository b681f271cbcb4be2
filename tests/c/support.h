/* What the C tests share. Each takes `cpu` or `gpu` as its first argument. */
#ifndef SUPPORT_H_
#define SUPPORT_H_

#include <dirent.h>
#include <unistd.h>

#include "../../c_examples/tower.h"

/* The call must fail with this code, and with this word in its message. */
#define REFUSED(call, code, word)                                                                                   \
  ((call) == -1 && MXPredGetLastErrorCode() == MXPRED_ERROR_##code && strstr(MXGetLastError(), word)                \
       ? (void)0                                                                                                    \
       : (fprintf(stderr, "%s:%d: not refused so; the last error is %d: %s\n", __FILE__, __LINE__,                  \
                  MXPredGetLastErrorCode(), MXGetLastError()),                                                      \
          exit(1)))

/* Runs a tower on the input for `seed`, and checks its last output. */
static inline void run_tower(PredictorHandle predictor, Tower tower, int seed) {
  float *data = tower_input(tower, seed);
  CHECK(MXPredSetInput(predictor, "data", data, tower_size(tower)));
  CHECK(MXPredForward(predictor));
  CHECK(MXPredGetOutput(predictor, tower.early_layer != 0, data, tower_size(tower)));
  REQUIRE(tower_holds(tower, data, seed + tower.layers));
  free(data);
}

#ifdef __linux__
typedef struct Usage {
  long kilobytes, threads, descriptors;
} Usage;

static inline long entries_in(const char *path) {
  long count = 0;
  DIR *folder = opendir(path);
  REQUIRE(folder);
  for (struct dirent *entry; (entry = readdir(folder));) count += entry->d_name[0] != '.';
  closedir(folder);
  return count;
}

static inline Usage usage(void) {
  long pages = 0;
  FILE *file = fopen("/proc/self/statm", "r");
  REQUIRE(file && fscanf(file, "%*d %ld", &pages) == 1 && fclose(file) == 0);
  const long kilobytes = pages * (sysconf(_SC_PAGESIZE) / 1024);
  const Usage now = {kilobytes, entries_in("/proc/self/task"), entries_in("/proc/self/fd")};
  return now;
}

/* Threads that are ending get a moment to go. */
static inline void require_flat(Usage before, long slack_kilobytes) {
  Usage after = usage();
  for (int tries = 0; after.threads > before.threads && tries < 500; tries++, after = usage()) usleep(10000);
  printf("resident %ld -> %ld kB, threads %ld -> %ld, descriptors %ld -> %ld\n", before.kilobytes, after.kilobytes,
         before.threads, after.threads, before.descriptors, after.descriptors);
  REQUIRE(after.kilobytes <= before.kilobytes + slack_kilobytes);
  REQUIRE(after.threads <= before.threads && after.descriptors <= before.descriptors);
}
#endif

#endif

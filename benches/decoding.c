/* Times a decoder's prompts and tokens, beside the speed at which as many threads read memory.
 *
 *   decoding cpu|gpu MODEL.onnx [THREADS]
 */
#include <pthread.h>
#include <sys/mman.h>

#include "../c_examples/decoder.h"

enum { PROMPT = 128, TOKENS = 32, ROUNDS = 5, MOST_THREADS = 256 };
/* Far more than any cache, read as a few streams at once, which is quicker than one. */
enum { MEMORY_BYTES = 1 << 29, STREAMS = 4, LINE = 64, LOOKAHEAD = 2048 };

typedef struct {
  const unsigned char *start;
  size_t bytes;
  unsigned sum;
} Share;

static void *read_share(void *argument) {
  Share *share = argument;
  const size_t apart = share->bytes / STREAMS;
  unsigned sum = 0;
  for (size_t at = 0; at + LOOKAHEAD < apart; at += LINE) {
    for (int stream = 0; stream < STREAMS; stream++) {
      const unsigned char *line = share->start + (size_t)stream * apart + at;
      __builtin_prefetch(line + LOOKAHEAD, 0, 2);
      sum += *line;
    }
  }
  share->sum = sum;
  return NULL;
}

static double gigabytes_a_second(const unsigned char *memory, int threads) {
  pthread_t readers[MOST_THREADS];
  Share shares[MOST_THREADS];
  const size_t bytes = MEMORY_BYTES / (size_t)threads;
  const double start = now_us();
  for (int i = 0; i < threads; i++) {
    shares[i] = (Share){memory + (size_t)i * bytes, bytes, 0};
    REQUIRE(pthread_create(&readers[i], NULL, read_share, &shares[i]) == 0);
  }
  for (int i = 0; i < threads; i++) REQUIRE(pthread_join(readers[i], NULL) == 0 && shares[i].sum > 0);
  return MEMORY_BYTES / (now_us() - start) / 1e3;
}

static double step_ms(Decoder *decoder, const int64_t *tokens, uint32_t count) {
  const double start = now_us();
  double queued_us, compute_us;
  set_tokens(decoder, tokens, count);
  CHECK(MXPredForward(decoder->model));
  CHECK(MXPredGetRunTime(decoder->model, &queued_us, &compute_us));
  return (now_us() - start) / 1e3;
}

static int ascending(const void *a, const void *b) {
  return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

static void report(const char *what, double *figures, size_t count) {
  qsort(figures, count, sizeof *figures, ascending);
  printf("%-28s %8.2f  (quartiles %.2f and %.2f)\n", what, figures[count / 2], figures[count / 4], figures[3 * count / 4]);
}

int main(int argc, char **argv) {
  const int threads = argc == 4 ? atoi(argv[3]) : 1;
  if (argc < 3 || argc > 4 || threads < 1 || threads > MOST_THREADS) {
    fprintf(stderr, "usage: %s cpu|gpu MODEL.onnx [THREADS]\n", argv[0]);
    return 2;
  }
  MXPredOptions options = options_from(argc, argv);
  options.num_threads = (uint32_t)threads;
  Decoder decoder = open_decoder(argv[2], &options);
  unsigned char *memory = mmap(NULL, MEMORY_BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  REQUIRE(memory != MAP_FAILED);
#ifdef MADV_HUGEPAGE
  madvise(memory, MEMORY_BYTES, MADV_HUGEPAGE);
#endif
  memset(memory, 1, MEMORY_BYTES);
  int64_t tokens[PROMPT];
  for (int i = 0; i < PROMPT; i++) tokens[i] = 200 + 17 * i;

  /* The three take turns, after a round that plans and packs. */
  double bandwidths[1 + ROUNDS], prompts[1 + ROUNDS], steps[(1 + ROUNDS) * TOKENS];
  for (int round = 0; round <= ROUNDS; round++) {
    bandwidths[round] = gigabytes_a_second(memory, threads);
    CHECK(MXPredResetState(decoder.model));
    decoder.length = 0;
    prompts[round] = step_ms(&decoder, tokens, PROMPT);
    for (int i = 0; i < TOKENS; i++) steps[round * TOKENS + i] = step_ms(&decoder, &tokens[i], 1);
  }
  report("memory, GB/s", bandwidths + 1, ROUNDS);
  report("prompt of 128 tokens, ms", prompts + 1, ROUNDS);
  report("token after it, ms", steps + TOKENS, ROUNDS * TOKENS);
  CHECK(MXPredFree(decoder.model));
  return munmap(memory, MEMORY_BYTES);
}

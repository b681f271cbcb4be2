/* Streams a language model's greedy answer, a token from each callback. Ctrl-C stops it at once.
 *
 *   generate cpu|gpu FOLDER [MOST_TOKENS]
 *
 * FOLDER holds what tools/prepare_generation.py writes. The caches never pass through this program: each is linked once
 * from its output to its input, and a step is then one submission.
 */
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <unistd.h>

#include "decoder.h"
#include "files.h"

enum { TOKEN_BYTES = 256, DEFAULT_TOKENS = 200 };

typedef struct {
  /* A length and then the text, in TOKEN_BYTES for each token. A token without text ends the answer. */
  const unsigned char *vocabulary;
  size_t vocabulary_size;
  Decoder decoder;
  int tokens, most_tokens;
  double first_token_us;
  atomic_int is_stopped;
} Conversation;

static void on_logits(PredictorHandle model, int status, void *user_data);

static void submit(Conversation *conversation, const int64_t *tokens, uint32_t count) {
  set_tokens(&conversation->decoder, tokens, count);
  CHECK(MXPredForwardAsync(conversation->decoder.model, on_logits, conversation));
}

static int64_t likeliest_token(PredictorHandle model) {
  uint32_t *shape, ndim;
  CHECK(MXPredGetOutputShape(model, LOGITS_OUTPUT, &shape, &ndim));
  REQUIRE(ndim == 3 && shape[0] == 1);
  const uint32_t rows = shape[1], columns = shape[2];
  float *logits = malloc((size_t)rows * columns * sizeof *logits);
  REQUIRE(logits);
  CHECK(MXPredGetOutput(model, LOGITS_OUTPUT, logits, rows * columns));
  const float *last = logits + (size_t)(rows - 1) * columns;
  uint32_t best = 0;
  for (uint32_t token = 1; token < columns; token++) {
    if (last[token] > last[best]) best = token;
  }
  free(logits);
  return best;
}

/* Prints the token of a run that has succeeded, and submits the next. Returns 0 once the answer is complete. */
static int go_on(PredictorHandle model, Conversation *conversation) {
  const int64_t token = likeliest_token(model);
  REQUIRE((size_t)token < conversation->vocabulary_size);
  const unsigned char *entry = conversation->vocabulary + token * TOKEN_BYTES;
  fwrite(entry + 1, 1, entry[0], stdout);
  fflush(stdout);
  if (conversation->tokens++ == 0) conversation->first_token_us = now_us();
  if (entry[0] == 0 || conversation->tokens == conversation->most_tokens || conversation->is_stopped) return 0;
  submit(conversation, &token, 1);
  return 1;
}

static void on_logits(PredictorHandle model, int status, void *user_data) {
  if (status != 0 && status != MXPRED_ERROR_CANCELLED) {
    fprintf(stderr, "\n%s\n", MXGetLastError());
    exit(1);
  }
  if (status != 0 || !go_on(model, user_data)) kill(getpid(), SIGUSR1);
}

int main(int argc, char **argv) {
  if (argc != 3 && argc != 4) {
    fprintf(stderr, "usage: %s cpu|gpu FOLDER [MOST_TOKENS]\n", argv[0]);
    return 2;
  }
  /* The main thread waits for Ctrl-C, or for the callback's word that the answer is complete. */
  sigset_t awaited;
  sigemptyset(&awaited);
  sigaddset(&awaited, SIGINT);
  sigaddset(&awaited, SIGUSR1);
  pthread_sigmask(SIG_BLOCK, &awaited, NULL);

  int vocabulary_bytes, prompt_bytes;
  char *vocabulary = read_in(argv[2], "vocabulary.bin", &vocabulary_bytes);
  char *prompt = read_in(argv[2], "prompt.bin", &prompt_bytes);
  Conversation conversation = {.vocabulary = (unsigned char *)vocabulary,
                               .vocabulary_size = (size_t)vocabulary_bytes / TOKEN_BYTES,
                               .most_tokens = argc == 4 ? atoi(argv[3]) : DEFAULT_TOKENS};
  REQUIRE(conversation.most_tokens > 0);

  char path[4096];
  snprintf(path, sizeof path, "%s/model.onnx", argv[2]);
  const MXPredOptions options = options_from(argc, argv);
  conversation.decoder = open_decoder(path, &options);
  const PredictorHandle model = conversation.decoder.model;
  submit(&conversation, (const int64_t *)prompt, (uint32_t)((size_t)prompt_bytes / sizeof(int64_t)));

  int received;
  REQUIRE(sigwait(&awaited, &received) == 0);
  if (received == SIGINT) {
    conversation.is_stopped = 1;
    CHECK(MXPredCancel(model));
    while (received != SIGUSR1) REQUIRE(sigwait(&awaited, &received) == 0);
  }
  const double end_us = now_us();
  CHECK(MXPredFree(model));
  printf("\n");
  if (conversation.tokens > 1) {
    const double ms = (end_us - conversation.first_token_us) / 1e3 / (conversation.tokens - 1);
    fprintf(stderr, "%d tokens, %.1f ms each after the first\n", conversation.tokens, ms);
  }
  free(vocabulary);
  free(prompt);
  return 0;
}

/* A language model with the inputs and outputs that Optimum and ONNX Runtime's builder give one. */
#ifndef DECODER_H_
#define DECODER_H_

#include "example.h"

enum { LOGITS_OUTPUT };

typedef struct {
  PredictorHandle model;
  int takes_positions;
  /* The tokens of the conversation so far. */
  uint32_t length;
} Decoder;

/* Links each output `present.X` to the input `past_key_values.X`, which then starts empty. */
static inline Decoder open_decoder(const char *path, const MXPredOptions *options) {
  Decoder decoder = {0};
  MXPredTensorInfo info;
  uint32_t outputs;
  CHECK(MXPredCreateFromFiles(NULL, path, NULL, 0, options, &decoder.model));
  decoder.takes_positions = MXPredFindInput(decoder.model, "position_ids", &info) == 0;
  CHECK(MXPredGetOutputCount(decoder.model, &outputs));
  for (uint32_t index = LOGITS_OUTPUT + 1; index < outputs; index++) {
    char input[256];
    CHECK(MXPredGetOutputInfo(decoder.model, index, &info));
    REQUIRE(strncmp(info.name, "present.", strlen("present.")) == 0);
    snprintf(input, sizeof input, "past_key_values.%s", info.name + strlen("present."));
    CHECK(MXPredLinkState(decoder.model, input, index));
  }
  return decoder;
}

static inline void set_row(const Decoder *decoder, const char *name, const int64_t *numbers, uint32_t count) {
  const uint32_t shape[] = {1, count};
  CHECK(MXPredSetInputTensor(decoder->model, &(MXPredTensor){name, MXPRED_DTYPE_I64, 2, shape, numbers}));
}

/* Sets the inputs for a step that reads these tokens. */
static inline void set_tokens(Decoder *decoder, const int64_t *tokens, uint32_t count) {
  const uint32_t total = decoder->length + count;
  int64_t *numbers = malloc(total * sizeof *numbers);
  REQUIRE(numbers);
  set_row(decoder, "input_ids", tokens, count);
  for (uint32_t i = 0; i < count; i++) numbers[i] = decoder->length + i;
  if (decoder->takes_positions) set_row(decoder, "position_ids", numbers, count);
  for (uint32_t i = 0; i < total; i++) numbers[i] = 1;
  set_row(decoder, "attention_mask", numbers, total);
  free(numbers);
  decoder->length = total;
}

#endif

/* The examples' WAV reader, on one tone in each form that programs save. */
#include "../../c_examples/wav.h"

#include "../../c_examples/example.h"

enum { RATE = 16000, TONE_HZ = 440 };

static unsigned char file[1 << 17];
static size_t size;

static void put(uint64_t value, size_t bytes) {
  for (size_t i = 0; i < bytes; i++) file[size++] = (unsigned char)(value >> 8 * i);
}

static void put_text(const char *text) {
  while (*text) put((unsigned char)*text++, 1);
}

static double tone(size_t sample, uint32_t rate) { return 0.5 * sin(2 * M_PI * TONE_HZ * (double)sample / rate); }

static void put_sample(double value, WavFormat format) {
  const union { float value; uint32_t bits; } narrow = {(float)value};
  const union { double value; uint64_t bits; } wide = {value};
  const int64_t integer = llround(ldexp(value, 8 * (int)format.sample_bytes - 1)) + (format.sample_bytes == 1 ? 128 : 0);
  const uint64_t floating = format.sample_bytes == 4 ? narrow.bits : wide.bits;
  put(format.encoding == WAV_FLOATS ? floating : (uint64_t)integer, format.sample_bytes);
}

/* A tenth of a second, after a chunk of odd length. A piped file does not know its length. */
static void write_tone(WavFormat format, int extensible, int piped) {
  const uint32_t frames = format.rate / 10;
  const uint32_t frame_bytes = format.channels * format.sample_bytes;
  size = 0;
  put_text("RIFF....WAVEfmt ");
  put(extensible ? 40 : 16, 4);
  put(extensible ? WAV_EXTENSIBLE : format.encoding, 2);
  put(format.channels, 2);
  put(format.rate, 4);
  put(format.rate * frame_bytes, 4);
  put(frame_bytes, 2);
  put(8 * format.sample_bytes, 2);
  if (extensible) {
    put(22, 8);
    put(format.encoding, 8);
    put(0, 8);
  }
  put_text("LIST");
  put(3, 4);
  put_text("odd.data");
  put(piped ? UINT32_MAX : frames * frame_bytes, 4);
  for (size_t i = 0; i < frames * format.channels; i++) put_sample(tone(i / format.channels, format.rate), format);
  if (!piped) put_text("id3 ....");
}

static void require_tone(double tolerance) {
  Sound sound;
  REQUIRE(!wav_decode(file, size, &sound) && !resample(&sound, RATE) && sound.count == RATE / 10);
  /* Resampling fades both ends. */
  for (size_t i = 20; i < sound.count - 20; i++) REQUIRE(fabs(sound.samples[i] - tone(i, RATE)) < tolerance);
  free(sound.samples);
}

static void require_problem(size_t length, const char *words) {
  Sound sound;
  const char *problem = wav_decode(file, length, &sound);
  REQUIRE(problem && strstr(problem, words));
}

int main(void) {
  const WavFormat formats[] = {{WAV_INTEGERS, 1, 16000, 2}, {WAV_INTEGERS, 2, 44100, 2}, {WAV_INTEGERS, 1, 8000, 1},
                               {WAV_INTEGERS, 6, 48000, 3}, {WAV_INTEGERS, 1, 22050, 4}, {WAV_FLOATS, 2, 48000, 4},
                               {WAV_FLOATS, 1, 16000, 8}};
  for (size_t i = 0; i < sizeof formats / sizeof *formats; i++) {
    for (int variant = 0; variant < 4; variant++) {
      write_tone(formats[i], variant % 2, variant / 2);
      require_tone(formats[i].sample_bytes == 1 ? 1e-2 : 1e-3);
    }
  }
  write_tone(formats[0], 0, 0);
  for (size_t length = 0; length < size - 8; length++) require_problem(length, length < 12 ? "not a WAV" : "cut short");
  write_tone((WavFormat){7, 1, 8000, 1}, 0, 0);
  require_problem(size, "compressed");
  return 0;
}

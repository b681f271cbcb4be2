/* Reads a WAV file as mono samples from -1 to 1, at a rate of the caller's choice. */
#ifndef WAV_H_
#define WAV_H_

#include <math.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

typedef struct Sound {
  float *samples;
  size_t count;
  uint32_t rate;
} Sound;

typedef struct WavFormat {
  uint32_t encoding, channels, rate, sample_bytes;
} WavFormat;

enum { WAV_INTEGERS = 1, WAV_FLOATS = 3, WAV_EXTENSIBLE = 0xfffe };

/* Programs that write to a pipe cannot go back to fill in the length, and leave 0 or a value at least this large. */
#define WAV_UNKNOWN_LENGTH 0x7f000000u

static inline uint64_t little_endian(const unsigned char *bytes, size_t count) {
  uint64_t value = 0;
  while (count--) value = value << 8 | bytes[count];
  return value;
}

static inline float wav_sample(const unsigned char *bytes, WavFormat format) {
  const uint64_t bits = little_endian(bytes, format.sample_bytes);
  if (format.encoding == WAV_FLOATS && format.sample_bytes == 4) {
    const union { uint32_t bits; float value; } sample = {(uint32_t)bits};
    return sample.value;
  }
  if (format.encoding == WAV_FLOATS) {
    const union { uint64_t bits; double value; } sample = {bits};
    return (float)sample.value;
  }
  /* Samples of one byte are unsigned, and wider ones signed. */
  if (format.sample_bytes == 1) return ((float)bits - 128) / 128;
  return (float)(int64_t)(bits << (64 - 8 * format.sample_bytes)) * 0x1p-63f;
}

/* Reads a "fmt " chunk. This and the next functions give NULL, or else what is wrong. */
static inline const char *wav_format(const unsigned char *chunk, size_t size, WavFormat *format) {
  if (size < 16) return "its format is cut short";
  format->encoding = (uint32_t)little_endian(chunk, 2);
  if (format->encoding == WAV_EXTENSIBLE && size >= 26) format->encoding = (uint32_t)little_endian(chunk + 24, 2);
  format->channels = (uint32_t)little_endian(chunk + 2, 2);
  format->rate = (uint32_t)little_endian(chunk + 4, 4);
  if (format->encoding != WAV_INTEGERS && format->encoding != WAV_FLOATS) {
    return "it is compressed (A-law, mu-law, ADPCM or the like): save it as PCM";
  }
  if (format->channels == 0 || format->rate < 1000 || format->rate > 1000000) return "its channels or rate make no sense";
  const uint32_t bytes = format->sample_bytes = (uint32_t)little_endian(chunk + 12, 2) / format->channels;
  const int is_known = format->encoding == WAV_FLOATS ? bytes == 4 || bytes == 8 : bytes >= 1 && bytes <= 4;
  return is_known ? NULL : "its samples have a width that is not supported";
}

/* Reads a "data" chunk, and averages its channels. */
static inline const char *wav_data(const unsigned char *chunk, size_t size, WavFormat format, Sound *sound) {
  if (format.channels == 0) return "its samples come before their format";
  sound->rate = format.rate;
  sound->count = size / format.channels / format.sample_bytes;
  if (sound->count == 0) return "it holds no samples";
  if (!(sound->samples = (float *)calloc(sound->count, sizeof(float)))) return "it does not fit in memory";
  for (size_t i = 0; i < sound->count * format.channels; i++) {
    sound->samples[i / format.channels] += wav_sample(chunk + i * format.sample_bytes, format) / (float)format.channels;
  }
  return NULL;
}

/* The caller frees the sound's samples. */
static inline const char *wav_decode(const unsigned char *file, size_t size, Sound *sound) {
  if (size >= 4 && (!memcmp(file, "RF64", 4) || !memcmp(file, "RIFX", 4))) return "it is RF64 or RIFX: save it as plain WAV";
  if (size < 12 || memcmp(file, "RIFF", 4) || memcmp(file + 8, "WAVE", 4)) return "it is not a WAV file";
  WavFormat format = {0, 0, 0, 0};
  for (size_t at = 12; at + 8 <= size;) {
    const unsigned char *name = file + at, *chunk = file + at + 8;
    const size_t left = size - at - 8;
    size_t length = (size_t)little_endian(name + 4, 4);
    const int is_data = !memcmp(name, "data", 4);
    if (is_data && (length == 0 || (length > left && length >= WAV_UNKNOWN_LENGTH))) length = left;
    if (length > left) break;
    if (is_data) return wav_data(chunk, length, format, sound);
    const char *problem = memcmp(name, "fmt ", 4) ? NULL : wav_format(chunk, length, &format);
    if (problem) return problem;
    /* Chunks start on even offsets. */
    at += 8 + length + length % 2;
  }
  return "it is cut short";
}

/* Interpolates with a Hann-windowed sinc, which also removes the tones that the new rate cannot hold. */
static inline const char *resample(Sound *sound, uint32_t rate) {
  enum { LOBES = 8 };
  if (sound->rate == rate) return NULL;
  const double step = (double)sound->rate / rate;
  const double lobe = fmax(step, 1);
  const size_t count = (size_t)ceil((double)sound->count / step);
  float *samples = (float *)calloc(count, sizeof(float));
  if (!samples) return "it does not fit in memory";
  for (size_t i = 0; i < count; i++) {
    const double centre = (double)i * step;
    const double end = fmin(centre + LOBES * lobe, (double)sound->count);
    for (double tap = fmax(ceil(centre - LOBES * lobe), 0); tap < end; tap++) {
      const double angle = M_PI * (tap - centre) / lobe;
      const double sinc = angle == 0 ? 1 : sin(angle) / angle;
      samples[i] += (float)(sound->samples[(size_t)tap] * sinc * (1 + cos(angle / LOBES)) / 2 / lobe);
    }
  }
  free(sound->samples);
  *sound = (Sound){samples, count, rate};
  return NULL;
}

/* Ends the program with a message if the file cannot be used. The caller frees the samples. */
static inline Sound read_wav(const char *path, uint32_t rate) {
  FILE *file = fopen(path, "rb");
  unsigned char *bytes = NULL;
  size_t size = 0;
  /* It may be a pipe, whose size cannot be asked for. */
  for (size_t room = 1 << 16; file && !feof(file) && !ferror(file); room *= 2) {
    if (!(bytes = (unsigned char *)realloc(bytes, room))) break;
    size += fread(bytes + size, 1, room - size, file);
  }
  if (!bytes || ferror(file)) {
    perror(path);
    exit(1);
  }
  fclose(file);
  Sound sound = {NULL, 0, 0};
  const char *problem = wav_decode(bytes, size, &sound);
  free(bytes);
  if (problem || (problem = resample(&sound, rate))) {
    fprintf(stderr, "%s: %s\n", path, problem);
    exit(1);
  }
  return sound;
}

#endif

/* Opens and reads the files of a model's folder. */
#ifndef FILES_H_
#define FILES_H_

#include <stdio.h>
#include <stdlib.h>

static inline FILE *open_in(const char *folder, const char *name) {
  char path[4096];
  snprintf(path, sizeof path, "%s/%s", folder, name);
  FILE *file = fopen(path, "rb");
  if (!file) {
    perror(path);
    exit(1);
  }
  return file;
}

/* The whole file, followed by a NUL. The caller frees it. */
static inline char *read_in(const char *folder, const char *name, int *size) {
  FILE *file = open_in(folder, name);
  fseek(file, 0, SEEK_END);
  *size = (int)ftell(file);
  rewind(file);
  char *bytes = (char *)calloc((size_t)*size + 1, 1);
  if (!bytes || fread(bytes, 1, (size_t)*size, file) != (size_t)*size) {
    perror(name);
    exit(1);
  }
  fclose(file);
  return bytes;
}

#endif

/* A process that loads both of MXNet's names gets one runtime.   Usage: both_names LIBRARY LIBRARY */
#include <dlfcn.h>

#include "../../c_examples/example.h"

int main(int argc, char **argv) {
  REQUIRE(argc == 3);
  void *first = dlopen(argv[1], RTLD_NOW);
  void *second = dlopen(argv[2], RTLD_NOW);
  REQUIRE(first && second);
  int (*forward)(PredictorHandle) = dlsym(first, "MXPredForward");
  const char *(*last_error)(void) = dlsym(second, "MXGetLastError");
  REQUIRE(!*last_error() && forward(NULL) == -1 && *last_error());
  return 0;
}

// Stands in for the driver or for NVRTC, far enough to show which library was chosen and how it was called.
// Macros: VERSION, as CUDA numbers it; STUB, for the toolkit's stub of the driver; OLDEST, the first generation that
// NVRTC compiles for.
#include <stddef.h>
#include <stdlib.h>

enum { STUB_LIBRARY = 34, NOT_PERMITTED_WHILE_CAPTURING = 900, RELAXED = 2, MAJOR = 75, MINOR = 76 };

// As if another thread were capturing in global mode.
static _Thread_local int capture_mode;
static int unless_capturing(void) { return capture_mode == RELAXED ? 0 : NOT_PERMITTED_WHILE_CAPTURING; }

int cuThreadExchangeStreamCaptureMode(int *mode) {
  int former = capture_mode;
  capture_mode = *mode;
  *mode = former;
  return 0;
}

int cuDriverGetVersion(int *version) { return *version = VERSION, STUB ? STUB_LIBRARY : 0; }
int cuInit(unsigned flags) { return STUB ? STUB_LIBRARY : 0; }
int cuDeviceGetCount(int *count) { return *count = 1, 0; }
int cuDeviceGetName(char *name, int length, int device) { return 0; }
int cuDeviceTotalMem_v2(size_t *bytes, int device) { return *bytes = 1 << 30, 0; }
int cuDeviceGetAttribute(int *value, int attribute, int device) {
  int generation = atoi(getenv("STAND_IN_GENERATION"));
  return *value = attribute == MAJOR ? generation / 10 : attribute == MINOR ? generation % 10 : 1 << 16, 0;
}
int cuDevicePrimaryCtxRetain(void **context, int device) { return 0; }
int cuCtxPushCurrent_v2(void *context) { return 0; }
// The host program must get its mode back.
int cuCtxPopCurrent_v2(void **context) { return capture_mode == RELAXED ? abort(), 1 : 0; }
int cuStreamCreate(void **stream, unsigned flags) { return unless_capturing(); }

static _Thread_local const char *architecture = "";

int nvrtcVersion(int *major, int *minor) { return *major = VERSION / 1000, *minor = VERSION % 1000 / 10, 0; }
int nvrtcGetNumSupportedArchs(int *count) { return *count = 3, 0; }
int nvrtcGetSupportedArchs(int *list) { return list[0] = OLDEST, list[1] = 80, list[2] = 90, 0; }
int nvrtcCreateProgram(void **program, const char *source, const char *name, int count, void *texts, void *names) {
  return 0;
}
int nvrtcDestroyProgram(void **program) { return 0; }
// Every compilation fails, and says what it was for.
int nvrtcCompileProgram(void *program, int count, const char **options) { return architecture = options[count - 1], 1; }
const char *nvrtcGetErrorString(int status) { return architecture; }
#define NO_PRODUCT(name)                                                          \
  int nvrtcGet##name##Size(void *program, size_t *size) { return *size = 0, 0; } \
  int nvrtcGet##name(void *program, char *bytes) { return 0; }
NO_PRODUCT(ProgramLog)
NO_PRODUCT(CUBIN)
NO_PRODUCT(PTX)

/* What is special on Windows: the event, and paths in UTF-8. Run it in the project's root. */
#include <windows.h>

#include <mxnet/c_api.h>

#include "support.h"

static const Tower TOWER = {2, 8, 3, 0};

static void event(void) {
  const MXPredOptions options = MXPRED_OPTIONS_INIT;
  PredictorHandle p = tower_create(TOWER, &options);
  HANDLE event;
  DWORD flags;
  int ready, fd;
  REFUSED(MXPredGetEventFd(p, &fd), UNSUPPORTED, "MXPredGetEventHandle");
  /* This run finishes before there is an event. */
  run_tower(p, TOWER, 0);
  CHECK(MXPredGetEventHandle(p, &event));
  REQUIRE(GetHandleInformation(event, &flags) && !(flags & HANDLE_FLAG_INHERIT));
  for (int round = 0; round < 3; round++) {
    REQUIRE(WaitForSingleObject(event, INFINITE) == WAIT_OBJECT_0 && WaitForSingleObject(event, 0) == WAIT_OBJECT_0);
    REQUIRE(MXPredIsReady(p, &ready) == 0 && ready && WaitForSingleObject(event, 0) == WAIT_TIMEOUT);
    CHECK(MXPredForward(p));
  }
  CHECK(MXPredFree(p));
  REQUIRE(!GetHandleInformation(event, &flags));
}

static void paths(void) {
  /* No one code page has all of these letters. */
  const wchar_t *wide = L"build\\\u00e4\u0436\u6a21.params";
  const char *utf8 = "build\\\xc3\xa4\xd0\xb6\xe6\xa8\xa1.params", *symbol = "models/digits/digits-symbol.json";
  const uint32_t shape[] = {1, 64};
  const MXPredTensorInfo input = {"data", MXPRED_DTYPE_F32, 2, shape};
  PredictorHandle p;
  REQUIRE(CopyFileW(L"models\\digits\\digits-0000.params", wide, FALSE));
  CHECK(MXPredCreateFromFiles(symbol, utf8, &input, 1, NULL, &p) || MXPredFree(p));
  REFUSED(MXPredCreateFromFiles(symbol, "build\\\xe4.params", &input, 1, NULL, &p), INVALID_ARGUMENT, "UTF-8");
  REQUIRE(DeleteFileW(wide));
  REFUSED(MXPredCreateFromFiles(symbol, utf8, &input, 1, NULL, &p), IO, utf8);
}

int main(void) {
  event();
  paths();
  return 0;
}

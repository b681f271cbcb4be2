/* mxpred: the few functions of MXNet's general interface that clients of the predict interface link.
 *
 * The conventions are those of c_predict_api.h. SPDX-License-Identifier: Apache-2.0
 */
#ifndef MXNET_C_API_H_
#define MXNET_C_API_H_

#include <stddef.h>

#include "c_predict_api.h"

#ifdef __cplusplus
extern "C" {
#endif

/** Gives 10901, for the MXNet release whose interface this is. Never waits. */
MXNET_DLL int MXGetVersion(int *out);

/** Waits for the runs that all handles have queued so far. Their failures are left for MXPredGetOutput to report. */
MXNET_DLL int MXNDArrayWaitAll(void);

/** Waits as MXNDArrayWaitAll does. The library needs no shutting down, and stays usable. */
MXNET_DLL int MXNotifyShutdown(void);

/** Gives an array's shape, which lasts until the array is freed. Never waits. */
MXNET_DLL int MXNDArrayGetShape(NDArrayHandle handle, uint32_t *out_dim, const uint32_t **out_pdata);

/** As MXNDArrayGetShape, in signed integers. Never waits. */
MXNET_DLL int MXNDArrayGetShapeEx(NDArrayHandle handle, int *out_dim, const int **out_pdata);

/** Gives an array's type flag. Never waits. */
MXNET_DLL int MXNDArrayGetDType(NDArrayHandle handle, int *out_dtype);

/** Copies all `size` elements of an array. Never waits. */
MXNET_DLL int MXNDArraySyncCopyToCPU(NDArrayHandle handle, void *data, size_t size);

/** Frees an array; NULL is allowed. Never waits. */
MXNET_DLL int MXNDArrayFree(NDArrayHandle handle);

/** The key "filename" says where MXDumpProfile writes, in place of "profile.json". Others are ignored. Never waits. */
MXNET_DLL int MXSetProfilerConfig(int num_params, const char *const *keys, const char *const *vals);

/** 1 starts recording the runs of all handles that have no profiler of their own, and 0 stops. Never waits. */
MXNET_DLL int MXSetProfilerState(int state);

/** 1 suspends the recording, and 0 resumes it. Never waits. */
MXNET_DLL int MXProfilePause(int paused);

/** Waits as MXNDArrayWaitAll does, and writes the recording as a Chrome trace. `finished` also stops and clears it. */
MXNET_DLL int MXDumpProfile(int finished);

#ifdef __cplusplus
}
#endif

#endif

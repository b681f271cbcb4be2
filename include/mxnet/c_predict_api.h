/* mxpred: the classic predict interface, with the names and signatures of MXNet 1.9.1.
 *
 * Functions return 0, or -1 with the text in MXGetLastError(). A failed call changes nothing, and the handle stays
 * usable. Any function may be called from any thread. Buffers hold the tensor's own element type, whatever the
 * `float *` says, and sizes count elements.
 *
 * This file stays plain C, since some clients parse it at run time. SPDX-License-Identifier: Apache-2.0
 */
#ifndef MXNET_C_PREDICT_API_H_
#define MXNET_C_PREDICT_API_H_

#include <stdint.h>
#ifndef __cplusplus
#include <stdbool.h>
#endif

#ifndef MXNET_DLL
#define MXNET_DLL
#endif

#ifdef __cplusplus
extern "C" {
#endif

typedef uint32_t mx_uint;
typedef float mx_float;

/** A compiled network with its inputs and its queue of runs. */
typedef void *PredictorHandle;
/** The arrays of one file. */
typedef void *NDListHandle;
/** One array, as a monitor is given it. The functions in mxnet/c_api.h read and free it. */
typedef void *NDArrayHandle;

/** Is given a layer's name, its value, which is the callback's to free, and the pointer set with the callback. */
typedef void (*PredMonitorCallback)(const char *, NDArrayHandle, void *);

/** The message of this thread's last failed call, valid until its next one. Never waits. */
MXNET_DLL const char *MXGetLastError(void);

/**
 * Compiles a model. The caller's memory may be reused afterwards. Waits for no run.
 *
 * `param_bytes` holds `.params` or safetensors weights or, if `symbol_json_str` is NULL, an ONNX model.
 * `dev_type` is 1 or 3 for the CPU, and 2 for the CUDA GPU `dev_id`.
 * Input i is named `input_keys[i]`, and its shape is the part of `input_shape_data` from `input_shape_indptr[i]` up
 * to `input_shape_indptr[i + 1]`. An input is all zeros until it is set.
 */
MXNET_DLL int MXPredCreate(const char *symbol_json_str, const void *param_bytes, int param_size, int dev_type,
                           int dev_id, uint32_t num_input_nodes, const char **input_keys,
                           const uint32_t *input_shape_indptr, const uint32_t *input_shape_data, PredictorHandle *out);

/**
 * As MXPredCreate, with the types of inputs that are not float32. Waits for no run.
 *
 * The flags are 0 float32, 1 float64, 2 float16, 3 uint8, 4 int32, 5 int8, 6 int64 and 7 bool.
 */
MXNET_DLL int MXPredCreateEx(const char *symbol_json_str, const void *param_bytes, int param_size, int dev_type,
                             int dev_id, uint32_t num_input_nodes, const char **input_keys,
                             const uint32_t *input_shape_indptr, const uint32_t *input_shape_data,
                             uint32_t num_provided_arg_dtypes, const char **provided_arg_dtype_names,
                             const int *provided_arg_dtypes, PredictorHandle *out);

/** As MXPredCreate, with inner layers as the outputs, named like "fc1" or "split_output1". Waits for no run. */
MXNET_DLL int MXPredCreatePartialOut(const char *symbol_json_str, const void *param_bytes, int param_size,
                                     int dev_type, int dev_id, uint32_t num_input_nodes, const char **input_keys,
                                     const uint32_t *input_shape_indptr, const uint32_t *input_shape_data,
                                     uint32_t num_output_nodes, const char **output_keys, PredictorHandle *out);

/** As MXPredCreate, filling `out` with `num_threads` independent handles that share the weights. Waits for no run. */
MXNET_DLL int MXPredCreateMultiThread(const char *symbol_json_str, const void *param_bytes, int param_size,
                                      int dev_type, int dev_id, uint32_t num_input_nodes, const char **input_keys,
                                      const uint32_t *input_shape_indptr, const uint32_t *input_shape_data,
                                      int num_threads, PredictorHandle *out);

/**
 * Makes a further handle for other input shapes, which shares the weights as they stand. Waits for no run.
 *
 * An input that is not named keeps its shape and value, unless its shape has to follow the new ones. Both handles
 * stay usable, and each must be freed.
 */
MXNET_DLL int MXPredReshape(uint32_t num_input_nodes, const char **input_keys, const uint32_t *input_shape_indptr,
                            const uint32_t *input_shape_data, PredictorHandle handle, PredictorHandle *out);

/** Gives an output's shape, which lasts until the handle is freed and must not be written to. Never waits. */
MXNET_DLL int MXPredGetOutputShape(PredictorHandle handle, uint32_t index, uint32_t **shape_data,
                                   uint32_t *shape_ndim);

/** Writes an output's type flag to `*out_dtype`. Never waits. */
MXNET_DLL int MXPredGetOutputType(PredictorHandle handle, uint32_t out_index, int *out_dtype);

/** Copies an input of later runs. A weight's name replaces that weight, in this handle alone. Waits for no run. */
MXNET_DLL int MXPredSetInput(PredictorHandle handle, const char *key, const float *data, uint32_t size);

/** Queues a run on the inputs as they stand. Waits only for a place in a full queue, and never inside a callback. */
MXNET_DLL int MXPredForward(PredictorHandle handle);

/**
 * Runs in stages: call it with `step` = 0, 1, ... until `*step_left` is 0.
 *
 * Step 0 queues a run, and step i waits for output i.
 */
MXNET_DLL int MXPredPartialForward(PredictorHandle handle, int step, int *step_left);

/** Waits until this output of the newest run is in host memory, and copies it. A failed run reports its failure. */
MXNET_DLL int MXPredGetOutput(PredictorHandle handle, uint32_t index, float *data, uint32_t size);

/**
 * Has later runs call `callback` for every layer's outputs in order. Never waits.
 *
 * With `monitor_all` each layer's inputs come before them. ONNX models, and symbols with control flow, show the
 * model's inputs first instead.
 *
 * It is called on the computing thread before the run finishes. Such runs are slower, as no layer is fused away.
 * NULL removes it.
 */
MXNET_DLL int MXPredSetMonitorCallback(PredictorHandle handle, PredMonitorCallback callback, void *callback_handle,
                                       bool monitor_all);

/**
 * Invalidates the handle and cancels its runs; NULL is allowed.
 *
 * Waits for the run under way to stop and for the callbacks still owed, but never inside a callback.
 */
MXNET_DLL int MXPredFree(PredictorHandle handle);

/** Reads every array of a `.params` or safetensors file, such as a mean image. Never waits. */
MXNET_DLL int MXNDListCreate(const char *nd_file_bytes, int nd_file_size, NDListHandle *out, uint32_t *out_length);

/** Gives one array's key, its values as floats and its shape. They last until the list is freed. Never waits. */
MXNET_DLL int MXNDListGet(NDListHandle handle, uint32_t index, const char **out_key, const float **out_data,
                          const uint32_t **out_shape, uint32_t *out_ndim);

/** Frees a list; NULL is allowed. Never waits. */
MXNET_DLL int MXNDListFree(NDListHandle handle);

#ifdef __cplusplus
}
#endif

#endif

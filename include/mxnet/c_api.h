/* mxpred: the part of MXNet's general interface that programs need to predict: arrays, symbols, executors, operators.
 *
 * The conventions are those of c_predict_api.h. A list that a function gives lasts until the same thread gets the next
 * of its kind, and each array or symbol in it is the caller's to free.
 *
 * A run takes the values that its arrays have when it is queued, so writing an array never disturbs one. Reading an
 * array waits for its "writer", the last run that was queued to write it, and reports that run's failure.
 *
 * SPDX-License-Identifier: Apache-2.0
 */
#ifndef MXNET_C_API_H_
#define MXNET_C_API_H_

#include <stddef.h>

#include "c_predict_api.h"

#ifdef __cplusplus
extern "C" {
#endif

/** A graph without weights. */
typedef void *SymbolHandle;
/** A symbol that is bound to arrays. */
typedef void *ExecutorHandle;
/** An operator. It lasts as long as the process. */
typedef void *AtomicSymbolCreator;
typedef void *OpHandle;
/** There are no data iterators. */
typedef void *DataIterCreator;
typedef void *DataIterHandle;

/** Gives 10901, for the MXNet release whose interface this is. Never waits. */
MXNET_DLL int MXGetVersion(int *out);

/** Gives the number of CUDA GPUs, which is 0 without a driver. Waits for no run. */
MXNET_DLL int MXGetGPUCount(int *out);

/** Waits for the runs that all handles have queued so far. Their failures are left for their readers. */
MXNET_DLL int MXNDArrayWaitAll(void);

/** Waits as MXNDArrayWaitAll does. The library needs no shutting down, and stays usable. */
MXNET_DLL int MXNotifyShutdown(void);

/** Makes an array of float32 zeros. Its elements are in host memory, whatever its device. Never waits. */
MXNET_DLL int MXNDArrayCreate(const uint32_t *shape, uint32_t ndim, int dev_type, int dev_id, int delay_alloc,
                              NDArrayHandle *out);

/** As MXNDArrayCreate, with a type flag. Never waits. */
MXNET_DLL int MXNDArrayCreateEx(const uint32_t *shape, uint32_t ndim, int dev_type, int dev_id, int delay_alloc,
                                int dtype, NDArrayHandle *out);

/** Makes an array that gets its shape and type as an output of MXImperativeInvoke. Never waits. */
MXNET_DLL int MXNDArrayCreateNone(NDArrayHandle *out);

/** Reads the arrays of a `.params` or safetensors file, and their keys if it has any. Waits for no run. */
MXNET_DLL int MXNDArrayLoad(const char *fname, uint32_t *out_size, NDArrayHandle **out_arr, uint32_t *out_name_size,
                            const char ***out_names);

/** As MXNDArrayLoad, from memory. Waits for no run. */
MXNET_DLL int MXNDArrayLoadFromBuffer(const void *ndarray_buffer, size_t size, uint32_t *out_size,
                                      NDArrayHandle **out_arr, uint32_t *out_name_size, const char ***out_names);

/** Gives a view of a range along the first axis, which shares the array's elements. Never waits. */
MXNET_DLL int MXNDArraySlice(NDArrayHandle handle, uint32_t slice_begin, uint32_t slice_end, NDArrayHandle *out);

/** Gives a view of one position along the first axis. Never waits. */
MXNET_DLL int MXNDArrayAt(NDArrayHandle handle, uint32_t idx, NDArrayHandle *out);

/** Gives a view in another shape, where 0 keeps a size and -1 takes what is left. Never waits. */
MXNET_DLL int MXNDArrayReshape(NDArrayHandle handle, int ndim, int *dims, NDArrayHandle *out);

/** Gives an array's shape, which lasts until the array is freed. Never waits. */
MXNET_DLL int MXNDArrayGetShape(NDArrayHandle handle, uint32_t *out_dim, const uint32_t **out_pdata);

/** As MXNDArrayGetShape, in signed integers. Never waits. */
MXNET_DLL int MXNDArrayGetShapeEx(NDArrayHandle handle, int *out_dim, const int **out_pdata);

/** Gives an array's type flag. Never waits. */
MXNET_DLL int MXNDArrayGetDType(NDArrayHandle handle, int *out_dtype);

/** Gives the device that an array was made for. Never waits. */
MXNET_DLL int MXNDArrayGetContext(NDArrayHandle handle, int *out_dev_type, int *out_dev_id);

/**
 * Waits for the array's writer, and gives the host address of its elements, to read and to write. It stays the same
 * while the array or a view of it lives, and later outputs arrive there.
 */
MXNET_DLL int MXNDArrayGetData(NDArrayHandle handle, void **out_pdata);

/** Waits for the array's writer, and copies all `size` elements out. */
MXNET_DLL int MXNDArraySyncCopyToCPU(NDArrayHandle handle, void *data, size_t size);

/** Copies all `size` elements in. Only a view of part of an array waits, for that array's writer. */
MXNET_DLL int MXNDArraySyncCopyFromCPU(NDArrayHandle handle, const void *data, size_t size);

/** Waits for the array's writer. mxpred.h has MXPredArrayIsReady and MXPredArraySetCallback, which do not wait. */
MXNET_DLL int MXNDArrayWaitToRead(NDArrayHandle handle);

/** The same as MXNDArrayWaitToRead, since no run reads an array in place. */
MXNET_DLL int MXNDArrayWaitToWrite(NDArrayHandle handle);

/** Frees an array; NULL is allowed. Never waits. */
MXNET_DLL int MXNDArrayFree(NDArrayHandle handle);

/** Parses a file of symbol JSON. No function on symbols waits for a run. */
MXNET_DLL int MXSymbolCreateFromFile(const char *fname, SymbolHandle *out);

/** Parses symbol JSON. */
MXNET_DLL int MXSymbolCreateFromJSON(const char *json, SymbolHandle *out);

/** Gives another handle for a symbol. */
MXNET_DLL int MXSymbolCopy(SymbolHandle symbol, SymbolHandle *out);

/** As MXSymbolCopy: every symbol is fused when it is bound. */
MXNET_DLL int MXGenBackendSubgraph(SymbolHandle sym_handle, const char *backend, SymbolHandle *ret_sym_handle);

/** Gives the symbol whose outputs are all variables and the outputs of all layers. */
MXNET_DLL int MXSymbolGetInternals(SymbolHandle symbol, SymbolHandle *out);

/** Gives the symbol that has only this output. */
MXNET_DLL int MXSymbolGetOutput(SymbolHandle symbol, uint32_t index, SymbolHandle *out);

/** Gives the symbol with the outputs of all these, which must stem from one loaded symbol. */
MXNET_DLL int MXSymbolCreateGroup(uint32_t num_symbols, SymbolHandle *symbols, SymbolHandle *out);

/** Frees a symbol, which its executors do not need; NULL is allowed. */
MXNET_DLL int MXSymbolFree(SymbolHandle symbol);

/** Lists the inputs and the weights, in the order in which they are bound. */
MXNET_DLL int MXSymbolListArguments(SymbolHandle symbol, uint32_t *out_size, const char ***out_str_array);

/** Lists the moving statistics, in the order in which they are bound. */
MXNET_DLL int MXSymbolListAuxiliaryStates(SymbolHandle symbol, uint32_t *out_size, const char ***out_str_array);

/** Lists the names of the outputs. */
MXNET_DLL int MXSymbolListOutputs(SymbolHandle symbol, uint32_t *out_size, const char ***out_str_array);

/** Counts the outputs. */
MXNET_DLL int MXSymbolGetNumOutputs(SymbolHandle symbol, uint32_t *output_count);

/** Gives the name of the node that the outputs come from. `*success` is 0 if they come from several. */
MXNET_DLL int MXSymbolGetName(SymbolHandle symbol, const char **out, int *success);

/** Lists `*out_size` attributes of the first output's node, each as a key and a value. */
MXNET_DLL int MXSymbolListAttrShallow(SymbolHandle symbol, uint32_t *out_size, const char ***out);

/** Fails: a symbol stays as it was loaded. */
MXNET_DLL int MXSymbolSetAttr(SymbolHandle symbol, const char *key, const char *value);

/**
 * Gives the shapes of the arguments, the outputs and the auxiliary states that follow from those of `keys`, or of the
 * first arguments if that is NULL. `*complete` is 0 if any stays unknown, and that one has no axes.
 */
MXNET_DLL int MXSymbolInferShapeEx(SymbolHandle sym, uint32_t num_args, const char **keys, const uint32_t *arg_ind_ptr,
                                   const int *arg_shape_data, uint32_t *in_shape_size, const int **in_shape_ndim,
                                   const int ***in_shape_data, uint32_t *out_shape_size, const int **out_shape_ndim,
                                   const int ***out_shape_data, uint32_t *aux_shape_size, const int **aux_shape_ndim,
                                   const int ***aux_shape_data, int *complete);

/**
 * Compiles a symbol for these arrays, which it keeps alive. Gradients are ignored, and may be NULL. Waits for the
 * writers of the weights.
 */
MXNET_DLL int MXExecutorBind(SymbolHandle symbol_handle, int dev_type, int dev_id, uint32_t len, NDArrayHandle *in_args,
                             NDArrayHandle *arg_grad_store, uint32_t *grad_req_type, uint32_t aux_states_len,
                             NDArrayHandle *aux_states, ExecutorHandle *out);

/** As MXExecutorBind. The map of groups to devices and `shared_exec` are ignored. */
MXNET_DLL int MXExecutorBindEX(SymbolHandle symbol_handle, int dev_type, int dev_id, uint32_t num_map_keys,
                               const char **map_keys, const int *map_dev_types, const int *map_dev_ids, uint32_t len,
                               NDArrayHandle *in_args, NDArrayHandle *arg_grad_store, uint32_t *grad_req_type,
                               uint32_t aux_states_len, NDArrayHandle *aux_states, ExecutorHandle shared_exec,
                               ExecutorHandle *out);

/**
 * Queues a run on the arrays as they stand, which becomes the writer of the outputs. `is_train` must be 0. A failure
 * is also reported to readers of the outputs. Waits only while four of the executor's runs are unfinished, and to
 * compile again after a weight has changed.
 */
MXNET_DLL int MXExecutorForward(ExecutorHandle handle, int is_train);

/** Fails as MXExecutorForward does with `is_train`. */
MXNET_DLL int MXExecutorBackward(ExecutorHandle handle, uint32_t len, NDArrayHandle *head_grads);

/** Gives new handles for the output arrays, which are the same for every run. Never waits. */
MXNET_DLL int MXExecutorOutputs(ExecutorHandle handle, uint32_t *out_size, NDArrayHandle **out);

/** Frees an executor; NULL is allowed. Outputs that have a handle still get their values. */
MXNET_DLL int MXExecutorFree(ExecutorHandle handle);

/** Lists the names of the operators. Never waits. */
MXNET_DLL int MXListAllOpNames(uint32_t *out_size, const char ***out_array);
MXNET_DLL int NNListAllOpNames(uint32_t *out_size, const char ***out_array);

/** Finds an operator by its name. Never waits. */
MXNET_DLL int NNGetOpHandle(const char *op_name, OpHandle *op_out);

/** Lists the operators. Never waits. */
MXNET_DLL int MXSymbolListAtomicSymbolCreators(uint32_t *out_size, AtomicSymbolCreator **out_array);

/** Gives an operator's name and those of its arguments. All other texts are empty. `return_type` may be NULL. */
MXNET_DLL int MXSymbolGetAtomicSymbolInfo(AtomicSymbolCreator creator, const char **name, const char **description,
                                          uint32_t *num_args, const char ***arg_names, const char ***arg_type_infos,
                                          const char ***arg_descriptions, const char **key_var_num_args,
                                          const char **return_type);

/**
 * Queues one operator on the CPU. It writes the `*num_outputs` arrays in `*outputs` or, if that is NULL, gives a list
 * of new ones there. Waits as MXExecutorForward does, and compiles a call that is new.
 */
MXNET_DLL int MXImperativeInvoke(AtomicSymbolCreator creator, int num_inputs, NDArrayHandle *inputs, int *num_outputs,
                                 NDArrayHandle **outputs, int num_params, const char **param_keys,
                                 const char **param_vals);

/** Gives an empty list. The functions after it only let programs link: they fail, but for freeing NULL. */
MXNET_DLL int MXListDataIters(uint32_t *out_size, DataIterCreator **out_array);
MXNET_DLL int MXDataIterGetIterInfo(DataIterCreator creator, const char **name, const char **description,
                                    uint32_t *num_args, const char ***arg_names, const char ***arg_type_infos,
                                    const char ***arg_descriptions);
MXNET_DLL int MXDataIterCreateIter(DataIterCreator handle, uint32_t num_param, const char **keys, const char **vals,
                                   DataIterHandle *out);
MXNET_DLL int MXDataIterFree(DataIterHandle handle);
MXNET_DLL int MXDataIterBeforeFirst(DataIterHandle handle);
MXNET_DLL int MXDataIterNext(DataIterHandle handle, int *out);
MXNET_DLL int MXDataIterGetData(DataIterHandle handle, NDArrayHandle *out);
MXNET_DLL int MXDataIterGetLabel(DataIterHandle handle, NDArrayHandle *out);
MXNET_DLL int MXDataIterGetPadNum(DataIterHandle handle, int *pad);
MXNET_DLL int MXDataIterGetIndex(DataIterHandle handle, uint64_t **out_index, uint64_t *out_size);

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

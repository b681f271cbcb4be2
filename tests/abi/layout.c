/* The numbers and offsets that compiled callers depend on. Lines may be added here, but never changed. */
#include <mxpred.h>

#define FIXED(condition) _Static_assert(condition, #condition)

FIXED(MXPRED_ERROR_INVALID_ARGUMENT == 1 && MXPRED_ERROR_INVALID_HANDLE == 2 && MXPRED_ERROR_INVALID_MODEL == 3);
FIXED(MXPRED_ERROR_UNSUPPORTED == 4 && MXPRED_ERROR_OUT_OF_MEMORY == 5 && MXPRED_ERROR_DEVICE == 6);
FIXED(MXPRED_ERROR_QUEUE_FULL == 7 && MXPRED_ERROR_CANCELLED == 8 && MXPRED_ERROR_NO_RUN == 9);
FIXED(MXPRED_ERROR_RUN_FAILED == 10 && MXPRED_ERROR_IO == 11 && MXPRED_ERROR_LIMIT_EXCEEDED == 12);
FIXED(MXPRED_ERROR_INTERNAL == 13);
FIXED(MXPRED_DTYPE_AUTO == -1 && MXPRED_DTYPE_F32 == 0 && MXPRED_DTYPE_F64 == 1 && MXPRED_DTYPE_F16 == 2);
FIXED(MXPRED_DTYPE_U8 == 3 && MXPRED_DTYPE_I32 == 4 && MXPRED_DTYPE_I8 == 5 && MXPRED_DTYPE_I64 == 6);
FIXED(MXPRED_DTYPE_BOOL == 7);
FIXED(MXPRED_DEVICE_CPU == 1 && MXPRED_DEVICE_CUDA == 2);
FIXED(MXPRED_PRECISION_F32 == 1 && MXPRED_PRECISION_TF32 == 2);
FIXED(MXPRED_PRECISION_F16 == 3 && MXPRED_PRECISION_BF16 == 4);
FIXED(MXPRED_CPU_ISA_SCALAR == 1 && MXPRED_CPU_ISA_AVX2 == 2 && MXPRED_CPU_ISA_AVX512 == 3 && MXPRED_CPU_ISA_NEON == 4);
FIXED(MXPRED_ALGORITHMS_FAST == 1 && MXPRED_ALGORITHMS_DIRECT == 2);
FIXED(MXPRED_QUANTIZE_NONE == 1 && MXPRED_QUANTIZE_INT8 == 2);
FIXED(MXPRED_CPU_INT8_PLAIN == 1 && MXPRED_CPU_INT8_DOT == 2 && MXPRED_CPU_INT8_MATRIX == 3);

#define AT(type, field, words, bytes) FIXED(offsetof(type, field) == (words) * sizeof(void *) + (bytes))

AT(MXPredOptions, dev_type, 1, 0);
AT(MXPredOptions, dev_id, 1, 4);
AT(MXPredOptions, num_threads, 1, 8);
AT(MXPredOptions, queue_depth, 1, 12);
AT(MXPredOptions, precision, 1, 16);
AT(MXPredOptions, cpu_isa, 1, 20);
AT(MXPredOptions, cache_dir, 1, 24);
AT(MXPredOptions, output_keys, 2, 24);
AT(MXPredOptions, num_output_keys, 3, 24);
AT(MXPredOptions, lazy_outputs, 4, 24);
AT(MXPredOptions, num_lazy_outputs, 5, 24);
AT(MXPredOptions, algorithms, 6, 24);
AT(MXPredOptions, quantize, 6, 28);
AT(MXPredOptions, cpu_int8, 6, 32);
AT(MXPredOptions, true_box_count, 6, 36);
AT(MXPredOptions, seed, 6, 40);
AT(MXPredOptions, max_batch, 6, 48);
AT(MXPredOptions, parallel_runs, 6, 52);
AT(MXPredOptions, max_delay_us, 6, 56);
AT(MXPredOptions, cache_limit_mb, 6, 64);

AT(MXPredStatistics, succeeded, 0, 8);
AT(MXPredStatistics, failed, 0, 16);
AT(MXPredStatistics, cancelled, 0, 24);
AT(MXPredStatistics, batches, 0, 32);
AT(MXPredStatistics, batch_sizes, 0, 40);
AT(MXPredStatistics, queued_us, 0, 136);
AT(MXPredStatistics, compute_us, 0, 144);

AT(MXPredTensor, dtype, 1, 0);
AT(MXPredTensor, ndim, 1, 4);
AT(MXPredTensor, shape, 1, 8);
AT(MXPredTensor, data, 2, 8);
FIXED(sizeof(MXPredTensor) == 3 * sizeof(void *) + 8);

AT(MXPredTensorInfo, dtype, 1, 0);
AT(MXPredTensorInfo, ndim, 1, 4);
AT(MXPredTensorInfo, shape, 1, 8);
FIXED(sizeof(MXPredTensorInfo) == 2 * sizeof(void *) + 8);

AT(MXPredDeviceInfo, dev_id, 0, 4);
AT(MXPredDeviceInfo, memory_bytes, 0, 8);
AT(MXPredDeviceInfo, num_threads, 0, 16);
AT(MXPredDeviceInfo, compute_capability, 0, 20);
AT(MXPredDeviceInfo, name, 0, 24);
FIXED(sizeof(MXPredDeviceInfo) == 152);

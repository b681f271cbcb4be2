// Softmax, its logarithm, and normalisation of dense rows, as picked by NORMALIZE and LOGARITHM. The threads along x, a
// power of two, share a row; a block holds several rows along y. A thread keeps its first vectors in registers.
#include "row_order.cuh"

constexpr int VECTOR = 4, KEPT = 2;

struct Params {
    OUT* out;
    const IN* in;
    const float *scale, *bias;
    i64 rows;
    Index length, scale_stride, bias_stride;
    float epsilon;
    u32 center;
    RowOrder order;
};

template <class Combine> INLINE float across_row(float x, Combine combine) {
    for (int distance = min(blockDim.x, 32) / 2; distance; distance /= 2)
        x = combine(x, __shfl_xor_sync(~0u, x, distance));
    if (blockDim.x <= 32) return x;
    __shared__ float shares[32];
    float* own = shares + threadIdx.y * blockDim.x / 32;
    __syncthreads();
    if (threadIdx.x % 32 == 0) own[threadIdx.x / 32] = x;
    __syncthreads();
    x = own[0];
    for (int warp = 1; warp < blockDim.x / 32; warp++) x = combine(x, own[warp]);
    return x;
}

KERNEL(1024) {
    const Turn turn{cue};
    const i64 row = i64(blockIdx.x) * blockDim.y + threadIdx.y;
    const Index length = row < p.rows ? p.length : 0, first = threadIdx.x * VECTOR, step = blockDim.x * VECTOR;
    const IN* in = p.in + row * p.length;
    OUT* out = p.out + p.order.place(row) * p.length;
    const auto count_at = [&](Index at) { return int(min(length - at, Index(VECTOR))); };
    turn.begin();
    float kept[KEPT][VECTOR];
    UNROLL for (int i = 0; i < KEPT; i++) load_partial(kept[i], in + first + i * step, 1, count_at(first + i * step));
    const auto for_vectors = [&](auto visit) {
        UNROLL for (int i = 0; i < KEPT; i++) if (first + i * step < length) visit(kept[i], first + i * step);
        for (Index at = first + KEPT * step; at < length; at += step) {
            float values[VECTOR];
            load_partial(values, in + at, 1, count_at(at));
            visit(values, at);
        }
    };
    const auto fold = [&](float result, auto term, auto combine) {
        for_vectors([&](const float (&values)[VECTOR], Index at) {
            UNROLL for (int i = 0; i < VECTOR; i++) if (at + i < length) result = combine(result, term(values[i]));
        });
        return across_row(result, combine);
    };
    const auto same = [](float x) { return x; };
    const auto add = [](float a, float b) { return a + b; };
#if NORMALIZE
    const float mean = p.center ? fold(0, same, add) / p.length : 0;
    const float squares = fold(0, [&](float x) { return (x - mean) * (x - mean); }, add);
    const float factor = 1 / sqrtf(squares / p.length + p.epsilon);
#else
    const float peak = fold(-INFINITE, same, [](float a, float b) { return fmaxf(a, b); });
    const float total = fold(0, [&](float x) { return expf(x - peak); }, add);
    const float factor = LOGARITHM ? logf(total) : 1 / total;
#endif
    for_vectors([&](const float (&values)[VECTOR], Index at) {
        float results[VECTOR];
#if NORMALIZE
        float scale[VECTOR], bias[VECTOR];
        load_partial(scale, p.scale + at * p.scale_stride, p.scale_stride, count_at(at));
        load_partial(bias, p.bias + at * p.bias_stride, p.bias_stride, count_at(at));
        UNROLL for (int i = 0; i < VECTOR; i++) results[i] = (values[i] - mean) * factor * scale[i] + bias[i];
#else
        UNROLL for (int i = 0; i < VECTOR; i++)
            results[i] = LOGARITHM ? values[i] - peak - factor : expf(values[i] - peak) * factor;
#endif
        store_partial(out + at, results, 1, count_at(at));
    });
}

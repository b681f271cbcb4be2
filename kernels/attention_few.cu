// Attention of a few queries, as in Flash-Decoding (Dao et al., 2023). A block takes one query of one head and STRETCH
// keys, and leaves a partial result; the last block of a query to finish weighs those together.
// Grid: x counts stretches, then heads, then queries, then the batch. Blocks that lie in the padding end at once.
#include "attention.cuh"

constexpr int WARPS = THREADS / 32, LANES_A_KEY = THREADS / STRETCH;
// The values are summed COLUMNS at a time, each by PARTS threads.
constexpr int COLUMNS = 64, PARTS = THREADS / COLUMNS;

struct Params {
    Problem problem;
    float* partials;
    u32* counters;
    Extent stretches, heads, queries;
};

KERNEL(THREADS) {
    __shared__ float weights[STRETCH], peaks[WARPS], totals[WARPS], sums[PARTS][COLUMNS];
    const Turn turn{cue};
    const Problem& a = p.problem;
    const int thread = threadIdx.x;
    Index batch = blockIdx.x;
    const Index stretch = p.stretches.split(batch), row = batch;
    const Index head = p.heads.split(batch), query = p.queries.split(batch);
    const Index first = stretch * STRETCH, key_head = head / a.group;
    // Weights have pushed the cache out of L2 since the last token, and earlier kernels leave time to call it back.
    if (const Index key = first + thread / LANES_A_KEY; key < a.key_count()) {
        constexpr int LINE = 32;
        for (Index at = thread % LANES_A_KEY * LINE; at < a.depth; at += LANES_A_KEY * LINE)
            prefetch(a.keys.of(batch, key_head) + key * a.keys.row_stride + at);
        for (Index at = thread % LANES_A_KEY * LINE; at < a.columns; at += LANES_A_KEY * LINE)
            prefetch(a.values.of(batch, key_head) + key * a.values.row_stride + at);
    }
    turn.begin();
    const Index key_count = a.key_count(), stretches = (key_count + STRETCH - 1) / STRETCH;
    if (stretch >= stretches) return;

    // The first columns' values arrive while the scores are computed.
    const float* values = a.values.of(batch, key_head) + first * a.values.row_stride;
    float held[STRETCH / PARTS];
    const auto fetch_values = [&](Index column) {
        UNROLL for (int i = 0; i < STRETCH / PARTS; i++) {
            const int at = i * PARTS + thread / COLUMNS;
            held[i] = first + at < key_count && column < a.columns ? values[at * a.values.row_stride + column] : 0;
        }
    };
    fetch_values(thread % COLUMNS);

    // Lanes past the last key take that key again, and get no weight.
    const Index key = min(first + thread / LANES_A_KEY, key_count - 1);
    const float* features = a.queries.of(batch, head) + query * a.queries.row_stride;
    const float* key_features = a.keys.of(batch, key_head) + key * a.keys.row_stride;
    const float bias = MASKED ? a.mask.of(batch, head)[query * a.mask.row_stride + key * a.mask.column_stride] : 0;
    float product = 0;
    _Pragma("unroll 2") for (Index k = thread % LANES_A_KEY * 4; k < a.depth; k += LANES_A_KEY * 4) {
        float left[4], right[4];
        load_partial(left, features + k, 1, min(a.depth - k, Index(4)));
        load_partial(right, key_features + k, 1, min(a.depth - k, Index(4)));
        UNROLL for (int i = 0; i < 4; i++) product = fmaf(left[i], right[i], product);
    }
    UNROLL for (int apart = 1; apart < LANES_A_KEY; apart *= 2) product += __shfl_xor_sync(~0u, product, apart);
    const float score = first + thread / LANES_A_KEY < key_count ? fmaf(product, a.scale, bias) : -INFINITE;

    float peak = score;
    UNROLL for (int apart = LANES_A_KEY; apart < 32; apart *= 2) peak = fmaxf(peak, __shfl_xor_sync(~0u, peak, apart));
    if (thread % 32 == 0) peaks[thread / 32] = peak;
    __syncthreads();
    UNROLL for (int warp = 0; warp < WARPS; warp++) peak = fmaxf(peak, peaks[warp]);
    // A stretch that is hidden entirely has no weight, whatever the others hold.
    float total = __expf(score - (peak == -INFINITE ? 0 : peak));
    if (thread % LANES_A_KEY == 0) weights[thread / LANES_A_KEY] = total;
    UNROLL for (int apart = LANES_A_KEY; apart < 32; apart *= 2) total += __shfl_xor_sync(~0u, total, apart);
    if (thread % 32 == 0) totals[thread / 32] = total;
    __syncthreads();
    total = 0;
    UNROLL for (int warp = 0; warp < WARPS; warp++) total += totals[warp];

    OUT* out = a.out + row * a.columns;
    const i64 partial_length = 2 + a.columns;
    float* partials = p.partials + i64(row) * p.stretches.value * partial_length;
    float* own = partials + stretch * partial_length;
    for (Index left = 0; left < a.columns; left += COLUMNS) {
        const Index column = left + thread % COLUMNS;
        if (left > 0) fetch_values(column);
        float sum = 0;
        UNROLL for (int i = 0; i < STRETCH / PARTS; i++) sum = fmaf(weights[i * PARTS + thread / COLUMNS], held[i], sum);
        sums[thread / COLUMNS][thread % COLUMNS] = sum;
        __syncthreads();
        if (thread < COLUMNS && column < a.columns) {
            UNROLL for (int part = 1; part < PARTS; part++) sum += sums[part][thread];
            if (stretches == 1) narrow(out[column], sum / total);
            else own[2 + column] = sum;
        }
        __syncthreads();
    }
    if (stretches == 1) return;
    if (thread == 0) own[0] = peak, own[1] = total;
    if (!arrives_last(p.counters + row, stretches)) return;

    for (Index column = thread; column < a.columns; column += THREADS) {
        float highest = -INFINITE, weight = 0, sum = 0;
        for (Index i = 0; i < stretches; i++) highest = fmaxf(highest, __ldcg(partials + i * partial_length));
        for (Index i = 0; i < stretches; i++) {
            const float* partial = partials + i * partial_length;
            const float factor = __expf(__ldcg(partial) - highest);
            weight = fmaf(factor, __ldcg(partial + 1), weight);
            sum = fmaf(factor, __ldcg(partial + 2 + column), sum);
        }
        narrow(out[column], sum / weight);
    }
}

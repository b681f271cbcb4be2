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

// A stretch that is hidden entirely has no weight, whatever the others hold.
INLINE float weight_of(float score, float peak) { return __expf(score - (peak == -INFINITE ? 0 : peak)); }

// One column of the result over some of the keys, with weights that are relative to their peak.
struct Partial {
    float peak, total, sum;

    INLINE void add(const Partial& other) {
        const float highest = fmaxf(peak, other.peak);
        const float own_share = weight_of(peak, highest), other_share = weight_of(other.peak, highest);
        *this = {highest, fmaf(total, own_share, other.total * other_share), fmaf(sum, own_share, other.sum * other_share)};
    }
};

KERNEL(THREADS, 3) {
    __shared__ float weights[STRETCH], peaks[WARPS], totals[WARPS], sums[PARTS][COLUMNS];
    __shared__ Partial shares[PARTS][COLUMNS];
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
    constexpr int VECTORS = 4, STEP = LANES_A_KEY * 4;
    for (Index start = thread % LANES_A_KEY * 4; start < a.depth; start += VECTORS * STEP) {
        float left[VECTORS][4], right[VECTORS][4];
        UNROLL for (int i = 0; i < VECTORS; i++) {
            const Index k = start + i * STEP;
            load_partial(left[i], features + k, 1, min(a.depth - k, Index(4)));
            load_partial(right[i], key_features + k, 1, min(a.depth - k, Index(4)));
        }
        UNROLL for (int i = 0; i < 4 * VECTORS; i++) product = fmaf(left[i / 4][i % 4], right[i / 4][i % 4], product);
    }
    UNROLL for (int apart = 1; apart < LANES_A_KEY; apart *= 2) product += __shfl_xor_sync(~0u, product, apart);
    const float score = first + thread / LANES_A_KEY < key_count ? fmaf(product, a.scale, bias) : -INFINITE;

    float peak = score;
    UNROLL for (int apart = LANES_A_KEY; apart < 32; apart *= 2) peak = fmaxf(peak, __shfl_xor_sync(~0u, peak, apart));
    if (thread % 32 == 0) peaks[thread / 32] = peak;
    __syncthreads();
    UNROLL for (int warp = 0; warp < WARPS; warp++) peak = fmaxf(peak, peaks[warp]);
    float total = weight_of(score, peak);
    if (thread % LANES_A_KEY == 0) weights[thread / LANES_A_KEY] = total;
    UNROLL for (int apart = LANES_A_KEY; apart < 32; apart *= 2) total += __shfl_xor_sync(~0u, total, apart);
    if (thread % 32 == 0) totals[thread / 32] = total;
    __syncthreads();
    total = 0;
    UNROLL for (int warp = 0; warp < WARPS; warp++) total += totals[warp];

    OUT* out = a.out_row(row);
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
            if (stretches == 1) narrow(out[column], a.gives_zeros(total) ? 0 : sum / total);
            else own[2 + column] = sum;
        }
        __syncthreads();
    }
    if (stretches == 1) return;
    if (thread == 0) own[0] = peak, own[1] = total;
    if (!arrives_last(p.counters + row, stretches)) return;

    for (Index left = 0; left < a.columns; left += COLUMNS) {
        const Index column = min(left + thread % COLUMNS, a.columns - 1);
        const Partial NO_KEYS = {-INFINITE, 0, 0};
        Partial whole = NO_KEYS;
        _Pragma("unroll 2") for (Index start = thread / COLUMNS; start < stretches; start += 2 * PARTS) {
            // Two at a time, so that their loads overlap.
            Partial pair[2] = {NO_KEYS, NO_KEYS};
            UNROLL for (int i = 0; i < 2; i++) {
                const float* partial = partials + (start + i * PARTS) * partial_length;
                if (start + i * PARTS < stretches) pair[i] = {__ldcg(partial), __ldcg(partial + 1), __ldcg(partial + 2 + column)};
            }
            whole.add(pair[0]);
            whole.add(pair[1]);
        }
        shares[thread / COLUMNS][thread % COLUMNS] = whole;
        __syncthreads();
        if (thread < COLUMNS && left + thread < a.columns) {
            UNROLL for (int part = 1; part < PARTS; part++) whole.add(shares[part][thread]);
            narrow(out[column], a.gives_zeros(whole.total) ? 0 : whole.sum / whole.total);
        }
        __syncthreads();
    }
}

// What the two FlashAttention kernels on 16-bit operands share (Dao, 2023): the online softmax over tiles of KEYS keys,
// the mask, and storing the result. A warp takes 16 queries. Statistics and sums are floats.
// Macros: OPERAND and OUT, the types; DEPTH and COLUMNS, the head sizes of keys and values; KEYS; MASKED.
#pragma once
#include "activations.cuh"
#include "mask_summary.cuh"
#include "row_order.cuh"

constexpr float LOG2_E = 1.4426950408889634f;
// The products take head sizes in steps of 16, padded with zeros.
constexpr int DEPTH_STEPS = (DEPTH + 15) / 16;

struct Problem {
    OUT* out;
    const float* mask;
    i64 mask_batch_stride, mask_head_stride, mask_row_stride;
    MaskSummary summary;
    i32 mask_column_stride;
    u32 mask_has_pairs;  // whether each two columns are an aligned vector
    Divisor query_tiles, heads;
    Divisor group;  // the heads of queries that one head of keys serves
    i32 query_count, key_count;
    float scale;  // positive
    u32 zeroes_empty_rows;
    RowOrder order;
};

// Grid: x counts the tiles of queries, then the heads, then the batch. A block takes 16 queries for each of its warps.
struct Place {
    i32 batch, head, top;

    INLINE Place(const Problem& p) {
        batch = blockIdx.x;
        const i32 tile = p.query_tiles.split(batch);
        // Under a causal mask the last queries take longest, so they start first.
        top = (MASKED ? p.query_tiles.value - 1 - tile : tile) * (blockDim.x / 2);
        head = p.heads.split(batch);
    }

    INLINE i32 query(int row) const { return top + threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4 + row * 8; }
    INLINE i32 key_head(const Problem& p) const { return p.group.quotient(head); }

    INLINE KeyRange visible_keys(const Problem& p) const {
        return MASKED ? p.summary.visible_keys(batch, head, top, p.key_count) : KeyRange{0, p.key_count};
    }
};

INLINE float power_of_two(float x) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

INLINE u32 packed(float a, float b) {
    Vector<OPERAND, 2> pair;
    narrow_pair(pair.elements, a, b);
    return pair.units[0];
}

// Gives `use` the number of each of a thread's scores in the tile from `key` on, and what the mask adds to it.
template <class Use> INLINE void read_mask(const Problem& p, const Place& place, i32 key, Use use) {
    const float* rows[2];
    UNROLL for (int row = 0; row < 2; row++)
        rows[row] = p.mask + place.batch * p.mask_batch_stride + place.head * p.mask_head_stride +
                    min(place.query(row), p.query_count - 1) * p.mask_row_stride +
                    i64(key + first_column()) * p.mask_column_stride;
    const i32 left = p.key_count - key - first_column();
    const auto read_each = [&](i32 stride) {
        UNROLL for (int i = 0; i < KEYS / 2; i++)
            use(i, column_of(i) < left ? rows[row_of(i)][column_of(i) * stride] : -INFINITE);
    };
    if (p.mask_has_pairs) {
        UNROLL for (int i = 0; i < KEYS / 2; i += 2) {
            const float2* from = (const float2*)(rows[row_of(i)] + column_of(i));
            const float2 pair = column_of(i) < left ? *from : float2{-INFINITE, -INFINITE};
            use(i, pair.x), use(i + 1, pair.y);
        }
    } else if (p.mask_column_stride == 1) {
        read_each(1);
    } else {
        read_each(p.mask_column_stride);
    }
}

// WIDTH is COLUMNS, padded as the kernel's products need it.
template <int WIDTH> struct OnlineSoftmax {
    // A short tile leaves registers for its mask to arrive in during the first product.
    static constexpr bool FETCHES_AHEAD = MASKED && KEYS <= 64;

    float results[WIDTH / 2] = {};
    float peaks[2] = {-INFINITE, -INFINITE};
    float totals[2] = {};
    MaskTile mask;
    float biases[FETCHES_AHEAD ? KEYS / 2 : 1];

    INLINE void fetch_mask(const Problem& p, const Place& place, i32 key) {
        if constexpr (MASKED) mask = p.summary.tile(place.batch, place.head, place.top, key);
        if constexpr (FETCHES_AHEAD)
            if (!mask.has_bits()) read_mask(p, place, key, [&](int i, float bias) { biases[i] = bias; });
    }

    // Turns the products of a tile into weights, as the left operands of the second product, and fades the results.
    INLINE void weigh(const Problem& p, const Place& place, i32 key, float (&scores)[KEYS / 2],
                      u32 (&weights)[KEYS / 16][4]) {
        // In an open tile the scale waits for the exponent, which saves an instruction a score.
        float scale = p.scale;
        if (MASKED && !mask.is_open()) {
            const auto add = [&](int i, float bias) { scores[i] = fmaf(scores[i], p.scale, bias); };
            if (mask.has_bits()) {
                UNROLL for (int i = 0; i < KEYS / 2; i++) add(i, mask.bias(i));
            } else if constexpr (FETCHES_AHEAD) {
                UNROLL for (int i = 0; i < KEYS / 2; i++) add(i, biases[i]);
            } else {
                read_mask(p, place, key, add);
            }
            scale = 1;
        }
        if ((!MASKED || mask.has_bits()) && key + KEYS > p.key_count) {
            const i32 left = p.key_count - key - first_column();
            UNROLL for (int i = 0; i < KEYS / 2; i++) scores[i] = column_of(i) < left ? scores[i] : -INFINITE;
        }
        float greatest[4] = {scores[0], scores[1], scores[2], scores[3]};
        UNROLL for (int i = 4; i < KEYS / 2; i++) greatest[i % 4] = fmaxf(greatest[i % 4], scores[i]);
        float bases[2], fades[2];
        UNROLL for (int row = 0; row < 2; row++) {
            float peak = fmaxf(fmaxf(greatest[2 * row], greatest[2 * row + 1]) * scale, peaks[row]);
            peak = fmaxf(peak, __shfl_xor_sync(~0u, peak, 1));
            peak = fmaxf(peak, __shfl_xor_sync(~0u, peak, 2));
            // While every key so far is masked out there is nothing to subtract.
            bases[row] = peak == -INFINITE ? 0 : peak;
            fades[row] = power_of_two((peaks[row] - bases[row]) * LOG2_E);
            peaks[row] = peak;
            totals[row] *= fades[row];
        }
        // A fused multiply-add would leave the rounding of a huge base in the exponent.
        constexpr float MODERATE = 700;
        if (!__all_sync(~0u, fmaxf(fabsf(bases[0]), fabsf(bases[1])) < MODERATE)) {
            UNROLL for (int i = 0; i < KEYS / 2; i++) scores[i] = scores[i] * scale - bases[row_of(i)];
            bases[0] = bases[1] = 0;
            scale = 1;
        }
        const float rate = scale * LOG2_E;
        const float offsets[2] = {-bases[0] * LOG2_E, -bases[1] * LOG2_E};
        UNROLL for (int i = 0; i < KEYS / 2; i += 2) {
            const float a = power_of_two(fmaf(scores[i], rate, offsets[row_of(i)]));
            const float b = power_of_two(fmaf(scores[i + 1], rate, offsets[row_of(i)]));
            totals[row_of(i)] += a + b;
            weights[i / 8][i / 2 % 4] = packed(a, b);
        }
        UNROLL for (int i = 0; i < WIDTH / 2; i++) results[i] *= fades[row_of(i)];
    }

    INLINE void finish(const Problem& p, const Place& place) {
        UNROLL for (int row = 0; row < 2; row++) {
            float total = totals[row] + __shfl_xor_sync(~0u, totals[row], 1);
            total += __shfl_xor_sync(~0u, total, 2);
            const float share = reciprocal(total);
            const i32 query = place.query(row);
            const bool gives_zeros = p.zeroes_empty_rows && !(total > 0);
            OUT* out = p.out + p.order.place((i64(place.batch) * p.query_count + query) * p.heads.value + place.head) * COLUMNS;
            UNROLL for (int i = 2 * row; i < COLUMNS / 2; i += 4) {
                const float pair[2] = {gives_zeros ? 0 : results[i] * share, gives_zeros ? 0 : results[i + 1] * share};
                if (query < p.query_count) store(out + first_column() + column_of(i), pair);
            }
        }
    }
};

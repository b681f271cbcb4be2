// What the two FlashAttention kernels on 16-bit operands share (Dao, 2023): the online softmax over tiles of KEYS keys,
// the mask, and storing the result. A warp takes 16 queries, and holds scores and results as mma and wgmma do: of
// each 8 columns, a thread has two in row lane / 4 and the same two 8 rows below. Statistics and sums are floats.
// Macros: OPERAND and OUT, the types; DEPTH and COLUMNS, the head sizes of keys and values; KEYS; MASKED.
#pragma once
#include "activations.cuh"

constexpr float LOG2_E = 1.4426950408889634f;
// The products take head sizes in steps of 16, padded with zeros.
constexpr int DEPTH_STEPS = (DEPTH + 15) / 16;

struct Problem {
    OUT* out;
    const float* mask;
    i64 mask_batch_stride, mask_head_stride, mask_row_stride;
    i32 mask_column_stride;
    Divisor query_tiles, heads;
    i32 query_count, key_count;
    float scale;  // positive
};

// Grid: x counts the tiles of queries, then the heads, then the batch. A block takes 16 queries for each of its warps.
struct Place {
    i32 batch, head, top;

    INLINE Place(const Problem& p) {
        batch = blockIdx.x;
        top = p.query_tiles.split(batch) * (blockDim.x / 2);
        head = p.heads.split(batch);
    }

    INLINE i32 query(int row) const { return top + threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4 + row * 8; }
};

INLINE int row_of(int i) { return i / 2 % 2; }
// From the thread's first column.
INLINE int column_of(int i) { return i / 4 * 8 + i % 2; }
INLINE int first_column() { return threadIdx.x % 4 * 2; }

INLINE float power_of_two(float x) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

INLINE u32 packed(float a, float b) {
    Vector<OPERAND, 2> pair;
    narrow_pair(pair.elements, a, b);
    return pair.units[0];
}

// WIDTH is COLUMNS, padded as the kernel's products need it.
template <int WIDTH> struct OnlineSoftmax {
    float results[WIDTH / 2] = {};
    float peaks[2] = {-INFINITE, -INFINITE};
    float totals[2] = {};
    float biases[MASKED ? KEYS / 2 : 1];

    // Reads the mask of the tile from `key` on.
    INLINE void fetch_mask(const Problem& p, const Place& place, i32 key) {
        if constexpr (MASKED) {
            const float* rows[2];
            UNROLL for (int row = 0; row < 2; row++)
                rows[row] = p.mask + place.batch * p.mask_batch_stride + place.head * p.mask_head_stride +
                            min(place.query(row), p.query_count - 1) * p.mask_row_stride +
                            i64(key + first_column()) * p.mask_column_stride;
            const i32 left = p.key_count - key - first_column();
            if (p.mask_column_stride == 1)
                UNROLL for (int i = 0; i < KEYS / 2; i++)
                    biases[i] = column_of(i) < left ? rows[row_of(i)][column_of(i)] : -INFINITE;
            else
                UNROLL for (int i = 0; i < KEYS / 2; i++)
                    biases[i] = column_of(i) < left ? rows[row_of(i)][column_of(i) * p.mask_column_stride] : -INFINITE;
        }
    }

    // Whether the mask gives this thread's scores no weight, whatever they are. A finite fill does that only in a row
    // that has already met an open key: in one that is all masked, the keys share the weight.
    INLINE bool is_hidden() const {
        constexpr float FILL = -1e30f, OPEN = -1e20f;
        float greatest[2] = {-INFINITE, -INFINITE};
        if constexpr (MASKED)
            UNROLL for (int i = 0; i < KEYS / 2; i++) greatest[row_of(i)] = maximum(greatest[row_of(i)], biases[i]);
        const auto hides = [&](int row) { return greatest[row] <= (peaks[row] > OPEN ? FILL : -INFINITE); };
        return MASKED && hides(0) && hides(1);
    }

    // Turns the products of a tile into weights, as the left operands of the second product, and fades the results.
    INLINE void weigh(const Problem& p, i32 key, float (&scores)[KEYS / 2], u32 (&weights)[KEYS / 16][4]) {
        if constexpr (MASKED) {
            UNROLL for (int i = 0; i < KEYS / 2; i++) scores[i] = fmaf(scores[i], p.scale, biases[i]);
        } else if (key + KEYS > p.key_count) {
            const i32 left = p.key_count - key - first_column();
            UNROLL for (int i = 0; i < KEYS / 2; i++) scores[i] = column_of(i) < left ? scores[i] : -INFINITE;
        }
        // Without a mask the scale waits for the exponent, which saves an instruction a score.
        const float rate = MASKED ? LOG2_E : p.scale * LOG2_E;
        float greatest[4] = {peaks[0], peaks[0], peaks[1], peaks[1]};
        UNROLL for (int i = 0; i < KEYS / 2; i++) greatest[i % 4] = fmaxf(greatest[i % 4], scores[i]);
        float bases[2], fades[2];
        UNROLL for (int row = 0; row < 2; row++) {
            float peak = fmaxf(greatest[2 * row], greatest[2 * row + 1]);
            peak = fmaxf(peak, __shfl_xor_sync(~0u, peak, 1));
            peak = fmaxf(peak, __shfl_xor_sync(~0u, peak, 2));
            // While every key so far is masked out there is nothing to subtract.
            bases[row] = peak == -INFINITE ? 0 : peak;
            fades[row] = power_of_two((peaks[row] - bases[row]) * rate);
            peaks[row] = peak;
            totals[row] *= fades[row];
        }
        // A fused multiply-add would leave the rounding of a huge base in the exponent.
        constexpr float MODERATE = 1024;
        const bool is_moderate = !MASKED && __all_sync(~0u, fmaxf(fabsf(bases[0]), fabsf(bases[1])) * rate < MODERATE);
        if (!is_moderate) {
            UNROLL for (int i = 0; i < KEYS / 2; i++) scores[i] -= bases[row_of(i)];
            bases[0] = bases[1] = 0;
        }
        const float offsets[2] = {-bases[0] * rate, -bases[1] * rate};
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
            OUT* out = p.out + ((i64(place.batch) * p.query_count + query) * p.heads.value + place.head) * COLUMNS;
            UNROLL for (int i = 2 * row; i < COLUMNS / 2; i += 4) {
                const float pair[2] = {results[i] * share, results[i + 1] * share};
                if (query < p.query_count) store(out + first_column() + column_of(i), pair);
            }
        }
    }
};

// softmax(scale * queries x keys^T + mask) x values in one pass, with a running maximum and sum for each query, so
// that the scores never reach device memory. A block takes 64 queries, 16 a warp, and 64 columns of the values, and
// walks the keys 64 at a time. Grid: x counts column tiles, then query tiles, then heads, then the batch.
#include "tiles.cuh"

constexpr int THREADS = 128, TILE = 64, TILE_BYTES = TILE * 128;

struct Operand {
    const float* start;
    Index batch_stride, head_stride, row_stride, column_stride;
    INLINE const float* of(Index batch, Index head) const { return start + batch * batch_stride + head * head_stride; }
};

struct Params {
    OUT* out;
    Operand queries, keys, values, mask;  // the mask may be null
    Extent column_tiles, query_tiles, heads;
    Index query_count, key_count, depth, columns;
    float scale;
};

struct Slab { float sums[TILE / 2]; };

// Over the four lanes that share a row.
INLINE float row_maximum(float x) {
    x = fmaxf(x, __shfl_xor_sync(~0u, x, 1));
    return fmaxf(x, __shfl_xor_sync(~0u, x, 2));
}

INLINE float row_sum(float x) {
    x += __shfl_xor_sync(~0u, x, 1);
    return x + __shfl_xor_sync(~0u, x, 2);
}

// Fills two tiles with 64 terms of each row, from `k` on.
INLINE void copy_tiles(u8* tiles, const Matrix& matrix, Index k) {
    Staged<TILE, THREADS> staged[2];
    UNROLL for (int i = 0; i < 2; i++) staged[i].fetch(matrix, k + 32 * i);
    UNROLL for (int i = 0; i < 2; i++) staged[i].put(tiles + i * TILE_BYTES, matrix);
}

INLINE void multiply_pairs(Slab (&sums)[1], const u8* a, const u8* b, Index depth) {
    ROLLED for (int i = 0; i < 2 && i * 32 < depth; i++)
        multiply_tiles<float, TILE, false>(sums, a + i * TILE_BYTES + threadIdx.x / 32 * 16 * 128, b + i * TILE_BYTES);
}

KERNEL(THREADS) {
    extern __shared__ __align__(128) u8 memory[];
    // The weights of the values take the place of the keys.
    u8 *query_tiles = memory, *key_tiles = memory + 2 * TILE_BYTES, *value_tiles = memory + 4 * TILE_BYTES;
    const Turn turn{cue};
    Index batch = blockIdx.x;
    const Index left = p.column_tiles.split(batch) * TILE, top = p.query_tiles.split(batch) * TILE;
    const Index head = p.heads.split(batch);
    const int first_row = threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4, first_column = threadIdx.x % 4 * 2;
    const Matrix queries{p.queries.of(batch, head) + top * p.queries.row_stride, p.queries.row_stride, 1,
                         p.query_count - top, p.depth};
    const Matrix values{p.values.of(batch, head) + left, 1, p.values.row_stride, p.columns - left, p.key_count};
    Slab results[1] = {};
    float peaks[2] = {-INFINITE, -INFINITE}, totals[2] = {};
    turn.begin();

    for (Index key = 0; key < p.key_count; key += TILE) {
        const Matrix keys{p.keys.of(batch, head) + key * p.keys.row_stride, p.keys.row_stride, 1,
                          p.key_count - key, p.depth};
        Slab scores[1] = {};
        for (Index k = 0; k < p.depth; k += TILE) {
            if (key == 0 || p.depth > TILE) copy_tiles(query_tiles, queries, k);
            copy_tiles(key_tiles, keys, k);
            if (k == 0) copy_tiles(value_tiles, values, key);
            __syncthreads();
            multiply_pairs(scores, query_tiles, key_tiles, p.depth - k);
            __syncthreads();
        }
        UNROLL for (int row = 0; row < 2; row++) {
            const Index query = min(top + first_row + row * 8, p.query_count - 1);
            const float* mask = p.mask.of(batch, head) + query * p.mask.row_stride;
            float peak = peaks[row];
            UNROLL for (int i = 0; i < TILE / 4; i++) {
                float& score = scores[0].sums[i / 2 * 4 + row * 2 + i % 2];
                const Index at = key + i / 2 * 8 + first_column + i % 2;
                score = at < p.key_count ? score * p.scale + (p.mask.start ? mask[at * p.mask.column_stride] : 0) : -INFINITE;
                peak = fmaxf(peak, score);
            }
            peak = row_maximum(peak);
            // While every key so far is masked out there is nothing to subtract.
            const float base = peak == -INFINITE ? 0 : peak, fade = __expf(peaks[row] - base);
            peaks[row] = peak;
            totals[row] *= fade;
            UNROLL for (int i = 0; i < TILE / 8; i++) {
                float pair[2];
                UNROLL for (int j = 0; j < 2; j++) {
                    pair[j] = as_operand(__expf(scores[0].sums[i * 4 + row * 2 + j] - base));
                    totals[row] += pair[j];
                    results[0].sums[i * 4 + row * 2 + j] *= fade;
                }
                const int column = i % 4 * 8 + first_column;
                u8* chunk = key_tiles + i / 4 * TILE_BYTES + chunk_at(first_row + row * 8, column / 4);
                store((float*)chunk + column % 4, pair);
            }
        }
        __syncwarp();
        multiply_pairs(results, key_tiles, value_tiles, p.key_count - key);
        __syncthreads();
    }

    UNROLL for (int row = 0; row < 2; row++) {
        const Index query = top + first_row + row * 8;
        const float share = 1 / row_sum(totals[row]);
        OUT* out = p.out + ((batch * p.query_count + query) * Index(p.heads.value) + head) * p.columns;
        UNROLL for (int i = 0; i < TILE / 8; i++) {
            const Index column = left + i * 8 + first_column;
            const float pair[2] = {results[0].sums[i * 4 + row * 2] * share, results[0].sums[i * 4 + row * 2 + 1] * share};
            if (query < p.query_count) store_run(out + column, pair, 1, min(p.columns - column, Index(2)));
        }
    }
}

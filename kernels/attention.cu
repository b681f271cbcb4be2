// softmax(scale * queries x keys^T + mask) x values in one pass, with a running maximum and sum for each query, so
// that the scores never reach device memory. A block takes 64 queries, 16 a warp, and COLUMNS of the values, and walks
// the keys 64 at a time and their depth COLUMNS at a time. COLUMNS is 32 or 64.
// Grid: x counts column tiles, then query tiles, then heads, then the batch.
#include "attention.cuh"
#include "tiles.cuh"

constexpr int THREADS = 128, TILE = 64, TILE_BYTES = TILE * 128;

struct Params {
    Problem problem;
    Extent column_tiles, query_tiles, heads;
};

template <int WIDTH> struct Slab { float sums[WIDTH / 2]; };

// Over the four lanes that share a row.
INLINE float row_maximum(float x) {
    x = fmaxf(x, __shfl_xor_sync(~0u, x, 1));
    return fmaxf(x, __shfl_xor_sync(~0u, x, 2));
}

INLINE float row_sum(float x) {
    x += __shfl_xor_sync(~0u, x, 1);
    return x + __shfl_xor_sync(~0u, x, 2);
}

// HEIGHT rows of DEPTH terms, as tiles side by side.
template <int HEIGHT, int DEPTH> struct Panel {
    static constexpr int TILES = DEPTH / 32;
    Staged<HEIGHT, THREADS> staged[TILES];

    INLINE Panel(const Matrix& matrix, Index k) {
        UNROLL for (int i = 0; i < TILES; i++) staged[i].fetch(matrix, k + 32 * i);
    }

    INLINE void put(u8* tiles, const Matrix& matrix) {
        UNROLL for (int i = 0; i < TILES; i++) staged[i].put(tiles + i * TILE_BYTES, matrix);
    }
};

template <int WIDTH> INLINE void multiply_panels(Slab<WIDTH> (&sums)[1], const u8* a, const u8* b, int depth) {
    ROLLED for (int i = 0; i < depth / 32; i++)
        multiply_tiles<float, WIDTH, false>(sums, a + i * TILE_BYTES + threadIdx.x / 32 * 16 * 128, b + i * TILE_BYTES);
}

KERNEL(THREADS) {
    extern __shared__ __align__(128) u8 memory[];
    // The weights of the values take the place of the keys.
    u8 *query_tiles = memory, *key_tiles = memory + 2 * TILE_BYTES, *value_tiles = memory + 4 * TILE_BYTES;
    const Turn turn{cue};
    const Problem& a = p.problem;
    Index batch = blockIdx.x;
    const Index left = p.column_tiles.split(batch) * COLUMNS, top = p.query_tiles.split(batch) * TILE;
    const Index head = p.heads.split(batch), key_head = head / a.group;
    const int first_row = threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4;
    const Matrix queries{a.queries.of(batch, head) + top * a.queries.row_stride, a.queries.row_stride, 1,
                         a.query_count - top, a.depth};
    Slab<COLUMNS> results[1] = {};
    float peaks[2] = {-INFINITE, -INFINITE}, totals[2] = {};
    turn.begin();
    const Index key_count = a.key_count();
    const Matrix values{a.values.of(batch, key_head) + left, 1, a.values.row_stride, a.columns - left, key_count};

    const KeyRange visible = MASKED ? a.summary.visible_keys(batch, head, top, key_count) : KeyRange{0, i32(key_count)};
    for (Index key = visible.first; key < visible.end; key += TILE) {
        const MaskTile tile = MASKED ? a.summary.tile(batch, head, top, key) : MaskTile{};
        const Matrix keys{a.keys.of(batch, key_head) + key * a.keys.row_stride, a.keys.row_stride, 1,
                          key_count - key, a.depth};
        // The scores start as the mask, so that its loads overlap the others.
        Slab<TILE> scores[1];
        UNROLL for (int i = 0; i < TILE / 2; i++) {
            const Index query = min(top + first_row + i / 2 % 2 * 8, a.query_count - 1);
            const Index at = key + i / 4 * 8 + first_column() + i % 2;
            const float* mask = a.mask.of(batch, head) + query * a.mask.row_stride;
            const float bias = tile.has_bits() ? tile.bias(i) : mask[min(at, key_count - 1) * a.mask.column_stride];
            scores[0].sums[i] = at < key_count ? bias : -INFINITE;
        }
        Panel<COLUMNS, TILE> value_panel(values, key);
        Slab<TILE> products[1] = {};
        for (Index k = 0; k < a.depth; k += COLUMNS) {
            Panel<TILE, COLUMNS> key_panel(keys, k);
            if (key == visible.first || a.depth > COLUMNS) Panel<TILE, COLUMNS>(queries, k).put(query_tiles, queries);
            key_panel.put(key_tiles, keys);
            if (k == 0) value_panel.put(value_tiles, values);
            __syncthreads();
            multiply_panels(products, query_tiles, key_tiles, COLUMNS);
            __syncthreads();
        }
        UNROLL for (int i = 0; i < TILE / 2; i++)
            scores[0].sums[i] = fmaf(products[0].sums[i], a.scale, scores[0].sums[i]);
        UNROLL for (int row = 0; row < 2; row++) {
            float peak = peaks[row];
            UNROLL for (int i = 0; i < TILE / 4; i++) peak = fmaxf(peak, scores[0].sums[i / 2 * 4 + row * 2 + i % 2]);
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
                    if (i < COLUMNS / 8) results[0].sums[i * 4 + row * 2 + j] *= fade;
                }
                const int column = i % 4 * 8 + first_column();
                u8* chunk = key_tiles + i / 4 * TILE_BYTES + chunk_at(first_row + row * 8, column / 4);
                store((float*)chunk + column % 4, pair);
            }
        }
        __syncwarp();
        multiply_panels(results, key_tiles, value_tiles, TILE);
        __syncthreads();
    }

    UNROLL for (int row = 0; row < 2; row++) {
        const Index query = top + first_row + row * 8;
        const float total = row_sum(totals[row]), share = 1 / total;
        const bool gives_zeros = a.gives_zeros(total);
        OUT* out = a.out_row((batch * a.query_count + query) * Index(p.heads.value) + head);
        UNROLL for (int i = 0; i < COLUMNS / 8; i++) {
            const Index column = left + i * 8 + first_column();
            const float* sums = results[0].sums + i * 4 + row * 2;
            const float pair[2] = {gives_zeros ? 0 : sums[0] * share, gives_zeros ? 0 : sums[1] * share};
            if (query < a.query_count) store_partial(out + column, pair, 1, min(a.columns - column, Index(2)));
        }
    }
}

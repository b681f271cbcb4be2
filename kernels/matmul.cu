// Batched product of two strided float matrices. A block of four warps takes 64 x 64 of one result.
// Grid: x counts the column tiles, then the row tiles, then the batch, which has RANK axes.
#include "tiles.cuh"

constexpr int THREADS = 128, TILE = 64;

struct Params {
    float* out;
    const float *a, *b;
    Nest<RANK, 2> batch;
    Extent column_tiles, row_tiles;
    Index rows, columns, depth;
    Index a_strides[2], b_strides[2];  // each across the sum, then along it
};

struct Slab { float sums[16]; };

KERNEL(THREADS) {
    __shared__ __align__(128) u8 tiles[2][TILE * 128];
    const Turn turn{cue};
    Index matrix = blockIdx.x, at[2] = {};
    const Index left = p.column_tiles.split(matrix) * TILE, top = p.row_tiles.split(matrix) * TILE;
    p.batch.locate(matrix, at);
    const Matrix a{p.a + at[0] + top * p.a_strides[0], p.a_strides[0], p.a_strides[1], p.rows - top, p.depth};
    const Matrix b{p.b + at[1] + left * p.b_strides[0], p.b_strides[0], p.b_strides[1], p.columns - left, p.depth};
    const int row = threadIdx.x / 64 * 32, column = threadIdx.x / 32 % 2 * 32, lane = threadIdx.x % 32;
    Slab slabs[2] = {};
    Staged<TILE, THREADS> next_a, next_b;
    turn.begin();
    // Each round fetches its tiles while it multiplies those of the round before.
    for (Index k = 0;; k += 32) {
        if (k < p.depth) next_a.fetch(a, k), next_b.fetch(b, k);
        if (k) multiply_tiles<float, 32, false>(slabs, tiles[0] + row * 128, tiles[1] + column * 128);
        if (k >= p.depth) break;
        __syncthreads();
        next_a.put(tiles[0], a), next_b.put(tiles[1], b);
        __syncthreads();
    }
    UNROLL for (int i = 0; i < 32; i += 2) {
        const Index y = top + row + i / 16 * 16 + i / 2 % 2 * 8 + lane / 4;
        const Index x = left + column + i % 16 / 4 * 8 + lane % 4 * 2;
        const float pair[2] = {slabs[i / 16].sums[i % 16], slabs[i / 16].sums[i % 16 + 1]};
        if (y < p.rows)
            store_partial(p.out + (matrix * p.rows + y) * p.columns + x, pair, 1, min(p.columns - x, Index(2)));
    }
}

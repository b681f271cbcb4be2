// Sums up attention's mask. A block takes a strip of queries, and its warps share the strip's tiles. Tiles that reach
// past the mask repeat its last row or column.
// Grid: x counts strips, then heads, then the batch.
#include "activations.cuh"
#include "mask_summary.cuh"

constexpr int THREADS = 256, SCORES = STRIP_KEYS / 2;
// A key whose mask is a fill has no weight beside an open one, whatever their likely scores. In a row that has no open
// key, the fills share the weight.
constexpr float GREATEST_FILL = -1e30f, LEAST_OPEN = -1e20f;

struct Params {
    StoredTile* out;
    const float* mask;
    const i64* slack;  // null, or how many of the last keys are padding
    i64 batch_stride, head_stride, row_stride, column_stride;
    Divisor strips, heads;
    i32 query_count, most_keys;
};

INLINE void include(KeyRange& range, i32 first, i32 end) {
    atomicMin(&range.first, first);
    atomicMax(&range.end, end);
}

KERNEL(THREADS) {
    // The keys of the tiles that are more than fills, and of those that are more than minus infinity.
    __shared__ KeyRange unfilled, finite;
    __shared__ u32 open_rows;
    const Turn turn{cue};
    const int lane = threadIdx.x % 32;
    i32 batch = blockIdx.x;
    const i32 top = p.strips.split(batch) * STRIP_QUERIES, head = p.heads.split(batch);
    const float* rows[2];
    UNROLL for (int row = 0; row < 2; row++)
        rows[row] = p.mask + batch * p.batch_stride + head * p.head_stride +
                    min(top + lane / 4 + row * 8, p.query_count - 1) * p.row_stride;
    StoredTile* tiles = p.out + i64(blockIdx.x) * ((p.most_keys + STRIP_KEYS - 1) / STRIP_KEYS);
    if (threadIdx.x == 0) unfilled = finite = {p.most_keys, 0}, open_rows = 0;
    __syncthreads();
    turn.begin();
    const i32 key_count = p.most_keys - i32(p.slack ? min(max(*p.slack, 0ll), p.most_keys - 1ll) : 0);

    u32 own_open_rows = 0;
    ROLLED for (i32 key = threadIdx.x / 32 * STRIP_KEYS; key < key_count; key += THREADS / 32 * STRIP_KEYS) {
        float added[SCORES], greatest = -INFINITE, least = INFINITE;
        UNROLL for (int i = 0; i < SCORES; i++)
            added[i] = rows[row_of(i)][min(key + first_column() + column_of(i), key_count - 1) * p.column_stride];
        UNROLL for (int i = 0; i < SCORES; i++) {
            greatest = maximum(greatest, added[i]), least = minimum(least, added[i]);
            own_open_rows |= u32(added[i] > LEAST_OPEN) << row_of(i) * 8;
        }
        UNROLL for (int apart = 1; apart < 32; apart *= 2) {
            greatest = maximum(greatest, __shfl_xor_sync(~0u, greatest, apart));
            least = minimum(least, __shfl_xor_sync(~0u, least, apart));
        }
        u64 bits = 0;
        bool has_two_numbers = true;
        UNROLL for (int i = 0; i < SCORES; i++) {
            bits |= u64(added[i] == greatest) << i;
            has_two_numbers &= added[i] == greatest || added[i] == least;
        }
        has_two_numbers = __all_sync(~0u, has_two_numbers);
        StoredTile& tile = tiles[key / STRIP_KEYS];
        tile.bits[lane] = bits;
        if (lane == 0) {
            tile.extremes = {greatest, has_two_numbers ? least : __int_as_float(-1)};
            const i32 end = min(key + STRIP_KEYS, key_count);
            if (!(greatest <= GREATEST_FILL)) include(unfilled, key, end);
            if (greatest != -INFINITE) include(finite, key, end);
        }
    }
    atomicOr(&open_rows, own_open_rows << lane / 4);
    __syncthreads();
    if (threadIdx.x == 0) tiles->keys = open_rows == (1 << STRIP_QUERIES) - 1 ? unfilled : finite;
}

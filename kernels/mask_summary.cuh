// Attention's mask as `mask_summary.cu` sums it up, once for all heads and layers: in tiles of the 16 queries of a warp
// by 128 keys. Most masks hold two numbers, zero and a fill, and a tile of those is one bit for each score.
#pragma once
#include "common.cuh"

constexpr int STRIP_QUERIES = 16, STRIP_KEYS = 128;

// Where a thread's score with this number lies, as mma and wgmma hold them: of each 8 columns, a thread has two in row
// lane / 4 and the same two 8 rows below. Columns count from the thread's first.
INLINE int row_of(int i) { return i / 2 % 2; }
INLINE int column_of(int i) { return i / 4 * 8 + i % 2; }
INLINE int first_column() { return threadIdx.x % 4 * 2; }

struct KeyRange { i32 first, end; };

struct alignas(16) StoredTile {
    float2 extremes;  // the greatest and the least; that is NaN if the tile holds a third number
    KeyRange keys;    // in a strip's first tile: outside these, no query of the strip gives a key any weight
    u64 bits[32];     // for each lane's scores, whether the greatest is added
};

// A thread's share of a tile.
struct MaskTile {
    float greatest = 0, least = 0;
    u64 bits = 0;

    INLINE bool is_open() const { return greatest == 0 && least == 0; }
    INLINE bool has_bits() const { return least == least; }
    INLINE float bias(int i) const { return bits >> i & 1 ? greatest : least; }
};

struct MaskSummary {
    const StoredTile* tiles;  // or null
    i32 batch_stride, head_stride, strip_stride, last_strip;

    INLINE const StoredTile* strip(i32 batch, i32 head, i32 query) const {
        return tiles + (batch * batch_stride + head * head_stride + min(query / STRIP_QUERIES, last_strip) * strip_stride);
    }

    // For the block's queries from `top` on, of which each warp has a strip. It is never empty.
    INLINE KeyRange visible_keys(i32 batch, i32 head, i32 top, i32 key_count) const {
        if (!tiles || key_count <= STRIP_KEYS) return {0, key_count};
        KeyRange keys = strip(batch, head, top + min(threadIdx.x % 16, blockDim.x / 32 - 1) * STRIP_QUERIES)->keys;
        UNROLL for (int apart = 1; apart < 16; apart *= 2) {
            keys.first = min(keys.first, __shfl_xor_sync(~0u, keys.first, apart));
            keys.end = max(keys.end, __shfl_xor_sync(~0u, keys.end, apart));
        }
        // Of one lane, which tells the compiler that all lanes take the same branches.
        return {__shfl_sync(~0u, keys.first < keys.end ? keys.first : 0, 0), __shfl_sync(~0u, max(keys.end, 1), 0)};
    }

    // From `key` on, up to the end of its tile.
    INLINE MaskTile tile(i32 batch, i32 head, i32 top, i32 key) const {
        if (!tiles) return {0, __int_as_float(-1)};
        const StoredTile& tile = strip(batch, head, top + threadIdx.x / 32 * STRIP_QUERIES)[key / STRIP_KEYS];
        const float2 extremes = tile.extremes;
        return {extremes.x, extremes.y, tile.bits[threadIdx.x % 32] >> (key % STRIP_KEYS / 2)};
    }
};

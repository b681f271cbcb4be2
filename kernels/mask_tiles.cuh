// What attention's mask holds in each tile of 64 queries by 64 keys, as `lower/masks.rs` sums it up once for all heads
// and layers. An open tile is all zeros, so its mask is not read. A hidden one is all fills.
#pragma once
#include "common.cuh"

// A row whose peak is above this has met an open key, and a hidden tile can add nothing to it. In a row that is all
// fills, the keys share the weight.
constexpr float LEAST_OPEN_PEAK = -1e20f;

struct TileKind {
    float mean;  // of 0 for each zero, 2 for each fill, and 1 for all else

    INLINE bool is_open() const { return mean == 0; }
    INLINE bool is_hidden() const { return mean == 2; }
};

struct MaskTiles {
    const float* means;  // null if nothing is known. A row has an even count
    i32 batch_stride, head_stride, row_stride, unused;

    // Of up to 128 keys, from a multiple of their count on.
    template <int COUNT> INLINE TileKind kind(i32 batch, i32 head, i32 query, i32 key) const {
        if (!means) return {1};
        const float* own = means + (batch * batch_stride + head * head_stride + query / 64 * row_stride + key / 64);
        return {COUNT > 64 ? 0.5f * (own[0] + own[1]) : own[0]};
    }

    // Where a block starts to go round the keys. Causal and sliding masks are open on the diagonal.
    template <int COUNT> INLINE i32 first_key(i32 query, i32 query_count, i32 key_count) const {
        return row_stride ? max(query + key_count - query_count, 0) / COUNT * COUNT : 0;
    }
};

template <int COUNT, class Key> INLINE Key next_key(Key key, Key key_count) {
    return key + COUNT < key_count ? key + COUNT : 0;
}

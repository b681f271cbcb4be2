// Implicit GEMM convolution on any card: pixels by filters, summed over (tap row, tap column, channel).
//
// Weights are packed [group][step][filter][128 bytes]. Pixels are copied in 16-byte chunks; or if GATHER picked element
// by element from an image of any strides and type; or if DEPTHWISE computed on the spot by a depthwise convolution,
// which the windows then describe. WARP_ROWS x WARP_COLUMNS warps each take 16 * SLABS pixels by COLUMNS filters.
// Grid: x is the tile; y is split-K, and the last block to finish adds the partial sums; z is the group.
//
// With CODES an element is four channels of bytes, and the sums are int32. With UNPACKED the weights come from the
// kernel before.
#if CODES
#include "requantize.cuh"
#else
#include "epilogue.cuh"
#endif
#include "tiles.cuh"
#if DEPTHWISE
#include "depthwise.cuh"
#endif

constexpr int THREADS = 32 * WARP_ROWS * WARP_COLUMNS;
constexpr int TILE_ROWS = 16 * SLABS * WARP_ROWS, TILE_COLUMNS = COLUMNS * WARP_COLUMNS;
constexpr int CHUNK = 16 / sizeof(OPERAND), DEPTH = 8 * CHUNK;
constexpr int STAGE_BYTES = (TILE_ROWS + TILE_COLUMNS) * 128;

struct Params {
    Epilogue epilogue;
    const IN* images;
    const u8* weights[FACTORS];
    Sum* partial_sums;
    u32* counters;
    i64 image_stride;
    i32 y_stride, x_stride, channel_stride;
    Window y, x;
    Divisor channels, tap_columns, column_tiles;  // channels of a group
    u32 pixels, filters, padded_filters;
    u32 depth, steps, steps_per_split;
#if DEPTHWISE
    const float *depthwise_weights, *depthwise_bias;
    float low, high;
    u32 width;  // of the result, whose rows `pixels` counts in whole strips
#endif
};

// The corner of an output pixel's window. Past the last pixel it lies far above the image.
struct Corner {
    const IN* address;
    i32 y, x;

    INLINE void locate(const Params& p, u32 pixel) {
        i32 image = pixel;
        x = p.x.outputs.split(image) * p.x.stride - p.x.pad;
        y = p.y.outputs.split(image) * p.y.stride - p.y.pad;
        address = p.images + image * p.image_stride + i64(y) * p.y_stride + i64(x) * p.x_stride +
                  i64(blockIdx.z * p.channels.value) * p.channel_stride;
        if (pixel >= p.pixels) y = -(1 << 30);
    }
};

// One term of the sum, relative to a corner. Past the last it too lies far above the image.
struct alignas(16) Term {
    i32 offset, y, x;

    static INLINE Term at(const Params& p, u32 k) {
        i32 tap_y = k;
        const i32 channel = p.channels.split(tap_y), x = p.tap_columns.split(tap_y) * p.x.dilation;
        const i32 y = tap_y * p.y.dilation;
        return {y * p.y_stride + x * p.x_stride + channel * p.channel_stride, k < p.depth ? y : -(1 << 29), x};
    }

    INLINE bool inside(const Params& p, const Corner& corner) const {
        return p.y.covers(corner.y + y) & p.x.covers(corner.x + x);
    }
};

#if DEPTHWISE
struct Pixels {
    const u32 first;

    INLINE Pixels(const Params&, u32 first) : first(first) {}

    INLINE void copy(const Params& p, u8* tile, u32 step) const {
        // The product reads chunks in pairs.
        const u32 lanes = min((p.depth - step * DEPTH + 2 * CHUNK - 1) / (2 * CHUNK) * (2 * CHUNK), DEPTH) / LANE;
        ROLLED for (u32 item = threadIdx.x; item < TILE_ROWS / PIXELS * lanes; item += THREADS) {
            const u32 row = item / lanes * PIXELS, term = item % lanes * LANE, channel = step * DEPTH + term;
            const bool exists = channel < p.depth && first + row < p.pixels;
            const u32 own = exists ? channel : 0;
            DepthwiseStrip strip(p.depthwise_weights + own, p.depthwise_bias + own, p.depth);
            strip.add(p.images + own, p.y, p.x, exists ? (first + row) / PIXELS : 0);
            UNROLL for (int pixel = 0; pixel < PIXELS; pixel++) {
                UNROLL for (float& sum : strip.sums[pixel]) sum = exists ? clamp(sum, p.low, p.high) : 0;
                store((OPERAND*)(tile + chunk_at(row + pixel, term / CHUNK)) + term % CHUNK, strip.sums[pixel]);
            }
        }
    }
};
#elif GATHER
// Neighbouring lanes take neighbouring pixels, so a warp works on the same terms, which it lists once.
struct Pixels {
    static constexpr int CHUNKS = 8 * TILE_ROWS / THREADS;
    typedef decltype(widen(IN{})) Wide;
    Corner corner;

    INLINE Pixels(const Params& p, u32 first) { corner.locate(p, first + threadIdx.x % TILE_ROWS); }

    INLINE void copy(const Params& p, u8* tile, u32 step) const {
        __shared__ Term lists[THREADS / 32][CHUNKS * CHUNK];
        Term* terms = lists[threadIdx.x / 32];
        // Warps take turns at the chunks, so that a short sum is shared evenly.
        const auto chunk = [](int i) { return threadIdx.x / TILE_ROWS + i * (8 / CHUNKS); };
        __syncwarp();
        for (int i = threadIdx.x % 32; i < CHUNKS * CHUNK; i += 32)
            terms[i] = Term::at(p, step * DEPTH + chunk(i / CHUNK) * CHUNK + i % CHUNK);
        __syncwarp();
        constexpr int BATCH = 32 / CHUNK < CHUNKS ? 32 / CHUNK : CHUNKS;
        UNROLL for (int first = 0; first < CHUNKS; first += BATCH) {
            if (step * DEPTH + chunk(first) / 2 * 2 * CHUNK >= p.depth) break;
            Wide values[BATCH][CHUNK];
            UNROLL for (int i = 0; i < BATCH * CHUNK; i++) {
                const Term term = terms[first * CHUNK + i];
                values[i / CHUNK][i % CHUNK] = term.inside(p, corner) ? widen(corner.address[term.offset]) : Wide{};
            }
            UNROLL for (int i = 0; i < BATCH; i++)
                store((OPERAND*)(tile + chunk_at(threadIdx.x % TILE_ROWS, chunk(first + i))), values[i]);
        }
    }
};
#else
// Eight lanes take the chunks of one pixel.
struct Pixels {
    static constexpr int COUNT = 8 * TILE_ROWS / THREADS;
    Corner corners[COUNT];

    static INLINE u32 row(int i) { return threadIdx.x / 8 + i * (THREADS / 8); }

    INLINE Pixels(const Params& p, u32 first) {
        UNROLL for (int i = 0; i < COUNT; i++) corners[i].locate(p, first + row(i));
    }

    INLINE void copy(const Params& p, u8* tile, u32 step) const {
        const Term term = Term::at(p, step * DEPTH + threadIdx.x % 8 * CHUNK);
        UNROLL for (int i = 0; i < COUNT; i++) {
            const bool inside = term.inside(p, corners[i]);
            const IN* from = inside ? corners[i].address + term.offset : p.images;
            copy_chunk(tile + chunk_at(row(i), threadIdx.x % 8), from, inside);
        }
    }
};
#endif

// The pixel of the result that a row of the product is, or -1.
INLINE i32 pixel_of(const Params& p, u32 row) {
    if (row >= p.pixels) return -1;
#if DEPTHWISE
    u32 line = row / PIXELS;
    const u32 x = p.x.outputs.split(line) * PIXELS + row % PIXELS;
    return x < p.width ? i32(line * p.width + x) : -1;
#else
    return p.epilogue.place(row);
#endif
}

INLINE void copy_weights(const Params& p, u8* tile, u32 column, u32 step) {
    // Each warp's columns are a part from each factor.
    constexpr u32 PART_BYTES = COLUMNS / FACTORS * 128;
    const u64 start = ((u64(blockIdx.z) * p.steps + step) * p.padded_filters + column) * 128;
    UNROLL for (int first = 0; first < TILE_COLUMNS * 128; first += THREADS * 16) {
        const u32 at = first + threadIdx.x * 16, part = at / PART_BYTES;
        const u8* from = p.weights[part % FACTORS] + start;
        copy_chunk(tile + at, from + (FACTORS == 1 ? at : part / FACTORS * PART_BYTES + at % PART_BYTES), true);
    }
}

// Leaves the whole sum with the last block of a tile, and returns whether that is this one.
INLINE bool reduce_split_k(const Params& p, Fragment<COLUMNS> (&slabs)[SLABS]) {
    constexpr int VECTORS = COLUMNS / 8, SPLIT_VECTORS = SLABS * VECTORS * THREADS;
    const u32 tile = blockIdx.z * gridDim.x + blockIdx.x;
    Sum* partials = p.partial_sums + (u64(tile) * gridDim.y * SPLIT_VECTORS + threadIdx.x) * 4;
    const auto vector = [&](int i) -> Sum(&)[4] { return *(Sum(*)[4])(slabs[i / VECTORS].sums + i % VECTORS * 4); };
    UNROLL for (int i = 0; i < SLABS * VECTORS; i++) store(partials + (blockIdx.y * SPLIT_VECTORS + i * THREADS) * 4, vector(i));
    if (!arrives_last(p.counters + tile, gridDim.y)) return false;
    UNROLL for (int slab = 0; slab < SLABS; slab++) slabs[slab].clear();
    for (u32 split = 0; split < gridDim.y; split++)
        UNROLL for (int i = 0; i < SLABS * VECTORS; i++) {
            const Vector<Sum, 4> share = {{__ldcg((const uint4*)partials + split * SPLIT_VECTORS + i * THREADS)}};
            UNROLL for (int j = 0; j < 4; j++) vector(i)[j] += share.elements[j];
        }
    return true;
}

KERNEL(THREADS) {
    extern __shared__ __align__(128) u8 memory[];
    const Turn turn{cue};
    u32 tile_row = blockIdx.x;
    const u32 tile_column = p.column_tiles.split(tile_row) * (TILE_COLUMNS / FACTORS), warp = threadIdx.x / 32;
    const u32 row = warp / WARP_COLUMNS * 16 * SLABS, column = warp % WARP_COLUMNS * COLUMNS;
    const u32 first = blockIdx.y * p.steps_per_split, steps = min(p.steps - first, p.steps_per_split);
    const u32 filter = blockIdx.z * p.filters + tile_column + column / FACTORS;
    const int count = p.filters - tile_column - column / FACTORS;
    const Pixels source(p, tile_row * TILE_ROWS);
    const auto stage = [&](u32 step) { return memory + step % STAGES * STAGE_BYTES; };

    if (UNPACKED) turn.begin();
    for (u32 step = 0; step < min(steps, STAGES - 1); step++)
        copy_weights(p, stage(step) + TILE_ROWS * 128, tile_column, first + step);
    turn.begin();
    ROLLED for (u32 step = 0; step < STAGES - 1; step++) {
        if (step < steps) source.copy(p, stage(step), first + step);
        commit_copies();
    }

    Fragment<COLUMNS> slabs[SLABS];
    i32 pixels[SLABS][2];
    UNROLL for (int i = 0; i < 2 * SLABS; i++)
        pixels[i / 2][i % 2] = pixel_of(p, tile_row * TILE_ROWS + row + i * 8 + threadIdx.x % 32 / 4);
    start_sums(p.epilogue, slabs, pixels, filter, count, blockIdx.y == 0, [] {});

    for (u32 step = 0; step < steps; step++) {
        await_copies<STAGES - 2>();
        __syncthreads();
        if (const u32 next = step + STAGES - 1; next < steps) {
            copy_weights(p, stage(next) + TILE_ROWS * 128, tile_column, first + next);
            source.copy(p, stage(next), first + next);
        }
        commit_copies();
        const int chunks = min(p.depth - (first + step) * DEPTH + CHUNK - 1, DEPTH) / CHUNK;
        multiply_tiles<OPERAND, COLUMNS, true>(slabs, stage(step) + row * 128,
                                               stage(step) + (TILE_ROWS + column) * 128, chunks);
    }

    if (gridDim.y > 1 && !reduce_split_k(p, slabs)) return;
    finish_sums(p.epilogue, slabs, pixels, filter, count);
}

// Implicit GEMM convolution on Hopper: pixels by filters, summed over (tap row, channel chunk, tap column).
//
// One warp copies tiles into a ring of stages: images by TMA, which gathers the taps and pads, and weights as they were
// packed, [group][step][filter][ROW_BYTES]. Each of the WARPGROUPS multiplies 64 * SLABS pixels by COLUMNS.
// Grid: x walks the tiles; y is split-K over a cluster, which then takes one tile; z is the group.
//
// With PING_PONG two warpgroups each take tiles of their own, and take turns at the tensor cores: one reads its
// residual, activates and stores while the other multiplies. The copying warp's warpgroup gives them its registers.
//
// With `shifts` above 1, a stage serves a whole row of taps from one copy of the pixels, read at a shift for each tap.
// Image rows are then widened by the window's reach, and the sums of the extra positions are dropped.
//
// With CODES the operands are bytes and the sums int32. With UNPACKED the weights come from the kernel before.
#if CODES
#include "requantize.cuh"
#else
#include "epilogue.cuh"
#endif
#include "hopper.cuh"

// Of one tile.
constexpr int WARPS = 4 * WARPGROUPS, ROWS = 64 * SLABS * WARPGROUPS;
constexpr int SIDES = PING_PONG ? 2 : 1, THREADS = PING_PONG ? 384 : 32 * WARPS + 32;
constexpr int WEIGHT_BYTES = COLUMNS * ROW_BYTES, FACTOR_BYTES = WEIGHT_BYTES / FACTORS;
constexpr int CHUNK = ROW_BYTES / sizeof(OPERAND);
constexpr int MAX_STAGES = 16;
typedef Fragment<COLUMNS> Slab;
// Under split-K, a partial is the partial sums that one warp stores at once. Each has a block that adds it up.
constexpr int PARTIALS = WARPS * SLABS * 2 * Slab::PIECES, PARTIAL_BYTES = 32 * VECTOR * 4;

struct Params {
    TensorMap images;
    Epilogue epilogue;
    const u8* weights[FACTORS];
    Window y, x;        // x.outputs counts the widened row
    u32 width;          // of the result
    u32 positions;      // images * y.outputs * x.outputs
    u32 pointwise;      // whether `images` is a plain matrix
    u32 channels, filters, padded_filters;  // of a group
    Divisor column_tiles, chunks, tap_columns, split_k;
    u32 tiles, steps, steps_per_split, shifts;
    u32 stages, stage_bytes, pixel_bytes, copied_bytes;
};

// Shared memory: the stages, each its pixels and then its weights; the barriers; the partials.
struct Ring {
    u32 base, barriers;
    u32 stage = 0, parity = 0;

    INLINE Barrier full(u32 index) const { return {barriers + 8 * index}; }
    INLINE Barrier empty(u32 index) const { return {barriers + 8 * (MAX_STAGES + index)}; }
    INLINE Barrier delivered() const { return {barriers + 16 * MAX_STAGES}; }
    INLINE u32 partials() const { return barriers + 512; }
    INLINE void advance(u32 stages) {
        if (++stage == stages) stage = 0, parity ^= 1;
    }
    // Past the stages of the other warpgroup's tile.
    INLINE void skip_tile(const Params& p) {
        stage += p.steps / p.shifts;
        parity ^= stage / p.stages % 2;
        stage %= p.stages;
    }
};

struct Tile {
    u32 row, column;
    INLINE Tile(const Params& p, u32 index) {
        column = p.column_tiles.split(index) * (COLUMNS / FACTORS);
        row = index * ROWS;
    }
};

INLINE const u8* weights_of(const Params& p, Tile tile, u32 step, int factor) {
    return p.weights[factor] + ((u64(blockIdx.z) * p.steps + step) * p.padded_filters + tile.column) * ROW_BYTES;
}

INLINE void request_weights(const Params& p, const Ring& ring, u32 stage, Tile tile, u32 step) {
    ring.full(stage).arrive_expecting(p.copied_bytes);
    const u32 to = ring.base + stage * p.stage_bytes + p.pixel_bytes;
    ROLLED for (u32 i = 0; i < p.shifts; i++)
        UNROLL for (int factor = 0; factor < FACTORS; factor++)
            copy_bulk(to + i * WEIGHT_BYTES + factor * FACTOR_BYTES, weights_of(p, tile, step + i, factor), FACTOR_BYTES,
                      ring.full(stage));
}

INLINE void produce(const Params& p, Ring ring, const Turn& turn, u32 first, u32 end) {
    // Weights do not depend on earlier kernels: fill the ring with them, and call the rest into L2, before waiting.
    const Tile opening(p, blockIdx.x);
    const u32 preloaded_end = min(end, first + p.stages * p.shifts);
    prefetch_map(p.images);
    if (UNPACKED) turn.begin();
    ROLLED for (u32 step = first, stage = 0; step < preloaded_end; step += p.shifts)
        request_weights(p, ring, stage++, opening, step);
    if (opening.row == 0)
        ROLLED for (u32 step = preloaded_end; step < min(end, preloaded_end + 32); step++)
            UNROLL for (int factor = 0; factor < FACTORS; factor++)
                prefetch_bulk(weights_of(p, opening, step, factor), FACTOR_BYTES);
    ROLLED for (u32 index = blockIdx.x; index < p.tiles; index += gridDim.x) {
        const Tile tile(p, index);
        i32 image = tile.row;
        const i32 x = p.x.outputs.split(image) * p.x.stride - p.x.pad;
        const i32 y = p.y.outputs.split(image) * p.y.stride - p.y.pad;
        if (index == blockIdx.x) turn.begin();
        ROLLED for (u32 step = first; step < end; step += p.shifts, ring.advance(p.stages)) {
            if (index != blockIdx.x || step >= preloaded_end) {
                ring.empty(ring.stage).wait(ring.parity ^ 1);
                request_weights(p, ring, ring.stage, tile, step);
            }
            u32 tap_y = step;
            const u32 tap_x = p.tap_columns.split(tap_y);
            const u32 channel = blockIdx.z * p.channels + p.chunks.split(tap_y) * CHUNK;
            const u32 to = ring.base + ring.stage * p.stage_bytes;
            const Barrier full = ring.full(ring.stage);
            if (p.pointwise) copy_rows(to, p.images, channel, tile.row, full);
            else copy_taps(to, p.images, channel, x, y, image, tap_x * p.x.dilation, tap_y * p.y.dilation, full);
        }
    }
}

// The pixel of the result that this thread holds in a tile's given slab and row, or -1.
INLINE i32 pixel_of(const Params& p, Tile tile, u32 warp, u32 slab, u32 row) {
    const u32 position = tile.row + (warp / 4 * SLABS + slab) * 64 + warp % 4 * 16 + row * 8 + threadIdx.x % 32 / 4;
    u32 line = position;
    const u32 x = p.x.outputs.split(line);
    return position < p.positions && x < p.width ? i32(p.epilogue.place(line * p.width + x)) : -1;
}

// Calls `issued` once the last product is under way.
template <class Issued>
INLINE void multiply(const Params& p, Ring& ring, Slab (&slabs)[SLABS], u32 warpgroup, u32 first, u32 end,
                     Issued issued) {
    const bool releases = threadIdx.x % 32 == 0;
    u32 previous = 0, step = first, shift = 0;
    UNROLL for (int slab = 0; slab < SLABS; slab++) pin(slabs[slab].sums);
    // One flat loop that is known to run: on any other the assembler serialises the products.
    ROLLED do {
        if (shift == 0) ring.full(ring.stage).wait(ring.parity);
        const u32 stage = ring.base + ring.stage * p.stage_bytes;
        const u64 a = matrix_at<ROW_BYTES>(stage + (warpgroup * SLABS * 64 + shift * p.x.dilation) * ROW_BYTES);
        const u64 b = matrix_at<ROW_BYTES>(stage + p.pixel_bytes + shift * WEIGHT_BYTES);
        wgmma_begin();
        UNROLL for (int k = 0; k < ROW_BYTES; k += 32)
            UNROLL for (int slab = 0; slab < SLABS; slab++)
                WGMMA(slabs[slab].sums, a + (slab * 64 * ROW_BYTES + k) / 16, b + k / 16);
        wgmma_commit();
        wgmma_wait<1>();
        if (releases && shift == 0 && step != first) ring.empty(previous).arrive();
        if (++shift == p.shifts) {
            shift = 0, previous = ring.stage;
            ring.advance(p.stages);
        }
    } while (++step < end);
    issued();
    wgmma_wait<0>();
    UNROLL for (int slab = 0; slab < SLABS; slab++) pin(slabs[slab].sums);
    if (releases) ring.empty(previous).arrive();
}

INLINE u32 owned_partials(const Params& p) { return p.split_k.quotient(PARTIALS + p.split_k.value - 1 - blockIdx.y); }

// Sends every partial to its block, then adds up this block's own in a fixed order and stores them.
INLINE void exchange(const Params& p, const Ring& ring, Slab (&slabs)[SLABS], Tile tile, u32 warp) {
    const u32 split_k = p.split_k.value, lane = threadIdx.x % 32;
    UNROLL for (int i = 0; i < PARTIALS / WARPS; i++) {
        Sum vector[VECTOR];
        slabs[i / (2 * Slab::PIECES)].read(vector, i / Slab::PIECES % 2, i % Slab::PIECES);
        u32 slot = i * WARPS + warp;
        const u32 owner = p.split_k.split(slot);
        const u32 to = ring.partials() + (slot * split_k + blockIdx.y) * PARTIAL_BYTES + lane * 16;
        UNROLL for (int j = 0; j < VECTOR / 4; j++) send(owner, to + j * 512, vector + 4 * j, ring.delivered());
    }
    receive(ring.delivered());
    const Sum* partials = (const Sum*)__cvta_shared_to_generic(ring.partials());
    ROLLED for (u32 slot = warp; slot < owned_partials(p); slot += WARPS) {
        Sum vector[VECTOR] = {};
        _Pragma("unroll 2") for (u32 split = 0; split < split_k; split++)
            UNROLL for (int j = 0; j < VECTOR / 4; j++) {
                Sum share[4];
                load(share, partials + (slot * split_k + split) * (PARTIAL_BYTES / 4) + (j * 32 + lane) * 4);
                UNROLL for (int i = 0; i < 4; i++) vector[4 * j + i] += share[i];
            }
        const u32 partial = slot * split_k + blockIdx.y, i = partial / WARPS;
        const i32 pixel = pixel_of(p, tile, partial % WARPS, i / (2 * Slab::PIECES), i / Slab::PIECES % 2);
        const u32 column = tile.column + Slab::column(i % Slab::PIECES);
        p.epilogue.finish(vector, pixel, blockIdx.z * p.filters + column, pixel < 0 ? 0 : i32(p.filters - column));
    }
}

INLINE void consume(const Params& p, Ring ring, const Turn& turn, u32 warp, u32 first, u32 end) {
    const u32 side = warp / WARPS, opening = blockIdx.x + side * gridDim.x;
    warp %= WARPS;
    for (u32 index = opening; index < p.tiles; index += SIDES * gridDim.x) {
        const Tile tile(p, index);
        const u32 filter = blockIdx.z * p.filters + tile.column, count = p.filters - tile.column;
        Slab slabs[SLABS];
        i32 pixels[SLABS][2];
        UNROLL for (int i = 0; i < 2 * SLABS; i++) pixels[i / 2][i % 2] = pixel_of(p, tile, warp, i / 2, i % 2);
        start_sums(p.epilogue, slabs, pixels, filter, count, blockIdx.y == 0, [&] {
            if (index == opening) turn.begin();
        });
        if (PING_PONG && index != blockIdx.x) {
            ring.skip_tile(p);
            await_partner(side);
        }
        multiply(p, ring, slabs, warp / 4, first, end, [&] {
            if (PING_PONG && index + gridDim.x < p.tiles) release_partner(side ^ 1);
        });
        if (SPLIT_K && p.split_k.value > 1) return exchange(p, ring, slabs, tile, warp);
        finish_sums(p.epilogue, slabs, pixels, filter, count);
    }
}

KERNEL(THREADS, RESIDENT) {
    extern __shared__ __align__(1024) u8 memory[];
    const Turn turn{cue};
    const u32 base = shared_address(memory), warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
    const Ring ring{base, base + p.stages * p.stage_bytes};
    const bool split = SPLIT_K && p.split_k.value > 1;
    if (threadIdx.x < p.stages) {
        ring.full(threadIdx.x).init(1);
        ring.empty(threadIdx.x).init(WARPS);
        if (split && threadIdx.x == 0) {
            ring.delivered().init(1);
            ring.delivered().arrive_expecting(owned_partials(p) * p.split_k.value * PARTIAL_BYTES);
        }
        publish_barriers();
    }
    __syncthreads();
    // No block may send before all have their barriers.
    if (split) synchronize_cluster();
    const u32 first = blockIdx.y * p.steps_per_split, end = min(p.steps, first + p.steps_per_split);
    if (warp < SIDES * WARPS) {
        if constexpr (PING_PONG) grow_registers<232>();
        consume(p, ring, turn, warp, first, end);
    } else {
        if constexpr (PING_PONG) shrink_registers<40>();
        if (warp == SIDES * WARPS && elected()) produce(p, ring, turn, first, end);
    }
}

// FlashAttention on Hopper. TMA reads queries, keys and values in place, as panels of ROW_BYTES of each row, and pads
// them with zeros. Each warpgroup takes 64 queries. Several share a multiprocessor, so that the softmax of one overlaps
// the products of the others. Keys and values come through a ring of STAGES; the last warp to leave a stage refills it.
// Macros: those of flash.cuh; WGMMA_SCORES and WGMMA_RESULTS, the two products; THREADS and RESIDENT, the bounds.
#include "flash.cuh"
#include "hopper.cuh"

constexpr int PANEL = ROW_BYTES / 2;
constexpr int KEY_PANELS = (DEPTH + PANEL - 1) / PANEL, VALUE_PANELS = (COLUMNS + PANEL - 1) / PANEL;
constexpr int QUERY_PANEL_BYTES = 64 * ROW_BYTES, PANEL_BYTES = KEYS * ROW_BYTES;
constexpr int QUERY_BYTES = KEY_PANELS * QUERY_PANEL_BYTES, STAGE_BYTES = (KEY_PANELS + VALUE_PANELS) * PANEL_BYTES;

// Each map is [batch][head][row][column].
struct Params {
    TensorMap queries, keys, values;
    Problem problem;
    // For each map, 1 along the heads and along the batch, or 0 where it is broadcast.
    i32 steps[3][2];
    u32 stages;  // fewer than STAGES if there are fewer tiles
};

// Shared memory: the stages, each keys and then values; the queries of each warpgroup; the barriers; the counters.
struct Ring {
    u32 base, queries, barriers;

    INLINE Barrier full(u32 stage) const { return {barriers + 8 * stage}; }
    INLINE Barrier queries_full() const { return full(STAGES); }
    INLINE u32* departures(u32 stage) const { return (u32*)__cvta_shared_to_generic(barriers + 64 + 4 * stage); }
};

INLINE void request_tile(const Params& p, const Ring& ring, const Place& place, u32 stage, i32 key) {
    const Barrier full = ring.full(stage);
    const u32 to = ring.base + stage * STAGE_BYTES;
    const i32 head = place.key_head(p.problem);
    full.arrive_expecting(STAGE_BYTES);
    UNROLL for (int i = 0; i < KEY_PANELS; i++)
        copy_box(to + i * PANEL_BYTES, p.keys, i * PANEL, key, head * p.steps[1][0], place.batch * p.steps[1][1], full);
    UNROLL for (int i = 0; i < VALUE_PANELS; i++)
        copy_box(to + (KEY_PANELS + i) * PANEL_BYTES, p.values, i * PANEL, key, head * p.steps[2][0],
                 place.batch * p.steps[2][1], full);
}

INLINE void request_queries(const Params& p, const Ring& ring, const Place& place) {
    const u32 warpgroups = blockDim.x / 128;
    ring.queries_full().arrive_expecting(warpgroups * QUERY_BYTES);
    ROLLED for (u32 i = 0; i < warpgroups * KEY_PANELS; i++)
        copy_box(ring.queries + i * QUERY_PANEL_BYTES, p.queries, i % KEY_PANELS * PANEL,
                 place.top + i / KEY_PANELS * 64, place.head * p.steps[0][0], place.batch * p.steps[0][1],
                 ring.queries_full());
}

KERNEL(THREADS, RESIDENT) {
    extern __shared__ __align__(1024) u8 memory[];
    const Turn turn{cue};
    const Place place(p.problem);
    const u32 base = shared_address(memory), warpgroup = __shfl_sync(~0u, threadIdx.x / 128, 0);
    const u32 all_queries = base + p.stages * STAGE_BYTES;
    const Ring ring{base, all_queries, all_queries + blockDim.x / 128 * QUERY_BYTES};
    if (threadIdx.x == 0) {
        prefetch_map(p.queries), prefetch_map(p.keys), prefetch_map(p.values);
        UNROLL for (int stage = 0; stage <= STAGES; stage++) ring.full(stage).init(1);
        UNROLL for (int stage = 0; stage < STAGES; stage++) *ring.departures(stage) = 0;
        publish_barriers();
    }
    __syncthreads();
    turn.begin();
    if (threadIdx.x == 0) request_queries(p, ring, place);
    const KeyRange visible = place.visible_keys(p.problem);
    if (threadIdx.x == 0)
        ROLLED for (i32 stage = 0; stage < STAGES && visible.first + stage * KEYS < visible.end; stage++)
            request_tile(p, ring, place, stage, visible.first + stage * KEYS);
    // A warpgroup past the last query has nothing to do, and the stages do not wait for it.
    const u32 warps = min(blockDim.x / 128, u32(p.problem.query_count - place.top + 63) / 64) * 4;
    if (warpgroup * 4 >= warps) return;

    OnlineSoftmax<VALUE_PANELS * PANEL> softmax;
    const u64 queries = matrix_at<ROW_BYTES>(ring.queries + warpgroup * QUERY_BYTES);
    u32 stage = 0, parity = 0;
    i32 key = visible.first;
    ROLLED do {
        softmax.fetch_mask(p.problem, place, key);
        if (key == visible.first) ring.queries_full().wait(0);
        ring.full(stage).wait(parity);
        const u64 keys = matrix_at<ROW_BYTES>(ring.base + stage * STAGE_BYTES);
        float scores[KEYS / 2];
        wgmma_begin();
        UNROLL for (int step = 0; step < DEPTH_STEPS; step++) {
            const int panel = step * 16 / PANEL, within = step * 16 % PANEL * 2;
            const u64 a = queries + (panel * QUERY_PANEL_BYTES + within) / 16;
            const u64 b = keys + (panel * PANEL_BYTES + within) / 16;
            if (step == 0) WGMMA_FIRST_SCORES(scores, a, b);
            else WGMMA_SCORES(scores, a, b);
        }
        wgmma_commit();
        wgmma_wait<0>();
        pin(scores);

        u32 weights[KEYS / 16][4];
        softmax.weigh(p.problem, place, key, scores, weights);
        pin(softmax.results);
        UNROLL for (int step = 0; step < KEYS / 16; step++) pin(weights[step]);
        wgmma_begin();
        UNROLL for (int step = 0; step < KEYS / 16; step++)
            UNROLL for (int panel = 0; panel < VALUE_PANELS; panel++) {
                float* sums = softmax.results + panel * PANEL / 2;
                const u64 values = keys + ((KEY_PANELS + panel) * PANEL_BYTES + step * 16 * ROW_BYTES) / 16;
                WGMMA_RESULTS(sums, weights[step], values);
            }
        wgmma_commit();
        wgmma_wait<0>();
        pin(softmax.results);
        const i32 refill = key + STAGES * KEYS;
        if (refill < visible.end && elected() && atomicInc(ring.departures(stage), warps - 1) == warps - 1)
            request_tile(p, ring, place, stage, refill);
        __syncwarp();
        if (++stage == STAGES) stage = 0, parity ^= 1;
    } while ((key += KEYS) < visible.end);
    softmax.finish(p.problem, place);
}

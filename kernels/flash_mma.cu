// FlashAttention by mma.sync, from Ampere on. A block of four warps takes 64 queries, and copies the next tile of keys
// and values by cp.async while it works on one. Rows in shared memory are padded by 16 bytes against bank conflicts.
// Macros: those of flash.cuh.
#define PASSES 1
#include "flash.cuh"
#include "tiles.cuh"

constexpr int THREADS = 128, QUERIES = 64, WIDTH = (COLUMNS + 15) / 16 * 16;
constexpr int KEY_PITCH = DEPTH_STEPS * 32 + 16, VALUE_PITCH = WIDTH * 2 + 16;
constexpr int STAGE_BYTES = KEYS * (KEY_PITCH + VALUE_PITCH);

struct Heads {
    const OPERAND* start;
    i64 batch_stride, head_stride, row_stride;

    // Copies ROWS rows of LENGTH elements from row `first` on, with zeros past row `count` and up to the padding.
    template <int ROWS, int LENGTH, int PITCH>
    INLINE void copy(u8* to, i32 batch, i32 head, i32 first, i32 count) const {
        constexpr int CHUNKS = PITCH / 16 - 1;
        const OPERAND* from = start + batch * batch_stride + head * head_stride + first * row_stride;
        for (int i = threadIdx.x; i < ROWS * CHUNKS; i += THREADS) {
            const int row = i / CHUNKS, chunk = i % CHUNKS;
            const bool present = first + row < count && chunk * 8 < LENGTH;
            copy_chunk(to + row * PITCH + chunk * 16, present ? from + row * row_stride + chunk * 8 : start, present);
        }
    }
};

struct Params {
    Heads queries, keys, values;
    Problem problem;
};

KERNEL(THREADS) {
    // The queries, then two stages of keys and values.
    extern __shared__ __align__(128) u8 memory[];
    const Turn turn{cue};
    const Place place(p.problem);
    const i32 key_count = p.problem.key_count;
    const u32 lane = threadIdx.x % 32;
    const auto stage_of = [&](i32 key) { return memory + QUERIES * KEY_PITCH + key / KEYS % 2 * STAGE_BYTES; };
    const auto request_tile = [&](i32 key) {
        const i32 head = place.key_head(p.problem);
        p.keys.copy<KEYS, DEPTH, KEY_PITCH>(stage_of(key), place.batch, head, key, key_count);
        p.values.copy<KEYS, COLUMNS, VALUE_PITCH>(stage_of(key) + KEYS * KEY_PITCH, place.batch, head, key, key_count);
        commit_copies();
    };
    turn.begin();
    p.queries.copy<QUERIES, DEPTH, KEY_PITCH>(memory, place.batch, place.head, place.top, p.problem.query_count);
    const KeyRange visible = place.visible_keys(p.problem);
    request_tile(visible.first);

    OnlineSoftmax<WIDTH> softmax;
    const u8* queries = memory + (threadIdx.x / 32 * 16 + lane % 16) * KEY_PITCH + lane / 16 * 16;
    ROLLED for (i32 key = visible.first; key < visible.end; key += KEYS) {
        softmax.fetch_mask(p.problem, place, key);
        await_copies<0>();
        __syncthreads();
        if (key + KEYS < visible.end) request_tile(key + KEYS);

        const u8* keys = stage_of(key) + (lane / 16 * 8 + lane % 8) * KEY_PITCH + lane / 8 % 2 * 16;
        float scores[KEYS / 2] = {};
        UNROLL for (int step = 0; step < DEPTH_STEPS; step++) {
            u32 left[4], right[4];
            load_matrices(left, queries + step * 32);
            UNROLL for (int column = 0; column < KEYS; column += 16) {
                load_matrices(right, keys + column * KEY_PITCH + step * 32);
                mma(OPERAND{}, scores + column / 2, left, right);
                mma(OPERAND{}, scores + column / 2 + 4, left, right + 2);
            }
        }

        u32 weights[KEYS / 16][4];
        softmax.weigh(p.problem, place, key, scores, weights);
        const u8* values = stage_of(key) + KEYS * KEY_PITCH + lane % 16 * VALUE_PITCH + lane / 16 * 16;
        UNROLL for (int step = 0; step < KEYS / 16; step++)
            UNROLL for (int column = 0; column < WIDTH; column += 16) {
                u32 right[4];
                load_transposed_matrices(right, values + step * 16 * VALUE_PITCH + column * 2);
                mma(OPERAND{}, softmax.results + column / 2, weights[step], right);
                mma(OPERAND{}, softmax.results + column / 2 + 4, weights[step], right + 2);
            }
    }
    softmax.finish(p.problem, place);
}

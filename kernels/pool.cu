// Pooling of channels-last images. A thread takes LANE channels of one output. A small window, TAPS_Y x TAPS_X, is
// compiled in; with those 0, the threads along y share the taps of a large one. MAXIMUM, or else a sum or an average.
// LOWEST is the least number, in the type that is computed in. An element may be four codes.
#include "common.cuh"

constexpr int THREADS = 256;
typedef decltype(LOWEST) Value;

struct Params {
    OUT* out;
    const IN* images;
    Window y, x;
    Divisor lanes, tap_columns;
    u32 out_pitch, pitch, threads;
    // An average counts the taps in this range of rows and of columns; an empty range makes it a sum.
    i32 counted_y[2], counted_x[2];
};

// How many taps of a window at `corner` lie in `range`.
INLINE i32 taps_within(const Window& window, i32 corner, const i32 (&range)[2]) {
    const auto taps_before = [&](i32 edge) {
        const i32 distance = max(edge - corner, 0);
        return min(window.dilation == 1 ? distance : (distance + window.dilation - 1) / window.dilation, window.size);
    };
    return taps_before(range[1]) - taps_before(range[0]);
}

template <class T> INLINE T combine(T a, T b) { return MAXIMUM ? max(a, b) : a + b; }
INLINE Quad<u8> combine(Quad<u8> a, Quad<u8> b) { return {__vmaxu4(a.bits, b.bits)}; }
INLINE Quad<i8> combine(Quad<i8> a, Quad<i8> b) { return {__vmaxs4(a.bits, b.bits)}; }

KERNEL(THREADS) {
    const Turn turn{cue};
    const u32 thread = blockIdx.x * blockDim.x + threadIdx.x;
    i32 image = thread;
    const u32 channel = p.lanes.split(image) * LANE, pixel = image;
    const i32 left = p.x.outputs.split(image) * p.x.stride - p.x.pad;
    const i32 top = p.y.outputs.split(image) * p.y.stride - p.y.pad;
    const IN* corner = p.images + ((i64(image) * p.y.extent + top) * p.x.extent + left) * p.pitch + channel;
    Value results[LANE];
    UNROLL for (int i = 0; i < LANE; i++) results[i] = MAXIMUM ? LOWEST : Value{};
    const auto take = [&](i32 tap_y, i32 tap_x) {
        const i32 y = tap_y * p.y.dilation, x = tap_x * p.x.dilation;
        const bool inside = (thread < p.threads) & p.y.covers(top + y) & p.x.covers(left + x);
        Value values[LANE];
        load(values, corner + i64(y * p.x.extent + x) * p.pitch, inside);
        UNROLL for (int i = 0; i < LANE; i++) if (inside || !MAXIMUM) results[i] = combine(results[i], values[i]);
    };
    turn.begin();
#if TAPS_Y
    UNROLL for (int tap = 0; tap < TAPS_Y * TAPS_X; tap++) take(tap / TAPS_X, tap % TAPS_X);
#else
    _Pragma("unroll 4") for (i32 tap = threadIdx.y; tap < p.y.size * p.x.size; tap += blockDim.y) {
        i32 tap_y = tap;
        const i32 tap_x = p.tap_columns.split(tap_y);
        take(tap_y, tap_x);
    }
    __shared__ Value shares[LANE][THREADS];
    UNROLL for (int i = 0; i < LANE; i++) shares[i][threadIdx.y * blockDim.x + threadIdx.x] = results[i];
    __syncthreads();
    if (threadIdx.y) return;
    for (u32 other = 1; other < blockDim.y; other++)
        UNROLL for (int i = 0; i < LANE; i++)
            results[i] = combine(results[i], shares[i][other * blockDim.x + threadIdx.x]);
#endif
#if !MAXIMUM
    const float share = 1.0f / max(taps_within(p.y, top, p.counted_y) * taps_within(p.x, left, p.counted_x), 1);
    UNROLL for (int i = 0; i < LANE; i++) results[i] *= share;
#endif
    if (thread < p.threads) store(p.out + u64(pixel) * p.out_pitch + channel, results);
}

// Depthwise convolution with a large square window of TAPS, a STRIDE, and no dilation. Such a layer is bound by
// arithmetic, so a thread holds all the weights of LANE channels, and takes a patch of outputs in which each input that
// it reads serves many sums. Patches are PIXELS wide, and ROWS high where that leaves enough threads, or else 1.
// Threads go through the channels first, then the patches.
#include "epilogue.cuh"

constexpr int THREADS = 128;

struct Params {
    Epilogue epilogue;
    const IN* images;
    const float* weights;  // [tap][channel]
    Window y, x;           // their outputs count patches
    u32 height, width;     // of the result
    u32 threads, is_tall;
};

template <int HEIGHT> INLINE void convolve(const Params& p, const Turn& turn) {
    constexpr int REACH_Y = (HEIGHT - 1) * STRIDE + TAPS, REACH_X = (PIXELS - 1) * STRIDE + TAPS;
    const u32 thread = blockIdx.x * THREADS + threadIdx.x, channel = thread % (CHANNELS / LANE) * LANE;
    i32 image = thread / (CHANNELS / LANE);
    const i32 out_x = p.x.outputs.split(image) * PIXELS, out_y = p.y.outputs.split(image) * HEIGHT;
    const i32 left = out_x * STRIDE - p.x.pad, top = out_y * STRIDE - p.y.pad;
    float weights[TAPS][TAPS][LANE], bias[LANE];
    UNROLL for (int tap = 0; tap < TAPS * TAPS; tap++)
        load(weights[tap / TAPS][tap % TAPS], p.weights + tap * CHANNELS + channel);
    load(bias, p.epilogue.bias + channel);
    turn.begin();
    if (thread >= p.threads) return;

    // Rows are read AHEAD of their use, and an output row is stored as soon as it is complete.
    constexpr int AHEAD = HEIGHT == 1 ? TAPS : 1;
    Vector<IN, LANE> lines[REACH_Y][REACH_X];
    const auto fetch = [&](int y) {
        const IN* from = p.images + ((i64(image) * p.y.extent + top + y) * p.x.extent + left) * CHANNELS + channel;
        UNROLL for (int x = 0; x < REACH_X; x++)
            lines[y][x] = Vector<IN, LANE>::read(from + x * CHANNELS, p.y.covers(top + y) & p.x.covers(left + x));
    };
    UNROLL for (int y = 0; y < AHEAD; y++) fetch(y);
    float sums[HEIGHT][PIXELS][LANE];
    UNROLL for (int y = 0; y < REACH_Y; y++) {
        if (y + AHEAD < REACH_Y) fetch(y + AHEAD);
        float values[REACH_X][LANE];
        UNROLL for (int x = 0; x < REACH_X; x++)
            UNROLL for (int i = 0; i < LANE; i++) values[x][i] = widen(lines[y][x].elements[i]);
        UNROLL for (int row = 0; row < HEIGHT; row++) {
            const int tap_y = y - row * STRIDE;
            if (tap_y < 0 || tap_y >= TAPS) continue;
            UNROLL for (int tap_x = 0; tap_x < TAPS; tap_x++)
                UNROLL for (int pixel = 0; pixel < PIXELS; pixel++)
                    UNROLL for (int i = 0; i < LANE; i++) {
                        float& sum = sums[row][pixel][i];
                        const float value = values[pixel * STRIDE + tap_x][i];
                        sum = fmaf(value, weights[tap_y][tap_x][i], tap_y + tap_x ? sum : bias[i]);
                    }
            if (tap_y < TAPS - 1) continue;
            const u32 first = (image * p.height + out_y + row) * p.width + out_x;
            UNROLL for (int pixel = 0; pixel < PIXELS; pixel++) {
                const int count = out_y + row < p.height && out_x + pixel < p.width ? LANE : 0;
                if (HAS_RESIDUAL) p.epilogue.add_residual(sums[row][pixel], first + pixel, channel, count);
                p.epilogue.finish(sums[row][pixel], first + pixel, channel, count);
            }
        }
    }
}

KERNEL(THREADS) {
    const Turn turn{cue};
    if (p.is_tall) convolve<ROWS>(p, turn);
    else convolve<1>(p, turn);
}

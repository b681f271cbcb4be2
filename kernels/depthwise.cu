// Convolution with one filter a channel. A thread takes LANE channels of PIXELS neighbouring outputs, and reads each
// input that they share once. Weights are floats, [tap][channel]. The window's width, TAPS_X, STRIDE_X and DILATION_X
// are compiled in, and so is its height, TAPS_Y; every input that is needed lies at a multiple of STEP_X.
#include "epilogue.cuh"

struct Params {
    Epilogue epilogue;
    const IN* images;
    const float* weights;
    Window y, x;  // x.outputs counts runs of PIXELS
    Divisor lanes;
    u32 width, pitch, threads;
};

KERNEL(128) {
    const Turn turn{cue};
    const u32 thread = blockIdx.x * blockDim.x + threadIdx.x, channels = p.lanes.value * LANE;
    i32 image = thread;
    const u32 channel = p.lanes.split(image) * LANE;
    const i32 out_x = p.x.outputs.split(image) * PIXELS, line = image, out_y = p.y.outputs.split(image);
    constexpr int UNROLLED_ROWS = TAPS_Y * TAPS_X <= 25 ? TAPS_Y : 1;
    UNROLL for (int tap = 0; tap < UNROLLED_ROWS * TAPS_X; tap++) prefetch(p.weights + tap * channels + channel);
    float sums[PIXELS][LANE];
    UNROLL for (int pixel = 0; pixel < PIXELS; pixel++) p.epilogue.load_filters(sums[pixel], p.epilogue.bias, channel);
    turn.begin();
    if (thread >= p.threads) return;

    constexpr int REACH = (PIXELS - 1) * STRIDE_X + (TAPS_X - 1) * DILATION_X;
    const i32 left = out_x * STRIDE_X - p.x.pad;
#pragma unroll UNROLLED_ROWS
    for (int tap_y = 0; tap_y < TAPS_Y; tap_y++) {
        const i32 y = out_y * p.y.stride - p.y.pad + tap_y * p.y.dilation;
        const IN* row = p.images + ((i64(image) * p.y.extent + y) * p.x.extent + left) * p.pitch + channel;
        float weights[TAPS_X][LANE];
        UNROLL for (int tap = 0; tap < TAPS_X; tap++)
            load(weights[tap], p.weights + (tap_y * TAPS_X + tap) * channels + channel);
        UNROLL for (int x = 0; x <= REACH; x += STEP_X) {
            float values[LANE];
            load(values, row + x * p.pitch, p.y.covers(y) & p.x.covers(left + x));
            UNROLL for (int pixel = 0; pixel < PIXELS; pixel++) {
                const int distance = x - pixel * STRIDE_X, tap = distance / DILATION_X;
                if (distance >= 0 && distance % DILATION_X == 0 && tap < TAPS_X)
                    UNROLL for (int i = 0; i < LANE; i++) sums[pixel][i] = fmaf(values[i], weights[tap][i], sums[pixel][i]);
            }
        }
    }

    UNROLL for (int pixel = 0; pixel < PIXELS; pixel++) {
        const u32 at = line * p.width + out_x + pixel, count = out_x + pixel < p.width ? LANE : 0;
        if (p.epilogue.residual) p.epilogue.add_residual(sums[pixel], at, channel, count);
        p.epilogue.finish(sums[pixel], at, channel, count);
    }
}

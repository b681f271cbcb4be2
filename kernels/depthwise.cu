// Convolution with one filter a channel, on its own. Threads go through the channels first, then the strips of pixels.
#include "depthwise.cuh"
#include "epilogue.cuh"

struct Params {
    Epilogue epilogue;
    const IN* images;
    const float* weights;
    Window y, x;  // x.outputs counts strips
    Divisor lanes;
    u32 width, threads;
};

KERNEL(128) {
    const Turn turn{cue};
    const u32 thread = blockIdx.x * blockDim.x + threadIdx.x;
    u32 number = thread;
    const u32 channel = p.lanes.split(number) * LANE;
    DepthwiseStrip strip(p.weights + channel, p.epilogue.bias + channel, p.lanes.value * LANE);
    turn.begin();
    if (thread >= p.threads) return;
    strip.add(p.images + channel, p.y, p.x, number);
    const u32 left = p.x.outputs.split(number) * PIXELS;
    UNROLL for (int pixel = 0; pixel < PIXELS; pixel++) {
        const u32 at = number * p.width + left + pixel, count = left + pixel < p.width ? LANE : 0;
        if (p.epilogue.residual) p.epilogue.add_residual(strip.sums[pixel], at, channel, count);
        p.epilogue.finish(strip.sums[pixel], at, channel, count);
    }
}

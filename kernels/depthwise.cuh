// The sum of a convolution with one filter a channel. A thread takes LANE channels of a strip of PIXELS neighbouring
// outputs, and reads each input that they share once. Macros: the window's TAPS_Y, TAPS_X, STRIDE_X and DILATION_X.
#pragma once
#include "common.cuh"

struct DepthwiseStrip {
    // A small window's weights are all held in registers, a large one's a row at a time.
    static constexpr int HELD_ROWS = TAPS_Y * TAPS_X <= 12 ? TAPS_Y : 1;
    static constexpr int UNROLLED_ROWS = TAPS_Y * TAPS_X <= 25 ? TAPS_Y : 1;
    const float* filters;
    const u32 channels;
    float weights[HELD_ROWS][TAPS_X][LANE], sums[PIXELS][LANE];

    INLINE void hold(int row) {
        UNROLL for (int tap = 0; tap < TAPS_X; tap++)
            load(weights[row % HELD_ROWS][tap], filters + (row * TAPS_X + tap) * channels);
    }

    // Reads only constants. `filters` are floats, [tap][channel]; both pointers are at the thread's channel.
    INLINE DepthwiseStrip(const float* filters, const float* bias, u32 channels)
        : filters(filters), channels(channels) {
        UNROLL for (int row = 0; row < HELD_ROWS; row++) hold(row);
        load(sums[0], bias);
        UNROLL for (int i = LANE; i < PIXELS * LANE; i++) sums[i / LANE][i % LANE] = sums[0][i % LANE];
    }

    // Adds up strip number `strip` of dense images. `x.outputs` counts strips.
    INLINE void add(const IN* images, const Window& y, const Window& x, i32 strip) {
        constexpr int REACH = (PIXELS - 1) * STRIDE_X + (TAPS_X - 1) * DILATION_X;
        const i32 left = x.outputs.split(strip) * PIXELS * STRIDE_X - x.pad;
        const i32 top = y.outputs.split(strip) * y.stride - y.pad;
#pragma unroll UNROLLED_ROWS
        for (int tap_y = 0; tap_y < TAPS_Y; tap_y++) {
            if (tap_y >= HELD_ROWS) hold(tap_y);
            const i32 line = top + tap_y * y.dilation;
            const IN* row = images + ((i64(strip) * y.extent + line) * x.extent + left) * channels;
            UNROLL for (int at = 0; at <= REACH; at += DILATION_X) {
                float values[LANE];
                load(values, row + at * channels, y.covers(line) & x.covers(left + at));
                UNROLL for (int pixel = 0; pixel < PIXELS; pixel++) {
                    const int distance = at - pixel * STRIDE_X, tap = distance / DILATION_X;
                    if (distance < 0 || distance % DILATION_X || tap >= TAPS_X) continue;
                    UNROLL for (int i = 0; i < LANE; i++)
                        sums[pixel][i] = fmaf(values[i], weights[tap_y % HELD_ROWS][tap][i], sums[pixel][i]);
                }
            }
        }
    }
};

// Pooling over a grid of points in a channels-last image, as picked by BILINEAR and MAXIMUM. A thread takes one
// channel of one region.
#include "common.cuh"

struct Params {
    float* out;
    const float *images, *regions;
    i64 results, channels;
    i32 image_count, height, width, most_samples;
};

// The two pixels around a coordinate, and the second one's weight.
struct Between {
    i32 low, high;
    float share;

    INLINE Between(float coordinate, i32 extent) {
        const float clamped = fminf(fmaxf(coordinate, 0), extent - 1);
        low = min(i32(clamped), extent - 1), high = min(low + 1, extent - 1), share = clamped - low;
    }
};

KERNEL(256) {
    const Turn turn{cue};
    const i64 result = i64(blockIdx.x) * blockDim.x + threadIdx.x;
    turn.begin();
    if (result >= p.results) return;
    const float* region = p.regions + result / p.channels * 9;
    const i32 image = region[0];
    const i32 rows = min(i32(region[7]), p.most_samples), columns = min(i32(region[8]), p.most_samples);
    if (!(region[0] >= 0) || image >= p.image_count || rows <= 0 || columns <= 0) {
        p.out[result] = 0;
        return;
    }
    const float* pixels = p.images + i64(image) * p.height * p.width * p.channels + result % p.channels;
    float total = MAXIMUM ? -INFINITE : 0;
    const auto take = [&](i32 y, i32 x, float weight) {
        const float value = weight * pixels[(i64(y) * p.width + x) * p.channels];
        total = MAXIMUM ? fmaxf(total, value) : total + value;
    };
    for (i32 i = 0; i < rows; i++)
        for (i32 j = 0; j < columns; j++) {
            const float y = region[1] + i * region[3] + j * region[5], x = region[2] + i * region[4] + j * region[6];
            const Between row(y, p.height), column(x, p.width);
            if (!BILINEAR) take(row.low, column.low, 1);
            else if (y >= -1 && y <= p.height && x >= -1 && x <= p.width) {
                take(row.low, column.low, (1 - row.share) * (1 - column.share));
                take(row.low, column.high, (1 - row.share) * column.share);
                take(row.high, column.low, row.share * (1 - column.share));
                take(row.high, column.high, row.share * column.share);
            } else take(0, 0, 0);
        }
    p.out[result] = MAXIMUM ? total : total / (float(rows) * columns);
}

// Layer normalisation of rows whose LENGTH is that of constant scales and biases, and so does not change with a
// request. LANES threads of a warp share a row and keep it in registers, four elements at a time.
#include "row_order.cuh"

constexpr int THREADS = 128, VECTOR = 4, KEPT = (LENGTH / VECTOR + LANES - 1) / LANES;

struct Params {
    OUT* out;
    const IN* in;
    const float *scale, *bias;
    u32 rows;
    float epsilon;
    u32 center;
    RowOrder order;
};

INLINE float row_mean(float sum) {
    UNROLL for (int distance = LANES / 2; distance; distance /= 2) sum += __shfl_xor_sync(~0u, sum, distance);
    return sum / LENGTH;
}

KERNEL(THREADS) {
    const Turn turn{cue};
    const u32 row = blockIdx.x * (THREADS / LANES) + threadIdx.x / LANES;
    const auto column = [](int i) { return (i * LANES + threadIdx.x % LANES) * VECTOR; };
    const auto exists = [&](int i) { return i < LENGTH / VECTOR / LANES || column(i) < LENGTH; };
    float values[KEPT][VECTOR], scale[KEPT][VECTOR], bias[KEPT][VECTOR];
    UNROLL for (int i = 0; i < KEPT; i++) {
        load(scale[i], p.scale + column(i), exists(i));
        if (BIAS_STRIDE) load(bias[i], p.bias + column(i), exists(i));
        else UNROLL for (float& x : bias[i]) x = *p.bias;
    }
    OUT* out = p.out + u64(p.order.place(row)) * LENGTH;
    turn.begin();
    const IN* in = p.in + u64(min(row, p.rows - 1)) * LENGTH;
    UNROLL for (int i = 0; i < KEPT; i++) load(values[i], in + column(i), exists(i));

    float sum = 0, squares = 0;
    UNROLL for (int i = 0; i < KEPT; i++) sum += (values[i][0] + values[i][1]) + (values[i][2] + values[i][3]);
    const float mean = p.center ? row_mean(sum) : 0;
    UNROLL for (int i = 0; i < KEPT; i++)
        UNROLL for (float& x : values[i]) {
            x = exists(i) ? x - mean : 0;
            squares = fmaf(x, x, squares);
        }
    const float factor = rsqrtf(row_mean(squares) + p.epsilon);
    if (row >= p.rows) return;
    UNROLL for (int i = 0; i < KEPT; i++) {
        UNROLL for (int j = 0; j < VECTOR; j++) values[i][j] = fmaf(values[i][j] * factor, scale[i][j], bias[i][j]);
        if (exists(i)) store(out + column(i), values[i]);
    }
}

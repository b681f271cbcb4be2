// The product of up to ROWS rows of DEPTH terms with WEIGHTS, whose traffic is all that it costs. A thread asks for its
// weights before it waits for earlier kernels. Each block then computes the rows itself, from the generated expression
// and, if NORMALIZES, a normalisation, and multiplies in float32. WHOLE: the expression's inputs are aligned vectors.
//
// Eight lanes share a column, and a warp takes four. The warps of a block divide its columns, and then the sum.
#include "weights.cuh"

typedef WEIGHTS Weights;
constexpr int THREADS = 256, WARPS = THREADS / 32, TERMS = Weights::TERMS;
constexpr int UNITS = (DEPTH + TERMS - 1) / TERMS, QUADS = UNITS * TERMS / 4;
constexpr int HELD = (UNITS + 7) / 8 < Weights::MOST_HELD ? (UNITS + 7) / 8 : Weights::MOST_HELD;
constexpr int KEPT = (QUADS + THREADS - 1) / THREADS;

struct Params {
    Operands source;
    Weights weights;
    OUT* out;
    const RESIDUAL* residual;  // or null
    const float *bias, *slopes;
    const float *gains, *shifts;  // of the normalisation
    Index row_strides[INPUTS], steps[INPUTS];
    i32 gain_stride;
    u32 rows, filters, out_pitch;
    u32 column_bits;  // of a warp's number
    float epsilon, first, second;

    INLINE float activate(float x, float slope) const { return ACTIVATE; }
};

// Where four terms of a row lie in shared memory, so that the lanes of a column meet different banks.
INLINE u32 quad_at(u32 row, u32 quad) { return row * QUADS + quad % (TERMS / 4) * UNITS + quad / (TERMS / 4); }

// Zeros past the end of the row.
INLINE void compute_quad(const Params& p, float (&values)[4], u32 row, u32 quad) {
    const int count = DEPTH - i32(4 * quad), first = count > 0 ? 4 * quad : 0;
    Index at[INPUTS];
    UNROLL for (int i = 0; i < INPUTS; i++) at[i] = min(row, p.rows - 1) * p.row_strides[i] + first * p.steps[i];
    p.source.evaluate<WHOLE>(values, at, p.steps, min(DEPTH - first, 4));
    UNROLL for (int i = 0; i < 4; i++) values[i] = i < count ? values[i] : 0;
}

// Makes each thread's numbers the means over a row.
INLINE void average(float (&sums)[ROWS], float (&shares)[ROWS][WARPS]) {
    UNROLL for (int row = 0; row < ROWS; row++) {
        UNROLL for (int apart = 16; apart; apart /= 2) sums[row] += __shfl_xor_sync(~0u, sums[row], apart);
        if (threadIdx.x % 32 == 0) shares[row][threadIdx.x / 32] = sums[row];
    }
    __syncthreads();
    UNROLL for (int row = 0; row < ROWS; row++) {
        sums[row] = 0;
        UNROLL for (float share : shares[row]) sums[row] += share;
        sums[row] *= 1.0f / DEPTH;
    }
}

INLINE void put_rows(const Params& p, float4* rows, const Turn& turn) {
    turn.begin();
    _Pragma("unroll 6") for (int i = 0; i < ROWS * KEPT; i++) {
        const u32 quad = i % KEPT * THREADS + threadIdx.x;
        float values[4];
        compute_quad(p, values, i / KEPT, quad);
        if (quad < QUADS) store((float*)(rows + quad_at(i / KEPT, quad)), values);
    }
}

INLINE void put_normalized_rows(const Params& p, float4* rows, const Turn& turn) {
    __shared__ float shares[2][ROWS][WARPS];
    const auto quad = [](int i) { return i * THREADS + threadIdx.x; };
    const auto count = [&](int i) { return DEPTH - i32(4 * quad(i)); };
    float gains[KEPT][4], shifts[KEPT][4], values[ROWS][KEPT][4], means[ROWS] = {}, squares[ROWS] = {};
    UNROLL for (int i = 0; i < KEPT; i++) {
        load_partial(gains[i], p.gains + i32(4 * quad(i)) * p.gain_stride, p.gain_stride, count(i));
        if (SHIFT_STRIDE) load_partial(shifts[i], p.shifts + 4 * quad(i), 1, count(i));
        else UNROLL for (float& shift : shifts[i]) shift = *p.shifts;
    }
    turn.begin();
    const auto each_term = [&](auto visit) {
        UNROLL for (int i = 0; i < ROWS * KEPT * 4; i++) {
            const int row = i / 4 / KEPT, kept = i / 4 % KEPT;
            if (i % 4 < count(kept)) visit(values[row][kept][i % 4], row, gains[kept][i % 4], shifts[kept][i % 4]);
        }
    };
    UNROLL for (int i = 0; i < ROWS * KEPT; i++) compute_quad(p, values[i / KEPT][i % KEPT], i / KEPT, quad(i % KEPT));
    if (CENTERS) {
        each_term([&](float& x, int row, float, float) { means[row] += x; });
        average(means, shares[0]);
        each_term([&](float& x, int row, float, float) { x -= means[row]; });
    }
    each_term([&](float& x, int row, float, float) { squares[row] = fmaf(x, x, squares[row]); });
    average(squares, shares[1]);
    UNROLL for (float& square : squares) square = rsqrtf(square + p.epsilon);
    each_term([&](float& x, int row, float gain, float shift) { x = fmaf(x * squares[row], gain, shift); });
    UNROLL for (int i = 0; i < ROWS * KEPT; i++)
        if (quad(i % KEPT) < QUADS) store((float*)(rows + quad_at(i / KEPT, quad(i % KEPT))), values[i / KEPT][i % KEPT]);
}

INLINE void add_products(float (&sums)[ROWS], const float4* rows, const Weights::Unit& weights, u32 unit) {
    float values[TERMS];
    const float scale = Weights::decode(values, weights);
    UNROLL for (int row = 0; row < ROWS; row++) {
        float sum = 0;
        UNROLL for (int i = 0; i < TERMS; i += 4) {
            const float4 x = rows[row * QUADS + i / 4 * UNITS + unit];
            sum = fmaf(x.w, values[i + 3], fmaf(x.z, values[i + 2], fmaf(x.y, values[i + 1], fmaf(x.x, values[i], sum))));
        }
        sums[row] = fmaf(sum, scale, sums[row]);
    }
}

JOINABLE_KERNEL {
    extern __shared__ float4 rows[];
    __shared__ float shares[ROWS][4 * WARPS];
    const Turn turn{cue};
    const u32 columns = 4 << p.column_bits, first_column = blockIdx.x * columns;
    if (first_column >= p.weights.columns) return;
    const u32 team = threadIdx.x / 8, column = first_column + (team & (columns - 1));
    const u32 unit_step = 8 * WARPS >> p.column_bits;
    u32 first_unit = (team >> (2 + p.column_bits)) * 8 + threadIdx.x % 8;
    Weights::Unit held[HELD];
    const auto fetch = [&](int place, u32 unit) {
        if (unit < UNITS) held[place] = p.weights.fetch(column, unit);
    };
    UNROLL for (int i = 0; i < HELD; i++) fetch(i, first_unit + i * unit_step);

    // The first threads each finish one result.
    const u32 place = threadIdx.x & (columns - 1), row = threadIdx.x >> (2 + p.column_bits);
    const u32 filter = Weights::filter_of(first_column + place);
    const bool finishes = row < p.rows && filter < p.filters;
    const float bias = finishes ? p.bias[filter] : 0, slope = SLOPES && finishes ? p.slopes[filter] : 0;
    if constexpr (NORMALIZES) put_normalized_rows(p, rows, turn);
    else put_rows(p, rows, turn);
    RESIDUAL residual = {};
    if (finishes && p.residual) residual = p.residual[row * p.filters + filter];
    __syncthreads();

    float sums[ROWS] = {};
    constexpr bool HOLDS_ALL = UNITS <= 8 * HELD;
    do {
        UNROLL for (int i = 0; i < HELD; i++) {
            const u32 unit = first_unit + i * unit_step;
            if (unit < UNITS) add_products(sums, rows, held[i], unit);
            if (!HOLDS_ALL) fetch(i, unit + HELD * unit_step);
        }
        first_unit += HELD * unit_step;
    } while (!HOLDS_ALL && first_unit < UNITS);
    UNROLL for (int i = 0; i < ROWS; i++) {
        UNROLL for (int apart = 4; apart; apart /= 2) sums[i] += __shfl_xor_sync(~0u, sums[i], apart);
        if (threadIdx.x % 8 == 0) shares[i][team] = sums[i];
    }
    __syncthreads();
    if (!finishes) return;
    float sum = bias;
    UNROLL for (int i = 0; i < WARPS; i++)
        if (place + i * columns < 4 * WARPS) sum += shares[row][place + i * columns];
    narrow(p.out[row * p.out_pitch + filter], p.activate(sum * (1.0f / GAIN) + widen(residual), slope));
}

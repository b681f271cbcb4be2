// What surrounds a convolution's sum: it starts from the bias and the residual, and ends activated and stored.
// Macros: OUT and RESIDUAL, the element types; ACTIVATE, an expression of x, first, second and slope; SLOPES;
// ALIGNED, if filters and addresses are whole vectors; GAIN, a power of two by which the weights and bias were raised;
// GATED, if the result is one activated sum times another.
#pragma once
#include "activations.cuh"
#include "row_order.cuh"

// The neighbouring filters that a thread of a matrix kernel holds. The packed weights are ordered to make it so.
constexpr int VECTOR = 16 / sizeof(OUT);
typedef float Sum;
#include "fragment.cuh"

struct Epilogue {
    OUT* out;
    const RESIDUAL* residual;  // or null
    const float* bias;         // padded, as are the slopes
#if GATED
    const float* linear_bias;
#endif
    const float* slopes;
    u32 out_pitch, residual_pitch;
    float first, second;  // the activation's arguments
    RowOrder order;       // of the pixels of `out` and `residual`; the matrix kernels apply it

    INLINE u32 place(u32 pixel) const { return order.place(pixel); }

    // `count` filters exist from `filter` on: none, if the pixel does not.
    template <int N> INLINE void read_residual(float (&values)[N], u32 pixel, u32 filter, int count) const {
        const RESIDUAL* from = residual + u64(pixel) * residual_pitch + filter;
        if (ALIGNED) load(values, from, count > 0);
        else load_partial(values, from, 1, count);
        if (GAIN != 1) UNROLL for (float& value : values) value *= GAIN;
    }

    template <int N> INLINE void add_residual(float (&sums)[N], u32 pixel, u32 filter, int count) const {
        float values[N];
        read_residual(values, pixel, filter, count);
        UNROLL for (int i = 0; i < N; i++) sums[i] += values[i];
    }

    template <int N> INLINE void load_filters(float (&values)[N], const float* all, u32 filter) const {
        if (ALIGNED) load(values, all + filter);
        else UNROLL for (int i = 0; i < N; i++) values[i] = all[filter + i];
    }

    template <int N> INLINE void activate(float (&sums)[N], u32 filter) const {
        float factors[N] = {};
        if (SLOPES) load_filters(factors, slopes, filter);
        UNROLL for (int i = 0; i < N; i++) {
            const float x = GAIN == 1 ? sums[i] : sums[i] * (1.0f / GAIN), slope = factors[i];
            sums[i] = ACTIVATE;
        }
    }

    template <int N> INLINE void write(const float (&sums)[N], u32 pixel, u32 filter, int count) const {
        OUT* to = out + u64(pixel) * out_pitch + filter;
        if (!ALIGNED) store_partial(to, sums, 1, count);
        else if (count > 0) store(to, sums);
    }

    template <int N> INLINE void finish(float (&sums)[N], u32 pixel, u32 filter, int count) const {
        activate(sums, filter);
        write(sums, pixel, filter, count);
    }
};

template <int WIDTH> struct Fragment : Sums<WIDTH> {
    using Base = Sums<WIDTH>;
    using Base::PIECES, Base::at, Base::clear, Base::column, Base::read;

    INLINE void start(const Epilogue& epilogue, u32 filter, bool biased) {
        if (!biased) return clear();
        UNROLL for (int piece = 0; piece < PIECES; piece++) {
            float bias[VECTOR];
            epilogue.load_filters(bias, epilogue.bias, filter + column(piece));
            UNROLL for (int i = 0; i < VECTOR; i++) at(0, piece, i) = at(1, piece, i) = bias[i];
        }
    }

    // Visits each piece with its pixel, its first filter, and how many of its filters exist. A pixel that does not
    // exist is negative. `count` filters exist from `filter` on.
    template <class Visit> INLINE void each_piece(const i32 (&pixels)[2], u32 filter, int count, Visit visit) {
        UNROLL for (int row = 0; row < 2; row++)
            UNROLL for (int piece = 0; piece < PIECES; piece++) {
                float vector[VECTOR];
                read(vector, row, piece);
                visit(vector, pixels[row], filter + column(piece), pixels[row] < 0 ? 0 : count - column(piece));
                UNROLL for (int i = 0; i < VECTOR; i++) at(row, piece, i) = vector[i];
            }
    }

    INLINE void add_residual(const Epilogue& epilogue, const i32 (&pixels)[2], u32 filter, int count) {
        each_piece(pixels, filter, count, [&](auto& sums, auto... place) { epilogue.add_residual(sums, place...); });
    }

    // Followed by `add_bias`, this needs no registers for the residual on its way.
    INLINE void start_from_residual(const Epilogue& epilogue, const i32 (&pixels)[2], u32 filter, int count) {
        each_piece(pixels, filter, count, [&](auto& sums, auto... place) { epilogue.read_residual(sums, place...); });
    }

    INLINE void add_bias(const Epilogue& epilogue, u32 filter) {
        UNROLL for (int piece = 0; piece < PIECES; piece++) {
            float bias[VECTOR];
            epilogue.load_filters(bias, epilogue.bias, filter + column(piece));
            UNROLL for (int i = 0; i < VECTOR; i++) at(0, piece, i) += bias[i], at(1, piece, i) += bias[i];
        }
    }

    INLINE void finish(const Epilogue& epilogue, const i32 (&pixels)[2], u32 filter, int count) {
        each_piece(pixels, filter, count, [&](auto& vector, auto... place) { epilogue.finish(vector, place...); });
    }
};

#if GATED
// A gated product has no residual and no gain.
template <int WIDTH, int COUNT, class Wait>
INLINE void start_sums(const Epilogue& epilogue, Fragment<WIDTH> (&slabs)[COUNT], const i32 (&)[COUNT][2], u32 filter,
                       int, bool leads, Wait wait) {
    constexpr int GATES = Fragment<WIDTH>::PIECES / 2;
    UNROLL for (int piece = 0; piece < 2 * GATES; piece++) {
        float bias[VECTOR] = {};
        const float* all = piece < GATES ? epilogue.bias : epilogue.linear_bias;
        if (leads) epilogue.load_filters(bias, all, filter + Fragment<WIDTH>::column(piece % GATES));
        UNROLL for (Fragment<WIDTH>& slab : slabs)
            UNROLL for (int i = 0; i < VECTOR; i++) slab.at(0, piece, i) = slab.at(1, piece, i) = bias[i];
    }
    wait();
}

template <int WIDTH, int COUNT>
INLINE void finish_sums(const Epilogue& epilogue, Fragment<WIDTH> (&slabs)[COUNT], const i32 (&pixels)[COUNT][2],
                        u32 filter, int count) {
    constexpr int GATES = Fragment<WIDTH>::PIECES / 2;
    UNROLL for (int i = 0; i < 2 * COUNT * GATES; i++) {
        const int slab = i / GATES / 2, row = i / GATES % 2, piece = i % GATES;
        const i32 pixel = pixels[slab][row], column = Fragment<WIDTH>::column(piece);
        float gates[VECTOR];
        slabs[slab].read(gates, row, piece);
        epilogue.activate(gates, filter + column);
        UNROLL for (int j = 0; j < VECTOR; j++) gates[j] *= slabs[slab].at(row, GATES + piece, j);
        epilogue.write(gates, pixel, filter + column, pixel < 0 ? 0 : count - column);
    }
}
#else
// Under split-K only one block `leads`. Calls `wait` before it reads what earlier kernels wrote.
template <int WIDTH, int COUNT, class Wait>
INLINE void start_sums(const Epilogue& epilogue, Fragment<WIDTH> (&slabs)[COUNT], const i32 (&pixels)[COUNT][2],
                       u32 filter, int count, bool leads, Wait wait) {
    const bool has_residual = epilogue.residual && leads;
    // A small tile reads its bias before it waits. A large one has no registers to spare.
    if (COUNT * WIDTH >= 128 && has_residual) {
        wait();
        UNROLL for (int slab = 0; slab < COUNT; slab++) slabs[slab].start_from_residual(epilogue, pixels[slab], filter, count);
        UNROLL for (int slab = 0; slab < COUNT; slab++) slabs[slab].add_bias(epilogue, filter);
        return;
    }
    UNROLL for (int slab = 0; slab < COUNT; slab++) slabs[slab].start(epilogue, filter, leads);
    wait();
    if (has_residual)
        UNROLL for (int slab = 0; slab < COUNT; slab++) slabs[slab].add_residual(epilogue, pixels[slab], filter, count);
}

template <int WIDTH, int COUNT>
INLINE void finish_sums(const Epilogue& epilogue, Fragment<WIDTH> (&slabs)[COUNT], const i32 (&pixels)[COUNT][2],
                        u32 filter, int count) {
    UNROLL for (int slab = 0; slab < COUNT; slab++) slabs[slab].finish(epilogue, pixels[slab], filter, count);
}
#endif

// A thread's share of 16 pixels by WIDTH filters, as mma and wgmma hold it: of each 8 columns, two in row lane / 4
// and the same two 8 rows below. A piece is the VECTOR sums of one row that are stored together.
// The epilogue that includes this defines `Sum` and `VECTOR`.
#pragma once
#include "common.cuh"

// In a GATED product, the first half of the columns are gates, and the second half what those multiply.
#if GATED
constexpr int FACTORS = 2;
#else
constexpr int FACTORS = 1;
#endif

template <int WIDTH> struct Sums {
    static constexpr int PIECES = WIDTH / (4 * VECTOR);  // in a row
    Sum sums[WIDTH / 2];

    static INLINE int column(int piece) { return (piece * 4 + threadIdx.x % 4) * VECTOR; }
    INLINE Sum& at(int row, int piece, int i) { return sums[(piece * VECTOR / 2 + i / 2) * 4 + row * 2 + i % 2]; }

    INLINE void read(Sum (&vector)[VECTOR], int row, int piece) {
        UNROLL for (int i = 0; i < VECTOR; i++) vector[i] = at(row, piece, i);
    }

    INLINE void clear() {
        UNROLL for (int i = 0; i < WIDTH / 2; i++) sums[i] = 0;
    }
};

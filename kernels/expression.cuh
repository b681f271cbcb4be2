// What the two kernels of a Map share. Before them comes the generated part, which defines `Value` and `Operands`:
// the inputs, the constants, and `evaluate`, which computes up to RUN values that lie `steps` apart.
#pragma once
#include "scalar.cuh"

constexpr int RUN = 4;

// An input that is read at computed positions, which are clamped to its buffer.
template <class T> struct Table {
    const T* start;
    i64 first, last;  // the position of the nest's origin, and that of the buffer's last element

    INLINE auto at(i64 position, i64 offset) const {
        constexpr i64 FAR = 1ll << 60;
        return widen(start[clamp(first + position + clamp(offset, -FAR, FAR), 0ll, last)]);
    }
};

// One axis of a nest is cut into runs, and a thread takes a run. In the nest that axis counts runs.
template <int OPERANDS> struct Runs {
    Index length;
    Index steps[OPERANDS];
    INLINE int count(Index run) const { return min(length - run * RUN, Index(RUN)); }
};

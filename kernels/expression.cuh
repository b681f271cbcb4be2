// What the kernels that compute a Map share. Before them comes the generated part, which defines `Value` and `Operands`:
// the inputs, the constants, and `evaluate`, which computes a vector of values that lie `steps` apart.
#pragma once
#include "scalar.cuh"

constexpr int VECTOR = 4, LONG_VECTOR = 8;

// An input that is read at computed positions, which are clamped to its buffer.
template <class T> struct Table {
    const T* start;
    i64 first, last;  // the position of the nest's origin, and that of the buffer's last element

    INLINE auto at(i64 position, i64 offset) const {
        constexpr i64 FAR = 1ll << 60;
        return widen(start[clamp(first + position + clamp(offset, -FAR, FAR), 0ll, last)]);
    }
};

// Where a vector is sure to be aligned there is no branch, so the loads of several calls are in flight together.
// A long vector is aligned, or else one repeated element.
template <bool IS_ALIGNED, class T, class Wide, int N>
INLINE void load_input(Wide (&values)[N], const T* from, Index step, int count) {
    if constexpr (N == LONG_VECTOR) {
        const T repeated = step ? T{} : *from;
        load(values, from, step != 0);
        UNROLL for (Wide& value : values) value = step ? value : Wide(widen(repeated));
    } else if constexpr (IS_ALIGNED) {
        load(values, from);
    } else {
        load_partial(values, from, step, count);
    }
}

// One axis of a nest is cut into vectors, and a thread takes a vector. In the nest that axis counts vectors.
template <int OPERANDS> struct VectorAxis {
    Index length;
    Index steps[OPERANDS];
    INLINE int count(Index vector) const { return min(length - vector * VECTOR, Index(VECTOR)); }
};

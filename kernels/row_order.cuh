// Where a kernel writes each of its rows, if it does the work of the copies that would reorder them. Macro: REORDERED.
#pragma once
#include "common.cuh"

// Each stage splits a row's number into coordinates, from the last axis on, rotates them, and sums them by new strides.
struct RowOrder {
#if REORDERED
    struct {
        Divisor size;
        u32 shift, stride;
    } axes[3][4];  // [stage][axis]
#else
    u32 unused;
#endif

    template <class T> INLINE T place(T row) const {
#if REORDERED
        UNROLL for (const auto& stage : axes) {
            u32 rest = row;
            row = 0;
            UNROLL for (const auto& axis : stage) {
                const u32 shifted = axis.size.split(rest) + axis.shift;
                row += min(shifted, shifted - axis.size.value) * axis.stride;
            }
        }
#endif
        return row;
    }
};

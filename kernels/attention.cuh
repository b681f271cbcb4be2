// The operands of attention on floats. MASKED says whether there is a mask.
#pragma once
#include "mask_summary.cuh"
#include "row_order.cuh"

struct Operand {
    const float* start;
    Index batch_stride, head_stride, row_stride, column_stride;
    INLINE const float* of(Index batch, Index head) const { return start + batch * batch_stride + head * head_stride; }
};

struct Problem {
    OUT* out;
    const i64* slack;  // null, or how many of the last keys are padding
    Operand queries, keys, values, mask;
    MaskSummary summary;
    Index query_count, most_keys, depth, columns;
    Index group;  // the heads of queries that one head of keys serves
    float scale;
    u32 zeroes_empty_rows;
    RowOrder order;

    // Rows count heads, then queries, then the batch.
    INLINE OUT* out_row(Index row) const { return out + order.place(row) * columns; }
    INLINE bool gives_zeros(float total) const { return zeroes_empty_rows && !(total > 0); }

    // Before the turn has begun it may be that of the run before.
    INLINE Index key_count() const {
        return most_keys - Index(slack ? min(max(*(const volatile i64*)slack, 0ll), i64(most_keys) - 1) : 0);
    }
};

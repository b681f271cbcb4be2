// Two ways in which a product's weights lie in memory, for kernels that take them a unit at a time: TERMS neighbouring
// terms of one column's sum. Eight lanes that take the next units, and four groups of them that take the next columns,
// read one stretch of memory. Weights are read once, so they pass through the caches as a stream.
#pragma once
#include "common.cuh"

// As the matrix kernels read them: [step][column][ROW_BYTES], swizzled, with LANE neighbouring filters for each thread.
template <class T, int ROW_BYTES, int LANE> struct PackedWeights {
    static constexpr int TERMS = 16 / sizeof(T), UNITS_A_ROW = ROW_BYTES / 16, MOST_HELD = 12;
    typedef Vector<T, TERMS> Unit;

    T* start;
    u32 columns;

    static INLINE u32 filter_of(u32 column) {
        const u32 within = column % (4 * LANE);
        return column - within + within % 8 / 2 * LANE + within / 8 * 2 + within % 2;
    }

    INLINE T* address(u32 column, u32 unit) const {
        const u32 swizzle = column * ROW_BYTES / 128 % UNITS_A_ROW;
        const u64 row = u64(unit / UNITS_A_ROW) * columns + column;
        return start + (row * UNITS_A_ROW + (unit % UNITS_A_ROW ^ swizzle)) * TERMS;
    }

    INLINE Unit fetch(u32 column, u32 unit) const { return {{__ldcs((const uint4*)address(column, unit))}}; }

    // Gives what the values are still to be multiplied by.
    static INLINE float decode(float (&values)[TERMS], const Unit& unit) {
        UNROLL for (int i = 0; i < TERMS; i++) values[i] = widen(unit.elements[i]);
        return 1;
    }
};

// Unsigned codes of 4 or 8 BITS as [step][filter][8 units], with scales and zero points as [filter][block].
template <int BITS> struct CodedWeights {
    static constexpr int TERMS = 16, CODES_A_WORD = 32 / BITS, MOST_HELD = BITS == 4 ? 10 : 6;
    typedef Vector<u32, TERMS / CODES_A_WORD> Codes;
    struct Unit {
        Codes codes;
        float scale;
        u32 zero_point;
    };

    const typename Codes::Unit* codes;
    const float* scales;
    const u8* zero_points;  // null if all are `zero_point`
    u32 columns, blocks, zero_point;
    Divisor units_a_block;

    static INLINE u32 filter_of(u32 column) { return column; }

    INLINE Unit fetch(u32 column, u32 unit) const {
        const u64 block = u64(column) * blocks + min(units_a_block.quotient(unit), blocks - 1);
        const Codes own = {{__ldcs(codes + (u64(unit / 8) * columns + column) * 8 + unit % 8)}};
        return {own, __ldg(scales + block), zero_points ? __ldg(zero_points + block) : zero_point};
    }

    // A code stays where it is in its half of a word, and gets the exponent that makes its lowest bit a one.
    static INLINE float decode(float (&values)[TERMS], const Unit& unit) {
        UNROLL for (int i = 0; i < TERMS; i++) {
            const int bit = i % CODES_A_WORD * BITS, place = bit % 16;
            const u32 half = unit.codes.elements[i / CODES_A_WORD] >> (bit - place);
            const u32 exponent = (150 - place) << 23;
            const float raised = __uint_as_float((half & ((1 << BITS) - 1) << place) | exponent);
            values[i] = raised - __uint_as_float(unit.zero_point << place | exponent);
        }
        return unit.scale;
    }
};

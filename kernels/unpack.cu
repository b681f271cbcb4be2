// Decodes weights of CODE_BITS to the PACKED form that a matrix kernel reads next. Floats are cut to tf32 if ROUNDS.
// Grid: a thread for each unit of codes, in their order.
#include "weights.cuh"

typedef CodedWeights<CODE_BITS> Coded;
typedef PACKED Packed;

struct Params {
    Coded from;
    Packed to;
    Divisor columns;
    u32 threads, packed_units;  // of a column
};

KERNEL(256) {
    const Turn turn{cue};
    const u32 thread = blockIdx.x * 256 + threadIdx.x;
    u32 step = min(thread, p.threads - 1) / 8;
    const u32 column = p.columns.split(step), unit = step * 8 + thread % 8;
    float values[Coded::TERMS];
    const float scale = Coded::decode(values, p.from.fetch(Packed::filter_of(column), unit));
    turn.begin();
    constexpr int PIECES = Coded::TERMS / Packed::TERMS;
    UNROLL for (int piece = 0; piece < PIECES; piece++) {
        float weights[Packed::TERMS];
        UNROLL for (int i = 0; i < Packed::TERMS; i++) {
            weights[i] = values[piece * Packed::TERMS + i] * scale;
            if (ROUNDS) weights[i] = __uint_as_float((__float_as_uint(weights[i]) + 0x1000) & ~0x1fff);
        }
        const u32 packed_unit = unit * PIECES + piece;
        if (thread < p.threads && packed_unit < p.packed_units) store(p.to.address(column, packed_unit), weights);
    }
}

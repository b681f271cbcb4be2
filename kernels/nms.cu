// Non-maximum suppression of boxes that are in order already. A block takes one list.
#include "nms.cuh"

struct Params {
    i64* kept;
    const float *boxes, *classes;
    i64 count, wanted;
    Rule rule;
};

KERNEL(THREADS) {
    const Turn turn{cue};
    i64* kept = p.kept + blockIdx.x * p.wanted;
    const auto box_at = [&](i64 at) {
        const float* corners = p.boxes + (blockIdx.x * p.count + at) * 4;
        return Box{corners[0], corners[1], corners[2], corners[3], p.classes[blockIdx.x * p.count + at]};
    };
    turn.begin();
    const i64 total = suppress(p.rule, box_at, p.count, kept, p.wanted);
    for (i64 place = total + threadIdx.x; place < p.wanted; place += THREADS) kept[place] = -1;
}

// Applies updates to a result that already holds its initial values. `order` sorts the updates by position, stably,
// and the thread at the start of each group of equal positions applies them all in turn, by COMBINE of a and b.
#include "scalar.cuh"

struct Params {
    OUT* out;
    const i64 *positions, *order;
    const OUT* updates;
    i64 count, length;
};

KERNEL(256) {
    const Turn turn{cue};
    i64 at = i64(blockIdx.x) * blockDim.x + threadIdx.x;
    turn.begin();
    if (at >= p.count) return;
    const i64 position = p.positions[p.order[at]];
    if (u64(position) >= u64(p.length) || (at && p.positions[p.order[at - 1]] == position)) return;
    OUT a = p.out[position];
    for (; at < p.count && p.positions[p.order[at]] == position; at++) {
        const OUT b = p.updates[p.order[at]];
        a = COMBINE;
    }
    p.out[position] = a;
}

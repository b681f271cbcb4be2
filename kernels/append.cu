// Writes new elements into each row of a cache, after those that the run's slack leaves. Elements have ELEMENT_BYTES each.
// Grid: a thread for each new element.
#include "common.cuh"

typedef Word<ELEMENT_BYTES>::Type Element;

struct Params {
    Element* out;
    const Element *cache, *added;
    const i64* slack;
    i64 rows, pitch, added_length;
    i64 place;       // the elements for one position along the axis
    i64 last_start;  // the first new position when there is no slack
};

KERNEL(256) {
    const Turn turn{cue};
    const i64 thread = i64(blockIdx.x) * blockDim.x + threadIdx.x;
    const i64 row = thread / p.added_length, column = thread - row * p.added_length;
    turn.begin();
    const i64 start = (p.last_start - min(max(*p.slack, 0ll), p.last_start)) * p.place;
    if (row < p.rows) p.out[row * p.pitch + start + column] = p.added[thread];
    // The result nearly always has the cache's own memory.
    if (p.out == p.cache) return;
    for (i64 at = thread; at < p.rows * p.pitch; at += i64(gridDim.x) * blockDim.x)
        if (u64(at % p.pitch - start) >= u64(p.added_length)) p.out[at] = p.cache[at];
}

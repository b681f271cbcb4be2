// An expression over a loop nest of RANK axes, for a strided result. The result is the operand after the INPUTS.
// Threads follow the result's memory; vectors follow the axis along which the largest input is contiguous.
//
// If it MAY_BE_LONG, a request whose operands all allow it gets vectors twice as long, and loads without branches.
// If it APPENDS, the result is the new places of a cache, which lie earlier by the run's slack.

struct Params {
    Operands operands;
    OUT* out;
    Nest<RANK, INPUTS + 1> nest;
    VectorAxis<INPUTS + 1> vectors;
    // Gives the coordinate along the vectors' axis, which need not be last here.
    Extent inner, vector_count;
    Index threads;
    Index has_long_vectors;
#if APPENDS
    const OUT* cache;
    const i64* slack;
    i64 length, pitch, added_length;  // elements of the cache, of a row, and of the row's new places
    i64 place;                        // the elements for one position along the axis
    i64 last_start;                   // the first new position when there is no slack
#endif
};

JOINABLE_KERNEL {
    const Turn turn{cue};
    const Index thread = Index(blockIdx.x) * 256 + threadIdx.x;
    Index at[INPUTS + 1] = {}, outer = thread;
    p.nest.locate(thread, at);
    p.inner.split(outer);
    const int count = p.vectors.count(p.vector_count.split(outer));
    turn.begin();
    if constexpr (MAY_BE_LONG) {
        if (p.has_long_vectors) {
            if (thread >= p.threads) return;
            Value values[LONG_VECTOR];
            p.operands.evaluate(values, at, p.vectors.steps, LONG_VECTOR);
            return store(p.out + at[INPUTS], values);
        }
    }
    Value values[VECTOR];
#if APPENDS
    const i64 start = (p.last_start - min(max(*p.slack, 0ll), p.last_start)) * p.place;
#else
    const i64 start = 0;
#endif
    if (thread < p.threads) {
        p.operands.evaluate(values, at, p.vectors.steps, count);
        store_partial(p.out + start + at[INPUTS], values, p.vectors.steps[INPUTS], count);
    }
#if APPENDS
    // The result nearly always has the cache's own memory.
    if (p.out == p.cache) return;
    for (i64 old = thread; old < p.length; old += i64(gridDim.x) * 256)
        if (u64(old % p.pitch - start) >= u64(p.added_length)) p.out[old] = p.cache[old];
#endif
}

// An expression reduced over the inner axes of its nest. `lanes` threads share each result, and so do the blocks along
// y, the last of which adds up the others' shares. If `across`, vectors and neighbouring threads go along the results;
// otherwise along the reduced axes. Macros: COMBINE, of a and b; IDENTITY; MEAN; POSITION, for argmax and argmin, when
// COMBINE says whether a beats b.

constexpr int THREADS = 256;

struct Params {
    Operands operands;
    OUT* out;
    void* shares;
    u32* counters;
    Nest<RANK, INPUTS + 1> kept;
    Nest<REDUCED_RANK, INPUTS + 1> reduced;  // its last operand is the position among the reduced elements
    VectorAxis<INPUTS + 1> vectors;
    Index results, terms;  // in vectors, on the side that has them
    Index elements;        // that each result reduces
    u32 lanes, across;
};

struct Total {
    Value value;
#if POSITION
    Index position;

    static INLINE Total of(Value value, Index position) { return {value != value ? Value(IDENTITY) : value, position}; }
    static INLINE Total none() { return {Value(IDENTITY), 0}; }
    static INLINE bool beats(Value a, Value b) { return COMBINE; }
    INLINE void take(Total other) {
        if (beats(other.value, value) || (other.value == value && other.position < position)) *this = other;
    }
    INLINE i64 result(Index) const { return position; }
#else
    static INLINE Total of(Value value, Index) { return {value}; }
    static INLINE Total none() { return {Value(IDENTITY)}; }
    INLINE void take(Total other) {
        const Value a = value, b = other.value;
        value = COMBINE;
    }
    INLINE Value result(Index elements) const { return MEAN ? value / Value(elements) : value; }
#endif
};

KERNEL(THREADS) {
    __shared__ Total board[VECTOR][THREADS];
    const Turn turn{cue};
    const u32 width = THREADS / p.lanes, distance = p.across ? width : 1, used = p.across ? VECTOR : 1;
    const u32 lane = threadIdx.x / distance % p.lanes, slot = p.across ? threadIdx.x % width : threadIdx.x / p.lanes;
    const Index result = Index(blockIdx.x) * width + slot;
    Index origin[INPUTS + 1] = {};
    const Index vector = p.kept.locate(result, origin), out = origin[INPUTS];
    origin[INPUTS] = 0;
    Total totals[VECTOR];
    UNROLL for (int i = 0; i < VECTOR; i++) totals[i] = Total::none();
    turn.begin();

    const Index terms = result < p.results ? p.terms : 0;
    _Pragma("unroll 2") for (Index term = blockIdx.y * p.lanes + lane; term < terms; term += gridDim.y * p.lanes) {
        Index at[INPUTS + 1];
        UNROLL for (int i = 0; i <= INPUTS; i++) at[i] = origin[i];
        const Index reduced_vector = p.reduced.locate(term, at);
        const int count = p.vectors.count(p.across ? vector : reduced_vector);
        Value values[VECTOR];
        p.operands.evaluate(values, at, p.vectors.steps, count);
        UNROLL for (int i = 0; i < VECTOR; i++)
            if (i < count) totals[i].take(Total::of(values[i], at[INPUTS] + (p.across ? 0 : i)));
    }
    if (!p.across) UNROLL for (int i = 1; i < VECTOR; i++) totals[0].take(totals[i]);

    for (int round = 0;; round++) {
        ROLLED for (u32 half = p.lanes / 2; half; half /= 2) {
            if (lane >= half && lane < 2 * half)
                UNROLL for (int i = 0; i < VECTOR; i++) if (i < used) board[i][threadIdx.x] = totals[i];
            __syncthreads();
            if (lane < half)
                UNROLL for (int i = 0; i < VECTOR; i++)
                    if (i < used) totals[i].take(board[i][threadIdx.x + half * distance]);
        }
        if (gridDim.y == 1 || round == 1) break;
        Total* shares = (Total*)p.shares + u64(result) * gridDim.y * VECTOR;
        if (lane == 0) UNROLL for (int i = 0; i < VECTOR; i++) shares[blockIdx.y * VECTOR + i] = totals[i];
        if (!arrives_last(p.counters + blockIdx.x, gridDim.y)) return;
        UNROLL for (int i = 0; i < VECTOR; i++) totals[i] = Total::none();
        for (u32 split = lane; split < gridDim.y; split += p.lanes)
            UNROLL for (int i = 0; i < VECTOR; i++) totals[i].take(shares[split * VECTOR + i]);
    }

    if (lane || result >= p.results) return;
    decltype(totals[0].result(0)) results[VECTOR];
    UNROLL for (int i = 0; i < VECTOR; i++) results[i] = totals[i].result(p.elements);
    store_partial(p.out + out, results, p.vectors.steps[INPUTS], p.across ? p.vectors.count(vector) : 1);
}

// An expression over a loop nest of RANK axes, for a strided result. The result is the operand after the INPUTS.
// Threads follow the result's memory; vectors follow the axis along which the largest input is contiguous.

struct Params {
    Operands operands;
    OUT* out;
    Nest<RANK, INPUTS + 1> nest;
    VectorAxis<INPUTS + 1> vectors;
    // Gives the coordinate along the vectors' axis, which need not be last here.
    Extent inner, vector_count;
    Index threads;
};

KERNEL(256) {
    const Turn turn{cue};
    const Index thread = Index(blockIdx.x) * 256 + threadIdx.x;
    Index at[INPUTS + 1] = {}, outer = thread;
    p.nest.locate(thread, at);
    p.inner.split(outer);
    const int count = p.vectors.count(p.vector_count.split(outer));
    turn.begin();
    if (thread >= p.threads) return;
    Value values[VECTOR];
    p.operands.evaluate(values, at, p.vectors.steps, count);
    store_partial(p.out + at[INPUTS], values, p.vectors.steps[INPUTS], count);
}

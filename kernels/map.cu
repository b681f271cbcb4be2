// An expression over a loop nest of RANK axes, for a strided result. The result is the operand after the INPUTS.
// Threads follow the result's memory; runs follow the axis along which the largest input is contiguous.

struct Params {
    Operands operands;
    OUT* out;
    Nest<RANK, INPUTS + 1> nest;
    Runs<INPUTS + 1> runs;
    // Gives the coordinate along the runs' axis, which need not be last here.
    Extent inner, run_count;
    Index threads;
};

KERNEL(256) {
    const Turn turn{cue};
    const Index thread = Index(blockIdx.x) * 256 + threadIdx.x;
    Index at[INPUTS + 1] = {}, outer = thread;
    p.nest.locate(thread, at);
    p.inner.split(outer);
    const int count = p.runs.count(p.run_count.split(outer));
    turn.begin();
    if (thread >= p.threads) return;
    Value values[RUN];
    p.operands.evaluate(values, at, p.runs.steps, count);
    store_run(p.out + at[INPUTS], values, p.runs.steps[INPUTS], count);
}

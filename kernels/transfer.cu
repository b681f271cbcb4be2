// Copies small inputs and results between pinned host memory and the device. As part of a run's graph this costs less
// than starting the copy engine. Grid: y is the copy; x covers its 16-byte words, to which every buffer is padded.
// A copy with a null end is skipped.
#include "common.cuh"

struct Params {
    struct {
        uint4* to;
        const uint4* from;
        u64 words;
    } copies[COPIES];
};

KERNEL(256) {
    const Turn turn{cue};
    const u32 word = blockIdx.x * blockDim.x + threadIdx.x;
    turn.begin();
    UNROLL for (int i = 0; i < COPIES; i++)
        if (i == blockIdx.y && word < p.copies[i].words && p.copies[i].to && p.copies[i].from)
            p.copies[i].to[word] = __ldcv(p.copies[i].from + word);
}

// Several small kernels that need nothing from each other, as one launch. Each has been compiled into a namespace
// before this, and PARTS applies a macro to their numbers. Grid: y is the part, and x as long as the longest needs.

#define FIELD(number) part##number::Params of##number;
#define RUN(number) if (blockIdx.y == number) part##number::run(p.of##number, cue);

struct Params {
    PARTS(FIELD)
};

KERNEL(256) { PARTS(RUN) }

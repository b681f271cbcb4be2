// Running sums along the middle axis of [outer, length, inner]. The threads along x, 1 or 32, share a line.
#include "scalar.cuh"

struct Params {
    OUT* out;
    const OUT* in;
    i64 lines, length, inner;
};

KERNEL(256) {
    const Turn turn{cue};
    const i64 line = i64(blockIdx.x) * blockDim.y + threadIdx.y;
    const i64 start = line / p.inner * p.length * p.inner + line % p.inner;
    turn.begin();
    if (line >= p.lines) return;
    OUT carried = 0;
    for (i64 first = 0; first < p.length; first += blockDim.x) {
        const i64 at = first + threadIdx.x;
        OUT sum = at < p.length ? p.in[start + at * p.inner] : 0;
        for (int distance = 1; distance < blockDim.x; distance *= 2) {
            const OUT earlier = __shfl_up_sync(~0u, sum, distance);
            if (threadIdx.x >= distance) sum = add(earlier, sum);
        }
        sum = add(carried, sum);
        if (at < p.length) p.out[start + at * p.inner] = sum;
        carried = blockDim.x > 1 ? __shfl_sync(~0u, sum, 31) : sum;
    }
}

// Non-maximum suppression; a block takes one list of boxes, a thread one candidate at a time. Candidates are first
// tested against all that earlier rounds kept. Then the warps take turns: one settles its own 32 in order and
// publishes those that it keeps, and the later ones test theirs against these.
#include "common.cuh"

constexpr int THREADS = 1024;

struct Params {
    i64* kept;
    const float *boxes, *classes;
    i64 count, wanted;
    float threshold;
    u32 inclusive;
};

struct Box { float x1, y1, x2, y2, label; };

INLINE float area(float x1, float y1, float x2, float y2) { return fmaxf(x2 - x1, 0) * fmaxf(y2 - y1, 0); }

INLINE bool suppresses(const Params& p, const Box& a, const Box& b) {
    if (a.label != b.label) return false;
    const float shared = area(fmaxf(a.x1, b.x1), fmaxf(a.y1, b.y1), fminf(a.x2, b.x2), fminf(a.y2, b.y2));
    const float both = area(a.x1, a.y1, a.x2, a.y2) + area(b.x1, b.y1, b.x2, b.y2) - shared;
    const float ratio = both > 0 && shared != 0 ? shared / both : 0;
    return p.inclusive ? ratio >= p.threshold : ratio > p.threshold;
}

KERNEL(THREADS) {
    __shared__ Box board[THREADS];
    __shared__ u32 winners[THREADS / 32];
    const Turn turn{cue};
    const u32 lane = threadIdx.x % 32, warp = threadIdx.x / 32;
    i64* kept = p.kept + blockIdx.x * p.wanted;
    const auto box_at = [&](i64 at) {
        const float* corners = p.boxes + (blockIdx.x * p.count + at) * 4;
        return Box{corners[0], corners[1], corners[2], corners[3], p.classes[blockIdx.x * p.count + at]};
    };
    turn.begin();
    i64 total = 0;
    for (i64 first = 0; first < p.count && total < p.wanted; first += THREADS) {
        const i64 at = first + threadIdx.x;
        const Box own = box_at(min(at, p.count - 1));
        bool alive = at < p.count && own.label >= 0;
        if (!__syncthreads_or(alive)) continue;
        for (i64 start = 0; start < total; start += THREADS) {
            if (start + threadIdx.x < total) board[threadIdx.x] = box_at(kept[start + threadIdx.x]);
            __syncthreads();
            for (int i = 0, end = min(total - start, i64(THREADS)); i < end && alive; i++)
                alive = !suppresses(p, board[i], own);
            __syncthreads();
        }
        board[threadIdx.x] = own;
        __syncthreads();
        for (u32 leader = 0; leader < THREADS / 32 && total < p.wanted; leader++) {
            if (warp == leader) {
                u32 living = __ballot_sync(~0u, alive);
                for (u32 open = living; open; open = living & (~1u << (__ffs(open) - 1))) {
                    const u32 best = __ffs(open) - 1;
                    alive = alive && (lane <= best || !suppresses(p, board[leader * 32 + best], own));
                    living = __ballot_sync(~0u, alive);
                }
                const i64 place = total + __popc(living & ((1u << lane) - 1));
                if (alive && place < p.wanted) kept[place] = at;
                if (lane == 0) winners[leader] = living;
            }
            __syncthreads();
            total += __popc(winners[leader]);
            if (warp > leader)
                for (u32 open = winners[leader]; open && alive; open &= open - 1)
                    alive = !suppresses(p, board[leader * 32 + __ffs(open) - 1], own);
        }
    }
    for (i64 place = total + threadIdx.x; place < p.wanted; place += THREADS) kept[place] = -1;
}

// Non-maximum suppression of one list of boxes by one block; a thread takes one candidate at a time. Candidates are
// first tested against all that earlier rounds kept. Then the warps take turns: one settles its own 32 in order and
// publishes those that it keeps, and the later ones test theirs against these.
#pragma once
#include "common.cuh"

constexpr int THREADS = 1024;

struct Rule {
    float threshold;
    u32 inclusive;
};

struct Box { float x1, y1, x2, y2, label; };

INLINE float area(float x1, float y1, float x2, float y2) { return fmaxf(x2 - x1, 0) * fmaxf(y2 - y1, 0); }

INLINE bool suppresses(Rule rule, const Box& a, const Box& b) {
    if (a.label != b.label) return false;
    const float shared = area(fmaxf(a.x1, b.x1), fmaxf(a.y1, b.y1), fminf(a.x2, b.x2), fminf(a.y2, b.y2));
    const float both = area(a.x1, a.y1, a.x2, a.y2) + area(b.x1, b.y1, b.x2, b.y2) - shared;
    const float ratio = both > 0 && shared != 0 ? shared / both : 0;
    return rule.inclusive ? ratio >= rule.threshold : ratio > rule.threshold;
}

// Writes the positions of the first `wanted` kept boxes among `count`, and returns how many those are.
template <class BoxAt> INLINE i64 suppress(Rule rule, BoxAt box_at, i64 count, i64* kept, i64 wanted) {
    __shared__ Box board[THREADS];
    __shared__ u32 winners[THREADS / 32];
    const u32 lane = threadIdx.x % 32, warp = threadIdx.x / 32;
    i64 total = 0;
    for (i64 first = 0; first < count && total < wanted; first += THREADS) {
        const i64 at = first + threadIdx.x;
        const Box own = box_at(min(at, count - 1));
        bool alive = at < count && own.label >= 0;
        if (!__syncthreads_or(alive)) continue;
        for (i64 start = 0; start < total; start += THREADS) {
            if (start + threadIdx.x < total) board[threadIdx.x] = box_at(kept[start + threadIdx.x]);
            __syncthreads();
            for (int i = 0, end = min(total - start, i64(THREADS)); i < end && alive; i++)
                alive = !suppresses(rule, board[i], own);
            __syncthreads();
        }
        board[threadIdx.x] = own;
        __syncthreads();
        for (u32 leader = 0; leader < min(count - first + 31, i64(THREADS)) / 32 && total < wanted; leader++) {
            if (warp == leader) {
                u32 living = __ballot_sync(~0u, alive);
                for (u32 open = living; open; open = living & (~1u << (__ffs(open) - 1))) {
                    const u32 best = __ffs(open) - 1;
                    alive = alive && (lane <= best || !suppresses(rule, board[leader * 32 + best], own));
                    living = __ballot_sync(~0u, alive);
                }
                const i64 place = total + __popc(living & ((1u << lane) - 1));
                if (alive && place < wanted) kept[place] = at;
                if (lane == 0) winners[leader] = living;
            }
            __syncthreads();
            total += __popc(winners[leader]);
            if (warp > leader)
                for (u32 open = winners[leader]; open && alive; open &= open - 1)
                    alive = !suppresses(rule, board[leader * 32 + __ffs(open) - 1], own);
        }
    }
    return min(total, wanted);
}

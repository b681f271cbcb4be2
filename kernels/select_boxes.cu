// Non-maximum suppression by scores. A block takes one class of one image: it collects the boxes that pass the
// threshold, sorts those alone, and suppresses among them. It leaves the selected boxes and their number.
#include "nms.cuh"

constexpr int SHARED_KEYS = 2048;

struct Params {
    i64 *selected, *totals;
    u64* keys;
    const float *boxes, *scores, *least_score;
    i64 classes, count, wanted;
    Rule rule;
};

// Keys ascend as scores descend from NaN, and then as positions ascend.
INLINE u64 key_of(float score, u32 position) {
    const i32 bits = __float_as_int(score + 0.0f);  // which turns -0 into 0
    const u32 rank = score != score ? 0 : bits < 0 ? bits : ~bits ^ 1u << 31;
    return u64(rank) << 32 | position;
}

// A bitonic network whose comparators all point one way, so that keys past the end can be left out.
INLINE void sort_keys(u64* keys, i64 count) {
    for (i64 half = 1; half < count; half *= 2) {
        for (i64 distance = half; distance; distance /= 2) {
            for (i64 pair = threadIdx.x;; pair += THREADS) {
                const i64 low = 2 * pair - (pair & (distance - 1));
                const i64 high = low ^ (distance == half ? 2 * half - 1 : distance);
                if (low >= count) break;
                if (high >= count) continue;
                const u64 first = keys[low], second = keys[high];
                if (first > second) keys[low] = second, keys[high] = first;
            }
            __syncthreads();
        }
    }
}

KERNEL(THREADS) {
    __shared__ u64 shared_keys[SHARED_KEYS];
    __shared__ u32 passed;
    const Turn turn{cue};
    const i64 list = blockIdx.x;
    u64* keys = p.keys + list * p.count;
    i64* selected = p.selected + list * p.wanted;
    if (threadIdx.x == 0) passed = 0;
    __syncthreads();
    turn.begin();
    for (i64 at = threadIdx.x; at < p.count; at += THREADS) {
        const float score = p.scores[list * p.count + at];
        if (!p.least_score || score > *p.least_score) keys[atomicAdd(&passed, 1)] = key_of(score, at);
    }
    __syncthreads();
    if (passed <= SHARED_KEYS) {
        for (u32 at = threadIdx.x; at < passed; at += THREADS) shared_keys[at] = keys[at];
        keys = shared_keys;
        __syncthreads();
    }
    sort_keys(keys, passed);
    const auto box_at = [&](i64 at) {
        const float* corners = p.boxes + (list / p.classes * p.count + u32(keys[at])) * 4;
        return Box{corners[0], corners[1], corners[2], corners[3], 0};
    };
    const i64 total = suppress(p.rule, box_at, passed, selected, p.wanted);
    __syncthreads();
    for (i64 at = threadIdx.x; at < total; at += THREADS) selected[at] = u32(keys[selected[at]]);
    if (threadIdx.x == 0) p.totals[list] = total;
}

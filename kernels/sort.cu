// One pass of a stable merge sort of each row. A thread finds where its element belongs: in the first pass by counting
// among the CHUNK elements around it, later by a binary search in the neighbouring sorted stretch. The last pass
// writes positions instead of entries.
#include "common.cuh"

constexpr int CHUNK = 256;

// Keys compare as unsigned integers. The position makes each entry distinct.
struct alignas(16) Entry {
    u64 key, position;
    INLINE bool before(const Entry& other) const {
        return key < other.key || (key == other.key && position < other.position);
    }
};

struct Params {
    const IN* in;
    const Entry* from;  // null in the first pass
    Entry* to;          // null in the last
    i64* positions;
    i64 length, wanted, stretch, elements;
    u64 inversion;  // all ones for a descending order
};

INLINE u64 key_of(i64 x) { return u64(x) ^ 1ull << 63; }
INLINE u64 key_of(double x) {
    const i64 bits = __double_as_longlong(x + 0.0);  // which turns -0 into 0
    return x != x ? ~0ull : bits < 0 ? ~bits : key_of(bits);
}
INLINE u64 key_of(float x) { return key_of(double(x)); }

KERNEL(256) {
    const Turn turn{cue};
    const i64 element = i64(blockIdx.x) * blockDim.x + threadIdx.x, row = element / p.length;
    const i64 base = row * p.length, at = element - base;
    turn.begin();
    if (element >= p.elements) return;
    Entry own;
    i64 place;
    if (p.from) {
        own = p.from[element];
        const i64 start = at & -p.stretch, other = min(start ^ p.stretch, p.length);
        i64 low = other, high = min(other + p.stretch, p.length);
        while (low < high) {
            const i64 middle = (low + high) / 2;
            const Entry probe = p.from[base + middle];
            if (probe.before(own)) low = middle + 1;
            else high = middle;
        }
        place = (at & -2 * p.stretch) + at - start + low - other;
    } else {
        const auto entry = [&](i64 i) { return Entry{key_of(p.in[base + i]) ^ p.inversion, u64(i)}; };
        own = entry(at);
        place = at / CHUNK * CHUNK;
        for (i64 i = place, end = min(place + CHUNK, p.length); i < end; i++) place += entry(i).before(own);
    }
    if (p.to) p.to[base + place] = own;
    else if (place < p.wanted) p.positions[row * p.wanted + place] = own.position;
}

// What every kernel shares: types, index arithmetic, vector access, and the order among the kernels of a run.
// A kernel is compiled on its own, after the macros that pick its variant. NVRTC has no standard headers.
#pragma once

typedef unsigned char u8;
typedef signed char i8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef int i32;
typedef unsigned long long u64;
typedef long long i64;

#define INLINE __device__ __forceinline__
#define UNROLL _Pragma("unroll")
#define ROLLED _Pragma("unroll 1")
#define INFINITE __int_as_float(0x7f800000)

#if __CUDA_ARCH__ >= 700
#define BY_VALUE const __grid_constant__
#else
#define BY_VALUE const
#endif

// The entry point. The host lays `Params` out field by field, and states the size that it arrived at.
#define KERNEL(...)                                                                          \
    static_assert(sizeof(Params) == PARAMS_BYTES, "the host lays the parameters out otherwise"); \
    extern "C" __global__ void __launch_bounds__(__VA_ARGS__) ENTRY(BY_VALUE Params p, const Cue cue)

// That of a kernel which may also be a part of `joined.cu`. Its grid has one axis, and may be longer than it needs.
#if JOINED
#define JOINABLE_KERNEL INLINE void run(const Params& p, const Cue cue)
#else
#define JOINABLE_KERNEL KERNEL(256)
#endif

struct Cue {
    u64* times;  // null, or where a profiled run notes when the kernel began and ended, in nanoseconds
    u64 beside;
};

INLINE u64 nanoseconds() {
    u64 now;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
    return now;
}

// On Hopper a kernel is launched while earlier ones still run. It touches nothing but constants until `begin`.
// One that runs `beside` its predecessor needs nothing from it, and starts at once: the predecessor has already waited
// for all before it. It waits at its end instead, so that a finished kernel always implies that all earlier ones are.
struct Turn {
    const Cue cue;

    static INLINE bool leads_block() { return (threadIdx.x | threadIdx.y) == 0; }
    static INLINE bool leads_grid() { return leads_block() && (blockIdx.x | blockIdx.y | blockIdx.z) == 0; }

    INLINE void begin() const {
#if __CUDA_ARCH__ >= 900
        if (!cue.beside) asm volatile("griddepcontrol.wait;" ::: "memory");
        asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
        if (cue.times && leads_grid()) cue.times[0] = nanoseconds();
    }

    INLINE ~Turn() {
        if (cue.times && (threadIdx.x % 128 | threadIdx.y) == 0) atomicMax(cue.times + 1, nanoseconds());
#if __CUDA_ARCH__ >= 900
        if (cue.beside && leads_grid()) asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
    }
};

// Division of a number under 2^31 by multiplication.
struct Divisor {
    u32 value, magic, shift;
    INLINE u32 quotient(u32 n) const { return (__umulhi(n, magic) + n) >> shift; }
    // Returns the remainder, and leaves the quotient in `n`.
    template <class T> INLINE T split(T& n) const {
        const T whole = n;
        n = quotient(whole);
        return whole - n * T(value);
    }
};

struct WideDivisor {
    i64 value;
    INLINE i64 split(i64& n) const {
        const i64 whole = n;
        n = whole / value;
        return whole - n * value;
    }
};

#if WIDE
typedef i64 Index;
typedef WideDivisor Extent;
#else
typedef i32 Index;
typedef Divisor Extent;
#endif

// A loop nest over several strided operands.
template <int AXES, int OPERANDS> struct Nest {
    Extent sizes[AXES];
    Index strides[OPERANDS][AXES];

    // Adds the offsets of iteration `flat` to `at`, and returns its coordinate on the last axis.
    INLINE Index locate(Index flat, Index (&at)[OPERANDS]) const {
        Index last = 0;
        UNROLL for (int axis = AXES - 1; axis >= 0; axis--) {
            const Index coordinate = axis ? sizes[axis].split(flat) : flat;
            if (axis == AXES - 1) last = coordinate;
            UNROLL for (int i = 0; i < OPERANDS; i++) at[i] += coordinate * strides[i][axis];
        }
        return last;
    }
};

// A sliding window along one axis of an image.
struct Window {
    i32 size, stride, dilation, pad;
    i32 extent;  // of the input
    Divisor outputs;
    INLINE bool covers(i32 position) const { return u32(position) < u32(extent); }
};

struct Half { u16 bits; };
struct BFloat16 { u16 bits; };
// Four neighbouring channels of codes.
template <class T> struct Quad { u32 bits; };

template <class T> INLINE T widen(T x) { return x; }
INLINE float widen(BFloat16 x) { return __uint_as_float(u32(x.bits) << 16); }
INLINE float widen(Half x) {
    float wide;
    asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(x.bits));
    return wide;
}

template <class T, class Wide> INLINE void narrow(T& to, Wide x) { to = x; }
INLINE void narrow(Half& to, float x) { asm("cvt.rn.f16.f32 %0, %1;" : "=h"(to.bits) : "f"(x)); }

template <class T, class Wide> INLINE void narrow_pair(T* to, Wide a, Wide b) {
    narrow(to[0], a);
    narrow(to[1], b);
}
#if __CUDA_ARCH__ >= 800
INLINE void narrow(BFloat16& to, float x) { asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(to.bits) : "f"(x)); }
INLINE void narrow_pair(Half* to, float a, float b) {
    asm("{ .reg .b32 both; cvt.rn.f16x2.f32 both, %3, %2; mov.b32 {%0, %1}, both; }"
        : "=h"(to[0].bits), "=h"(to[1].bits) : "f"(a), "f"(b));
}
INLINE void narrow_pair(BFloat16* to, float a, float b) {
    asm("{ .reg .b32 both; cvt.rn.bf16x2.f32 both, %3, %2; mov.b32 {%0, %1}, both; }"
        : "=h"(to[0].bits), "=h"(to[1].bits) : "f"(a), "f"(b));
}
#endif

template <int BYTES> struct Word { typedef uint4 Type; };
template <> struct Word<1> { typedef u8 Type; };
template <> struct Word<2> { typedef u16 Type; };
template <> struct Word<4> { typedef u32 Type; };
template <> struct Word<8> { typedef uint2 Type; };

// Neighbouring elements, moved in words of up to 16 bytes. Their address is a multiple of a word.
template <class T, int N> union Vector {
    typedef typename Word<sizeof(T) * N>::Type Unit;
    static constexpr int UNITS = sizeof(T) * N / sizeof(Unit);
    Unit units[UNITS];
    T elements[N];

    static INLINE bool fits(const T* address) { return u64(address) % sizeof(Unit) == 0; }

    // Zeros unless `present`.
    static INLINE Vector read(const T* from, bool present = true) {
        Vector vector;
        UNROLL for (int i = 0; i < UNITS; i++) vector.units[i] = present ? ((const Unit*)from)[i] : Unit{};
        return vector;
    }
};

template <class T, class Wide, int N> INLINE void load(Wide (&values)[N], const T* from, bool present = true) {
    const auto vector = Vector<T, N>::read(from, present);
    UNROLL for (int i = 0; i < N; i++) values[i] = widen(vector.elements[i]);
}

template <class T, class Wide, int N> INLINE void store(T* to, const Wide (&values)[N]) {
    Vector<T, N> vector;
    if (N == 1) narrow(vector.elements[0], values[0]);
    UNROLL for (int i = 0; i + 1 < N; i += 2) narrow_pair(vector.elements + i, values[i], values[i + 1]);
    UNROLL for (int i = 0; i < vector.UNITS; i++) ((typename Vector<T, N>::Unit*)to)[i] = vector.units[i];
}

// The first `count` of N strided elements, as one vector where they allow it. The rest are zero.
template <class T, class Wide, int N>
INLINE void load_partial(Wide (&values)[N], const T* from, Index stride, int count) {
    if (stride == 1 && count >= N && Vector<T, N>::fits(from)) return load(values, from);
    UNROLL for (int i = 0; i < N; i++) values[i] = i < count ? Wide(widen(from[i * stride])) : Wide(0);
}

template <class T, class Wide, int N>
INLINE void store_partial(T* to, const Wide (&values)[N], Index stride, int count) {
    if (stride == 1 && count >= N && Vector<T, N>::fits(to)) return store(to, values);
    UNROLL for (int i = 0; i < N; i++) if (i < count) narrow(to[i * stride], values[i]);
}

INLINE void prefetch(const void* address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }

INLINE u32 shared_address(const void* pointer) { return u32(__cvta_generic_to_shared(pointer)); }

// Whether this block is the last of `blocks` to get here, and so may read what the others wrote before.
// The counter is zero before and after.
INLINE bool arrives_last(u32* counter, u32 blocks) {
    __threadfence();
    __syncthreads();
    const bool last = __syncthreads_or(threadIdx.x == 0 && atomicInc(counter, blocks - 1) == blocks - 1);
    __threadfence();
    return last;
}

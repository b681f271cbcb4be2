// Products of tiles in shared memory, each by PASSES of mma.sync, or by plain arithmetic if that is 0. Three
// passes, over the high and low parts of both floats, are about as exact as plain arithmetic.
// A tile's rows are 128 bytes of the summed axis, in eight 16-byte chunks that are swizzled against bank conflicts.
#pragma once
#include "common.cuh"

INLINE u32 chunk_at(u32 row, u32 chunk) { return row * 128 + (chunk ^ row % 8) * 16; }

// Copies 16 bytes, or writes zeros. From Ampere on they arrive by `await_copies`.
INLINE void copy_chunk(u8* to, const void* from, bool present) {
#if PASSES
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(to)), "l"(from),
                 "r"(present ? 16 : 0) : "memory");
#else
    *(uint4*)to = present ? *(const uint4*)from : uint4{};
#endif
}

INLINE void commit_copies() {
#if PASSES
    asm volatile("cp.async.commit_group;" ::: "memory");
#endif
}

template <int PENDING> INLINE void await_copies() {
#if PASSES
    asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
#endif
}

#if PASSES
INLINE void load_matrices(u32 (&registers)[4], const u8* row) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(registers[0]), "=r"(registers[1]), "=r"(registers[2]), "=r"(registers[3])
                 : "r"(shared_address(row)) : "memory");
}

INLINE void load_transposed_matrices(u32 (&registers)[4], const u8* row) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(registers[0]), "=r"(registers[1]), "=r"(registers[2]), "=r"(registers[3])
                 : "r"(shared_address(row)) : "memory");
}

#define MMA(Type, Total, kind, instruction)                                                               \
    INLINE void mma(Type, Total* d, const u32 (&a)[4], const u32* b) {                                    \
        asm(instruction " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                \
            : kind(d[0]), kind(d[1]), kind(d[2]), kind(d[3])                                              \
            : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));                          \
    }
MMA(float, float, "+f", "mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32")
MMA(Half, float, "+f", "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32")
MMA(BFloat16, float, "+f", "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32")
MMA(Quad<u8>, i32, "+r", "mma.sync.aligned.m16n8k32.row.col.s32.u8.s8.s32")
MMA(Quad<i8>, i32, "+r", "mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32")
#endif

// Adds the product of one word of each operand. The codes of weights are signed.
INLINE float add_product(float, float sum, u32 a, u32 b) { return fmaf(__uint_as_float(a), __uint_as_float(b), sum); }
template <class Code> INLINE i32 add_product(Quad<Code>, i32 sum, u32 a, u32 b) {
#if __CUDA_ARCH__ >= 610
    if (Code(-1) < 0) asm("dp4a.s32.s32 %0, %1, %2, %0;" : "+r"(sum) : "r"(a), "r"(b));
    else asm("dp4a.u32.s32 %0, %1, %2, %0;" : "+r"(sum) : "r"(a), "r"(b));
#else
    UNROLL for (int bit = 0; bit < 32; bit += 8) sum += Code(a >> bit) * i8(b >> bit);
#endif
    return sum;
}

// Tensor cores cut a float's mantissa short, which would shrink every layer's result a little: round it first.
INLINE float rounded(float x) {
    u32 bits;
    asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(x));
    return __uint_as_float(bits);
}

INLINE float as_operand(float x) {
    if constexpr (PASSES == 1) return rounded(x);
    else return x;
}

// Rounds four floats, and gives what that took away.
INLINE void round_off(u32 (&high)[4], u32 (&low)[4]) {
    UNROLL for (int i = 0; i < 4; i++) {
        const float whole = __uint_as_float(high[i]), part = rounded(whole);
        high[i] = __float_as_uint(part), low[i] = __float_as_uint(whole - part);
    }
}

template <class T> constexpr bool IS_FLOAT = false;
template <> constexpr bool IS_FLOAT<float> = true;

// A warp adds 16 * COUNT rows of `a` times WIDTH rows of `b` to `sums[slab].sums`, which are laid out as mma's.
// Only the first `chunks` of a row count. ROUND_A is for floats that were copied as they were.
template <class T, int WIDTH, bool ROUND_A, class Slab, int COUNT>
INLINE void multiply_tiles(Slab (&slabs)[COUNT], const u8* a, const u8* b, int chunks = 8) {
    const u32 lane = threadIdx.x % 32;
#if PASSES
    UNROLL for (int chunk = 0; chunk < 8; chunk += 2) {
        if (chunk >= chunks) break;
        u32 left[COUNT][4], right[4], left_low[COUNT][4], right_low[4];
        UNROLL for (int slab = 0; slab < COUNT; slab++) {
            load_matrices(left[slab], a + chunk_at(slab * 16 + lane % 16, chunk + lane / 16));
            if (PASSES == 3 || (ROUND_A && IS_FLOAT<T>)) round_off(left[slab], left_low[slab]);
        }
        UNROLL for (int column = 0; column < WIDTH; column += 16) {
            load_matrices(right, b + chunk_at(column + lane / 16 * 8 + lane % 8, chunk + lane / 8 % 2));
            if (PASSES == 3) round_off(right, right_low);
            UNROLL for (int i = 0; i < 2 * COUNT; i++) {
                auto* sums = slabs[i / 2].sums + column / 2 + i % 2 * 4;
                if constexpr (PASSES == 3 && IS_FLOAT<T>) {
                    // Tensor cores also cut their sums short, so each few terms are added up outside them.
                    float terms[4] = {};
                    mma(T{}, terms, left_low[i / 2], right + i % 2 * 2);
                    mma(T{}, terms, left[i / 2], right_low + i % 2 * 2);
                    mma(T{}, terms, left[i / 2], right + i % 2 * 2);
                    UNROLL for (int j = 0; j < 4; j++) sums[j] += terms[j];
                } else mma(T{}, sums, left[i / 2], right + i % 2 * 2);
            }
        }
    }
#else
    ROLLED for (int chunk = 0; chunk < min(chunks, 8); chunk++) {
        uint4 left[2 * COUNT];
        UNROLL for (int row = 0; row < 2 * COUNT; row++)
            left[row] = *(const uint4*)(a + chunk_at(row * 8 + lane / 4, chunk));
        UNROLL for (int i = 0; i < WIDTH / 4; i++) {
            const uint4 right = *(const uint4*)(b + chunk_at(i / 2 * 8 + lane % 4 * 2 + i % 2, chunk));
            UNROLL for (int row = 0; row < 2 * COUNT; row++) {
                auto& sum = slabs[row / 2].sums[i / 2 * 4 + row % 2 * 2 + i % 2];
                sum = add_product(T{}, add_product(T{}, sum, left[row].x, right.x), left[row].y, right.y);
                sum = add_product(T{}, add_product(T{}, sum, left[row].z, right.z), left[row].w, right.w);
            }
        }
    }
#endif
}

// Part of a float matrix, from some element on.
struct Matrix {
    const float* start;
    Index row_stride, depth_stride;
    Index rows, depth;  // that are left
};

// A tile on its way from a matrix through registers, padded with zeros. Lanes follow whichever axis is contiguous.
template <int HEIGHT, int BLOCK> struct Staged {
    static constexpr int CHUNKS = HEIGHT * 8 / BLOCK;
    float values[CHUNKS][4];

    static INLINE uint2 place(const Matrix& matrix, int i) {
        const u32 at = i * BLOCK + threadIdx.x;
        return matrix.depth_stride == 1 ? uint2{at / 8, at % 8} : uint2{at % HEIGHT, at / HEIGHT};
    }

    // One branch for the whole tile, so that its loads are in flight together.
    INLINE void fetch(const Matrix& matrix, Index k) {
        const bool whole = (matrix.row_stride | matrix.depth) % 4 == 0 && Vector<float, 4>::fits(matrix.start);
        const auto each_chunk = [&](auto read) {
            UNROLL for (int i = 0; i < CHUNKS; i++) {
                const uint2 at = place(matrix, i);
                const Index row = at.x, depth = k + Index(at.y) * 4;
                read(values[i], matrix.start + row * matrix.row_stride + depth * matrix.depth_stride,
                     row < matrix.rows ? matrix.depth - depth : 0);
            }
        };
        if (whole && matrix.depth_stride == 1)
            each_chunk([](float (&chunk)[4], const float* from, Index left) { load(chunk, from, left > 0); });
        else
            each_chunk([&](float (&chunk)[4], const float* from, Index left) {
                UNROLL for (int j = 0; j < 4; j++) chunk[j] = j < left ? from[j * matrix.depth_stride] : 0;
            });
    }

    INLINE void put(u8* tile, const Matrix& matrix) {
        UNROLL for (int i = 0; i < CHUNKS; i++) {
            const uint2 at = place(matrix, i);
            UNROLL for (int j = 0; j < 4; j++) values[i][j] = as_operand(values[i][j]);
            store((float*)(tile + chunk_at(at.x, at.y)), values[i]);
        }
    }
};

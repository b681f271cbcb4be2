// Hopper's barriers, bulk copies and clusters. Shared memory is named by its 32-bit addresses.
#pragma once
#include "common.cuh"

struct alignas(64) TensorMap { u64 opaque[16]; };

// Completes a phase once all its arrivals, and all the bytes that they announced, have come.
struct Barrier {
    u32 address;

    INLINE void init(u32 arrivals) const {
        asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address), "r"(arrivals) : "memory");
    }
    INLINE void arrive() const {
        asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address) : "memory");
    }
    INLINE void arrive_expecting(u32 bytes) const {
        asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address), "r"(bytes) : "memory");
    }
    // A phase that never completes ends in an error, not in a hung GPU.
    INLINE void wait(u32 parity) const {
        asm volatile(
            "{ .reg .pred done; .reg .u32 tries; mov.u32 tries, 0;\n"
            "AGAIN: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
            "@done bra OVER;\n"
            "add.u32 tries, tries, 1; setp.lt.u32 done, tries, 0x2000000;\n"
            "@done bra AGAIN;\n"
            "trap;\n"
            "OVER: }" ::"r"(address), "r"(parity) : "memory");
    }
};

INLINE void publish_barriers() { asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory"); }

// True in one thread of a converged warp.
INLINE bool elected() {
    u32 chosen;
    asm volatile("{ .reg .pred one; elect.sync _|one, 0xffffffff; selp.u32 %0, 1, 0, one; }" : "=r"(chosen));
    return chosen;
}

INLINE void prefetch_map(const TensorMap& map) { asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory"); }

INLINE void prefetch_bulk(const void* from, u32 bytes) {
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(bytes) : "memory");
}

INLINE void copy_bulk(u32 to, const void* from, u32 bytes, Barrier done) {
    asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
                 ::"r"(to), "l"(from), "r"(bytes), "r"(done.address) : "memory");
}

INLINE void copy_rows(u32 to, const TensorMap& map, i32 channel, i32 row, Barrier done) {
    asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
                 " [%0], [%1, {%2, %3}], [%4];"
                 ::"r"(to), "l"(&map), "r"(channel), "r"(row), "r"(done.address) : "memory");
}

INLINE void copy_box(u32 to, const TensorMap& map, i32 x, i32 y, i32 z, i32 w, Barrier done) {
    asm volatile("cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
                 " [%0], [%1, {%2, %3, %4, %5}], [%6];"
                 ::"r"(to), "l"(&map), "r"(x), "r"(y), "r"(z), "r"(w), "r"(done.address) : "memory");
}

// One tap, at (dx, dy), of consecutive windows, the first of which has its corner at (x, y) of `image`.
INLINE void copy_taps(u32 to, const TensorMap& map, i32 channel, i32 x, i32 y, i32 image, u16 dx, u16 dy,
                      Barrier done) {
    asm volatile("cp.async.bulk.tensor.4d.shared::cluster.global.im2col.mbarrier::complete_tx::bytes"
                 " [%0], [%1, {%2, %3, %4, %5}], [%6], {%7, %8};"
                 ::"r"(to), "l"(&map), "r"(channel), "r"(x), "r"(y), "r"(image), "r"(done.address), "h"(dx), "h"(dy)
                 : "memory");
}

// Of two warpgroups, one waits until the other has released it.
INLINE void await_partner(u32 warpgroup) { asm volatile("bar.sync %0, 256;" ::"r"(warpgroup + 1) : "memory"); }
INLINE void release_partner(u32 warpgroup) { asm volatile("bar.arrive %0, 256;" ::"r"(warpgroup + 1) : "memory"); }

// Move registers between whole warpgroups.
template <int COUNT> INLINE void shrink_registers() {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT));
}
template <int COUNT> INLINE void grow_registers() {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT));
}

INLINE void synchronize_cluster() {
    asm volatile("barrier.cluster.arrive.relaxed.aligned; barrier.cluster.wait.aligned;" ::: "memory");
}

// `st.async` came with NVRTC 12.1. Before that a plain store, a fence and a count do its work.
#define HAS_ASYNC_STORES (__CUDACC_VER_MAJOR__ > 12 || __CUDACC_VER_MINOR__ > 0)

INLINE float same_bits(float x) { return x; }
INLINE float same_bits(i32 x) { return __int_as_float(x); }

// Stores four sums in the shared memory of block `rank` of the cluster, and counts them on its barrier.
template <class T> INLINE void send(u32 rank, u32 to, const T* sums, Barrier done) {
    const float values[] = {same_bits(sums[0]), same_bits(sums[1]), same_bits(sums[2]), same_bits(sums[3])};
    asm volatile("{ .reg .u32 to, done; mapa.shared::cluster.u32 to, %0, %2; mapa.shared::cluster.u32 done, %1, %2;\n"
#if HAS_ASYNC_STORES
                 "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [to], {%3, %4, %5, %6}, [done]; }"
#else
                 "st.shared::cluster.v4.f32 [to], {%3, %4, %5, %6}; fence.acq_rel.cluster;\n"
                 "mbarrier.complete_tx.relaxed.cluster.shared::cluster.b64 [done], 16; }"
#endif
                 ::"r"(to), "r"(done.address), "r"(rank), "f"(values[0]), "f"(values[1]), "f"(values[2]), "f"(values[3])
                 : "memory");
}

// Returns once all that was sent to this block can be read.
INLINE void receive(Barrier done) {
    done.wait(0);
    if (!HAS_ASYNC_STORES) asm volatile("fence.acq_rel.cluster;" ::: "memory");
}

// How wgmma finds a matrix whose rows are BYTES long and swizzled to match. The swizzle is a function of the
// address alone, so the matrix may start at any row, and at any multiple of 32 bytes within it.
template <int BYTES> INLINE u64 matrix_at(u32 address) {
    constexpr u64 swizzle = BYTES == 128 ? 1 : BYTES == 64 ? 2 : 3;
    return swizzle << 62 | u64(8 * BYTES / 16) << 32 | (1u << 16 | (address & 0x3ffff) >> 4);
}

INLINE void wgmma_begin() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
INLINE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int PENDING> INLINE void wgmma_wait() {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

// Keeps the compiler from moving uses of registers that wgmma writes across this point.
template <int N> INLINE void pin(float (&registers)[N]) {
    UNROLL for (int i = 0; i < N; i++) asm volatile("" : "+f"(registers[i])::"memory");
}
template <class Integer, int N> INLINE void pin(Integer (&registers)[N]) {
    UNROLL for (int i = 0; i < N; i++) asm volatile("" : "+r"(registers[i])::"memory");
}

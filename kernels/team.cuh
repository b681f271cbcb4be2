// A barrier among the blocks of a grid that cannot deadlock, whatever else runs on the card.
//
// Blocks enrol as they start. The first closes the roll once all have come, or when its patience ends; later ones leave
// at once. All members are therefore resident, and can wait for each other. This is the occupancy discovery of
// Sorensen and others, "Portable inter-workgroup barrier synchronisation for GPUs" (2016).
#pragma once
#include "common.cuh"

// Zeros before and after a launch.
struct TeamCounters { u32 enrolled, members, arrivals, departures; };

struct Team {
    static constexpr u32 CLOSED = 1u << 31;

    TeamCounters* counters;
    u32 seat, members, awaited = 0;

    static INLINE u32 peek(const u32* counter) { return *(const volatile u32*)counter; }

    // All threads of the block call this and the other methods together.
    INLINE Team(TeamCounters* counters, u64 patience_nanoseconds) : counters(counters) {
        __shared__ u32 found[2];
        if (threadIdx.x == 0) {
            found[0] = atomicAdd(&counters->enrolled, 1);
            if (found[0] == 0) {
                const u64 start = nanoseconds();
                while (peek(&counters->enrolled) < gridDim.x && nanoseconds() - start < patience_nanoseconds) {}
                atomicExch(&counters->members, atomicOr(&counters->enrolled, CLOSED));
            }
            while (!(found[1] = peek(&counters->members))) {}
        }
        __syncthreads();
        seat = found[0];
        members = found[1];
    }

    INLINE bool is_member() const { return seat < members; }

    // Afterwards loads that bypass the first-level cache see what any member stored before.
    INLINE void synchronize() {
        __syncthreads();
        if (members == 1) return;
        awaited += members;
        if (threadIdx.x == 0) {
#if __CUDA_ARCH__ >= 700
            u32 arrivals;
            asm volatile("red.release.gpu.global.add.u32 [%0], 1;" ::"l"(&counters->arrivals) : "memory");
            do asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(arrivals) : "l"(&counters->arrivals) : "memory");
            while (i32(arrivals - awaited) < 0);
#else
            __threadfence();
            atomicAdd(&counters->arrivals, 1);
            while (i32(peek(&counters->arrivals) - awaited) < 0) {}
            __threadfence();
#endif
        }
        __syncthreads();
    }

    INLINE ~Team() {
        if (threadIdx.x != 0) return;
        __threadfence();
        if (atomicAdd(&counters->departures, 1) == gridDim.x - 1) *counters = {};
    }
};

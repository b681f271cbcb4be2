// The activations of graph/expr.rs, for float and double. Each passes NaN on.
#pragma once
#include "common.cuh"

template <class T> INLINE T maximum(T a, T b) { return a > b || a != a ? a : b; }
template <class T> INLINE T minimum(T a, T b) { return a < b || a != a ? a : b; }
#if __CUDA_ARCH__ >= 800
INLINE float maximum(float a, float b) {
    asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    return a;
}
INLINE float minimum(float a, float b) {
    asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    return a;
}
#endif

// Two units in the last place, without the slow path of an exact division.
INLINE float reciprocal(float x) { return __fdividef(1.0f, x); }
INLINE double reciprocal(double x) { return 1 / x; }

template <class T> INLINE T clamp(T x, T low, T high) { return minimum(maximum(x, low), high); }
template <class T> INLINE T leaky_relu(T x, T slope) { return x > 0 ? x : x * slope; }
template <class T> INLINE T sigmoid(T x) { return reciprocal(1 + exp(-x)); }
template <class T> INLINE T swish(T x, T slope) { return x * sigmoid(slope * x); }
template <class T> INLINE T hard_swish(T x) { return x * clamp(x * T(1.0 / 6) + T(0.5), T(0), T(1)); }
template <class T> INLINE T gelu(T x) { return x * T(0.5) * (1 + erf(x * T(0.70710678118654752))); }
// (1 + tanh(u)) / 2 is sigmoid(2u).
template <class T> INLINE T gelu_tanh(T x) {
    return x * sigmoid(T(1.5957691216057307) * (x + T(0.044715) * x * x * x));
}

// For results that are rounded to 16 bits: one special function each, where the forms above take two and more.
#if __CUDA_ARCH__ >= 800
// x * (1 + tanh(u)) / 2
INLINE float gated(float x, float u) {
    asm("tanh.approx.f32 %0, %0;" : "+f"(u));
    const float half = 0.5f * x;
    return fmaf(half, u, half);
}
INLINE float quick_swish(float x, float slope) { return gated(x, 0.5f * slope * x); }
INLINE float quick_gelu_tanh(float x) { return gated(x, x * fmaf(x * x, 0.0356774081f, 0.7978845608f)); }
// The polynomial is fitted to the exact GELU, within 3e-5. Past the cap on the square, tanh is 1 or -1.
INLINE float quick_gelu(float x) {
    const float square = fminf(x * x, 36);
    return gated(x, x * fmaf(square, fmaf(square, -3.5306982e-4f, 0.037015186f), 0.79749741f));
}
#endif

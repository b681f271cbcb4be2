// The operations of graph/expr.rs that C++ lacks or defines otherwise. Integers wrap; booleans are 0 or 1 in a u8.
#pragma once
#include "activations.cuh"

struct Boolean { u8 byte; };
INLINE u8 widen(Boolean x) { return x.byte != 0; }
INLINE void narrow(Boolean& to, u8 x) { to.byte = x != 0; }

// Signed overflow is undefined, so integers are added and multiplied as unsigned ones.
template <class T> struct Wrapping { typedef T Type; };
template <> struct Wrapping<i32> { typedef u32 Type; };
template <> struct Wrapping<i64> { typedef u64 Type; };

template <class T, class W = typename Wrapping<T>::Type> INLINE T add(T a, T b) { return W(a) + W(b); }
template <class T, class W = typename Wrapping<T>::Type> INLINE T subtract(T a, T b) { return W(a) - W(b); }
template <class T, class W = typename Wrapping<T>::Type> INLINE T multiply(T a, T b) { return W(a) * W(b); }
template <class T, class W = typename Wrapping<T>::Type> INLINE T negate(T x) { return -W(x); }

template <class T> INLINE bool is_minus_one(T x) { return i64(x) == -1; }
template <class T> INLINE T divide(T a, T b) { return b == 0 ? 0 : is_minus_one(b) ? negate(a) : T(a / b); }
template <class T> INLINE T rest(T a, T b) { return b == 0 || is_minus_one(b) ? 0 : a % b; }
template <class T> INLINE T magnitude(T x) { return i64(x) < 0 ? negate(x) : x; }
INLINE float divide(float a, float b) { return a / b; }
INLINE double divide(double a, double b) { return a / b; }
INLINE float rest(float a, float b) { return fmodf(a, b); }
INLINE double rest(double a, double b) { return fmod(a, b); }
INLINE float magnitude(float x) { return fabsf(x); }
INLINE double magnitude(double x) { return fabs(x); }

template <class T> INLINE T sign(T x) { return x > 0 ? 1 : x == 0 || x != x ? 0 : T(-1); }

// Truncates and saturates; NaN gives 0.
INLINE i64 whole(float x) { return x != x ? 0 : __float2ll_rz(x); }
INLINE i64 whole(double x) { return x != x ? 0 : __double2ll_rz(x); }

INLINE float round_to_half(float x) {
    Half half;
    narrow(half, x);
    return widen(half);
}

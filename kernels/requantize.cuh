// What surrounds the int32 sum of a convolution of codes: it starts from what the images' zero point takes away, and
// ends scaled, activated and perhaps quantised again. `backend/requantization.rs` explains the numbers.
//
// Types: OUT, RESIDUAL, and CODE of the images. LANE is the filters that a thread holds side by side. ACTIVATE is an
// expression of x, first, second and slope, which counts if ACTIVATES. The other macros say what there is to do.
#pragma once
#include "activations.cuh"

typedef i32 Sum;
constexpr int VECTOR = LANE, QUADS = VECTOR / 4;
#include "fragment.cuh"

// Adding it rounds a small float to a whole number, and a byte in its lowest bits is added to it.
constexpr float ROUNDER = 12582912;

// Neighbouring elements, as the words that they fill.
template <class T> using Words = Vector<u32, QUADS * sizeof(T)>;

// Four codes, to the nearest and saturated. Hopper takes two instructions.
INLINE u32 pack_codes(const float (&values)[4]) {
    constexpr bool IS_SIGNED = OUT(-1) < 0;
    u32 word = 0;
    UNROLL for (int i = 2; i >= 0; i -= 2) {
        const i32 high = __float2int_rn(values[i + 1]), low = __float2int_rn(values[i]);
#if __CUDA_ARCH__ >= 720
        if (IS_SIGNED) asm("cvt.pack.sat.s8.s32.b32 %0, %1, %2, %0;" : "+r"(word) : "r"(high), "r"(low));
        else asm("cvt.pack.sat.u8.s32.b32 %0, %1, %2, %0;" : "+r"(word) : "r"(high), "r"(low));
#else
        constexpr i32 LEAST = IS_SIGNED ? -128 : 0;
        word = word << 16 | u8(clamp(high, LEAST, LEAST + 255)) << 8 | u8(clamp(low, LEAST, LEAST + 255));
#endif
    }
    return word;
}

// Sorts the windows along one axis by how many of their taps lie before the image, and how many after it.
struct Border {
    Divisor outputs, dilation;
    i32 stride, pad, last_corner;  // the last at which a window ends within the image
    u32 most_before, most_after;

    // Takes this axis off a pixel's number.
    INLINE u32 kind(u32& pixel) const {
        const i32 corner = outputs.split(pixel) * stride - pad;
        const auto taps = [&](i32 distance) { return dilation.quotient(max(distance, 0) + dilation.value - 1); };
        return min(taps(-corner), most_before) * (most_after + 1) + min(taps(corner - last_corner), most_after);
    }

    INLINE u32 kinds() const { return (most_before + 1) * (most_after + 1); }
};

struct Epilogue {
    OUT* out;
    const RESIDUAL* residual;
    const float *factors, *biases, *slopes;  // padded
    const float* image_scales;               // if RUN_TIME_SCALES
    const CODE* image_zero_point;
    const i32* weight_sums;  // if OFFSET: over the taps within the image, [kind along y][kind along x][filter]
    Border y, x;
    i32 image_scale_stride;
    u32 out_pitch, residual_pitch, weight_sum_pitch;
    float rounding_low, rounding_high, rounding_factor, residual_zero_point, residual_factor;
    float first, second, steps_per_unit, low, high, zero_point;

    INLINE u32 place(u32 pixel) const { return pixel; }

    INLINE const i32* weight_sums_at(i32 pixel) const {
        if (!PADDED) return weight_sums;
        u32 rest = max(pixel, 0);
        const u32 column_kind = x.kind(rest);
        return weight_sums + (y.kind(rest) * x.kinds() + column_kind) * weight_sum_pitch;
    }

    template <class T, int N> static INLINE void load_filters(T (&values)[N], const T* from) {
        if (ALIGNED) load(values, from);
        else UNROLL for (int i = 0; i < N; i++) values[i] = from[i];
    }

    // `count` filters exist from `filter` on. A pixel that does not exist is negative.
    INLINE Words<RESIDUAL> fetch_residual(i32 pixel, u32 filter, int count) const {
        if (!HAS_RESIDUAL) return {};
        const RESIDUAL* from = residual + u64(u32(pixel)) * residual_pitch + filter;
        if (ALIGNED) return Words<RESIDUAL>::read((const u32*)from, pixel >= 0 && count > 0);
        Words<RESIDUAL> words = {};
        UNROLL for (int i = 0; i < VECTOR; i++) {
            if (pixel < 0 || i >= count) break;
            if (sizeof(RESIDUAL) == 1) words.elements[i / 4] |= ((const u8*)from)[i] << i % 4 * 8;
            else words.elements[i] = ((const u32*)from)[i];
        }
        return words;
    }

    INLINE float residual_steps(const Words<RESIDUAL>& words, int i) const {
        if constexpr (sizeof(RESIDUAL) == 4) return __uint_as_float(words.elements[i]);
        constexpr u32 LIFT = RESIDUAL(-1) < 0 ? 128 : 0;
        const u32 lifted = words.elements[i / 4] ^ LIFT * 0x01010101;
        const u32 bits = __byte_perm(lifted, __float_as_uint(ROUNDER), 0x7650 + i % 4);
        return __uint_as_float(bits) - (ROUNDER + LIFT + residual_zero_point);
    }

    // From a scaled and biased sum to what is stored.
    INLINE float complete(float x, const Words<RESIDUAL>& residuals, int i, float slope) const {
        if (ROUNDS) x = (clamp(x, rounding_low, rounding_high) + ROUNDER - ROUNDER) * rounding_factor;
        if (HAS_RESIDUAL) x = fmaf(residual_steps(residuals, i), residual_factor, x);
        if (ACTIVATES) x = (ACTIVATE) * steps_per_unit;
        if (CLAMPS) x = clamp(x, low, high);
        // Rounding comes first: the sum with a zero point has fewer bits, and could become a tie.
        return HAS_ZERO_POINT ? x + ROUNDER + (zero_point - ROUNDER) : x;
    }

    INLINE void write(const Words<OUT>& words, i32 pixel, u32 filter, int count) const {
        OUT* to = out + u64(u32(pixel)) * out_pitch + filter;
        if (pixel < 0 || count <= 0) return;
        if (ALIGNED) UNROLL for (int i = 0; i < words.UNITS; i++) ((Words<OUT>::Unit*)to)[i] = words.units[i];
        else UNROLL for (int i = 0; i < VECTOR; i++) {
            if (i >= count) break;
            if (sizeof(OUT) == 1) ((u8*)to)[i] = words.elements[i / 4] >> i % 4 * 8;
            else ((u32*)to)[i] = words.elements[i];
        }
    }

    // The same filters of several pixels, which share what is loaded for each filter.
    template <int ROWS>
    INLINE void finish(const i32 (&sums)[ROWS][VECTOR], const Words<RESIDUAL> (&residuals)[ROWS],
                       const i32 (&pixels)[ROWS], u32 filter, int count) const {
        Words<OUT> results[ROWS];
        UNROLL for (int first = 0; first < VECTOR; first += 4) {
            float factor[4], bias[4], slope[4] = {}, values[4];
            load_filters(factor, factors + filter + first);
            load_filters(bias, biases + filter + first);
            if (SLOPES) load_filters(slope, slopes + filter + first);
            UNROLL for (int i = 0; i < 4; i++)
                if (RUN_TIME_SCALES && first + i < count) factor[i] *= image_scales[i32(filter + first + i) * image_scale_stride];
            UNROLL for (int row = 0; row < ROWS; row++) {
                const i32* own = sums[row] + first;
                UNROLL for (int i = 0; i < 4; i++)
                    values[i] = complete(fmaf(float(own[i]), factor[i], bias[i]), residuals[row], first + i, slope[i]);
                if constexpr (sizeof(OUT) == 1) {
                    results[row].elements[first / 4] = pack_codes(values);
                } else {
                    UNROLL for (int i = 0; i < 4; i++)
                        results[row].elements[first + i] = KEEPS_SUMS ? u32(own[i]) : __float_as_uint(values[i]);
                }
            }
        }
        UNROLL for (int row = 0; row < ROWS; row++) write(results[row], pixels[row], filter, count);
    }

    INLINE void finish(const i32 (&vector)[VECTOR], i32 pixel, u32 filter, int count) const {
        i32 sums[1][VECTOR];
        UNROLL for (int i = 0; i < VECTOR; i++) sums[0][i] = vector[i];
        finish(sums, {fetch_residual(pixel, filter, count)}, {pixel}, filter, count);
    }
};

// A residual of codes takes so few registers that it can arrive while the sums are formed.
constexpr bool FETCHES_EARLY = sizeof(RESIDUAL) == 1 && ALIGNED;

template <int WIDTH> struct Fragment : Sums<WIDTH> {
    Words<RESIDUAL> residuals[2][Sums<WIDTH>::PIECES];
};

// Under split-K only one block `leads`. Calls `wait` before it reads what earlier kernels wrote.
template <int WIDTH, int COUNT, class Wait>
INLINE void start_sums(const Epilogue& epilogue, Fragment<WIDTH> (&slabs)[COUNT], const i32 (&pixels)[COUNT][2],
                       u32 filter, int count, bool leads, Wait wait) {
    wait();
    const i32 offset = OFFSET && leads ? -i32(*epilogue.image_zero_point) : 0;
    UNROLL for (int row = 0; row < 2 * COUNT; row++) {
        Fragment<WIDTH>& slab = slabs[row / 2];
        const i32 pixel = pixels[row / 2][row % 2];
        const i32* weight_sums = epilogue.weight_sums_at(pixel) + filter;
        UNROLL for (int piece = 0; piece < slab.PIECES; piece++) {
            const int column = slab.column(piece);
            i32 weights[VECTOR] = {};
            if (OFFSET) epilogue.load_filters(weights, weight_sums + column);
            UNROLL for (int i = 0; i < VECTOR; i++) slab.at(row % 2, piece, i) = offset * weights[i];
            if (FETCHES_EARLY) slab.residuals[row % 2][piece] = epilogue.fetch_residual(pixel, filter + column, count - column);
        }
    }
}

template <int WIDTH, int COUNT>
INLINE void finish_sums(const Epilogue& epilogue, Fragment<WIDTH> (&slabs)[COUNT], const i32 (&pixels)[COUNT][2],
                        u32 filter, int count) {
    UNROLL for (int piece = 0; piece < Sums<WIDTH>::PIECES; piece++) {
        const int column = Sums<WIDTH>::column(piece);
        i32 sums[2 * COUNT][VECTOR], rows[2 * COUNT];
        Words<RESIDUAL> residuals[2 * COUNT];
        UNROLL for (int row = 0; row < 2 * COUNT; row++) {
            slabs[row / 2].read(sums[row], row % 2, piece);
            rows[row] = pixels[row / 2][row % 2];
            residuals[row] = FETCHES_EARLY ? slabs[row / 2].residuals[row % 2][piece]
                                           : epilogue.fetch_residual(rows[row], filter + column, count - column);
        }
        epilogue.finish(sums, residuals, rows, filter + column, count - column);
    }
}

//! The three transforms of F(4, 3) at the points 0, 1, -1, 2, -2 and infinity, in whole numbers.
//!
//! The filter's is 24 times the usual one, but for its last point, whose missing 4 the products' transform supplies.

use std::arch::x86_64::*;

use crate::backend::cpu::simd::avx2::Avx2;
use crate::backend::cpu::simd::avx512::Avx512;
use crate::backend::cpu::simd::integers::IntegerIsa;
use crate::backend::cpu::simd::intrinsics;

/// Along both axes, the transformed weights are at most so many times the greatest weight.
pub const WEIGHT_GAIN: i32 = 12 * 12;
/// Sums come out 24 x 24 = 9 x 64 times as large, and wrap around. The 9 has an inverse, and the 64 costs six bits.
pub const SUM_LIMIT: i32 = 1 << 25;
const INVERSE_OF_NINE: i32 = 0x38e3_8e39;

/// Lanes of int16, and what the words of the products need. All of it wraps around.
pub trait Lanes: IntegerIsa {
    fn splat_short(self, short: i16) -> Self::Words;
    fn add_shorts(self, a: Self::Words, b: Self::Words) -> Self::Words;
    fn subtract_shorts(self, a: Self::Words, b: Self::Words) -> Self::Words;
    fn quadruple_shorts(self, shorts: Self::Words) -> Self::Words;
    fn subtract_words(self, a: Self::Words, b: Self::Words) -> Self::Words;
    fn quadruple_words(self, words: Self::Words) -> Self::Words;
    fn divide_by_64(self, words: Self::Words) -> Self::Words;

    /// An unsigned byte for each int16.
    ///
    /// # Safety
    /// `2 * LANES` bytes are readable at `source`.
    unsafe fn load_as_shorts(self, source: *const u8) -> Self::Words;
}

impl Lanes for Avx2 {
    intrinsics! {
        fn splat_short(self, short: i16) -> __m256i { _mm256_set1_epi16(short) }
        fn add_shorts(self, a: __m256i, b: __m256i) -> __m256i { _mm256_add_epi16(a, b) }
        fn subtract_shorts(self, a: __m256i, b: __m256i) -> __m256i { _mm256_sub_epi16(a, b) }
        fn quadruple_shorts(self, shorts: __m256i) -> __m256i { _mm256_slli_epi16::<2>(shorts) }
        fn subtract_words(self, a: __m256i, b: __m256i) -> __m256i { _mm256_sub_epi32(a, b) }
        fn quadruple_words(self, words: __m256i) -> __m256i { _mm256_slli_epi32::<2>(words) }
        fn divide_by_64(self, words: __m256i) -> __m256i { _mm256_srai_epi32::<6>(words) }
    }

    #[inline(always)]
    unsafe fn load_as_shorts(self, source: *const u8) -> __m256i {
        // SAFETY: the caller vouches for the memory.
        unsafe { _mm256_cvtepu8_epi16(_mm_loadu_si128(source.cast())) }
    }
}

impl Lanes for Avx512 {
    intrinsics! {
        fn splat_short(self, short: i16) -> __m512i { _mm512_set1_epi16(short) }
        fn add_shorts(self, a: __m512i, b: __m512i) -> __m512i { _mm512_add_epi16(a, b) }
        fn subtract_shorts(self, a: __m512i, b: __m512i) -> __m512i { _mm512_sub_epi16(a, b) }
        fn quadruple_shorts(self, shorts: __m512i) -> __m512i { _mm512_slli_epi16::<2>(shorts) }
        fn subtract_words(self, a: __m512i, b: __m512i) -> __m512i { _mm512_sub_epi32(a, b) }
        fn quadruple_words(self, words: __m512i) -> __m512i { _mm512_slli_epi32::<2>(words) }
        fn divide_by_64(self, words: __m512i) -> __m512i { _mm512_srai_epi32::<6>(words) }
    }

    #[inline(always)]
    unsafe fn load_as_shorts(self, source: *const u8) -> __m512i {
        // SAFETY: the caller vouches for the memory.
        unsafe { _mm512_cvtepu8_epi16(_mm256_loadu_si256(source.cast())) }
    }
}

/// The rows of the filter's transform.
pub const TAP_FACTORS: [[i16; 3]; 6] = [[6, 0, 0], [-4, -4, -4], [-4, 4, -4], [1, 2, 4], [1, -2, 4], [0, 0, 6]];

/// At most ten times the greatest pixel. Equal pixels give -6 times one of them at point 1, and 0 elsewhere.
#[inline(always)]
pub fn of_pixels<I: Lanes>(isa: I, d: [I::Words; 6]) -> [I::Words; 6] {
    let even_step = isa.subtract_shorts(d[4], d[2]);
    let odd_step = isa.subtract_shorts(d[3], d[1]);
    let twice_odd_step = isa.add_shorts(odd_step, odd_step);
    let even = isa.subtract_shorts(d[4], isa.quadruple_shorts(d[2]));
    let odd = isa.subtract_shorts(d[3], isa.quadruple_shorts(d[1]));
    [
        isa.add_shorts(isa.quadruple_shorts(isa.subtract_shorts(d[0], d[2])), even_step),
        isa.add_shorts(even, odd),
        isa.subtract_shorts(even, odd),
        isa.add_shorts(even_step, twice_odd_step),
        isa.subtract_shorts(even_step, twice_odd_step),
        isa.subtract_shorts(isa.subtract_shorts(d[5], d[3]), isa.quadruple_shorts(odd_step)),
    ]
}

#[inline(always)]
pub fn of_products<I: Lanes>(isa: I, m: [I::Words; 6]) -> [I::Words; 4] {
    let near_sum = isa.add_words(m[1], m[2]);
    let near_difference = isa.subtract_words(m[1], m[2]);
    let far_sum = isa.add_words(m[3], m[4]);
    let far_difference = isa.subtract_words(m[3], m[4]);
    let twice_far_difference = isa.add_words(far_difference, far_difference);
    [
        isa.add_words(isa.add_words(m[0], near_sum), far_sum),
        isa.add_words(near_difference, twice_far_difference),
        isa.add_words(near_sum, isa.quadruple_words(far_sum)),
        isa.add_words(near_difference, isa.quadruple_words(isa.add_words(twice_far_difference, m[5]))),
    ]
}

/// The true sums, from products that were transformed along both axes.
#[inline(always)]
pub fn unscaled<I: Lanes>(isa: I, words: I::Words) -> I::Words {
    isa.divide_by_64(isa.multiply_words(words, isa.splat_word(INVERSE_OF_NINE)))
}

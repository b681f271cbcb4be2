//! Words with AVX2 and AVX-512, with and without VNNI.

use std::arch::asm;
use std::arch::x86_64::*;

use super::columns::Columns;
use super::{Dot, IntegerIsa, Operands, PlainDot};
use crate::backend::cpu::simd::avx2::{Avx2, F32x8};
use crate::backend::cpu::simd::avx512::{Avx512, F32x16, first_lanes};
use crate::backend::cpu::simd::intrinsics;

impl IntegerIsa for Avx2 {
    type Words = __m256i;

    intrinsics! {
        fn splat_word(self, word: i32) -> __m256i { _mm256_set1_epi32(word) }
        fn add_words(self, a: __m256i, b: __m256i) -> __m256i { _mm256_add_epi32(a, b) }
        fn multiply_words(self, a: __m256i, b: __m256i) -> __m256i { _mm256_mullo_epi32(a, b) }
        fn and_words(self, a: __m256i, b: __m256i) -> __m256i { _mm256_and_si256(a, b) }
        fn xor_words(self, a: __m256i, b: __m256i) -> __m256i { _mm256_xor_si256(a, b) }
        fn drop_nibble(self, words: __m256i) -> __m256i { _mm256_srli_epi32::<4>(words) }
        fn to_floats(self, words: __m256i) -> F32x8 { F32x8(_mm256_cvtepi32_ps(words)) }
        fn to_words(self, floats: F32x8) -> __m256i { _mm256_cvtps_epi32(floats.0) }
    }

    #[inline(always)]
    unsafe fn load_words(self, source: *const i32) -> __m256i {
        // SAFETY: the caller vouches for the memory.
        unsafe { _mm256_loadu_si256(source.cast()) }
    }

    #[inline(always)]
    unsafe fn store_words(self, words: __m256i, target: *mut i32) {
        // SAFETY: the caller vouches for the memory.
        unsafe { _mm256_storeu_si256(target.cast(), words) }
    }

    #[inline(always)]
    unsafe fn load_bytes(self, source: *const u8) -> __m256i {
        // SAFETY: the caller vouches for the memory.
        unsafe { _mm256_cvtepu8_epi32(_mm_loadu_si64(source)) }
    }

    #[inline(always)]
    unsafe fn store_bytes(self, words: __m256i, target: *mut u8) {
        // SAFETY: the caller vouches for the memory.
        unsafe {
            let lowest = _mm256_shuffle_epi8(words, _mm256_set1_epi32(0x0c08_0400));
            let bytes = _mm_unpacklo_epi32(_mm256_castsi256_si128(lowest), _mm256_extracti128_si256::<1>(lowest));
            _mm_storeu_si64(target, bytes);
        }
    }

    #[inline(always)]
    unsafe fn store_codes(self, steps: [__m256i; 4], zero_point: i32, target: *mut u8) {
        // SAFETY: the caller vouches for the memory.
        unsafe {
            // Packing keeps to each half of a vector.
            let order = _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7);
            _mm256_storeu_si256(target.cast(), _mm256_permutevar8x32_epi32(self.codes(steps, zero_point as u8), order));
        }
    }
}

impl Dot for Avx2 {
    type Isa = Self;
    const OPERANDS: Operands = Operands::Widened;
    const HAS_MANY_REGISTERS: bool = false;

    #[inline(always)]
    fn isa(self) -> Self {
        self
    }

    #[inline(always)]
    unsafe fn load_weights(self, source: *const u8) -> __m256i {
        // SAFETY: the caller vouches for the memory.
        unsafe { _mm256_cvtepi8_epi16(_mm_loadu_si128(source.cast())) }
    }

    intrinsics! {
        fn add_products(self, sums: __m256i, first: __m256i, second: __m256i) -> __m256i {
            _mm256_add_epi32(sums, _mm256_madd_epi16(first, second))
        }
        fn add_nibble_products(self, sums: __m256i, nibbles: __m256i, signed: __m256i) -> __m256i {
            _mm256_add_epi16(sums, _mm256_maddubs_epi16(nibbles, signed))
        }
        fn complete_nibble_sums(self, sums: __m256i) -> __m256i { _mm256_madd_epi16(sums, _mm256_set1_epi16(1)) }
    }
}

impl PlainDot for Avx2 {
    intrinsics! {
        fn widen_bytes(self, bytes: __m256i) -> [__m256i; 2] {
            [_mm256_srai_epi16::<8>(_mm256_slli_epi16::<8>(bytes)), _mm256_srai_epi16::<8>(bytes)]
        }
    }
}

impl IntegerIsa for Avx512 {
    type Words = __m512i;
    const MASKS_BYTES: bool = true;

    intrinsics! {
        fn splat_word(self, word: i32) -> __m512i { _mm512_set1_epi32(word) }
        fn add_words(self, a: __m512i, b: __m512i) -> __m512i { _mm512_add_epi32(a, b) }
        fn multiply_words(self, a: __m512i, b: __m512i) -> __m512i { _mm512_mullo_epi32(a, b) }
        fn and_words(self, a: __m512i, b: __m512i) -> __m512i { _mm512_and_si512(a, b) }
        fn xor_words(self, a: __m512i, b: __m512i) -> __m512i { _mm512_xor_si512(a, b) }
        fn drop_nibble(self, words: __m512i) -> __m512i { _mm512_srli_epi32::<4>(words) }
        fn to_floats(self, words: __m512i) -> F32x16 { F32x16(_mm512_cvtepi32_ps(words)) }
        fn to_words(self, floats: F32x16) -> __m512i { _mm512_cvtps_epi32(floats.0) }
    }

    #[inline(always)]
    unsafe fn load_words(self, source: *const i32) -> __m512i {
        // SAFETY: the caller vouches for the memory.
        unsafe { _mm512_loadu_si512(source.cast()) }
    }

    #[inline(always)]
    unsafe fn store_words(self, words: __m512i, target: *mut i32) {
        // SAFETY: the caller vouches for the memory.
        unsafe { _mm512_storeu_si512(target.cast(), words) }
    }

    #[inline(always)]
    unsafe fn load_bytes(self, source: *const u8) -> __m512i {
        // SAFETY: the caller vouches for the memory.
        unsafe { _mm512_cvtepu8_epi32(_mm_loadu_si128(source.cast())) }
    }

    #[inline(always)]
    unsafe fn store_bytes(self, words: __m512i, target: *mut u8) {
        // SAFETY: the caller vouches for the memory.
        unsafe { _mm_storeu_si128(target.cast(), _mm512_cvtepi32_epi8(words)) }
    }

    #[inline(always)]
    unsafe fn load_bytes_up_to(self, source: *const u8, count: usize) -> __m512i {
        // SAFETY: the caller vouches for the bytes that the mask lets through.
        unsafe { _mm512_cvtepu8_epi32(_mm_maskz_loadu_epi8(first_lanes(count), source.cast())) }
    }

    #[inline(always)]
    unsafe fn store_bytes_up_to(self, words: __m512i, target: *mut u8, count: usize) {
        // SAFETY: the caller vouches for the bytes that the mask lets through.
        unsafe { _mm_mask_storeu_epi8(target.cast(), first_lanes(count), _mm512_cvtepi32_epi8(words)) }
    }

    #[inline(always)]
    unsafe fn store_codes(self, steps: [__m512i; 4], zero_point: i32, target: *mut u8) {
        // SAFETY: the caller vouches for the memory.
        unsafe {
            // Packing keeps to each quarter of a vector.
            let order = _mm512_setr_epi32(0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15);
            _mm512_storeu_si512(target.cast(), _mm512_permutexvar_epi32(order, self.codes(steps, zero_point as u8)));
        }
    }
}

impl Dot for Avx512 {
    type Isa = Self;
    const OPERANDS: Operands = Operands::Widened;
    const HAS_MANY_REGISTERS: bool = true;

    #[inline(always)]
    fn isa(self) -> Self {
        self
    }

    #[inline(always)]
    unsafe fn load_weights(self, source: *const u8) -> __m512i {
        // SAFETY: the caller vouches for the memory.
        unsafe { _mm512_cvtepi8_epi16(_mm256_loadu_si256(source.cast())) }
    }

    intrinsics! {
        fn add_products(self, sums: __m512i, first: __m512i, second: __m512i) -> __m512i {
            _mm512_add_epi32(sums, _mm512_madd_epi16(first, second))
        }
        fn add_nibble_products(self, sums: __m512i, nibbles: __m512i, signed: __m512i) -> __m512i {
            _mm512_add_epi16(sums, _mm512_maddubs_epi16(nibbles, signed))
        }
        fn complete_nibble_sums(self, sums: __m512i) -> __m512i { _mm512_madd_epi16(sums, _mm512_set1_epi16(1)) }
    }
}

impl PlainDot for Avx512 {
    intrinsics! {
        fn widen_bytes(self, bytes: __m512i) -> [__m512i; 2] {
            [_mm512_srai_epi16::<8>(_mm512_slli_epi16::<8>(bytes)), _mm512_srai_epi16::<8>(bytes)]
        }
    }
}

/// Written out, since the compiler splits the intrinsic into two instructions.
///
/// # Safety
/// The CPU has these features.
#[inline]
#[target_feature(enable = "avxvnni")]
fn avx_dpwssd(mut sums: __m256i, first: __m256i, second: __m256i) -> __m256i {
    // SAFETY: the function has the instruction, which touches only these registers.
    unsafe {
        asm!("{{vex}} vpdpwssd {0}, {1}, {2}", inout(ymm_reg) sums, in(ymm_reg) first, in(ymm_reg) second,
            options(pure, nomem, nostack, preserves_flags));
    }
    sums
}

/// # Safety
/// As for [`avx_dpwssd`].
#[inline]
#[target_feature(enable = "avx512vnni")]
fn avx512_dpwssd(mut sums: __m512i, first: __m512i, second: __m512i) -> __m512i {
    // SAFETY: the function has the instruction, which touches only these registers.
    unsafe {
        asm!("vpdpwssd {0}, {1}, {2}", inout(zmm_reg) sums, in(zmm_reg) first, in(zmm_reg) second,
            options(pure, nomem, nostack, preserves_flags));
    }
    sums
}

#[derive(Clone, Copy, Debug)]
pub struct AvxVnni(Avx2);

impl AvxVnni {
    pub fn detect(isa: Avx2) -> Option<Self> {
        is_x86_feature_detected!("avxvnni").then_some(Self(isa))
    }
}

impl Dot for AvxVnni {
    type Isa = Avx2;
    const OPERANDS: Operands = Operands::Mixed;
    const HAS_MANY_REGISTERS: bool = false;

    #[inline(always)]
    fn isa(self) -> Avx2 {
        self.0
    }

    #[inline(never)]
    fn enter<R>(self, body: impl FnOnce() -> R) -> R {
        /// # Safety
        /// The CPU has these features.
        #[target_feature(enable = "avx2,fma,f16c,avxvnni")]
        fn vnni<R>(body: impl FnOnce() -> R) -> R {
            body()
        }
        // SAFETY: the family's proof and `detect` found these features.
        unsafe { vnni(body) }
    }

    intrinsics! {
        fn add_products(self, sums: __m256i, first: __m256i, second: __m256i) -> __m256i { _mm256_dpbusd_avx_epi32(sums, first, second) }
        fn add_short_products(self, sums: __m256i, first: __m256i, second: __m256i) -> __m256i { avx_dpwssd(sums, first, second) }
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Avx512Vnni(Avx512);

impl Avx512Vnni {
    pub fn detect(isa: Avx512) -> Option<Self> {
        is_x86_feature_detected!("avx512vnni").then_some(Self(isa))
    }
}

impl Dot for Avx512Vnni {
    type Isa = Avx512;
    const OPERANDS: Operands = Operands::Mixed;
    const HAS_MANY_REGISTERS: bool = true;

    #[inline(always)]
    fn isa(self) -> Avx512 {
        self.0
    }

    #[inline(never)]
    fn enter<R>(self, body: impl FnOnce() -> R) -> R {
        /// # Safety
        /// The CPU has these features.
        #[target_feature(enable = "avx512f,avx512dq,avx512bw,avx512vl,avx512vnni")]
        fn vnni<R>(body: impl FnOnce() -> R) -> R {
            body()
        }
        // SAFETY: the family's proof and `detect` found these features.
        unsafe { vnni(body) }
    }

    intrinsics! {
        fn add_products(self, sums: __m512i, first: __m512i, second: __m512i) -> __m512i { _mm512_dpbusd_epi32(sums, first, second) }
        fn add_short_products(self, sums: __m512i, first: __m512i, second: __m512i) -> __m512i { avx512_dpwssd(sums, first, second) }
    }
}

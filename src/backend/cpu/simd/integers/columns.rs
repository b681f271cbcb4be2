//! Moves between vectors of bytes, one for each channel, and four vectors of words, one for each channel.
//!
//! Shuffles keep to each 16 bytes of a vector, so the words have an order of their own: [`channel_of`].

#[cfg(target_arch = "aarch64")]
use std::arch::aarch64::*;
#[cfg(target_arch = "x86_64")]
use std::arch::x86_64::*;

use super::IntegerIsa;
use crate::backend::cpu::simd::intrinsics;
#[cfg(target_arch = "aarch64")]
use crate::backend::cpu::simd::neon::Neon;
#[cfg(target_arch = "x86_64")]
use crate::backend::cpu::simd::{avx2::Avx2, avx512::Avx512};

/// The byte that a lane of one of the four vectors of words stands for.
pub const fn channel_of(vector: usize, lane: usize) -> usize {
    lane / 4 * 16 + vector * 4 + lane % 4
}

pub trait Columns: IntegerIsa {
    /// The fewest bytes that can be loaded or stored.
    const FEWEST_BYTES: usize = 4 * Self::LANES;

    /// Each word holds its channel's byte of each row, and then an arbitrary one.
    fn columns(self, rows: [Self::Words; 3]) -> [Self::Words; 4];

    /// The lowest byte of each word plus `zero_point`, for words that fit 16 bits.
    fn codes(self, steps: [Self::Words; 4], zero_point: u8) -> Self::Words;

    /// # Safety
    /// `count` bytes are readable. It is at least [`Self::FEWEST_BYTES`], and at most a vector.
    #[inline(always)]
    unsafe fn load_channels(self, source: *const u8, _count: usize) -> Self::Words {
        // SAFETY: passed on to the caller.
        unsafe { self.load_words(source.cast()) }
    }

    /// # Safety
    /// As for [`Self::load_channels`], and they are writable.
    #[inline(always)]
    unsafe fn store_channels(self, codes: Self::Words, target: *mut u8, _count: usize) {
        // SAFETY: passed on to the caller.
        unsafe { self.store_words(codes, target.cast()) }
    }
}

#[cfg(target_arch = "x86_64")]
impl Columns for Avx2 {
    intrinsics! {
        fn columns(self, rows: [__m256i; 3]) -> [__m256i; 4] {
            let [top, middle, bottom] = rows;
            let low = (_mm256_unpacklo_epi8(top, middle), _mm256_unpacklo_epi8(bottom, bottom));
            let high = (_mm256_unpackhi_epi8(top, middle), _mm256_unpackhi_epi8(bottom, bottom));
            [
                _mm256_unpacklo_epi16(low.0, low.1),
                _mm256_unpackhi_epi16(low.0, low.1),
                _mm256_unpacklo_epi16(high.0, high.1),
                _mm256_unpackhi_epi16(high.0, high.1),
            ]
        }
        fn codes(self, steps: [__m256i; 4], zero_point: u8) -> __m256i {
            let lowest_bytes = _mm256_set1_epi16(0xff);
            let low = _mm256_and_si256(_mm256_packs_epi32(steps[0], steps[1]), lowest_bytes);
            let high = _mm256_and_si256(_mm256_packs_epi32(steps[2], steps[3]), lowest_bytes);
            _mm256_add_epi8(_mm256_packus_epi16(low, high), _mm256_set1_epi8(zero_point as i8))
        }
    }
}

#[cfg(target_arch = "x86_64")]
impl Columns for Avx512 {
    const FEWEST_BYTES: usize = 1;

    intrinsics! {
        fn columns(self, rows: [__m512i; 3]) -> [__m512i; 4] {
            let [top, middle, bottom] = rows;
            let low = (_mm512_unpacklo_epi8(top, middle), _mm512_unpacklo_epi8(bottom, bottom));
            let high = (_mm512_unpackhi_epi8(top, middle), _mm512_unpackhi_epi8(bottom, bottom));
            [
                _mm512_unpacklo_epi16(low.0, low.1),
                _mm512_unpackhi_epi16(low.0, low.1),
                _mm512_unpacklo_epi16(high.0, high.1),
                _mm512_unpackhi_epi16(high.0, high.1),
            ]
        }
        fn codes(self, steps: [__m512i; 4], zero_point: u8) -> __m512i {
            let lowest_bytes = _mm512_set1_epi16(0xff);
            let low = _mm512_and_si512(_mm512_packs_epi32(steps[0], steps[1]), lowest_bytes);
            let high = _mm512_and_si512(_mm512_packs_epi32(steps[2], steps[3]), lowest_bytes);
            _mm512_add_epi8(_mm512_packus_epi16(low, high), _mm512_set1_epi8(zero_point as i8))
        }
    }

    #[inline(always)]
    unsafe fn load_channels(self, source: *const u8, count: usize) -> __m512i {
        // SAFETY: the caller vouches for the bytes that the mask lets through.
        unsafe { _mm512_maskz_loadu_epi8(u64::MAX >> (64 - count), source.cast()) }
    }

    #[inline(always)]
    unsafe fn store_channels(self, codes: __m512i, target: *mut u8, count: usize) {
        // SAFETY: the caller vouches for the bytes that the mask lets through.
        unsafe { _mm512_mask_storeu_epi8(target.cast(), u64::MAX >> (64 - count), codes) }
    }
}

#[cfg(target_arch = "aarch64")]
impl Columns for Neon {
    intrinsics! {
        fn columns(self, rows: [int32x4_t; 3]) -> [int32x4_t; 4] {
            let top = vreinterpretq_u8_s32(rows[0]);
            let middle = vreinterpretq_u8_s32(rows[1]);
            let bottom = vreinterpretq_u8_s32(rows[2]);
            let low = (vreinterpretq_u16_u8(vzip1q_u8(top, middle)), vreinterpretq_u16_u8(vzip1q_u8(bottom, bottom)));
            let high = (vreinterpretq_u16_u8(vzip2q_u8(top, middle)), vreinterpretq_u16_u8(vzip2q_u8(bottom, bottom)));
            [
                vreinterpretq_s32_u16(vzip1q_u16(low.0, low.1)),
                vreinterpretq_s32_u16(vzip2q_u16(low.0, low.1)),
                vreinterpretq_s32_u16(vzip1q_u16(high.0, high.1)),
                vreinterpretq_s32_u16(vzip2q_u16(high.0, high.1)),
            ]
        }
        fn codes(self, steps: [int32x4_t; 4], zero_point: u8) -> int32x4_t {
            let low = vuzp1q_s16(vreinterpretq_s16_s32(steps[0]), vreinterpretq_s16_s32(steps[1]));
            let high = vuzp1q_s16(vreinterpretq_s16_s32(steps[2]), vreinterpretq_s16_s32(steps[3]));
            let bytes = vuzp1q_u8(vreinterpretq_u8_s16(low), vreinterpretq_u8_s16(high));
            vreinterpretq_s32_u8(vaddq_u8(bytes, vdupq_n_u8(zero_point)))
        }
    }
}

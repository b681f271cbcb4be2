//! Words on 64-bit Arm, with and without `sdot`.

use std::arch::aarch64::*;
use std::arch::{asm, is_aarch64_feature_detected};

use super::{Dot, IntegerIsa, Operands};
use crate::backend::cpu::simd::intrinsics;
use crate::backend::cpu::simd::neon::{F32x4, Neon};

impl IntegerIsa for Neon {
    type Words = int32x4_t;

    intrinsics! {
        fn splat_word(self, word: i32) -> int32x4_t { vdupq_n_s32(word) }
        fn add_words(self, a: int32x4_t, b: int32x4_t) -> int32x4_t { vaddq_s32(a, b) }
        fn multiply_words(self, a: int32x4_t, b: int32x4_t) -> int32x4_t { vmulq_s32(a, b) }
        fn and_words(self, a: int32x4_t, b: int32x4_t) -> int32x4_t { vandq_s32(a, b) }
        fn xor_words(self, a: int32x4_t, b: int32x4_t) -> int32x4_t { veorq_s32(a, b) }
        fn drop_nibble(self, words: int32x4_t) -> int32x4_t {
            vreinterpretq_s32_u32(vshrq_n_u32::<4>(vreinterpretq_u32_s32(words)))
        }
        fn to_floats(self, words: int32x4_t) -> F32x4 { F32x4(vcvtq_f32_s32(words)) }
        fn to_words(self, floats: F32x4) -> int32x4_t { vcvtnq_s32_f32(floats.0) }
    }

    #[inline(always)]
    unsafe fn load_words(self, source: *const i32) -> int32x4_t {
        // SAFETY: the caller vouches for the memory.
        unsafe { source.cast::<int32x4_t>().read_unaligned() }
    }

    #[inline(always)]
    unsafe fn store_words(self, words: int32x4_t, target: *mut i32) {
        // SAFETY: the caller vouches for the memory.
        unsafe { target.cast::<int32x4_t>().write_unaligned(words) }
    }

    #[inline(always)]
    unsafe fn load_bytes(self, source: *const u8) -> int32x4_t {
        // SAFETY: the caller vouches for the memory.
        unsafe {
            let bytes = vreinterpret_u8_u32(vdup_n_u32(source.cast::<u32>().read_unaligned()));
            vreinterpretq_s32_u32(vmovl_u16(vget_low_u16(vmovl_u8(bytes))))
        }
    }

    #[inline(always)]
    unsafe fn store_bytes(self, words: int32x4_t, target: *mut u8) {
        // SAFETY: the caller vouches for the memory.
        unsafe {
            let halves = vmovn_s32(words);
            let bytes = vmovn_s16(vcombine_s16(halves, halves));
            target.cast::<u32>().write_unaligned(vget_lane_u32::<0>(vreinterpret_u32_s8(bytes)));
        }
    }
}

impl Dot for Neon {
    type Isa = Self;
    const OPERANDS: Operands = Operands::Signed;
    const HAS_MANY_REGISTERS: bool = false;

    #[inline(always)]
    fn isa(self) -> Self {
        self
    }

    intrinsics! {
        fn add_products(self, sums: int32x4_t, first: int32x4_t, second: int32x4_t) -> int32x4_t {
            let first = vreinterpretq_s8_s32(first);
            let second = vreinterpretq_s8_s32(second);
            let low = vpaddlq_s16(vmull_s8(vget_low_s8(first), vget_low_s8(second)));
            let high = vpaddlq_s16(vmull_high_s8(first, second));
            vaddq_s32(sums, vpaddq_s32(low, high))
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub struct NeonDot(Neon);

impl NeonDot {
    pub fn detect(isa: Neon) -> Option<Self> {
        is_aarch64_feature_detected!("dotprod").then_some(Self(isa))
    }
}

/// Written out, since its intrinsic is not stable.
///
/// # Safety
/// The CPU has these features.
#[inline]
#[target_feature(enable = "neon,dotprod")]
fn sdot(mut sums: int32x4_t, first: int32x4_t, second: int32x4_t) -> int32x4_t {
    // SAFETY: the function has the instruction, which touches only these registers.
    unsafe {
        asm!("sdot {0:v}.4s, {1:v}.16b, {2:v}.16b", inout(vreg) sums, in(vreg) first, in(vreg) second,
            options(pure, nomem, nostack, preserves_flags));
    }
    sums
}

impl Dot for NeonDot {
    type Isa = Neon;
    const OPERANDS: Operands = Operands::Signed;
    const HAS_MANY_REGISTERS: bool = true;

    #[inline(always)]
    fn isa(self) -> Neon {
        self.0
    }

    #[inline(never)]
    fn enter<R>(self, body: impl FnOnce() -> R) -> R {
        /// # Safety
        /// The CPU has these features.
        #[target_feature(enable = "neon,dotprod")]
        fn dotprod<R>(body: impl FnOnce() -> R) -> R {
            body()
        }
        // SAFETY: `detect` found the feature.
        unsafe { dotprod(body) }
    }

    intrinsics! {
        fn add_products(self, sums: int32x4_t, first: int32x4_t, second: int32x4_t) -> int32x4_t {
            sdot(sums, first, second)
        }
    }
}

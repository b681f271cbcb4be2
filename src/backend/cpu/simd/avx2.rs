//! Eight lanes and 16 registers, with fused multiply-add.

use std::arch::x86_64::*;

use super::{Isa, Vector, intrinsics, operators};

#[derive(Clone, Copy, Debug)]
pub struct Avx2(());

#[derive(Clone, Copy)]
pub struct F32x8(pub(super) __m256);

/// # Safety
/// The CPU has AVX.
#[target_feature(enable = "avx")]
#[inline]
fn in_register(mut vector: __m256) -> __m256 {
    // SAFETY: it has no instruction.
    unsafe { std::arch::asm!("/* {0} */", inout(ymm_reg) vector, options(nostack, preserves_flags)) };
    vector
}

impl Avx2 {
    pub fn detect() -> Option<Self> {
        let present =
            is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma") && is_x86_feature_detected!("f16c");
        present.then_some(Self(()))
    }
}

impl Isa for Avx2 {
    type Vector = F32x8;
    const LANES: usize = 8;

    #[inline(never)]
    fn enter<R>(self, body: impl FnOnce() -> R) -> R {
        /// # Safety
        /// The CPU has these features.
        #[target_feature(enable = "avx2,fma,f16c")]
        fn avx2<R>(body: impl FnOnce() -> R) -> R {
            body()
        }
        // SAFETY: `detect` found these features.
        unsafe { avx2(body) }
    }

    intrinsics! {
        fn splat(self, value: f32) -> F32x8 { F32x8(_mm256_set1_ps(value)) }
    }

    #[inline(always)]
    unsafe fn load(self, source: *const f32) -> F32x8 {
        // SAFETY: the caller vouches for the memory.
        F32x8(unsafe { _mm256_loadu_ps(source) })
    }

    #[inline(always)]
    unsafe fn load_bfloat16(self, source: *const u16) -> F32x8 {
        // SAFETY: the caller vouches for the memory.
        F32x8(unsafe {
            _mm256_castsi256_ps(_mm256_slli_epi32::<16>(_mm256_cvtepu16_epi32(_mm_loadu_si128(source.cast()))))
        })
    }

    #[inline(always)]
    unsafe fn load_float16(self, source: *const u16) -> F32x8 {
        // SAFETY: the caller vouches for the memory.
        F32x8(unsafe { _mm256_cvtph_ps(_mm_loadu_si128(source.cast())) })
    }

    #[inline(always)]
    unsafe fn load_partial(self, source: *const f32, count: usize) -> F32x8 {
        // SAFETY: lanes outside the mask are not read.
        unsafe {
            let mask = _mm256_cmpgt_epi32(_mm256_set1_epi32(count as i32), _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7));
            F32x8(_mm256_maskload_ps(source, mask))
        }
    }
}

operators!(F32x8: Add add _mm256_add_ps, Sub sub _mm256_sub_ps, Mul mul _mm256_mul_ps, Div div _mm256_div_ps,
    BitAnd bitand _mm256_and_ps, BitOr bitor _mm256_or_ps, BitXor bitxor _mm256_xor_ps);

impl Vector for F32x8 {
    type Mask = __m256;

    #[inline(always)]
    unsafe fn store(self, target: *mut f32) {
        // SAFETY: the caller vouches for the memory.
        unsafe { _mm256_storeu_ps(target, self.0) }
    }

    /// In pieces of 4, 2 and 1, since a masked store takes dozens of micro-operations on AMD.
    #[inline(always)]
    unsafe fn store_partial(self, mut target: *mut f32, count: usize) {
        // SAFETY: the pieces add up to `count`, for which the caller vouches.
        unsafe {
            if count == 8 {
                return self.store(target);
            }
            let mut rest = _mm256_castps256_ps128(self.0);
            if count & 4 != 0 {
                _mm_storeu_ps(target, rest);
                target = target.add(4);
                rest = _mm256_extractf128_ps::<1>(self.0);
            }
            if count & 2 != 0 {
                _mm_storeu_si64(target.cast(), _mm_castps_si128(rest));
                target = target.add(2);
                rest = _mm_movehl_ps(rest, rest);
            }
            if count & 1 != 0 {
                _mm_store_ss(target, rest);
            }
        }
    }

    intrinsics! {
        fn constant(self, value: f32) -> Self { Self(_mm256_set1_ps(value)) }
        fn mul_add(self, factor: Self, addend: Self) -> Self { Self(_mm256_fmadd_ps(self.0, factor.0, addend.0)) }
        fn settled(self) -> Self { Self(in_register(self.0)) }
        fn at_least(self, bound: Self) -> Self { Self(_mm256_max_ps(bound.0, self.0)) }
        fn at_most(self, bound: Self) -> Self { Self(_mm256_min_ps(bound.0, self.0)) }
        fn sqrt(self) -> Self { Self(_mm256_sqrt_ps(self.0)) }
        fn floor(self) -> Self { Self(_mm256_floor_ps(self.0)) }
        fn ceil(self) -> Self { Self(_mm256_ceil_ps(self.0)) }
        fn trunc(self) -> Self { Self(_mm256_round_ps::<{ _MM_FROUND_TO_ZERO }>(self.0)) }
        fn round_half_even(self) -> Self { Self(_mm256_round_ps::<{ _MM_FROUND_TO_NEAREST_INT }>(self.0)) }
        fn bits_to_exponent(self) -> Self {
            Self(_mm256_castsi256_ps(_mm256_slli_epi32::<23>(_mm256_castps_si256(self.0))))
        }
        fn exponent_to_bits(self) -> Self {
            Self(_mm256_castsi256_ps(_mm256_srli_epi32::<23>(_mm256_castps_si256(self.0))))
        }
        fn less(self, other: Self) -> __m256 { _mm256_cmp_ps::<_CMP_LT_OQ>(self.0, other.0) }
        fn less_equal(self, other: Self) -> __m256 { _mm256_cmp_ps::<_CMP_LE_OQ>(self.0, other.0) }
        fn equal(self, other: Self) -> __m256 { _mm256_cmp_ps::<_CMP_EQ_OQ>(self.0, other.0) }
        fn select(mask: __m256, if_true: Self, if_false: Self) -> Self {
            Self(_mm256_blendv_ps(if_false.0, if_true.0, mask))
        }
        fn sum(self) -> f32 {
            let four = _mm_add_ps(_mm256_castps256_ps128(self.0), _mm256_extractf128_ps::<1>(self.0));
            let two = _mm_add_ps(four, _mm_movehl_ps(four, four));
            _mm_cvtss_f32(_mm_add_ss(two, _mm_movehdup_ps(two)))
        }
        fn greatest(self) -> f32 {
            let four = _mm_max_ps(_mm256_castps256_ps128(self.0), _mm256_extractf128_ps::<1>(self.0));
            let two = _mm_max_ps(four, _mm_movehl_ps(four, four));
            _mm_cvtss_f32(_mm_max_ss(two, _mm_movehdup_ps(two)))
        }
    }
}

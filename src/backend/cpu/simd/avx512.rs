//! Sixteen lanes and 32 registers.

use std::arch::asm;
use std::arch::x86_64::*;

use super::{Isa, Vector, intrinsics, operators};

/// A small build can have no such value, so the compiler drops every kernel that takes one.
#[cfg(small)]
type Proof = std::convert::Infallible;
#[cfg(not(small))]
type Proof = ();

#[derive(Clone, Copy, Debug)]
pub struct Avx512(Proof);

#[derive(Clone, Copy)]
pub struct F32x16(pub(super) __m512);

impl Avx512 {
    #[cfg(small)]
    pub fn detect() -> Option<Self> {
        None
    }

    #[cfg(not(small))]
    pub fn detect() -> Option<Self> {
        let present = is_x86_feature_detected!("avx512f")
            && is_x86_feature_detected!("avx512dq")
            && is_x86_feature_detected!("avx512bw")
            && is_x86_feature_detected!("avx512vl");
        present.then_some(Self(()))
    }
}

/// # Safety
/// The CPU has AVX-512.
#[target_feature(enable = "avx512f")]
#[inline]
fn in_register(mut vector: __m512) -> __m512 {
    // SAFETY: it has no instruction.
    unsafe { asm!("/* {0} */", inout(zmm_reg) vector, options(nostack, preserves_flags)) };
    vector
}

// The bfloat16 instructions are written out, so that kernels with and without them can share their generic code.
impl F32x16 {
    /// The lanes of `self` and then of `high` as bfloat16, two to a lane.
    ///
    /// # Safety
    /// The CPU has AVX-512 BF16.
    #[inline]
    #[target_feature(enable = "avx512f")]
    pub unsafe fn to_bf16_with(self, high: Self) -> Self {
        let both;
        // SAFETY: passed on to the caller.
        unsafe {
            asm!("vcvtne2ps2bf16 {}, {}, {}", lateout(zmm_reg) both, in(zmm_reg) high.0, in(zmm_reg) self.0,
                options(pure, nomem, nostack, preserves_flags));
        }
        Self(both)
    }

    /// Adds to each lane the two products of the bfloat16 pairs in that lane of `a` and `b`.
    ///
    /// # Safety
    /// The CPU has AVX-512 BF16.
    #[inline]
    #[target_feature(enable = "avx512f")]
    pub unsafe fn add_bf16_products(mut self, a: Self, b: Self) -> Self {
        // SAFETY: passed on to the caller.
        unsafe {
            asm!("vdpbf16ps {}, {}, {}", inout(zmm_reg) self.0, in(zmm_reg) a.0, in(zmm_reg) b.0,
                options(pure, nomem, nostack, preserves_flags));
        }
        self
    }

    /// The sum of each vector's lanes, in the first eight lanes and again in the last.
    #[inline(always)]
    pub fn sums_of_eight([a, b, c, d, e, f, g, h]: [Self; 8]) -> Self {
        // SAFETY: a vector exists only on a CPU that has its instructions.
        unsafe {
            macro_rules! fold {
                ($low:expr, $high:expr, $a:expr, $b:expr) => {{
                    let a = $a;
                    let b = $b;
                    _mm512_add_ps($low(a, b), $high(a, b))
                }};
            }
            macro_rules! fold_four {
                ($a:ident, $b:ident, $c:ident, $d:ident) => {
                    fold!(
                        _mm512_shuffle_ps::<0x44>,
                        _mm512_shuffle_ps::<0xee>,
                        fold!(_mm512_unpacklo_ps, _mm512_unpackhi_ps, $a.0, $b.0),
                        fold!(_mm512_unpacklo_ps, _mm512_unpackhi_ps, $c.0, $d.0)
                    )
                };
            }
            let first = fold_four!(a, b, c, d);
            let second = fold_four!(e, f, g, h);
            let halves = fold!(_mm512_shuffle_f32x4::<0x88>, _mm512_shuffle_f32x4::<0xdd>, first, second);
            Self(fold!(_mm512_shuffle_f32x4::<0x88>, _mm512_shuffle_f32x4::<0xdd>, halves, halves))
        }
    }

    /// For positive, normal lanes.
    #[inline(always)]
    pub fn power_of_two_near_root(self) -> Self {
        // SAFETY: a vector exists only on a CPU that has its instructions.
        unsafe {
            let doubled = _mm512_add_epi32(_mm512_castps_si512(self.0), _mm512_set1_epi32(128 << 23));
            Self(_mm512_castsi512_ps(_mm512_slli_epi32::<23>(_mm512_srli_epi32::<24>(doubled))))
        }
    }

    #[inline(always)]
    pub fn inverse_of_power_of_two(self) -> Self {
        // SAFETY: a vector exists only on a CPU that has its instructions.
        unsafe {
            Self(_mm512_castsi512_ps(_mm512_sub_epi32(_mm512_set1_epi32(254 << 23), _mm512_castps_si512(self.0))))
        }
    }
}

#[inline(always)]
pub(super) fn first_lanes(count: usize) -> __mmask16 {
    ((1u32 << count.min(16)) - 1) as __mmask16
}

impl Isa for Avx512 {
    type Vector = F32x16;
    const LANES: usize = 16;
    const HAS_MASKS: bool = true;

    #[inline(never)]
    fn enter<R>(self, body: impl FnOnce() -> R) -> R {
        /// # Safety
        /// The CPU has these features.
        #[target_feature(enable = "avx512f,avx512dq,avx512bw,avx512vl")]
        fn avx512<R>(body: impl FnOnce() -> R) -> R {
            body()
        }
        // SAFETY: `detect` found these features.
        unsafe { avx512(body) }
    }

    intrinsics! {
        fn splat(self, value: f32) -> F32x16 { F32x16(_mm512_set1_ps(value)) }
    }

    #[inline(always)]
    unsafe fn load(self, source: *const f32) -> F32x16 {
        // SAFETY: the caller vouches for the memory.
        F32x16(unsafe { _mm512_loadu_ps(source) })
    }

    #[inline(always)]
    unsafe fn load_bfloat16(self, source: *const u16) -> F32x16 {
        // SAFETY: the caller vouches for the memory.
        F32x16(unsafe {
            _mm512_castsi512_ps(_mm512_slli_epi32::<16>(_mm512_cvtepu16_epi32(_mm256_loadu_si256(source.cast()))))
        })
    }

    #[inline(always)]
    unsafe fn load_float16(self, source: *const u16) -> F32x16 {
        // SAFETY: the caller vouches for the memory.
        F32x16(unsafe { _mm512_cvtph_ps(_mm256_loadu_si256(source.cast())) })
    }

    #[inline(always)]
    unsafe fn load_partial(self, source: *const f32, count: usize) -> F32x16 {
        // SAFETY: lanes outside the mask are not read.
        F32x16(unsafe { _mm512_maskz_loadu_ps(first_lanes(count), source) })
    }

    /// A mask is cheaper than a branch.
    #[inline(always)]
    unsafe fn load_up_to(self, source: *const f32, count: usize) -> F32x16 {
        // SAFETY: passed on to the caller.
        unsafe { self.load_partial(source, count) }
    }
}

operators!(F32x16: Add add _mm512_add_ps, Sub sub _mm512_sub_ps, Mul mul _mm512_mul_ps, Div div _mm512_div_ps,
    BitAnd bitand _mm512_and_ps, BitOr bitor _mm512_or_ps, BitXor bitxor _mm512_xor_ps);

impl Vector for F32x16 {
    type Mask = __mmask16;

    #[inline(always)]
    unsafe fn store(self, target: *mut f32) {
        // SAFETY: the caller vouches for the memory.
        unsafe { _mm512_storeu_ps(target, self.0) }
    }

    #[inline(always)]
    unsafe fn store_partial(self, target: *mut f32, count: usize) {
        // SAFETY: lanes outside the mask are not written.
        unsafe { _mm512_mask_storeu_ps(target, first_lanes(count), self.0) }
    }

    #[inline(always)]
    unsafe fn store_up_to(self, target: *mut f32, count: usize) {
        // SAFETY: passed on to the caller.
        unsafe { self.store_partial(target, count) }
    }

    intrinsics! {
        fn constant(self, value: f32) -> Self { Self(_mm512_set1_ps(value)) }
        fn mul_add(self, factor: Self, addend: Self) -> Self { Self(_mm512_fmadd_ps(self.0, factor.0, addend.0)) }
        fn settled(self) -> Self { Self(in_register(self.0)) }
        fn at_least(self, bound: Self) -> Self { Self(_mm512_max_ps(bound.0, self.0)) }
        fn at_most(self, bound: Self) -> Self { Self(_mm512_min_ps(bound.0, self.0)) }
        fn sqrt(self) -> Self { Self(_mm512_sqrt_ps(self.0)) }
        fn floor(self) -> Self { Self(_mm512_roundscale_ps::<{ _MM_FROUND_TO_NEG_INF }>(self.0)) }
        fn ceil(self) -> Self { Self(_mm512_roundscale_ps::<{ _MM_FROUND_TO_POS_INF }>(self.0)) }
        fn trunc(self) -> Self { Self(_mm512_roundscale_ps::<{ _MM_FROUND_TO_ZERO }>(self.0)) }
        fn round_half_even(self) -> Self { Self(_mm512_roundscale_ps::<{ _MM_FROUND_TO_NEAREST_INT }>(self.0)) }
        fn bits_to_exponent(self) -> Self {
            Self(_mm512_castsi512_ps(_mm512_slli_epi32::<23>(_mm512_castps_si512(self.0))))
        }
        fn exponent_to_bits(self) -> Self {
            Self(_mm512_castsi512_ps(_mm512_srli_epi32::<23>(_mm512_castps_si512(self.0))))
        }
        fn less(self, other: Self) -> __mmask16 { _mm512_cmp_ps_mask::<_CMP_LT_OQ>(self.0, other.0) }
        fn less_equal(self, other: Self) -> __mmask16 { _mm512_cmp_ps_mask::<_CMP_LE_OQ>(self.0, other.0) }
        fn equal(self, other: Self) -> __mmask16 { _mm512_cmp_ps_mask::<_CMP_EQ_OQ>(self.0, other.0) }
        fn select(mask: __mmask16, if_true: Self, if_false: Self) -> Self {
            Self(_mm512_mask_blend_ps(mask, if_false.0, if_true.0))
        }
        fn sum(self) -> f32 { _mm512_reduce_add_ps(self.0) }
        fn greatest(self) -> f32 { _mm512_reduce_max_ps(self.0) }
    }
}

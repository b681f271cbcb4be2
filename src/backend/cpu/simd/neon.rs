//! Four lanes and 32 registers.

use std::arch::aarch64::*;

use super::{Isa, Vector, intrinsics, operators};

#[derive(Clone, Copy, Debug)]
pub struct Neon(());

#[derive(Clone, Copy)]
pub struct F32x4(pub(super) float32x4_t);

impl Neon {
    pub fn detect() -> Option<Self> {
        cfg!(target_feature = "neon").then_some(Self(()))
    }
}

impl F32x4 {
    /// # Safety
    /// Four float16 are writable at `target`.
    #[inline(always)]
    pub unsafe fn store_as_float16(self, target: *mut u16) {
        let halves: uint16x4_t;
        // SAFETY: every 64-bit Arm CPU has the instruction, and the caller vouches for the memory.
        unsafe {
            std::arch::asm!("fcvtn {0:v}.4h, {1:v}.4s", lateout(vreg) halves, in(vreg) self.0,
                options(pure, nomem, nostack, preserves_flags));
            vst1_u16(target, halves);
        }
    }
}

impl Isa for Neon {
    type Vector = F32x4;
    const LANES: usize = 4;

    #[inline(never)]
    fn enter<R>(self, body: impl FnOnce() -> R) -> R {
        body()
    }

    intrinsics! {
        fn splat(self, value: f32) -> F32x4 { F32x4(vdupq_n_f32(value)) }
    }

    #[inline(always)]
    unsafe fn load(self, source: *const f32) -> F32x4 {
        // SAFETY: the caller vouches for the memory.
        F32x4(unsafe { vld1q_f32(source) })
    }
}

/// Defines an operation on the bits of floats by its twin on integers.
macro_rules! bitwise {
    ($($name:ident $intrinsic:ident),+) => {$(
        /// # Safety
        /// The CPU has NEON.
        #[inline]
        #[target_feature(enable = "neon")]
        fn $name(a: float32x4_t, b: float32x4_t) -> float32x4_t {
            vreinterpretq_f32_u32($intrinsic(vreinterpretq_u32_f32(a), vreinterpretq_u32_f32(b)))
        }
    )+};
}
bitwise!(and vandq_u32, or vorrq_u32, xor veorq_u32);

operators!(F32x4: Add add vaddq_f32, Sub sub vsubq_f32, Mul mul vmulq_f32, Div div vdivq_f32,
    BitAnd bitand and, BitOr bitor or, BitXor bitxor xor);

impl Vector for F32x4 {
    type Mask = uint32x4_t;

    #[inline(always)]
    unsafe fn store(self, target: *mut f32) {
        // SAFETY: the caller vouches for the memory.
        unsafe { vst1q_f32(target, self.0) }
    }

    intrinsics! {
        fn constant(self, value: f32) -> Self { Self(vdupq_n_f32(value)) }
        fn mul_add(self, factor: Self, addend: Self) -> Self { Self(vfmaq_f32(addend.0, self.0, factor.0)) }
        fn at_least(self, bound: Self) -> Self { Self(vmaxq_f32(self.0, bound.0)) }
        fn at_most(self, bound: Self) -> Self { Self(vminq_f32(self.0, bound.0)) }
        fn sqrt(self) -> Self { Self(vsqrtq_f32(self.0)) }
        fn floor(self) -> Self { Self(vrndmq_f32(self.0)) }
        fn ceil(self) -> Self { Self(vrndpq_f32(self.0)) }
        fn trunc(self) -> Self { Self(vrndq_f32(self.0)) }
        fn round_half_even(self) -> Self { Self(vrndnq_f32(self.0)) }
        fn bits_to_exponent(self) -> Self {
            Self(vreinterpretq_f32_u32(vshlq_n_u32::<23>(vreinterpretq_u32_f32(self.0))))
        }
        fn exponent_to_bits(self) -> Self {
            Self(vreinterpretq_f32_u32(vshrq_n_u32::<23>(vreinterpretq_u32_f32(self.0))))
        }
        fn less(self, other: Self) -> uint32x4_t { vcltq_f32(self.0, other.0) }
        fn less_equal(self, other: Self) -> uint32x4_t { vcleq_f32(self.0, other.0) }
        fn equal(self, other: Self) -> uint32x4_t { vceqq_f32(self.0, other.0) }
        fn select(mask: uint32x4_t, if_true: Self, if_false: Self) -> Self {
            Self(vbslq_f32(mask, if_true.0, if_false.0))
        }
        fn sum(self) -> f32 { vaddvq_f32(self.0) }
        fn greatest(self) -> f32 { vmaxvq_f32(self.0) }
    }
}

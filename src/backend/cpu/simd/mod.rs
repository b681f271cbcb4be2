//! Lets a kernel be written once, generic over an [`Isa`], and compiled for each family of CPUs.
//!
//! Only detection makes an `Isa` value, and only an `Isa` makes a [`Vector`], so arithmetic is safe. Everything
//! between [`with_isa!`] and an intrinsic must be `#[inline(always)]`, closures too: a function that stays out of line
//! loses the target features, and is then right but many times slower.

#[cfg(all(target_arch = "x86_64", target_os = "linux"))]
pub mod amx;
#[cfg(target_arch = "x86_64")]
pub(super) mod avx2;
#[cfg(target_arch = "x86_64")]
pub(super) mod avx512;
pub mod integers;
#[cfg(target_arch = "aarch64")]
mod lane_steps;
pub mod math;
#[cfg(target_arch = "aarch64")]
mod neon;
mod portable;
mod transpose;

use std::ops::{Add, BitAnd, BitOr, BitXor, Div, Mul, Sub};

#[cfg(target_arch = "x86_64")]
pub use avx512::Avx512;
pub use transpose::{Block, transpose};
#[cfg(target_arch = "aarch64")]
pub use {lane_steps::lane_steps, neon::Neon};

use crate::backend::CpuIsa;

/// The most lanes of any [`Isa`].
pub const MAX_LANES: usize = 16;

/// Proof that the CPU has a family of instructions.
pub trait Isa: Copy + Send + Sync + 'static {
    type Vector: Vector;
    /// Floats in a vector.
    const LANES: usize;
    /// Whether loading or storing part of a vector costs no more than the whole.
    const HAS_MASKS: bool = false;
    /// Whether rarer shapes of kernels are worth code of their own. A fallback keeps the library small instead.
    const IS_TUNED: bool = true;

    /// Calls `body`, an `#[inline(always)]` closure, in a function of its own that may use these instructions.
    /// Implementations are `#[inline(never)]` themselves, since that is not heeded on a function with target features.
    fn enter<R>(self, body: impl FnOnce() -> R) -> R;

    fn splat(self, value: f32) -> Self::Vector;

    /// # Safety
    /// `LANES` floats are readable at `source`, which need not be aligned.
    unsafe fn load(self, source: *const f32) -> Self::Vector;

    /// The first `count` lanes from memory, and zeros in the others.
    ///
    /// # Safety
    /// `count <= LANES`, and so many floats are readable at `source`.
    #[inline(never)]
    unsafe fn load_partial(self, source: *const f32, count: usize) -> Self::Vector {
        let mut lanes = [0.0; MAX_LANES];
        // SAFETY: the caller vouches for `count`, and `lanes` holds any vector.
        unsafe {
            source.copy_to_nonoverlapping(lanes.as_mut_ptr(), count);
            self.load(lanes.as_ptr())
        }
    }

    /// A whole vector if `count` reaches `LANES`, else as [`Isa::load_partial`].
    ///
    /// # Safety
    /// The lesser of `count` and `LANES` floats are readable at `source`.
    #[inline(always)]
    unsafe fn load_up_to(self, source: *const f32, count: usize) -> Self::Vector {
        // SAFETY: passed on to the caller.
        unsafe { if count >= Self::LANES { self.load(source) } else { self.load_partial(source, count) } }
    }

    /// Widens a vector of bfloat16.
    ///
    /// # Safety
    /// `LANES` of them are readable at `source`.
    #[inline(always)]
    unsafe fn load_bfloat16(self, source: *const u16) -> Self::Vector {
        let mut lanes = [0.0; MAX_LANES];
        for (index, lane) in lanes[..Self::LANES].iter_mut().enumerate() {
            // SAFETY: passed on to the caller.
            *lane = f32::from_bits(u32::from(unsafe { *source.add(index) }) << 16);
        }
        self.read(&lanes)
    }

    /// Widens a vector of finite float16.
    ///
    /// # Safety
    /// `LANES` of them are readable at `source`.
    #[inline(always)]
    unsafe fn load_float16(self, source: *const u16) -> Self::Vector {
        const LEAST_NORMAL: u32 = 0x400;
        const SUBNORMAL_STEP: f32 = 1.0 / (1 << 24) as f32;
        const EXPONENT_BIASES_APART: u32 = (127 - 15) << 23;
        let mut lanes = [0.0; MAX_LANES];
        for (index, lane) in lanes[..Self::LANES].iter_mut().enumerate() {
            // SAFETY: passed on to the caller.
            let bits = u32::from(unsafe { *source.add(index) });
            let size = bits & 0x7fff;
            let subnormal = (size as f32 * SUBNORMAL_STEP).to_bits();
            let size = if size < LEAST_NORMAL { subnormal } else { (size << 13) + EXPONENT_BIASES_APART };
            *lane = f32::from_bits(size | (bits & 0x8000) << 16);
        }
        self.read(&lanes)
    }

    /// The start of a slice, with zeros past its end.
    #[inline(always)]
    fn read(self, source: &[f32]) -> Self::Vector {
        // SAFETY: no more than the slice is read.
        unsafe { self.load_up_to(source.as_ptr(), source.len()) }
    }

    #[inline(always)]
    fn zero(self) -> Self::Vector {
        self.splat(0.0)
    }
}

/// Lanes of float32. The bit operators work on their representation.
pub trait Vector:
    Copy
    + Add<Output = Self>
    + Sub<Output = Self>
    + Mul<Output = Self>
    + Div<Output = Self>
    + BitAnd<Output = Self>
    + BitOr<Output = Self>
    + BitXor<Output = Self>
{
    /// A truth value for each lane.
    type Mask: Copy;

    /// A vector of the same type with `value` in every lane.
    fn constant(self, value: f32) -> Self;

    /// # Safety
    /// A whole vector is writable at `target`, which need not be aligned.
    unsafe fn store(self, target: *mut f32);

    /// Stores the first `count` lanes.
    ///
    /// # Safety
    /// `count` is at most the number of lanes, and so many floats are writable at `target`.
    #[inline(never)]
    unsafe fn store_partial(self, target: *mut f32, count: usize) {
        let mut lanes = [0.0; MAX_LANES];
        // SAFETY: `lanes` holds any vector, and the caller vouches for `count`.
        unsafe {
            self.store(lanes.as_mut_ptr());
            target.copy_from_nonoverlapping(lanes.as_ptr(), count);
        }
    }

    /// Stores `count` lanes, or all if there are fewer.
    ///
    /// # Safety
    /// So many floats are writable at `target`.
    #[inline(always)]
    unsafe fn store_up_to(self, target: *mut f32, count: usize) {
        // SAFETY: passed on to the caller.
        unsafe { if count >= size_of::<Self>() / 4 { self.store(target) } else { self.store_partial(target, count) } }
    }

    /// Overwrites the start of a slice with as many lanes as fit.
    #[inline(always)]
    fn write(self, target: &mut [f32]) {
        // SAFETY: no more than the slice is written.
        unsafe { self.store_up_to(target.as_mut_ptr(), target.len()) }
    }

    /// `self * factor + addend`, rounded once where the CPU can.
    fn mul_add(self, factor: Self, addend: Self) -> Self;
    /// The same vector, which the compiler must have in a register at this point. That keeps it from interleaving the
    /// steps of an unrolled loop until the registers run out.
    #[inline(always)]
    fn settled(self) -> Self {
        self
    }
    /// The greater of `self` and `bound`. A NaN in `self` is passed on; one in `bound` may not be.
    fn at_least(self, bound: Self) -> Self;
    /// The lesser of `self` and `bound`, with NaN as in [`Vector::at_least`].
    fn at_most(self, bound: Self) -> Self;
    fn sqrt(self) -> Self;
    fn floor(self) -> Self;
    fn ceil(self) -> Self;
    fn trunc(self) -> Self;
    fn round_half_even(self) -> Self;
    /// Moves each lane's bits up by the width of the mantissa.
    fn bits_to_exponent(self) -> Self;
    /// Moves each lane's bits down by the width of the mantissa.
    fn exponent_to_bits(self) -> Self;

    /// Comparisons are false where either side is NaN.
    fn less(self, other: Self) -> Self::Mask;
    fn less_equal(self, other: Self) -> Self::Mask;
    fn equal(self, other: Self) -> Self::Mask;
    fn select(mask: Self::Mask, if_true: Self, if_false: Self) -> Self;

    /// The sum of the lanes.
    fn sum(self) -> f32;
    /// The greatest lane; NaN may or may not be passed on.
    fn greatest(self) -> f32;

    #[inline(always)]
    fn abs(self) -> Self {
        self & self.constant(f32::from_bits(0x7fff_ffff))
    }

    #[inline(always)]
    fn negated(self) -> Self {
        self ^ self.constant(-0.0)
    }
}

/// Asks for the cache line at `address`, which need not be valid, to be brought into the second-level cache.
#[inline(always)]
pub fn prefetch(address: *const f32) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch never faults.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T1 }>(address.cast());
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: a prefetch never faults.
    unsafe {
        std::arch::asm!("prfm pldl2keep, [{}]", in(reg) address, options(nostack, readonly, preserves_flags));
    }
    let _ = address;
}

/// As [`prefetch`], for a line that is about to be written. Other cores give their copies up now, not at the store.
#[inline(always)]
pub fn prefetch_for_writing(address: *const f32) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch never faults, and CPUs without this one pass over it.
    unsafe {
        std::arch::asm!("prefetchw [{}]", in(reg) address, options(nostack, readonly, preserves_flags));
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: a prefetch never faults.
    unsafe {
        std::arch::asm!("prfm pstl2keep, [{}]", in(reg) address, options(nostack, readonly, preserves_flags));
    }
    let _ = address;
}

/// The same address, in a register of its own. Intel's cores split an instruction in two if its address adds an index.
#[inline(always)]
#[allow(clippy::pointers_in_nomem_asm_block, unused_mut, reason = "nothing is read, and only x86-64 needs it")]
pub fn unindexed(mut address: *const f32) -> *const f32 {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: it has no instruction.
    unsafe {
        std::arch::asm!("/* {0} */", inout(reg) address, options(pure, nomem, nostack, preserves_flags));
    }
    address
}

/// Copies a few floats without the cost of a call.
///
/// # Safety
/// As for [`std::ptr::copy_nonoverlapping`].
#[inline(always)]
pub unsafe fn copy<I: Isa>(isa: I, source: *const f32, target: *mut f32, count: usize) {
    let mut at = 0;
    while at < count {
        // SAFETY: passed on to the caller.
        unsafe { isa.load_up_to(source.add(at), count - at).store_up_to(target.add(at), count - at) };
        at += I::LANES;
    }
}

/// Copies `rows` rows of `count` floats. Each side comes with its pitch.
///
/// # Safety
/// As for [`copy`], for each row.
#[inline(always)]
pub unsafe fn copy_rows<I: Isa>(
    isa: I,
    (mut source, source_pitch): (*const f32, usize),
    (mut target, target_pitch): (*mut f32, usize),
    rows: usize,
    count: usize,
) {
    let in_pairs = count - count % (2 * I::LANES);
    for _ in 0..rows {
        // SAFETY: passed on to the caller.
        unsafe {
            let mut at = 0;
            while at < in_pairs {
                let first = isa.load(source.add(at)).settled();
                let second = isa.load(source.add(at + I::LANES));
                first.store(target.add(at));
                second.store(target.add(at + I::LANES));
                at += 2 * I::LANES;
            }
            copy(isa, source.add(at), target.add(at), count - at);
        }
        source = source.wrapping_add(source_pitch);
        target = target.wrapping_add(target_pitch);
    }
}

/// The family of kernels in use, with the proof that it can run.
#[derive(Clone, Copy, Debug)]
pub enum Simd {
    Portable(portable::Portable),
    #[cfg(target_arch = "x86_64")]
    Avx2(avx2::Avx2),
    #[cfg(target_arch = "x86_64")]
    Avx512(avx512::Avx512),
    #[cfg(target_arch = "aarch64")]
    Neon(neon::Neon),
}

impl Simd {
    /// Every family that this CPU runs, from the slowest to the fastest.
    pub fn available() -> Vec<Self> {
        let detected = [
            Some(Self::Portable(portable::Portable)),
            #[cfg(target_arch = "x86_64")]
            avx2::Avx2::detect().map(Self::Avx2),
            #[cfg(target_arch = "x86_64")]
            avx512::Avx512::detect().map(Self::Avx512),
            #[cfg(target_arch = "aarch64")]
            neon::Neon::detect().map(Self::Neon),
        ];
        detected.into_iter().flatten().collect()
    }

    /// The fastest family whose vectors are no wider than those of `highest`.
    pub fn best(highest: Option<CpuIsa>) -> Self {
        let rank = |family| match family {
            CpuIsa::Scalar => 0,
            CpuIsa::Neon => 1,
            CpuIsa::Avx2 => 2,
            CpuIsa::Avx512 => 3,
        };
        let allowed = |simd: &Self| highest.is_none_or(|highest| rank(simd.family()) <= rank(highest));
        Self::available().into_iter().rfind(allowed).unwrap_or(Self::Portable(portable::Portable))
    }

    pub fn family(self) -> CpuIsa {
        match self {
            Self::Portable(_) => CpuIsa::Scalar,
            #[cfg(target_arch = "x86_64")]
            Self::Avx2(_) => CpuIsa::Avx2,
            #[cfg(target_arch = "x86_64")]
            Self::Avx512(_) => CpuIsa::Avx512,
            #[cfg(target_arch = "aarch64")]
            Self::Neon(_) => CpuIsa::Neon,
        }
    }

    pub fn lanes(self) -> usize {
        match self.family() {
            CpuIsa::Scalar | CpuIsa::Neon => 4,
            CpuIsa::Avx2 => 8,
            CpuIsa::Avx512 => 16,
        }
    }
}

/// `with_isa!(simd, |isa| kernel(isa, ..))` compiles the expression once for each family, and runs that of `simd`.
macro_rules! with_isa {
    ($simd:expr, |$isa:ident| $body:expr) => {{
        use $crate::backend::cpu::simd::{Simd, outlined};
        match $simd {
            Simd::Portable($isa) => outlined!($isa, $body),
            #[cfg(target_arch = "x86_64")]
            Simd::Avx2($isa) => outlined!($isa, $body),
            #[cfg(target_arch = "x86_64")]
            Simd::Avx512($isa) => outlined!($isa, $body),
            #[cfg(target_arch = "aarch64")]
            Simd::Neon($isa) => outlined!($isa, $body),
        }
    }};
}
pub(crate) use with_isa;

/// `outlined!(isa, expression)` evaluates the expression through [`Isa::enter`].
macro_rules! outlined {
    ($isa:expr, $body:expr) => {
        $crate::backend::cpu::simd::Isa::enter(
            $isa,
            #[inline(always)]
            || $body,
        )
    };
}
pub(crate) use outlined;

/// Implements operators of a vector type that wraps a register, each by one intrinsic.
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
macro_rules! operators {
    ($vector:ident: $($operator:ident $method:ident $intrinsic:ident),+) => {$(
        impl std::ops::$operator for $vector {
            type Output = Self;

            #[inline(always)]
            fn $method(self, other: Self) -> Self {
                // SAFETY: a vector exists only on a CPU that has its instructions.
                Self(unsafe { $intrinsic(self.0, other.0) })
            }
        }
    )+};
}
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
use operators;

/// Defines methods whose bodies are intrinsics that touch no memory.
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
macro_rules! intrinsics {
    ($(fn $name:ident($($parameters:tt)*) -> $result:ty $body:block)+) => {$(
        #[inline(always)]
        fn $name($($parameters)*) -> $result {
            // SAFETY: a token or a vector exists only on a CPU that has its instructions.
            unsafe { $body }
        }
    )+};
}
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
pub(super) use intrinsics;

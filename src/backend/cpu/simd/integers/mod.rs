//! Integer lanes, and the dot products of bytes that the quantised microkernels are written over.
//!
//! No form saturates: `pmaddubsw` meets only operands that are small enough for its sums of 16 bits.

#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
pub mod columns;
#[cfg(target_arch = "aarch64")]
mod neon;
mod portable;
#[cfg(target_arch = "x86_64")]
mod x86;

use super::{Isa, MAX_LANES, Simd};
use crate::backend::CpuInt8;

/// A family's vectors as words: lanes of int32, which wrap.
pub trait IntegerIsa: Isa {
    type Words: Copy;
    /// Whether a few bytes are loaded or stored as quickly as a whole vector's.
    const MASKS_BYTES: bool = false;

    fn splat_word(self, word: i32) -> Self::Words;
    fn add_words(self, a: Self::Words, b: Self::Words) -> Self::Words;
    fn multiply_words(self, a: Self::Words, b: Self::Words) -> Self::Words;
    fn and_words(self, a: Self::Words, b: Self::Words) -> Self::Words;
    fn xor_words(self, a: Self::Words, b: Self::Words) -> Self::Words;
    /// Moves the bits of each word down by four, with zeros after them.
    fn drop_nibble(self, words: Self::Words) -> Self::Words;
    fn to_floats(self, words: Self::Words) -> Self::Vector;
    /// Rounds to nearest, ties to even. The floats are within the range of int32, or the result is arbitrary.
    fn to_words(self, floats: Self::Vector) -> Self::Words;

    /// # Safety
    /// A whole vector is readable at `source`, which need not be aligned.
    unsafe fn load_words(self, source: *const i32) -> Self::Words;

    /// # Safety
    /// A whole vector is writable at `target`, which need not be aligned.
    unsafe fn store_words(self, words: Self::Words, target: *mut i32);

    /// An unsigned byte for each word.
    ///
    /// # Safety
    /// `LANES` bytes are readable at `source`.
    unsafe fn load_bytes(self, source: *const u8) -> Self::Words;

    /// The lowest byte of each word.
    ///
    /// # Safety
    /// `LANES` bytes are writable at `target`.
    unsafe fn store_bytes(self, words: Self::Words, target: *mut u8);

    /// As [`Self::load_bytes`], with zeros after the first `count`.
    ///
    /// # Safety
    /// The lesser of `count` and `LANES` bytes are readable at `source`.
    #[inline(always)]
    unsafe fn load_bytes_up_to(self, source: *const u8, count: usize) -> Self::Words {
        // SAFETY: passed on to the caller.
        unsafe {
            if count >= Self::LANES {
                return self.load_bytes(source);
            }
            let mut bytes = [0; MAX_LANES];
            copy_few(source, bytes.as_mut_ptr(), count);
            self.load_bytes(bytes.as_ptr())
        }
    }

    /// The first `count` of what [`Self::store_bytes`] stores.
    ///
    /// # Safety
    /// The lesser of `count` and `LANES` bytes are writable at `target`.
    #[inline(always)]
    unsafe fn store_bytes_up_to(self, words: Self::Words, target: *mut u8, count: usize) {
        // SAFETY: passed on to the caller.
        unsafe {
            if count >= Self::LANES {
                return self.store_bytes(words, target);
            }
            let mut bytes = [0; MAX_LANES];
            self.store_bytes(words, bytes.as_mut_ptr());
            copy_few(bytes.as_ptr(), target, count);
        }
    }

    /// The lowest byte of each word plus `zero_point`, for four vectors of words that fit 16 bits.
    ///
    /// # Safety
    /// `4 * LANES` bytes are writable at `target`.
    #[inline(always)]
    unsafe fn store_codes(self, steps: [Self::Words; 4], zero_point: i32, target: *mut u8) {
        for (index, steps) in steps.into_iter().enumerate() {
            // SAFETY: passed on to the caller.
            unsafe {
                self.store_bytes(self.add_words(steps, self.splat_word(zero_point)), target.add(index * Self::LANES))
            };
        }
    }

    /// The word at `source` in every lane.
    ///
    /// # Safety
    /// Four bytes are readable at `source`, which need not be aligned.
    #[inline(always)]
    unsafe fn broadcast_word(self, source: *const u8) -> Self::Words {
        // SAFETY: passed on to the caller.
        self.splat_word(unsafe { source.cast::<i32>().read_unaligned() })
    }
}

/// Copies fewer than 16 bytes without a call, which would empty the vector registers.
///
/// # Safety
/// As for [`std::ptr::copy_nonoverlapping`].
#[inline(always)]
unsafe fn copy_few(source: *const u8, target: *mut u8, count: usize) {
    for piece in [8, 4, 2, 1] {
        if count & piece != 0 {
            let done = count & !(2 * piece - 1);
            // SAFETY: the pieces add up to `count`.
            unsafe { target.add(done).copy_from_nonoverlapping(source.add(done), piece) };
        }
    }
}

/// What a word of each operand of a dot product holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Operands {
    /// Two int16.
    Widened,
    /// Four bytes: unsigned in the first operand, and signed in the second.
    Mixed,
    /// Four signed bytes.
    Signed,
}

impl Operands {
    /// The products that a lane sums at a time.
    pub const fn depth(self) -> usize {
        if matches!(self, Self::Widened) { 2 } else { 4 }
    }

    /// What the dot product takes an unsigned code less, which is also the bit to flip in it.
    pub const fn signed_offset(self) -> u8 {
        if matches!(self, Self::Signed) { 0x80 } else { 0 }
    }
}

pub type Words<D> = <<D as Dot>::Isa as IntegerIsa>::Words;

/// Proof that the CPU has a way of summing products of small integers, lane by lane.
pub trait Dot: Copy {
    type Isa: IntegerIsa;
    const OPERANDS: Operands;
    /// Whether there are 32 vector registers rather than 16.
    const HAS_MANY_REGISTERS: bool;
    /// The bytes for each lane that [`Dot::load_weights`] reads.
    const WEIGHT_BYTES: usize = Self::OPERANDS.depth();

    fn isa(self) -> Self::Isa;

    /// As [`Isa::enter`], with these instructions too.
    #[inline(always)]
    fn enter<R>(self, body: impl FnOnce() -> R) -> R {
        self.isa().enter(body)
    }

    /// An operand from [`Operands::depth`] bytes for each lane, which are signed if they have to be widened.
    ///
    /// # Safety
    /// So many bytes are readable at `source`.
    #[inline(always)]
    unsafe fn load_weights(self, source: *const u8) -> Words<Self> {
        // SAFETY: passed on to the caller.
        unsafe { self.isa().load_words(source.cast()) }
    }

    fn add_products(self, sums: Words<Self>, first: Words<Self>, second: Words<Self>) -> Words<Self>;

    /// The same for two int16 in each word, on a unit of x86.
    #[cfg(target_arch = "x86_64")]
    #[inline(always)]
    fn add_short_products(self, sums: Words<Self>, first: Words<Self>, second: Words<Self>) -> Words<Self> {
        self.add_products(sums, first, second)
    }

    /// Adds the products of four bytes below 16 and four signed ones to sums that have taken at most seven such steps
    /// from zero. They need [`Dot::complete_nibble_sums`] afterwards.
    #[inline(always)]
    fn add_nibble_products(self, sums: Words<Self>, nibbles: Words<Self>, signed: Words<Self>) -> Words<Self> {
        self.add_products(sums, nibbles, signed)
    }

    #[inline(always)]
    fn complete_nibble_sums(self, sums: Words<Self>) -> Words<Self> {
        sums
    }
}

/// A dot product of int16 whose weights are stored as such.
#[cfg(target_arch = "x86_64")]
#[derive(Clone, Copy)]
pub struct WideWeights<D>(pub D);

#[cfg(target_arch = "x86_64")]
impl<D: Dot> Dot for WideWeights<D> {
    type Isa = D::Isa;
    const OPERANDS: Operands = Operands::Widened;
    const HAS_MANY_REGISTERS: bool = D::HAS_MANY_REGISTERS;
    const WEIGHT_BYTES: usize = 4;

    #[inline(always)]
    fn isa(self) -> D::Isa {
        self.0.isa()
    }

    #[inline(always)]
    fn add_products(self, sums: Words<D>, first: Words<D>, second: Words<D>) -> Words<D> {
        self.0.add_short_products(sums, first, second)
    }

    #[inline(always)]
    fn enter<R>(self, body: impl FnOnce() -> R) -> R {
        self.0.enter(body)
    }
}

/// A dot product of int16, on a CPU that can also sum two products of bytes in 16 bits.
#[cfg(target_arch = "x86_64")]
pub trait PlainDot: Dot {
    /// The even signed bytes as int16, and the odd ones.
    fn widen_bytes(self, bytes: Words<Self>) -> [Words<Self>; 2];
}

/// The dot product in use, with the proof that it can run.
#[derive(Clone, Copy, Debug)]
pub enum DotUnit {
    Portable(super::portable::Portable),
    #[cfg(target_arch = "x86_64")]
    Avx2(super::avx2::Avx2),
    #[cfg(target_arch = "x86_64")]
    AvxVnni(x86::AvxVnni),
    #[cfg(target_arch = "x86_64")]
    Avx512(super::avx512::Avx512),
    #[cfg(target_arch = "x86_64")]
    Avx512Vnni(x86::Avx512Vnni),
    #[cfg(target_arch = "aarch64")]
    Neon(super::neon::Neon),
    #[cfg(target_arch = "aarch64")]
    NeonDot(neon::NeonDot),
}

impl DotUnit {
    /// The fastest of a family that `highest` allows.
    pub fn best(simd: Simd, highest: Option<CpuInt8>) -> Self {
        #[allow(unused_variables, reason = "the portable family has one form")]
        let may_dot = highest != Some(CpuInt8::Plain);
        match simd {
            Simd::Portable(isa) => Self::Portable(isa),
            #[cfg(target_arch = "x86_64")]
            Simd::Avx2(isa) => x86::AvxVnni::detect(isa).filter(|_| may_dot).map_or(Self::Avx2(isa), Self::AvxVnni),
            #[cfg(target_arch = "x86_64")]
            Simd::Avx512(isa) => {
                x86::Avx512Vnni::detect(isa).filter(|_| may_dot).map_or(Self::Avx512(isa), Self::Avx512Vnni)
            }
            #[cfg(target_arch = "aarch64")]
            Simd::Neon(isa) => neon::NeonDot::detect(isa).filter(|_| may_dot).map_or(Self::Neon(isa), Self::NeonDot),
        }
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Portable(_) => "portable",
            #[cfg(target_arch = "x86_64")]
            Self::Avx2(_) | Self::Avx512(_) => "plain",
            #[cfg(target_arch = "x86_64")]
            Self::AvxVnni(_) | Self::Avx512Vnni(_) => "vnni",
            #[cfg(target_arch = "aarch64")]
            Self::Neon(_) => "plain",
            #[cfg(target_arch = "aarch64")]
            Self::NeonDot(_) => "sdot",
        }
    }

    pub fn operands(self) -> Operands {
        fn of<D: Dot>(_: D) -> Operands {
            D::OPERANDS
        }
        with_dot!(self, |dot| of(dot))
    }

    pub fn lanes(self) -> usize {
        fn of<D: Dot>(_: D) -> usize {
            D::Isa::LANES
        }
        with_dot!(self, |dot| of(dot))
    }
}

/// `with_dot!(unit, |dot| kernel(dot, ..))` compiles the expression once for each [`Dot`], and runs that of `unit`.
macro_rules! with_dot {
    ($unit:expr, |$dot:ident| $body:expr) => {{
        use $crate::backend::cpu::simd::integers::{DotUnit, entered};
        match $unit {
            DotUnit::Portable($dot) => entered!($dot, $body),
            #[cfg(target_arch = "x86_64")]
            DotUnit::Avx2($dot) => entered!($dot, $body),
            #[cfg(target_arch = "x86_64")]
            DotUnit::AvxVnni($dot) => entered!($dot, $body),
            #[cfg(target_arch = "x86_64")]
            DotUnit::Avx512($dot) => entered!($dot, $body),
            #[cfg(target_arch = "x86_64")]
            DotUnit::Avx512Vnni($dot) => entered!($dot, $body),
            #[cfg(target_arch = "aarch64")]
            DotUnit::Neon($dot) => entered!($dot, $body),
            #[cfg(target_arch = "aarch64")]
            DotUnit::NeonDot($dot) => entered!($dot, $body),
        }
    }};
}
pub(crate) use with_dot;

/// `entered!(dot, expression)` evaluates the expression through [`Dot::enter`].
macro_rules! entered {
    ($dot:expr, $body:expr) => {
        $crate::backend::cpu::simd::integers::Dot::enter(
            $dot,
            #[inline(always)]
            || $body,
        )
    };
}
pub(crate) use entered;

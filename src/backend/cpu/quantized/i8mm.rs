//! The int8 GEMM on Arm's `smmla`, which multiplies two rows by two filters, eight deep.
//!
//! A strip is `[depth / 8, 4 filters, 8]`, so that each half of a step is one operand.

use std::arch::aarch64::*;
use std::arch::{asm, is_aarch64_feature_detected};

use super::SLAB;
use super::gemm::Product;
use crate::backend::cpu::simd::prefetch;

pub(super) const STEP: usize = 8;
pub(super) const TILE_ROWS: usize = 6;
const LANES: usize = 4;

/// Proof that the CPU has the instruction.
#[derive(Clone, Copy)]
pub struct I8mm(());

impl I8mm {
    pub fn detect() -> Option<Self> {
        is_aarch64_feature_detected!("i8mm").then_some(Self(()))
    }

    /// # Safety
    /// As for [`super::gemm::multiply`], with signed rows and a depth that is a multiple of [`STEP`].
    pub unsafe fn multiply(self, product: Product) {
        let mut strip = 0;
        while strip < product.strips {
            let strips = if product.strips - strip >= 4 { 4 } else { 1 };
            for row in (0..product.row_count).step_by(TILE_ROWS) {
                let part = Product {
                    rows: product.rows.wrapping_add(row * product.row_pitch),
                    row_count: TILE_ROWS.min(product.row_count - row),
                    weights: product.weights.wrapping_add(strip * product.strip_bytes),
                    initial: product.initial.wrapping_add(strip * LANES),
                    sums: product.sums.wrapping_add(row * SLAB + strip * LANES),
                    ..product
                };
                // SAFETY: passed on to the caller, and `self` proves the feature.
                unsafe {
                    match (part.row_count, strips) {
                        (..=2, 4) => tile::<1, 4>(part),
                        (_, 4) => tile::<3, 4>(part),
                        _ => tile::<3, 1>(part),
                    }
                }
            }
            strip += strips;
        }
    }
}

/// Written out, since its intrinsic is not stable. It is not `pure`, which keeps the compiler from loading all of a
/// step's operands first, for which the registers do not suffice.
///
/// # Safety
/// The CPU has these features.
#[inline]
#[target_feature(enable = "neon,i8mm")]
fn smmla(mut sums: int32x4_t, rows: int8x16_t, filters: int8x16_t) -> int32x4_t {
    // SAFETY: the function has the instruction, which touches only these registers.
    unsafe {
        asm!("smmla {0:v}.4s, {1:v}.16b, {2:v}.16b", inout(vreg) sums, in(vreg) rows, in(vreg) filters,
            options(nostack, preserves_flags));
    }
    sums
}

/// Up to `PAIRS` pairs of rows times `V` strips. The last row stands in for those that are missing.
///
/// # Safety
/// As for [`I8mm::multiply`], on a CPU with these features.
#[inline(never)]
#[target_feature(enable = "neon,i8mm")]
unsafe fn tile<const PAIRS: usize, const V: usize>(product: Product) {
    let row = |index: usize| product.rows.wrapping_add(index.min(product.row_count - 1) * product.row_pitch);
    let rows: [[*const i8; 2]; PAIRS] = std::array::from_fn(|pair| [row(2 * pair).cast(), row(2 * pair + 1).cast()]);
    let mut sums = [[[vdupq_n_s32(0); 2]; V]; PAIRS];
    // SAFETY: passed on to the caller.
    unsafe {
        let mut at = 0;
        while at < product.depth {
            let mut pairs = [vdupq_n_s8(0); PAIRS];
            for (pair, [upper, lower]) in pairs.iter_mut().zip(rows) {
                *pair = vcombine_s8(vld1_s8(upper.add(at)), vld1_s8(lower.add(at)));
            }
            let weights = product.weights.add(at * LANES);
            prefetch(weights.wrapping_add(V * product.strip_bytes + (V - 1) * at * LANES).cast());
            for strip in 0..V {
                let filters = weights.add(strip * product.strip_bytes).cast::<i8>();
                let halves = [vld1q_s8(filters), vld1q_s8(filters.add(2 * STEP))];
                for (half, filters) in halves.into_iter().enumerate() {
                    for (sums, pair) in sums.iter_mut().zip(pairs) {
                        sums[strip][half] = smmla(sums[strip][half], pair, filters);
                    }
                }
            }
            at += STEP;
        }
        for (pair, sums) in sums.into_iter().enumerate() {
            for (strip, [left, right]) in sums.into_iter().enumerate() {
                let initial = vld1q_s32(product.initial.add(strip * LANES));
                let upper = vcombine_s32(vget_low_s32(left), vget_low_s32(right));
                let lower = vcombine_s32(vget_high_s32(left), vget_high_s32(right));
                for (row, sums) in [(2 * pair, upper), (2 * pair + 1, lower)] {
                    if row < product.row_count {
                        vst1q_s32(product.sums.add(row * SLAB + strip * LANES), vaddq_s32(sums, initial));
                    }
                }
            }
        }
    }
}

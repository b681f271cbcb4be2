//! The int8 GEMM microkernel: exact int32 sums of a few rows of codes times a few strips of weights.
//!
//! A strip holds a vector's lanes of filters: a header, and then `[depth / d, lanes, d]` signed bytes, where `d` is what
//! a lane of the dot product sums at a time.

use super::SLAB;
use crate::backend::cpu::simd::integers::{
    Dot, DotUnit, IntegerIsa, Operands, SmallPairs, WideWeights, Words, entered, with_dot,
};
use crate::backend::cpu::simd::{Isa, prefetch};

/// 6 rows by 2 strips fill 16 registers, with the weights, a broadcast and a product; by 4 strips they fill 32.
pub(super) const TILE_ROWS: usize = 6;

/// How a unit that widens its operands is used. Any other has just one way.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Mode {
    Plain,
    SmallPairs,
    #[cfg_attr(not(target_arch = "x86_64"), allow(dead_code, reason = "integer Winograd is for x86-64"))]
    WideWeights,
}

/// One slab of a product.
#[derive(Clone, Copy)]
pub struct Product {
    /// As the dot product wants them.
    pub rows: *const u8,
    pub row_pitch: usize,
    pub row_count: usize,
    /// The codes of the first strip.
    pub weights: *const u8,
    pub strip_bytes: usize,
    pub strips: usize,
    /// A multiple of 4.
    pub depth: usize,
    /// What each filter's sums start from.
    pub initial: *const i32,
    /// With a pitch of [`SLAB`].
    pub sums: *mut i32,
}

/// # Safety
/// The product describes valid memory, and its sums are this thread's.
pub unsafe fn multiply(unit: DotUnit, mode: Mode, product: Product) {
    // SAFETY: passed on to the caller.
    with_dot!(unit, |dot| unsafe { in_mode(dot, mode, product) });
}

/// # Safety
/// As for [`multiply`].
#[inline(always)]
unsafe fn in_mode<D: Dot>(dot: D, mode: Mode, product: Product) {
    // SAFETY: passed on to the caller.
    unsafe {
        if const { matches!(D::OPERANDS, Operands::Widened) } {
            match mode {
                // The constant that it needs takes the registers of two rows.
                Mode::SmallPairs if !D::HAS_MANY_REGISTERS => return panels::<_, 4>(SmallPairs(dot), product),
                Mode::SmallPairs => return panels::<_, TILE_ROWS>(SmallPairs(dot), product),
                Mode::WideWeights => return panels::<_, TILE_ROWS>(WideWeights(dot), product),
                Mode::Plain => {}
            }
        }
        panels::<_, TILE_ROWS>(dot, product);
    }
}

/// # Safety
/// As for [`multiply`].
#[inline(always)]
unsafe fn panels<D: Dot, const R: usize>(dot: D, mut product: Product) {
    while product.strips > 0 {
        let strips = product.strips.min(if D::HAS_MANY_REGISTERS { 4 } else { 2 });
        // SAFETY: passed on to the caller.
        unsafe {
            match strips {
                4 if D::HAS_MANY_REGISTERS => entered!(dot, panel::<D, R, 4>(dot, product)),
                3 if D::HAS_MANY_REGISTERS => entered!(dot, panel::<D, R, 3>(dot, product)),
                2 => entered!(dot, panel::<D, R, 2>(dot, product)),
                _ => entered!(dot, panel::<D, R, 1>(dot, product)),
            }
        }
        product.strips -= strips;
        product.weights = product.weights.wrapping_add(strips * product.strip_bytes);
        product.initial = product.initial.wrapping_add(strips * D::Isa::LANES);
        product.sums = product.sums.wrapping_add(strips * D::Isa::LANES);
    }
}

/// Fetches the next panel's weights, a little at each step of each tile of this one.
struct Lookahead {
    next: *const u8,
    step: usize,
}

/// All rows times the first `V` strips.
///
/// # Safety
/// As for [`multiply`].
#[inline(always)]
unsafe fn panel<D: Dot, const R: usize, const V: usize>(dot: D, mut product: Product) {
    let step_bytes = 4 / D::OPERANDS.depth() * D::WEIGHT_BYTES * V * D::Isa::LANES;
    let step = step_bytes.div_ceil(product.row_count.div_ceil(R)).min(64);
    let mut ahead = Lookahead { next: product.weights.wrapping_add(V * product.strip_bytes), step };
    // SAFETY: passed on to the caller.
    unsafe {
        while product.row_count >= R {
            tile::<D, R, V>(dot, &mut product, &mut ahead);
        }
        match product.row_count {
            4.. if R > 4 => tile::<D, 4, V>(dot, &mut product, &mut ahead),
            2.. => tile::<D, 2, V>(dot, &mut product, &mut ahead),
            _ => {}
        }
        if product.row_count == 1 {
            tile::<D, 1, V>(dot, &mut product, &mut ahead);
        }
    }
}

/// Multiplies the first `R` rows by the first `V` strips, and takes those rows off the product.
///
/// # Safety
/// As for [`multiply`].
#[inline(always)]
unsafe fn tile<D: Dot, const R: usize, const V: usize>(dot: D, product: &mut Product, ahead: &mut Lookahead) {
    let isa = dot.isa();
    let lanes = D::Isa::LANES;
    let mut rows = product.rows;
    let mut weights = product.weights;
    // SAFETY: passed on to the caller.
    unsafe {
        let mut sums: [[Words<D>; V]; R] = [[isa.splat_word(0); V]; R];
        for row in &mut sums {
            for (strip, sum) in row.iter_mut().enumerate() {
                *sum = isa.load_words(product.initial.add(strip * lanes));
            }
        }
        #[allow(unused_mut, reason = "only Arm takes steps by lanes")]
        let mut steps = product.depth / 4;
        #[cfg(target_arch = "aarch64")]
        while const { D::HAS_MANY_REGISTERS && V == 4 } && steps >= 4 {
            prefetch(ahead.next.cast());
            ahead.next = ahead.next.wrapping_add(4 * ahead.step);
            let starts = std::array::from_fn(|row| rows.wrapping_add(row * product.row_pitch));
            let operand =
                |step: usize, strip: usize| weights.wrapping_add(strip * product.strip_bytes + 4 * step * lanes);
            // Of Arm's units only `sdot` has so many registers to spare.
            crate::backend::cpu::simd::lane_steps::<_, R, V, true>(&mut sums, starts, operand);
            rows = rows.add(16);
            weights = weights.add(16 * lanes);
            steps -= 4;
        }
        for _ in 0..steps {
            prefetch(ahead.next.cast());
            ahead.next = ahead.next.wrapping_add(ahead.step);
            for _ in 0..4 / D::OPERANDS.depth() {
                let mut operands = [isa.splat_word(0); V];
                for (strip, operand) in operands.iter_mut().enumerate() {
                    *operand = dot.load_weights(weights.add(strip * product.strip_bytes));
                }
                for (index, row) in sums.iter_mut().enumerate() {
                    let activations = isa.broadcast_word(rows.add(index * product.row_pitch));
                    for (sum, &operand) in row.iter_mut().zip(&operands) {
                        *sum = dot.add_products(*sum, activations, operand);
                    }
                }
                rows = rows.add(4);
                weights = weights.add(lanes * D::WEIGHT_BYTES);
            }
        }
        for (index, row) in sums.iter().enumerate() {
            for (strip, &sum) in row.iter().enumerate() {
                isa.store_words(sum, product.sums.add(index * SLAB + strip * lanes));
            }
        }
    }
    product.rows = product.rows.wrapping_add(R * product.row_pitch);
    product.sums = product.sums.wrapping_add(R * SLAB);
    product.row_count -= R;
}

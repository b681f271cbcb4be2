//! The int8 GEMM microkernel: exact int32 sums of a few rows of codes times a few strips of weights.
//!
//! A strip holds a vector's lanes of filters: a header, and then `[depth / d, lanes, d]` signed bytes, where `d` is what
//! a lane of the dot product sums at a time.

use super::SLAB;
use super::output::Pass;
use crate::backend::cpu::simd::integers::{Dot, DotUnit, IntegerIsa, Operands, Words, entered, with_dot};
use crate::backend::cpu::simd::{Isa, prefetch};

/// 6 rows by 2 strips fill 16 registers, with the weights, a broadcast and a product; by 4 strips they fill 32.
pub(super) const TILE_ROWS: usize = 6;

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

impl Product {
    #[inline(always)]
    pub fn skip_strips(&mut self, strips: usize, lanes: usize) {
        self.strips -= strips;
        self.weights = self.weights.wrapping_add(strips * self.strip_bytes);
        self.initial = self.initial.wrapping_add(strips * lanes);
        self.sums = self.sums.wrapping_add(strips * lanes);
    }

    /// # Safety
    /// It describes valid memory, with `V` strips or more.
    #[inline(always)]
    pub unsafe fn start_sums<D: Dot, const R: usize, const V: usize>(&self, dot: D) -> [[Words<D>; V]; R] {
        let mut sums = [[dot.isa().splat_word(0); V]; R];
        for row in &mut sums {
            for (strip, sum) in row.iter_mut().enumerate() {
                // SAFETY: passed on to the caller.
                *sum = unsafe { dot.isa().load_words(self.initial.add(strip * D::Isa::LANES)) };
            }
        }
        sums
    }

    /// Stores the sums of the first rows, and takes those off.
    ///
    /// # Safety
    /// It describes valid memory, with so many rows and strips, and its sums are this thread's.
    #[inline(always)]
    pub unsafe fn finish_rows<D: Dot, const R: usize, const V: usize>(&mut self, dot: D, sums: &[[Words<D>; V]; R]) {
        for (index, row) in sums.iter().enumerate() {
            for (strip, &sum) in row.iter().enumerate() {
                // SAFETY: passed on to the caller.
                unsafe { dot.isa().store_words(sum, self.sums.add(index * SLAB + strip * D::Isa::LANES)) };
            }
        }
        self.skip_rows(R);
    }

    #[inline(always)]
    fn skip_rows(&mut self, rows: usize) {
        self.rows = self.rows.wrapping_add(rows * self.row_pitch);
        self.sums = self.sums.wrapping_add(rows * SLAB);
        self.row_count -= rows;
    }
}

/// For a unit that multiplies bytes. With a pass, it writes results and no sums.
///
/// # Safety
/// The product describes valid memory, and its sums are this thread's. A pass suits tiles.
pub unsafe fn multiply(unit: DotUnit, product: Product, pass: Option<Pass>) {
    // SAFETY: passed on to the caller.
    with_dot!(unit, |dot| unsafe { multiply_bytes(dot, product, pass) });
}

/// # Safety
/// As for [`multiply`].
#[inline(always)]
unsafe fn multiply_bytes<D: Dot>(dot: D, product: Product, pass: Option<Pass>) {
    if const { matches!(D::OPERANDS, Operands::Widened) } {
        unreachable!("the unit does not multiply bytes");
    } else {
        // SAFETY: passed on to the caller.
        unsafe { panels(dot, product, pass) };
    }
}

/// Both operands are int16.
///
/// # Safety
/// As for [`multiply`].
#[cfg(target_arch = "x86_64")]
pub unsafe fn multiply_shorts<D: Dot>(dot: D, product: Product) {
    // SAFETY: passed on to the caller.
    unsafe { panels(crate::backend::cpu::simd::integers::WideWeights(dot), product, None) };
}

/// # Safety
/// As for [`multiply`].
#[inline(always)]
unsafe fn panels<D: Dot>(dot: D, mut product: Product, mut pass: Option<Pass>) {
    while product.strips > 0 {
        let strips = product.strips.min(if D::HAS_MANY_REGISTERS { 4 } else { 2 });
        // SAFETY: passed on to the caller.
        unsafe {
            match strips {
                4 if D::HAS_MANY_REGISTERS => entered!(dot, panel::<D, 4>(dot, product, pass)),
                3 if D::HAS_MANY_REGISTERS => entered!(dot, panel::<D, 3>(dot, product, pass)),
                2 => entered!(dot, panel::<D, 2>(dot, product, pass)),
                _ => entered!(dot, panel::<D, 1>(dot, product, pass)),
            }
        }
        product.skip_strips(strips, D::Isa::LANES);
        if let Some(pass) = &mut pass {
            pass.skip_columns(strips * D::Isa::LANES);
        }
    }
}

/// Fetches the next panel's weights, a little at each step of each tile of this one.
pub struct Lookahead {
    next: *const u8,
    step: usize,
}

impl Lookahead {
    /// For a panel of so many strips, of which a step reads `step_bytes`.
    #[inline(always)]
    pub fn new(product: &Product, strips: usize, step_bytes: usize) -> Self {
        let step = step_bytes.div_ceil(product.row_count.div_ceil(TILE_ROWS)).min(64);
        Self { next: product.weights.wrapping_add(strips * product.strip_bytes), step }
    }

    #[inline(always)]
    pub fn fetch(&mut self) {
        prefetch(self.next.cast());
        self.next = self.next.wrapping_add(self.step);
    }
}

/// All rows times the first `V` strips.
///
/// # Safety
/// As for [`multiply`].
#[inline(always)]
unsafe fn panel<D: Dot, const V: usize>(dot: D, mut product: Product, mut pass: Option<Pass>) {
    let step_bytes = D::WEIGHT_BYTES * V * D::Isa::LANES;
    let mut ahead = Lookahead::new(&product, V, step_bytes);
    // SAFETY: passed on to the caller.
    unsafe {
        while product.row_count >= TILE_ROWS {
            tile::<D, TILE_ROWS, V>(dot, &mut product, &mut ahead, &mut pass);
        }
        match product.row_count {
            4.. => tile::<D, 4, V>(dot, &mut product, &mut ahead, &mut pass),
            2.. => tile::<D, 2, V>(dot, &mut product, &mut ahead, &mut pass),
            _ => {}
        }
        if product.row_count == 1 {
            tile::<D, 1, V>(dot, &mut product, &mut ahead, &mut pass);
        }
    }
}

/// Multiplies the first `R` rows by the first `V` strips, and takes those rows off the product.
///
/// # Safety
/// As for [`multiply`].
#[inline(always)]
unsafe fn tile<D: Dot, const R: usize, const V: usize>(
    dot: D,
    product: &mut Product,
    ahead: &mut Lookahead,
    pass: &mut Option<Pass>,
) {
    let pass = pass.as_mut().filter(|_| const { !matches!(D::OPERANDS, Operands::Widened) });
    if let Some(pass) = &pass {
        pass.fetch_rows(R);
    }
    let isa = dot.isa();
    let lanes = D::Isa::LANES;
    let mut rows = product.rows;
    let mut weights = product.weights;
    // SAFETY: passed on to the caller.
    unsafe {
        let mut sums = product.start_sums::<D, R, V>(dot);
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
            for _ in 0..4 / D::OPERANDS.depth() {
                ahead.fetch();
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
        let Some(pass) = pass else { return product.finish_rows(dot, &sums) };
        pass.over_tile(isa, &sums);
        product.skip_rows(R);
    }
}

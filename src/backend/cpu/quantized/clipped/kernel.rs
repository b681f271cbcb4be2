//! Multiplies clipped rows by strips of `[depth / 4, lanes, 4]` signed bytes.

use super::super::SLAB;
use super::super::gemm::{Lookahead, Product, TILE_ROWS};
use super::{ClippedRows, Form, Outlier};
use crate::backend::cpu::simd::Isa;
use crate::backend::cpu::simd::integers::{DotUnit, IntegerIsa, PlainDot, Words, entered};

/// A form as the words of each row that one step of a tile takes, or 0 if it is widened.
const QUADS: usize = 2;
const PAIRS: usize = 1;
const WIDENED: usize = 0;

/// # Safety
/// As for [`super::super::gemm::multiply`]. The product's rows are a [`ClippedRows`] with what follows it.
pub unsafe fn multiply(unit: DotUnit, product: Product) {
    // SAFETY: passed on to the caller.
    unsafe {
        match unit {
            DotUnit::Avx2(dot) => in_form(dot, product),
            DotUnit::Avx512(dot) => in_form(dot, product),
            _ => unreachable!("only these widen their operands"),
        }
    }
}

/// # Safety
/// As for [`multiply`].
#[inline(always)]
unsafe fn in_form<D: PlainDot>(dot: D, product: Product) {
    // SAFETY: passed on to the caller.
    unsafe {
        let &ClippedRows { form, len, outliers, .. } = &*product.rows.cast();
        let product = Product { rows: product.rows.add(size_of::<ClippedRows>()), ..product };
        // A tile is as large as the registers allow in each form.
        match (form, D::HAS_MANY_REGISTERS) {
            (Form::Quads, false) => panels::<D, QUADS, TILE_ROWS, 1>(dot, product, len),
            (Form::Pairs, false) => panels::<D, PAIRS, 4, 2>(dot, product, len),
            (Form::Widened, false) => panels::<D, WIDENED, TILE_ROWS, 2>(dot, product, len),
            (Form::Quads, true) => panels::<D, QUADS, TILE_ROWS, 2>(dot, product, len),
            (Form::Pairs, true) => panels::<D, PAIRS, TILE_ROWS, 4>(dot, product, len),
            (Form::Widened, true) => panels::<D, WIDENED, TILE_ROWS, 4>(dot, product, len),
        }
        let outliers = std::slice::from_raw_parts(product.rows.add(len).cast::<Outlier>(), outliers);
        if !outliers.is_empty() {
            entered!(dot, add_outliers(dot, product, outliers));
        }
    }
}

/// `odd_codes` is how far those lie after the even ones, where rows are widened.
///
/// # Safety
/// As for [`multiply`].
#[inline(always)]
unsafe fn panels<D: PlainDot, const FORM: usize, const R: usize, const V: usize>(
    dot: D,
    mut product: Product,
    odd_codes: usize,
) {
    while product.strips > 0 {
        let strips = if product.strips >= V { V } else { 1 };
        // SAFETY: passed on to the caller.
        unsafe {
            match strips {
                1 => entered!(dot, panel::<D, FORM, R, 1>(dot, product, odd_codes)),
                _ if V > 1 => entered!(dot, panel::<D, FORM, R, V>(dot, product, odd_codes)),
                _ => {}
            }
        }
        product.skip_strips(strips, D::Isa::LANES);
    }
}

/// # Safety
/// As for [`multiply`].
#[inline(always)]
unsafe fn panel<D: PlainDot, const FORM: usize, const R: usize, const V: usize>(
    dot: D,
    mut product: Product,
    odd_codes: usize,
) {
    let mut ahead = Lookahead::new(&product, V, 4 * FORM.max(1) * V * D::Isa::LANES);
    // SAFETY: passed on to the caller.
    unsafe {
        while product.row_count >= R {
            tile::<D, FORM, R, V>(dot, &mut product, odd_codes, &mut ahead);
        }
        while product.row_count >= 2 {
            tile::<D, FORM, 2, V>(dot, &mut product, odd_codes, &mut ahead);
        }
        if product.row_count == 1 {
            tile::<D, FORM, 1, V>(dot, &mut product, odd_codes, &mut ahead);
        }
    }
}

/// Multiplies the first `R` rows by the first `V` strips, and takes those rows off the product.
///
/// # Safety
/// As for [`multiply`].
#[inline(always)]
unsafe fn tile<D: PlainDot, const FORM: usize, const R: usize, const V: usize>(
    dot: D,
    product: &mut Product,
    odd_codes: usize,
    ahead: &mut Lookahead,
) {
    // SAFETY: passed on to the caller.
    unsafe {
        let mut sums = product.start_sums::<D, R, V>(dot);
        let mut at = Place { rows: product.rows, weights: product.weights };
        let steps = product.depth / 4;
        for _ in 0..steps / FORM.max(1) {
            ahead.fetch();
            match FORM {
                WIDENED => widened_step(dot, &mut sums, &mut at, product, odd_codes),
                _ => clipped_step::<D, FORM, R, V>(dot, &mut sums, &mut at, product),
            }
        }
        if FORM == QUADS && steps % 2 == 1 {
            clipped_step::<D, PAIRS, R, V>(dot, &mut sums, &mut at, product);
        }
        product.finish_rows(dot, &sums);
    }
}

/// How far a tile has come along the depth.
struct Place {
    rows: *const u8,
    weights: *const u8,
}

/// # Safety
/// As for [`multiply`], with `WORDS` more words in each row.
#[inline(always)]
unsafe fn clipped_step<D: PlainDot, const WORDS: usize, const R: usize, const V: usize>(
    dot: D,
    sums: &mut [[Words<D>; V]; R],
    at: &mut Place,
    product: &Product,
) {
    let isa = dot.isa();
    let vector_bytes = 4 * D::Isa::LANES;
    // SAFETY: passed on to the caller.
    unsafe {
        for (index, row) in sums.iter_mut().enumerate() {
            for (strip, sum) in row.iter_mut().enumerate() {
                let mut narrow_sums = isa.splat_word(0);
                for word in 0..WORDS {
                    let codes = isa.broadcast_word(at.rows.add(index * product.row_pitch + 4 * word));
                    let weights =
                        isa.load_words(at.weights.add(strip * product.strip_bytes + word * vector_bytes).cast());
                    narrow_sums = dot.add_nibble_products(narrow_sums, codes, weights);
                }
                *sum = isa.add_words(*sum, dot.complete_nibble_sums(narrow_sums));
            }
        }
        at.rows = at.rows.add(4 * WORDS);
        at.weights = at.weights.add(WORDS * vector_bytes);
    }
}

/// # Safety
/// As for [`multiply`], with one more word in each row.
#[inline(always)]
unsafe fn widened_step<D: PlainDot, const R: usize, const V: usize>(
    dot: D,
    sums: &mut [[Words<D>; V]; R],
    at: &mut Place,
    product: &Product,
    odd_codes: usize,
) {
    let isa = dot.isa();
    // SAFETY: passed on to the caller.
    unsafe {
        for parity in 0..2 {
            let mut operands = [isa.splat_word(0); V];
            for (strip, operand) in operands.iter_mut().enumerate() {
                *operand = dot.widen_bytes(isa.load_words(at.weights.add(strip * product.strip_bytes).cast()))[parity];
            }
            for (index, row) in sums.iter_mut().enumerate() {
                let codes = isa.broadcast_word(at.rows.add(parity * odd_codes + index * product.row_pitch));
                for (sum, &operand) in row.iter_mut().zip(&operands) {
                    *sum = dot.add_products(*sum, codes, operand);
                }
            }
        }
        at.rows = at.rows.add(4);
        at.weights = at.weights.add(4 * D::Isa::LANES);
    }
}

/// # Safety
/// As for [`multiply`], and the outliers are those of the product's rows.
#[inline(always)]
unsafe fn add_outliers<D: PlainDot>(dot: D, product: Product, outliers: &[Outlier]) {
    let isa = dot.isa();
    let lanes = D::Isa::LANES;
    for outlier in outliers {
        let magnitude = isa.splat_word(outlier.magnitude);
        let signs = isa.splat_word(outlier.signs);
        let sums = product.sums.wrapping_add(outlier.row as usize * SLAB);
        let weights = product.weights.wrapping_add(outlier.step as usize * 4 * lanes);
        for strip in 0..product.strips.min(SLAB / lanes) {
            // SAFETY: passed on to the caller. A single product of two bytes fits 16 bits.
            unsafe {
                let weights = isa.load_words(weights.add(strip * product.strip_bytes).cast());
                let products = dot.add_nibble_products(isa.splat_word(0), magnitude, weights);
                let sums = sums.add(strip * lanes);
                isa.store_words(dot.add_products(isa.load_words(sums), products, signs), sums);
            }
        }
    }
}

//! Rounds activations to 8 bits, and multiplies them as integers by weights that are unpacked in registers.
//!
//! Rounded rows are records `[groups, rows]`, each of a scale, minus the sum of its codes, and those signed codes.

use super::{Format, MOST_GROUP, Panel, WIDTH};
use crate::backend::cpu::quantized::SLAB;
use crate::backend::cpu::simd::integers::{Dot, DotUnit, IntegerIsa, Operands, Words, entered, with_dot};
use crate::backend::cpu::simd::{Isa, Vector, prefetch};

const RECORD_HEADER: usize = 8;
/// How far ahead of their use weights are fetched, in bytes.
const LOOKAHEAD: usize = 4096;

/// Nibbles are multiplied by bytes even where bytes are multiplied by int16.
#[inline(always)]
fn is_widened(operands: Operands, has_nibbles: bool) -> bool {
    operands == Operands::Widened && !has_nibbles
}

#[inline(always)]
pub fn record_bytes(operands: Operands, has_nibbles: bool) -> usize {
    RECORD_HEADER + if is_widened(operands, has_nibbles) { 2 * MOST_GROUP } else { MOST_GROUP }
}

/// # Safety
/// So many rows of floats are readable, and their records are writable and aligned for floats.
pub unsafe fn round_rows(unit: DotUnit, format: &Format, floats: *const f32, rows: usize, records: *mut u8) {
    with_dot!(unit, |dot| for row in 0..rows {
        // SAFETY: passed on to the caller.
        unsafe { round_row(dot, format, floats.add(row * format.depth), row, rows, records) };
    });
}

/// # Safety
/// As for [`round_rows`], of which `floats` is row number `row`.
#[inline(always)]
unsafe fn round_row<D: Dot>(dot: D, format: &Format, floats: *const f32, row: usize, rows: usize, records: *mut u8) {
    let isa = dot.isa();
    let lanes = D::Isa::LANES;
    let record_bytes = record_bytes(D::OPERANDS, format.has_nibbles);
    for group in 0..format.groups() {
        let first = group * format.group;
        let count = format.depth.saturating_sub(first).min(format.group);
        // SAFETY: passed on to the caller; a short group is read from a copy.
        unsafe {
            let mut padded = std::mem::MaybeUninit::<[f32; MOST_GROUP]>::uninit();
            let mut source = floats.wrapping_add(first);
            if count < MOST_GROUP {
                let padded = padded.write([0.0; MOST_GROUP]);
                for (index, slot) in padded[..count].iter_mut().enumerate() {
                    *slot = *source.add(index);
                }
                source = padded.as_ptr();
            }
            // The bound keeps the reciprocal finite.
            let mut greatest = isa.splat(1e-30);
            for vector in 0..MOST_GROUP / lanes {
                greatest = greatest.at_least(isa.load(source.add(vector * lanes)).abs());
            }
            let scale = greatest.greatest() / 127.0;
            let factor = isa.splat(scale.recip());
            let record = records.add((group * rows + row) * record_bytes);
            // The sum is taken in floats, so that it passes NaN on to the results.
            let mut total = isa.zero();
            let mut codes = [0u8; MOST_GROUP];
            for vector in 0..MOST_GROUP / lanes {
                let steps = (isa.load(source.add(vector * lanes)) * factor).round_half_even();
                total = total - steps;
                isa.store_bytes(isa.to_words(steps), codes.as_mut_ptr().add(vector * lanes));
            }
            record.cast::<[f32; 2]>().write([scale, total.sum()]);
            if is_widened(D::OPERANDS, format.has_nibbles) {
                for half in 0..MOST_GROUP / (2 * lanes) {
                    let wide = dot.load_weights(codes.as_ptr().add(2 * half * lanes));
                    isa.store_words(wide, record.add(RECORD_HEADER).cast::<i32>().add(half * lanes));
                }
            } else {
                record.add(RECORD_HEADER).cast::<[u8; MOST_GROUP]>().write(codes);
            }
        }
    }
}

/// # Safety
/// The panel describes valid memory in this format, and its sums are this thread's.
pub unsafe fn multiply(unit: DotUnit, format: &Format, panel: Panel) {
    // SAFETY: passed on to the caller.
    with_dot!(unit, |dot| unsafe {
        if format.has_nibbles { tiles::<_, true>(dot, format, panel) } else { tiles::<_, false>(dot, format, panel) }
    });
}

/// # Safety
/// As for [`multiply`].
#[inline(always)]
unsafe fn tiles<D: Dot, const NIBBLES: bool>(dot: D, format: &Format, panel: Panel) {
    let mut row = 0;
    while row < panel.row_count {
        // SAFETY: passed on to the caller.
        row += unsafe {
            match panel.row_count - row {
                8.. if D::HAS_MANY_REGISTERS => entered!(dot, tile::<D, NIBBLES, 8>(dot, *format, panel, row)),
                4.. => entered!(dot, tile::<D, NIBBLES, 4>(dot, *format, panel, row)),
                2.. => entered!(dot, tile::<D, NIBBLES, 2>(dot, *format, panel, row)),
                _ => entered!(dot, tile::<D, NIBBLES, 1>(dot, *format, panel, row)),
            }
        };
    }
}

/// Multiplies `R` rows from `first_row` on, and gives that count.
///
/// # Safety
/// As for [`multiply`].
#[inline(always)]
unsafe fn tile<D: Dot, const NIBBLES: bool, const R: usize>(
    dot: D,
    format: Format,
    panel: Panel,
    first_row: usize,
) -> usize {
    let isa = dot.isa();
    let lanes = D::Isa::LANES;
    let record_bytes = record_bytes(D::OPERANDS, NIBBLES);
    let mut weights = panel.weights;
    // SAFETY: passed on to the caller.
    unsafe {
        let mut records = panel.rows.add(first_row * record_bytes);
        let totals = panel.sums.add(first_row * SLAB);
        for _ in 0..format.blocks {
            let header = weights;
            prefetch(weights.wrapping_add(LOOKAHEAD).cast());
            weights = weights.add(format.header_bytes());
            for _ in 0..format.groups_per_block {
                let sums = group_sums::<D, NIBBLES, R>(dot, format.group, records.add(RECORD_HEADER), &mut weights);
                for vector in 0..WIDTH {
                    let (scales, zero_points) = format.parameters(isa, header, vector);
                    for (row, sums) in sums.iter().enumerate() {
                        let [scale, minus_sum] = records.add(row * record_bytes).cast::<[f32; 2]>().read();
                        let sum = if NIBBLES { dot.complete_nibble_sums(sums[vector]) } else { sums[vector] };
                        let steps = zero_points.mul_add(isa.splat(minus_sum), isa.to_floats(sum));
                        let total = totals.add(row * SLAB + vector * lanes);
                        steps.mul_add(scales * isa.splat(scale), isa.load(total)).store(total);
                    }
                }
                records = records.wrapping_add(panel.row_count * record_bytes);
            }
        }
    }
    R
}

/// The integer sums of one group of channels, whose weights it moves past.
///
/// # Safety
/// The codes of `R` records start at `codes`, and the group's weights at `weights`.
#[inline(always)]
unsafe fn group_sums<D: Dot, const NIBBLES: bool, const R: usize>(
    dot: D,
    channels: usize,
    mut codes: *const u8,
    weights: &mut *const u8,
) -> [[Words<D>; WIDTH]; R] {
    let isa = dot.isa();
    let record_bytes = record_bytes(D::OPERANDS, NIBBLES);
    let vector_bytes = D::Isa::LANES * if NIBBLES { 4 } else { D::OPERANDS.depth() };
    let steps = if NIBBLES { 1 } else { 8 / D::OPERANDS.depth() };
    let low_nibbles = isa.splat_word(0x0f0f_0f0f);
    let mut sums = [[isa.splat_word(0); WIDTH]; R];
    for _ in 0..channels / 8 {
        for line in 0..(steps * WIDTH * vector_bytes).div_ceil(64) {
            prefetch(weights.wrapping_add(LOOKAHEAD + 64 * line).cast());
        }
        for _ in 0..steps {
            // SAFETY: passed on to the caller.
            unsafe {
                let mut operands = [isa.splat_word(0); WIDTH];
                for operand in &mut operands {
                    *operand = if NIBBLES { isa.load_words(weights.cast()) } else { dot.load_weights(*weights) };
                    *weights = weights.add(vector_bytes);
                }
                for half in 0..if NIBBLES { 2 } else { 1 } {
                    let mut unpacked = operands;
                    for operand in unpacked.iter_mut().filter(|_| NIBBLES) {
                        *operand =
                            isa.and_words(if half == 0 { *operand } else { isa.drop_nibble(*operand) }, low_nibbles);
                    }
                    for (row, sums) in sums.iter_mut().enumerate() {
                        let activations = isa.broadcast_word(codes.add(row * record_bytes));
                        for (sum, &operand) in sums.iter_mut().zip(&unpacked) {
                            *sum = match NIBBLES {
                                true => dot.add_nibble_products(*sum, operand, activations),
                                false => dot.add_products(*sum, operand, activations),
                            };
                        }
                    }
                    codes = codes.add(4);
                }
            }
        }
    }
    sums
}

//! Trades multiplications for additions, by Winograd's inner product of 1968:
//!
//! `x a + y b = (x + b)(y + a) - x y - a b`
//!
//! The sum of `x y` belongs to a row and that of `a b` to a column, so each is computed once. A core whose adders work
//! beside its multipliers does one such pair and one plain product `z c` in the time of two multiply-adds.
//!
//! The identity is accurate only while activations and weights are of like size. So each column, then each row of the
//! weights, and at run time each row of activations, is scaled by a power of two to a mean square near 1.
//!
//! It pays only with the 32 registers of AVX-512, and no code is made for narrower vectors.
//!
//! Rows are prepared in chunks of `[x; 16] [y; 16] [z; 16]`; the last chunk has fewer of each. A tile holds a cache
//! line with each row's scale and scaled `-sum(x y)`, and then the chunks of all its rows in turn. A panel holds
//! each column's `-sum(a b)` and scale, and then its rows in the order `a, b, c, a, b, c..`.

#[cfg(target_arch = "x86_64")]
mod tile;

#[cfg(target_arch = "x86_64")]
pub use tile::{Tile, sums};

use std::ops::Range;

use super::PANEL;
use crate::backend::cpu::simd::{Isa, Vector};

const WIDTH: usize = 16;
const CHUNK: usize = 3 * WIDTH;
/// Rows of a panel before the weights.
pub const HEADER: usize = 2;

/// Mean squares that have lost nothing to the limits of floats.
const ORDINARY_SQUARES: Range<f32> = 1e-30..1e30;

/// Floats of the factors that a matrix applies to its activations.
pub fn factor_floats(depth: usize) -> usize {
    depth.next_multiple_of(CHUNK)
}

/// Floats that a prepared row takes, with a cache line for its share of the header.
pub fn row_floats(depth: usize) -> usize {
    factor_floats(depth) + WIDTH
}

/// How many each of `x`, `y` and `z` there are in the chunk that starts at `start`.
#[inline(always)]
fn chunk_width(depth: usize, start: usize) -> usize {
    (depth - start).div_ceil(3).min(WIDTH)
}

/// Where row `index` of a matrix lies among a panel's rows of weights.
pub fn slot(depth: usize, index: usize) -> usize {
    let start = index - index % CHUNK;
    let rest = index % CHUNK;
    let width = chunk_width(depth, start);
    start + rest % width * 3 + rest / width
}

/// The power of two nearest to the root of a mean square, and its inverse.
#[inline(always)]
fn root_and_inverse(mean_square: f32) -> (f32, f32) {
    let exponent = (mean_square.to_bits() >> 23 & 0xff).midpoint(128);
    (f32::from_bits(exponent << 23), f32::from_bits((254 - exponent) << 23))
}

/// As [`root_and_inverse`], but zeros for values that are all zero. Where the mean square has left the range of
/// floats, `with_gain` computes it again for the values times its argument.
#[inline(always)]
fn balance(mean_square: f32, with_gain: impl FnOnce(f32) -> f32) -> (f32, f32) {
    if ORDINARY_SQUARES.contains(&mean_square) {
        return root_and_inverse(mean_square);
    }
    let gain = if mean_square < 1.0 { 2f32.powi(60) } else { 2f32.powi(-68) };
    let mean_square = with_gain(gain);
    let (root, inverse) = root_and_inverse(mean_square);
    if mean_square == 0.0 { (0.0, 0.0) } else { (root / gain, inverse * gain) }
}

/// Scales a matrix whose weights are in their slots, and fills in its factors and its panels' headers.
#[inline(always)]
pub fn finish_matrix<I: Isa>(isa: I, depth: usize, factors: &mut [f32], panels: &mut [[f32; PANEL]], columns: usize) {
    if const { I::LANES != PANEL } {
        return;
    }
    let slots = depth.next_multiple_of(3);
    let factor_of = |slot: usize| slot / CHUNK * CHUNK + slot % 3 * WIDTH + slot % CHUNK / 3;
    for panel in panels.chunks_exact_mut(HEADER + slots) {
        let (header, weights) = panel.split_at_mut(HEADER);
        let mut squares = [0.0; PANEL];
        for row in &*weights {
            for lane in 0..PANEL {
                squares[lane] += row[lane] * row[lane];
            }
        }
        let mut inverses = [0.0; PANEL];
        for lane in 0..PANEL {
            let gained = |gain: f32| weights.iter().map(|row| (row[lane] * gain).powi(2)).sum::<f32>();
            (header[1][lane], inverses[lane]) =
                balance(squares[lane] / depth as f32, |gain| gained(gain) / depth as f32);
        }
        for (slot, row) in weights.iter_mut().enumerate() {
            let scaled = isa.read(row) * isa.read(&inverses);
            scaled.write(row);
            factors[factor_of(slot)] += (scaled * scaled).sum();
        }
    }
    for slot in 0..slots {
        let factor = &mut factors[factor_of(slot)];
        // Every other `y` changes sign, so that products of positive activations do not pile up in the sums.
        let sign = if slot % 6 == 1 { -1.0 } else { 1.0 };
        *factor = if *factor == 0.0 { 0.0 } else { sign * root_and_inverse(*factor / columns as f32).0 };
    }
    for panel in panels.chunks_exact_mut(HEADER + slots) {
        let (header, weights) = panel.split_at_mut(HEADER);
        let mut products = [0.0; PANEL];
        for (triple, rows) in weights.chunks_exact_mut(3).enumerate() {
            for (index, row) in rows.iter_mut().enumerate() {
                let factor = factors[factor_of(3 * triple + index)];
                let inverse = if factor == 0.0 { 0.0 } else { factor.recip() };
                for weight in row.iter_mut() {
                    *weight *= inverse;
                }
            }
            for lane in 0..PANEL {
                products[lane] -= f64::from(rows[0][lane]) * f64::from(rows[1][lane]);
            }
        }
        header[0] = products.map(|sum| sum as f32);
    }
}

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
//! It pays only with AVX-512, where a broadcast is free as the operand of an addition. So a tile is one vector wide,
//! and no code is made for narrower vectors.
//!
//! Rows are prepared in chunks of `[x; 16] [y; 16] [z; 16]`; the last chunk has fewer of each. A tile holds each row's
//! `-sum(x y)` and scale, and then the chunks of all its rows in turn. A panel holds each column's `-sum(a b)` and
//! scale, and then its rows in the order `a, b, c, a, b, c..`.

use super::{PANEL, PREPARED_ROWS, Rows, Strip, specialize};
use crate::backend::cpu::simd::{Isa, Vector, outlined};

const WIDTH: usize = 16;
const CHUNK: usize = 3 * WIDTH;
/// Rows of a panel before the weights.
pub const HEADER: usize = 2;

/// The prefetches of one step.
pub const fn streams(hurried: bool) -> usize {
    if hurried { 6 } else { 3 }
}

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
    let (start, rest) = (index - index % CHUNK, index % CHUNK);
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
fn balance(mean_square: f32, with_gain: impl Fn(f32) -> f32) -> (f32, f32) {
    if (1e-30f32.to_bits()..1e30f32.to_bits()).contains(&mean_square.to_bits()) {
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
            (0..PANEL).for_each(|lane| squares[lane] += row[lane] * row[lane]);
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
                row.iter_mut().for_each(|weight| *weight *= inverse);
            }
            (0..PANEL).for_each(|lane| products[lane] -= f64::from(rows[0][lane]) * f64::from(rows[1][lane]));
        }
        header[0] = products.map(|sum| sum as f32);
    }
}

/// Calls `visit(chunk, [x, y, z])` for all chunks of a row, multiplied by their factors.
#[inline(always)]
unsafe fn for_each_chunk<I: Isa>(
    isa: I,
    row: *const f32,
    factors: *const f32,
    depth: usize,
    mut visit: impl FnMut(usize, [I::Vector; 3]),
) {
    let (whole, mut triple) = (depth / CHUNK, [isa.zero(); 3]);
    // SAFETY: the caller vouches for `depth` activations, and for factors up to a whole chunk.
    unsafe {
        for chunk in 0..whole {
            for (index, value) in triple.iter_mut().enumerate() {
                let at = chunk * CHUNK + index * WIDTH;
                *value = isa.load(row.add(at)) * isa.load(factors.add(at));
            }
            visit(chunk, triple);
        }
        let (start, width) = (whole * CHUNK, chunk_width(depth, whole * CHUNK));
        if width > 0 {
            for (index, value) in triple.iter_mut().enumerate() {
                let at = start + index * width;
                let count = width.min(depth.saturating_sub(at));
                *value = isa.load_partial(row.wrapping_add(at), count) * isa.load(factors.add(start + index * WIDTH));
            }
            visit(whole, triple);
        }
    }
}

#[inline(always)]
unsafe fn sum_of_squares<I: Isa>(isa: I, row: *const f32, factors: *const f32, depth: usize, gain: f32) -> f32 {
    let mut sums = [isa.zero(); 3];
    // SAFETY: passed on to the caller.
    unsafe {
        for_each_chunk(
            isa,
            row,
            factors,
            depth,
            #[inline(always)]
            |_, triple| {
                for (sum, value) in sums.iter_mut().zip(triple) {
                    let value = value * isa.splat(gain);
                    *sum = value.mul_add(value, *sum);
                }
            },
        );
    }
    (sums[0] + sums[1] + sums[2]).sum()
}

/// Prepares one tile.
///
/// # Safety
/// The rows are `depth` long, and `tile` has room for them.
#[inline(always)]
pub unsafe fn prepare<I: Isa>(isa: I, rows: Rows<'_>, factors: *const f32, depth: usize, tile: *mut f32) {
    if const { I::LANES != PANEL } {
        return;
    }
    let (mut inverses, share) = ([0.0; PREPARED_ROWS], (depth as f32).recip());
    // SAFETY: passed on to the caller.
    unsafe {
        for (row, squares) in inverses[..rows.count].iter_mut().enumerate() {
            *squares = sum_of_squares(isa, rows.start.add(row * rows.pitch), factors, depth, 1.0);
        }
        for (row, inverse) in inverses[..rows.count].iter_mut().enumerate() {
            let source = rows.start.add(row * rows.pitch);
            let with_gain = |gain| outlined!(isa, sum_of_squares(isa, source, factors, depth, gain)) * share;
            (*tile.add(2 * row + 1), *inverse) = balance(*inverse * share, with_gain);
        }
        for (row, &inverse) in inverses[..rows.count].iter().enumerate() {
            let (inverse, mut products) = (isa.splat(inverse), isa.zero());
            let chunks = tile.add(rows.count * WIDTH + row * CHUNK);
            for_each_chunk(
                isa,
                rows.start.add(row * rows.pitch),
                factors,
                depth,
                #[inline(always)]
                |chunk, [x, y, z]| {
                    let (x, y, target) = (x * inverse, y * inverse, chunks.add(chunk * rows.count * CHUNK));
                    products = x.mul_add(y, products);
                    x.store(target);
                    y.store(target.add(WIDTH));
                    (z * inverse).store(target.add(2 * WIDTH));
                },
            );
            *tile.add(2 * row) = -products.sum();
        }
    }
}

/// # Safety
/// As for [`super::multiply`].
#[inline(always)]
pub unsafe fn multiply<I: Isa>(isa: I, strip: &Strip<'_>) {
    if const { I::LANES == PANEL } {
        specialize!(strip.rows.count => R in [1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16] {
            // SAFETY: passed on to the caller.
            outlined!(isa, unsafe { tiles::<I, R>(isa, strip) })
        })
    }
}

#[inline(always)]
unsafe fn tiles<I: Isa, const R: usize>(isa: I, strip: &Strip<'_>) {
    let (header, panels, hurried) = (strip.rows.start, strip.panels, strip.hurried);
    let (mut right, mut ahead) = (panels.start, strip.ahead);
    for column in (0..panels.columns).step_by(PANEL) {
        let sink = strip.sink.at(0, column);
        sink.prefetch(R, PANEL);
        // SAFETY: the caller vouches for a prepared tile of R rows, and for the panels.
        unsafe {
            let (mut sums, scales) = ([[isa.load(right)]; R], right.add(PANEL));
            for (row, [sum]) in sums.iter_mut().enumerate() {
                *sum = *sum + isa.splat(*header.add(2 * row));
            }
            right = right.add(HEADER * PANEL);
            let (mut chunk, mut triples) = (header.add(R * WIDTH), panels.depth.div_ceil(3));
            while triples > 0 {
                let width = triples.min(WIDTH);
                for index in 0..width {
                    // Before the arithmetic, which the compiler would otherwise sink below the branch and spill.
                    ahead.fetch(0..streams(false));
                    if hurried {
                        ahead.fetch(streams(false)..streams(true));
                    }
                    ahead.advance(1);
                    let left = |row: usize, member: usize| *chunk.add(row * CHUNK + member * WIDTH + index);
                    let (a, b, c) = (isa.load(right), isa.load(right.add(PANEL)), isa.load(right.add(2 * PANEL)));
                    for (row, [sum]) in sums.iter_mut().enumerate() {
                        *sum = (isa.splat(left(row, 0)) + b).mul_add(isa.splat(left(row, 1)) + a, *sum);
                    }
                    for (row, [sum]) in sums.iter_mut().enumerate() {
                        *sum = isa.splat(left(row, 2)).mul_add(c, *sum);
                    }
                    right = right.add(3 * PANEL);
                }
                (chunk, triples) = (chunk.add(R * CHUNK), triples - width);
            }
            let (scales, bias) = (isa.load(scales), sink.bias(isa, 0));
            for (row, [sum]) in sums.iter_mut().enumerate() {
                *sum = (*sum * isa.splat(*header.add(2 * row + 1))).mul_add(scales, bias);
            }
            sink.store_tile(isa, sums, R, panels.columns - column);
        }
    }
}

//! Prepares the rows of a tile for paired arithmetic, and forms its sums.

use super::super::grid::Streams;
use super::super::prepared::{F32x16, Operands, STREAMS};
use super::super::{PANEL, PREPARED_ROWS, Rows, Sink, each_of_tile};
use super::{CHUNK, HEADER, ORDINARY_SQUARES, WIDTH, balance, chunk_width};
use crate::backend::cpu::simd::{Avx512, Isa, Vector, outlined};

/// The rows of a tile, of which the last stands in for any that are missing.
#[derive(Clone, Copy)]
struct Source {
    rows: [*const f32; PREPARED_ROWS],
    factors: *const f32,
    depth: usize,
}

impl Source {
    /// Calls `visit(chunk, row, [x, y, z])` for each chunk of each row, multiplied by its factors.
    #[inline(always)]
    unsafe fn for_each_chunk(&self, isa: Avx512, mut visit: impl FnMut(usize, usize, [F32x16; 3])) {
        for chunk in 0..self.depth.div_ceil(CHUNK) {
            let (start, width) = (chunk * CHUNK, chunk_width(self.depth, chunk * CHUNK));
            for (row, source) in self.rows.into_iter().enumerate() {
                let mut triple = [isa.zero(); 3];
                for (index, value) in triple.iter_mut().enumerate() {
                    let at = start + index * width;
                    let count = width.min(self.depth.saturating_sub(at));
                    // SAFETY: the caller vouches for `depth` activations, and for factors up to a whole chunk.
                    *value = unsafe {
                        isa.load_partial(source.wrapping_add(at), count)
                            * isa.load(self.factors.add(start + index * WIDTH))
                    };
                }
                visit(chunk, row, triple);
            }
        }
    }

    /// Of each row, after `adjust`.
    #[inline(always)]
    unsafe fn mean_squares(&self, isa: Avx512, adjust: impl Fn(F32x16) -> F32x16) -> F32x16 {
        let mut sums = [isa.zero(); PREPARED_ROWS];
        // SAFETY: passed on to the caller.
        unsafe {
            self.for_each_chunk(
                isa,
                #[inline(always)]
                |_, row, triple| {
                    for value in triple {
                        sums[row] = adjust(value).mul_add(adjust(value), sums[row]);
                    }
                },
            );
        }
        F32x16::sums_of_eight(sums) * isa.splat((self.depth as f32).recip())
    }

    /// The scale of each row and its inverse, where some row is zero or its mean square has left the range of floats.
    #[cold]
    #[inline(never)]
    unsafe fn unusual_scales(&self, isa: Avx512, squares: [f32; WIDTH]) -> [[f32; WIDTH]; 2] {
        let (mut scales, mut known) = ([[0.0; WIDTH]; 2], (0.0, [0.0; WIDTH]));
        for row in 0..PREPARED_ROWS {
            (scales[0][row], scales[1][row]) = balance(squares[row], |gain| {
                if known.0 != gain {
                    known.0 = gain;
                    // SAFETY: passed on to the caller.
                    outlined!(isa, unsafe {
                        let gained = self.mean_squares(
                            isa,
                            #[inline(always)]
                            |value| value * isa.splat(gain),
                        );
                        gained.write(&mut known.1);
                    });
                }
                known.1[row]
            });
        }
        scales
    }
}

/// Prepares one tile.
///
/// # Safety
/// The rows are `depth` long, and `tile` has room for them.
#[inline(always)]
pub unsafe fn prepare(isa: Avx512, rows: Rows<'_>, factors: *const f32, depth: usize, tile: *mut f32) {
    let last = rows.count - 1;
    let source =
        Source { rows: std::array::from_fn(|row| rows.start.wrapping_add(row.min(last) * rows.pitch)), factors, depth };
    // SAFETY: passed on to the caller.
    unsafe {
        let squares = source.mean_squares(
            isa,
            #[inline(always)]
            |value| value,
        );
        let mut scales = [[0.0; WIDTH]; 2];
        let (least, most) = (isa.splat(ORDINARY_SQUARES.start), isa.splat(ORDINARY_SQUARES.end));
        if least.less_equal(squares) & squares.less(most) == !0 {
            let roots = squares.power_of_two_near_root();
            roots.write(&mut scales[0]);
            roots.inverse_of_power_of_two().write(&mut scales[1]);
        } else {
            squares.write(&mut scales[0]);
            scales = source.unusual_scales(isa, scales[0]);
        }
        let mut products = [isa.zero(); PREPARED_ROWS];
        source.for_each_chunk(
            isa,
            #[inline(always)]
            |chunk, row, [x, y, z]| {
                let inverse = isa.splat(scales[1][row]);
                let (x, y) = (x * inverse, y * inverse);
                let target = tile.add(WIDTH + (chunk * rows.count + row.min(last)) * CHUNK);
                products[row] = x.mul_add(y, products[row]);
                x.store(target);
                y.store(target.add(WIDTH));
                (z * inverse).store(target.add(2 * WIDTH));
            },
        );
        let roots = isa.read(&scales[0]);
        roots.store(tile);
        (F32x16::sums_of_eight(products) * roots).negated().store_partial(tile.add(PREPARED_ROWS), PREPARED_ROWS);
    }
}

/// The sums of a register tile, with their bias.
///
/// # Safety
/// The operands hold so many rows and panels.
#[inline(always)]
pub unsafe fn sums<const R: usize, const V: usize>(
    isa: Avx512,
    operands: Operands,
    sink: &Sink,
    streams: &mut Streams<STREAMS>,
) -> [[F32x16; V]; R] {
    let Operands { tile, rows, first_row, right: header, panel_pitch, depth } = operands;
    // SAFETY: passed on to the caller.
    unsafe {
        let line = {
            #[inline(always)]
            |start: *const f32| {
                let mut line = [isa.zero(); V];
                each_of_tile!(1, V, |_row, vector| line[vector] = isa.load(start.add(vector * panel_pitch)));
                line
            }
        };
        let (mut sums, mut right) = ([line(header); R], header.add(HEADER * PANEL));
        let (mut chunk, mut triples) = (tile.add(WIDTH + first_row * CHUNK), depth.div_ceil(3));
        while triples > 0 {
            let width = triples.min(WIDTH);
            for index in 0..width {
                streams.step();
                let left = |row: usize, member: usize| *chunk.add(row * CHUNK + member * WIDTH + index);
                let (a, b) = (line(right), line(right.add(PANEL)));
                each_of_tile!(R, V, |row, vector| {
                    let (x, y) = (isa.splat(left(row, 0)), isa.splat(left(row, 1)));
                    sums[row][vector] = (x + b[vector]).mul_add(y + a[vector], sums[row][vector]);
                });
                let c = line(right.add(2 * PANEL));
                each_of_tile!(R, V, |row, vector| {
                    sums[row][vector] = isa.splat(left(row, 2)).mul_add(c[vector], sums[row][vector]);
                });
                right = right.add(3 * PANEL);
            }
            (chunk, triples) = (chunk.wrapping_add(rows * CHUNK), triples - width);
        }
        let (scales, of_rows) = (line(header.add(PANEL)), tile.add(first_row));
        each_of_tile!(R, V, |row, vector| {
            let (scale, offset) = (isa.splat(*of_rows.add(row)), isa.splat(*of_rows.add(PREPARED_ROWS + row)));
            let bias = sink.bias(isa, vector * PANEL);
            sums[row][vector] = sums[row][vector].mul_add(scale, offset).mul_add(scales[vector], bias);
        });
        sums
    }
}

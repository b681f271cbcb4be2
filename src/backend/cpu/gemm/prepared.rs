//! The register tiles of the arithmetics that prepare their rows, which all need AVX-512.
//!
//! A tile is eight rows by two panels: Zen 5 loads two vectors in a cycle, broadcasts included, and this is the least
//! tile whose loads keep up with paired arithmetic. Three panels go four rows at a time, for lack of registers.

use super::grid::{Grid, Lookahead, Streams};
use super::{Arithmetic, PANEL, PREPARED_ROWS, Rows, Shape, bf16, paired, specialize};
use crate::backend::cpu::simd::{Avx512, Isa, outlined};

pub type F32x16 = <Avx512 as Isa>::Vector;

/// The prefetches of one step.
pub const STREAMS: usize = 3;

/// Some rows of a prepared tile, and the panels that they are multiplied by.
#[derive(Clone, Copy)]
pub struct Operands {
    pub tile: *const f32,
    /// Of the whole tile, and the first one to use.
    pub rows: usize,
    pub first_row: usize,
    pub right: *const f32,
    pub panel_pitch: usize,
    pub depth: usize,
}

/// Cuts rows into tiles, and brings each into its arithmetic's form. A paired matrix starts with its factors.
///
/// # Safety
/// As for [`super::Matrices::prepare`].
pub unsafe fn prepare(isa: Avx512, shape: &Shape, matrix: *const f32, rows: Rows<'_>, scratch: *mut f32) {
    let (tiles, pitch) = (rows.count.div_ceil(PREPARED_ROWS), shape.prepared_floats());
    let (height, taller, mut first) = (rows.count / tiles, rows.count % tiles, 0);
    outlined!(
        isa,
        for tile in 0..tiles {
            let count = height + usize::from(tile < taller);
            let source = Rows::new(rows.start.wrapping_add(first * rows.pitch), rows.pitch, count);
            // SAFETY: passed on to the caller.
            unsafe {
                match shape.arithmetic {
                    Arithmetic::Paired => paired::prepare(isa, source, matrix, shape.depth, scratch.add(first * pitch)),
                    _ => bf16::prepare(isa, source, shape.depth, scratch.add(first * pitch)),
                }
            }
            first += count;
        }
    );
}

/// # Safety
/// As for [`super::multiply`].
pub unsafe fn multiply(isa: Avx512, grid: &Grid<'_>, ahead: &mut Lookahead) {
    macro_rules! tiles {
        ($rows:expr, $first_row:expr, $vectors:literal) => {
            // SAFETY: passed on to the caller.
            match grid.panels.arithmetic {
                Arithmetic::Paired => {
                    outlined!(isa, unsafe { tiles::<$rows, $vectors, true>(isa, grid, $first_row, ahead) })
                }
                _ => outlined!(isa, unsafe { tiles::<$rows, $vectors, false>(isa, grid, $first_row, ahead) }),
            }
        };
    }
    if grid.width == 2 {
        return specialize!(grid.rows.count => R in [1, 2, 3, 4, 5, 6, 7, 8] tiles!(R, 0, 2));
    }
    assert_eq!(grid.width, 3);
    let half = if grid.rows.count > PREPARED_ROWS / 2 { grid.rows.count / 2 } else { 0 };
    for rows in [0..half, half..grid.rows.count].into_iter().filter(|rows| !rows.is_empty()) {
        specialize!(rows.len() => R in [1, 2, 3, 4] tiles!(R, rows.start, 3));
    }
}

#[inline(always)]
unsafe fn tiles<const R: usize, const V: usize, const PAIRED: bool>(
    isa: Avx512,
    grid: &Grid<'_>,
    first_row: usize,
    ahead: &mut Lookahead,
) {
    let Grid { rows, panels, .. } = *grid;
    let mut streams: Streams<STREAMS> = ahead.streams(if PAIRED { 3 * V } else { V });
    for (row, panel) in grid.places() {
        let sink = grid.sink.at(row + first_row, panel * PANEL);
        sink.prefetch(R, V * PANEL);
        // SAFETY: the caller vouches for the prepared tile and for the panels.
        unsafe {
            let (tile, right) = (rows.start.add(row * rows.pitch), panels.start.add(panel * panels.pitch));
            let operands =
                Operands { tile, rows: rows.count, first_row, right, panel_pitch: panels.pitch, depth: panels.depth };
            let sums = if PAIRED {
                paired::sums::<R, V>(isa, operands, &sink, &mut streams)
            } else {
                bf16::sums::<R, V>(isa, operands, &sink, &mut streams)
            };
            sink.store_tile(isa, sums, R, panels.columns - panel * PANEL);
        }
    }
    ahead.resume_after(streams);
}

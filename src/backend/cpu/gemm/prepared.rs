//! The register tiles of the arithmetics that prepare their rows, which all need AVX-512.
//!
//! A tile is eight rows by two panels: Zen 5 loads two vectors in a cycle, broadcasts included, and this is the least
//! tile whose loads keep up with paired arithmetic. Three panels go four rows at a time, for lack of registers.

use super::grid::{Grid, Lookahead};
use super::{Arithmetic, PANEL, PREPARED_ROWS, Rows, Shape, bf16, paired, specialize};
use crate::backend::cpu::simd::{Avx512, Isa, outlined};

pub type F32x16 = <Avx512 as Isa>::Vector;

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
    let (height, taller, depth) = (rows.count / tiles, rows.count % tiles, shape.depth);
    let places = (0..tiles).map(move |tile| {
        let (first, count) = (tile * height + tile.min(taller), height + usize::from(tile < taller));
        (Rows::new(rows.start.wrapping_add(first * rows.pitch), rows.pitch, count), scratch.wrapping_add(first * pitch))
    });
    // SAFETY: passed on to the caller.
    unsafe {
        if shape.arithmetic == Arithmetic::Bf16 {
            return outlined!(
                isa,
                for (rows, tile) in places {
                    bf16::prepare(isa, rows, depth, tile);
                }
            );
        }
        // Each half ends in a long wait for its sums, which the other half of a neighbouring tile fills.
        outlined!(isa, {
            let (mut places, mut filled) = (places, None::<paired::Tile>);
            for _ in 0..=tiles {
                let mut next = None;
                if let Some((rows, start)) = places.next() {
                    next.insert(paired::Tile { start, rows: rows.count, depth }).fill(isa, rows, matrix);
                }
                if let Some(tile) = std::mem::replace(&mut filled, next) {
                    tile.normalize(isa);
                }
            }
        });
    }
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
    lookahead: &mut Lookahead,
) {
    let (Grid { rows, panels, .. }, mut ahead) = (*grid, *lookahead);
    Grid { sink: grid.sink.at(first_row, 0), ..*grid }.for_each_tile(
        #[inline(always)]
        |tile, right, sink, columns| {
            sink.prefetch(R, V * PANEL);
            let operands =
                Operands { tile, rows: rows.count, first_row, right, panel_pitch: panels.pitch, depth: panels.depth };
            // SAFETY: the caller vouches for the prepared tile and for the panels.
            unsafe {
                let sums = if PAIRED {
                    paired::sums::<R, V>(isa, operands, sink, &mut ahead)
                } else {
                    bf16::sums::<R, V>(isa, operands, sink, &mut ahead)
                };
                sink.store_rows(isa, sums, columns);
            }
        },
    );
    *lookahead = ahead;
}

//! The register tiles of paired and bf16 arithmetic, which prepare their rows and need AVX-512.

use super::grid::{Grid, Prefetcher};
use super::{Arithmetic, PANEL, PackedShape, RowTiles, Rows, bf16, paired, specialize};
use crate::backend::cpu::simd::{Avx512, Isa, outlined};

pub type F32x16 = <Avx512 as Isa>::Vector;

/// The registers that the factors of a paired step leave.
const MOST_SUMS: usize = 21;

/// A prepared tile, and the panels that it is multiplied by.
#[derive(Clone, Copy)]
pub struct Operands {
    pub tile: *const f32,
    pub right: *const f32,
    pub panel_pitch: usize,
    pub depth: usize,
}

impl Operands {
    /// The cache line at `first` in the first panel, and the same one of each panel after it.
    ///
    /// # Safety
    /// The line lies within the first panel, and there are `V` of them.
    #[inline(always)]
    pub unsafe fn lines<const V: usize>(&self, isa: Avx512, first: *const f32) -> [F32x16; V] {
        let mut lines = [isa.zero(); V];
        for (panel, line) in lines.iter_mut().enumerate() {
            // SAFETY: passed on to the caller.
            *line = unsafe { isa.load(first.add(panel * self.panel_pitch)) };
        }
        lines
    }
}

/// Cuts rows into tiles, and brings each into its arithmetic's form. A paired matrix starts with its factors.
///
/// # Safety
/// As for [`super::PackedMatrices::prepare`].
pub unsafe fn prepare(
    isa: Avx512,
    shape: &PackedShape,
    row_tiles: RowTiles,
    matrix: *const f32,
    rows: Rows<'_>,
    scratch: *mut f32,
) {
    let pitch = shape.prepared_floats();
    let depth = shape.depth;
    let places = (0..row_tiles.tiles).map(move |tile| {
        let first = row_tiles.rows(tile).start;
        let count = row_tiles.rows(tile).len();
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
            let mut places = places;
            let mut filled = None::<paired::Tile>;
            for _ in 0..=row_tiles.tiles {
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
pub unsafe fn multiply(isa: Avx512, grid: &Grid<'_>, ahead: &mut Prefetcher) {
    specialize!(grid.rows.count => R in [1, 2, 3, 4, 5, 6, 7, 8] {
        specialize!(grid.width => V in [2, 3] {
            if const { R * V > MOST_SUMS } {
                unreachable!("no tile of {R} rows and {V} panels");
            } else if grid.panels.arithmetic == Arithmetic::Paired {
                // SAFETY: passed on to the caller.
                outlined!(isa, unsafe { tiles::<R, V, true>(isa, grid, ahead) });
            } else {
                // SAFETY: passed on to the caller.
                outlined!(isa, unsafe { tiles::<R, V, false>(isa, grid, ahead) });
            }
        })
    });
}

/// # Safety
/// As for [`super::multiply`], with prepared tiles of `R` rows and `V` panels in the arithmetic that `PAIRED` names.
#[inline(always)]
unsafe fn tiles<const R: usize, const V: usize, const PAIRED: bool>(
    isa: Avx512,
    grid: &Grid<'_>,
    prefetcher: &mut Prefetcher,
) {
    let panels = grid.panels;
    let mut ahead = *prefetcher;
    grid.for_each_tile(
        #[inline(always)]
        |tile, right, sink, columns| {
            sink.prefetch(R, V * PANEL);
            let operands = Operands { tile, right, panel_pitch: panels.pitch, depth: panels.depth };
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
    *prefetcher = ahead;
}

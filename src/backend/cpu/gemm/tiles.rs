//! Cuts a product into register tiles.
//!
//! Paired and bf16 arithmetic use seven rows by three panels, or eight by two. Zen 5 loads two vectors in a
//! cycle, broadcasts included, and smaller tiles would have paired arithmetic wait for its loads.

use std::ops::Range;

use super::{Arithmetic, PANEL, PREPARED_ROWS, microkernel};
use crate::backend::cpu::simd::Simd;

/// The most rows of a tile: two of AMX's, and as many as leave NEON's registers room for the operands.
pub(super) const AMX_ROWS: usize = 32;
pub(super) const F16_ROWS: usize = 6;

/// Tiles of nearly equal height, the taller ones first.
#[derive(Clone, Copy)]
pub struct RowTiles {
    pub tiles: usize,
    height: usize,
    taller: usize,
    /// In panels, of all tiles but the last few.
    pub width: usize,
}

impl RowTiles {
    /// `panels` counts the whole matrix, since rows are prepared once for any range of its columns.
    pub fn new(arithmetic: Arithmetic, simd: Simd, rows: usize, panels: usize) -> Self {
        let (tiles, width) = match arithmetic {
            Arithmetic::Plain => {
                (rows.div_ceil(microkernel::tile_rows(simd.lanes())), microkernel::tile_panels(simd.lanes(), rows))
            }
            Arithmetic::Bf16Amx => (rows.div_ceil(AMX_ROWS), 2),
            Arithmetic::F16 => (rows.div_ceil(F16_ROWS), 2),
            Arithmetic::Paired | Arithmetic::Bf16 => {
                let wide = rows.div_ceil(PREPARED_ROWS - 1);
                let tall = rows.div_ceil(PREPARED_ROWS);
                let is_tall = panels.is_multiple_of(2) && (panels <= 4 || tall < wide && rows < 6 * wide);
                if is_tall { (tall, 2) } else { (wide, 3) }
            }
        };
        Self { tiles, height: rows / tiles, taller: rows % tiles, width }
    }

    pub fn rows(&self, tile: usize) -> Range<usize> {
        let start = |tile: usize| tile * self.height + tile.min(self.taller);
        start(tile)..start(tile + 1)
    }

    /// The rows of the first tile of each height, and how many such tiles there are.
    pub fn heights(&self) -> impl Iterator<Item = (Range<usize>, usize)> {
        let heights = [(self.rows(0), self.taller), (self.rows(self.taller), self.tiles - self.taller)];
        heights.into_iter().filter(|&(_, tiles)| tiles > 0)
    }

    /// The width of the next tiles, and how many of them lie side by side, when `left` panels of a block and
    /// `columns` of the product remain.
    /// A tile of one panel does the least for each load, so a panel that would be left over gets company.
    pub fn next_columns(&self, left: usize, columns: usize) -> (usize, usize) {
        let whole = left as u32 / self.width as u32;
        let rest = left as u32 % self.width as u32;
        match (self.width, whole as usize, rest) {
            (_, 0, _) => (left, 1),
            // Narrow vectors have a tile for half a panel.
            (1, whole @ 2.., _) if columns + PANEL / 2 <= left * PANEL => (1, whole - 1),
            (3, 1, 1) => (2, 2),
            (4, 1, 1) => (3, 1),
            (3 | 4, whole, 1) => (self.width, whole - 1),
            (_, whole, _) => (self.width, whole),
        }
    }
}

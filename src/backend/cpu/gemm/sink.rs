//! The end of a product: what happens to sums on their way from registers to memory.

use super::{PANEL, Rows, each_of_tile};
use crate::backend::cpu::simd::{Isa, Vector, outlined, prefetch, prefetch_for_writing};

/// Where results go, and what happens to them on the way: `clamp(sum + bias + residual)`.
#[derive(Clone, Copy)]
pub struct Sink {
    pub output: *mut f32,
    pub pitch: usize,
    /// Null, or readable up to a whole panel.
    pub bias: *const f32,
    /// Null, or as many rows and columns as the output, which it may be.
    pub residual: *const f32,
    pub residual_pitch: usize,
    pub low: f32,
    pub high: f32,
    /// Whether the output and the residual are likely to be in the core's own cache.
    pub is_cached: bool,
}

impl Sink {
    /// Stores sums as they are.
    pub fn new(output: *mut f32, pitch: usize) -> Self {
        let null = std::ptr::null();
        let infinity = f32::INFINITY;
        Self {
            output,
            pitch,
            bias: null,
            residual: null,
            residual_pitch: 0,
            low: -infinity,
            high: infinity,
            is_cached: true,
        }
    }

    /// The part that starts at this row and column.
    #[inline(always)]
    #[must_use]
    pub fn at(self, row: usize, column: usize) -> Self {
        let advance = |start: *const f32, by| if start.is_null() { start } else { start.wrapping_add(by) };
        Self {
            output: self.output.wrapping_add(row * self.pitch + column),
            bias: advance(self.bias, column),
            residual: advance(self.residual, row * self.residual_pitch + column),
            ..self
        }
    }

    /// Fetches the places of a tile while its sums are still being formed.
    #[inline(always)]
    pub(super) fn prefetch(&self, rows: usize, columns: usize) {
        if self.is_cached {
            return;
        }
        each_line(self.output, self.pitch, rows, columns, prefetch_for_writing);
        if !self.residual.is_null() && self.residual != self.output {
            each_line(self.residual, self.residual_pitch, rows, columns, prefetch);
        }
    }

    /// # Safety
    /// The column is within the bias's panels.
    #[inline(always)]
    pub unsafe fn bias<I: Isa>(&self, isa: I, column: usize) -> I::Vector {
        // SAFETY: passed on to the caller.
        if self.bias.is_null() { isa.zero() } else { unsafe { isa.load(self.bias.add(column)) } }
    }

    /// Finishes and stores up to `count` sums that include their bias.
    ///
    /// # Safety
    /// They lie within the output and the residual.
    #[inline(always)]
    pub unsafe fn store<I: Isa>(&self, isa: I, mut sums: I::Vector, row: usize, column: usize, count: usize) {
        // SAFETY: passed on to the caller.
        unsafe {
            if !self.residual.is_null() {
                sums = sums + isa.load_up_to(self.residual.add(row * self.residual_pitch + column), count);
            }
            let clamped = sums.at_least(isa.splat(self.low)).at_most(isa.splat(self.high));
            clamped.store_up_to(self.output.add(row * self.pitch + column), count);
        }
    }

    /// As [`Sink::store_tile`], for a tile that has all its rows, and with masks some of each vector.
    ///
    /// # Safety
    /// As for [`Sink::store`].
    #[inline(always)]
    pub(super) unsafe fn store_rows<I: Isa, const R: usize, const V: usize>(
        &self,
        isa: I,
        tile: [[I::Vector; V]; R],
        columns: usize,
    ) {
        let columns = if I::HAS_MASKS { columns.max((V - 1) * I::LANES + 1) } else { columns };
        // SAFETY: passed on to the caller.
        unsafe { self.store_tile(isa, tile, R, columns) }
    }

    /// Finishes and stores a register tile whose sums include their bias, or as many rows and columns of it as exist.
    ///
    /// # Safety
    /// As for [`Sink::store`].
    #[inline(always)]
    pub unsafe fn store_tile<I: Isa, const R: usize, const V: usize>(
        self,
        isa: I,
        mut tile: [[I::Vector; V]; R],
        rows: usize,
        columns: usize,
    ) {
        // Masks make the last vector's lanes free to choose.
        let least = if I::HAS_MASKS { (V - 1) * I::LANES + 1 } else { V * I::LANES };
        let lanes = |vector: usize| if I::HAS_MASKS && vector == V - 1 { columns + 1 - least } else { I::LANES };
        // SAFETY: passed on to the caller.
        unsafe {
            if rows < R || columns < least {
                // A copy, so that the tile itself can stay in registers.
                let mut copy = [[isa.zero(); V]; R];
                each_of_tile!(R, V, |row, vector| copy[row][vector] = tile[row][vector]);
                return self.store_edge(isa, copy[..rows.min(R)].as_flattened(), V, columns);
            }
            if !self.residual.is_null() {
                each_of_tile!(R, V, |row, vector| {
                    let source = self.residual.add(row * self.residual_pitch + vector * I::LANES);
                    tile[row][vector] = tile[row][vector] + isa.load_up_to(source, lanes(vector));
                });
            }
            // Clamping shares its units with the multiply-adds, of which a shallow tile has few.
            if self.low != f32::NEG_INFINITY {
                each_of_tile!(R, V, |row, vector| tile[row][vector] = tile[row][vector].at_least(isa.splat(self.low)));
            }
            if self.high != f32::INFINITY {
                each_of_tile!(R, V, |row, vector| tile[row][vector] = tile[row][vector].at_most(isa.splat(self.high)));
            }
            each_of_tile!(R, V, |row, vector| {
                let target = self.output.add(row * self.pitch + vector * I::LANES);
                tile[row][vector].store_up_to(target, lanes(vector));
            });
        }
    }

    /// Adds the bias to a matrix of sums in memory, and stores `columns` of each row.
    ///
    /// # Safety
    /// As for [`Sink::store`], and the rows of the sums consist of whole vectors.
    #[inline(always)]
    pub unsafe fn store_sums<I: Isa>(&self, isa: I, sums: Rows<'_>, columns: usize) {
        let sink = *self;
        for column in (0..columns).step_by(I::LANES) {
            // SAFETY: passed on to the caller.
            unsafe {
                let bias = sink.bias(isa, column);
                for row in 0..sums.count {
                    let biased = isa.load(sums.start.add(row * sums.pitch + column)) + bias;
                    sink.store(isa, biased, row, column, columns - column);
                }
            }
        }
    }

    /// Stores the first `columns` of a tile whose rows are `width` vectors long.
    ///
    /// # Safety
    /// As for [`Sink::store`].
    #[inline(never)]
    unsafe fn store_edge<I: Isa>(self, isa: I, tile: &[I::Vector], width: usize, columns: usize) {
        outlined!(
            isa,
            for (row, sums) in tile.chunks_exact(width).enumerate() {
                for (&sums, column) in sums.iter().zip((0..columns).step_by(I::LANES)) {
                    // SAFETY: passed on to the caller.
                    unsafe { self.store(isa, sums, row, column, columns - column) };
                }
            }
        );
    }
}

#[inline(always)]
fn each_line(mut start: *const f32, pitch: usize, rows: usize, columns: usize, fetch: impl Fn(*const f32)) {
    for _ in 0..rows {
        for line in 0..columns.div_ceil(PANEL) {
            fetch(start.wrapping_add(line * PANEL));
        }
        start = start.wrapping_add(pitch);
    }
}

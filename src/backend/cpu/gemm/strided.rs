//! Matrices that are computed during a run, and so are brought into shape during it.

use std::ops::Range;

use super::{Arithmetic, Next, PANEL, Panels, Rows};
use crate::backend::cpu::simd::{Block, Simd, copy, transpose, with_isa};
use crate::graph::Layout;

#[derive(Clone, Copy)]
pub struct Strided {
    pub start: *const f32,
    pub shape: [usize; 2],
    pub strides: [isize; 2],
}

impl Strided {
    /// Matrix number `index` of a view whose last two axes are matrices.
    pub fn of(buffer: *const f32, layout: &Layout, mut index: usize) -> Self {
        let mut offset = layout.offset;
        let batch_axes = layout.rank() - 2;
        for (size, stride) in layout.axes().take(batch_axes).rev() {
            offset += (index % size) as isize * stride;
            index /= size;
        }
        let axes = [batch_axes, batch_axes + 1];
        let shape = axes.map(|axis| layout.shape[axis]);
        let strides = axes.map(|axis| if layout.shape[axis] == 1 { 1 } else { layout.strides[axis] });
        Self { start: buffer.wrapping_offset(offset), shape, strides }
    }

    pub fn at(&self, row: usize, column: usize) -> *const f32 {
        self.start.wrapping_offset(row as isize * self.strides[0] + column as isize * self.strides[1])
    }

    #[must_use]
    pub fn transposed(self) -> Self {
        Self { shape: [self.shape[1], self.shape[0]], strides: [self.strides[1], self.strides[0]], ..self }
    }

    #[must_use]
    pub fn rows(self, rows: Range<usize>) -> Self {
        Self { start: self.at(rows.start, 0), shape: [rows.len(), self.shape[1]], ..self }
    }

    #[must_use]
    pub fn columns(self, columns: Range<usize>) -> Self {
        self.transposed().rows(columns).transposed()
    }

    /// Whether [`Strided::as_left`] needs no copy.
    pub fn has_plain_rows(&self) -> bool {
        self.strides[1] == 1 && self.strides[0] >= 0
    }

    /// # Safety
    /// The matrix is valid, and unless it [`Strided::has_plain_rows`], `scratch` has room for it.
    pub unsafe fn as_left(&self, scratch: *mut f32) -> Rows<'static> {
        let [rows, depth] = self.shape;
        if self.has_plain_rows() {
            return Rows::new(self.start, self.strides[0] as usize, rows);
        }
        // SAFETY: passed on to the caller.
        unsafe { self.copy_across(scratch, depth) };
        Rows::new(scratch, depth, rows)
    }

    /// Copies into plain rows, a few columns at a time so that both sides stay in the cache.
    ///
    /// # Safety
    /// The matrix is valid, and `target` has room for its rows, `pitch` apart.
    unsafe fn copy_across(&self, target: *mut f32, pitch: usize) {
        if self.strides[0] == 1 {
            let source = Block { start: self.start, pitch: self.strides[1] };
            // SAFETY: passed on to the caller.
            return unsafe {
                transpose(source, Block { start: target, pitch: pitch as isize }, self.shape[1], self.shape[0])
            };
        }
        for first in (0..self.shape[1]).step_by(4) {
            for row in 0..self.shape[0] {
                for column in first..self.shape[1].min(first + 4) {
                    // SAFETY: passed on to the caller.
                    unsafe { *target.add(row * pitch + column) = *self.at(row, column) };
                }
            }
        }
    }

    /// The panels that [`Strided::pack`] leaves in `scratch`.
    pub fn panels(&self, scratch: *const f32) -> Panels {
        let [depth, columns] = self.shape;
        let next = Next::Floats(scratch, 0);
        Panels {
            arithmetic: Arithmetic::Plain,
            start: scratch,
            pitch: depth * PANEL,
            depth,
            columns,
            in_matrix: columns.div_ceil(PANEL),
            are_cached: true,
            next,
        }
    }

    /// Columns past the last are left as they were; their sums are never stored.
    ///
    /// # Safety
    /// The matrix is valid, and `scratch` has room for it in whole panels.
    pub unsafe fn pack(&self, simd: Simd, scratch: *mut f32) {
        let [depth, columns] = self.shape;
        for first in (0..columns).step_by(PANEL) {
            let panel = self.columns(first..columns.min(first + PANEL));
            let target = scratch.wrapping_add(first * depth);
            // SAFETY: passed on to the caller.
            unsafe {
                if self.strides[1] == 1 {
                    with_isa!(simd, |isa| for row in 0..depth {
                        copy(isa, panel.at(row, 0), target.add(row * PANEL), panel.shape[1]);
                    });
                } else {
                    panel.copy_across(target, PANEL);
                }
            }
        }
    }
}

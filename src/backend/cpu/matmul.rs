//! Products of two computed matrices.

use super::gemm::{self, PANEL, Sink, Strided};
use super::kernel::{Context, Kernel, Scratch, Target, even_range};
use super::rows::dot;
use super::simd::{Simd, with_isa};
use crate::graph::{Layout, Node};

/// Floats of the packed columns that stay in the second-level cache while all rows go past.
const BLOCK_FLOATS: usize = 64 << 10;
const BLOCK_ROWS: usize = 48;

/// Its items are matrices, then blocks of columns, then blocks of rows.
struct MatMul {
    simd: Simd,
    layouts: [Layout; 2],
    matrices: usize,
    /// Rows, depth and columns.
    sizes: [usize; 3],
    block_columns: usize,
    copies_left: bool,
    /// Whether each result is a dot product of two contiguous vectors, because packing would not pay.
    by_dots: bool,
}

pub fn prepare(node: &Node, target: Target) -> Box<dyn Kernel> {
    let layouts = [0, 1].map(|input| node.inputs[input].layout.clone());
    let [left, right] = [0, 1].map(|input| Strided::of(std::ptr::null(), &layouts[input], 0));
    let [rows, depth] = left.shape;
    let columns = right.shape[1];
    let matrices = node.len() / (rows * columns);
    let parts = target.threads.div_ceil(matrices * rows.div_ceil(BLOCK_ROWS));
    Box::new(MatMul {
        simd: target.simd,
        layouts,
        matrices,
        sizes: [rows, depth, columns],
        block_columns: (BLOCK_FLOATS / depth).max(4 * PANEL).min(columns.div_ceil(parts)).next_multiple_of(PANEL),
        copies_left: !left.has_plain_rows(),
        by_dots: left.strides[1] == 1 && right.strides[0] == 1 && rows.min(columns) <= 4 && depth >= PANEL,
    })
}

impl MatMul {
    fn row_blocks(&self) -> usize {
        self.sizes[0].div_ceil(BLOCK_ROWS)
    }

    fn column_blocks(&self) -> usize {
        self.sizes[2].div_ceil(self.block_columns)
    }

    /// # Safety
    /// As for [`Kernel::run`]. No other thread has this item.
    unsafe fn block(&self, context: &Context<'_>, item: usize, scratch: &mut Scratch) {
        let [height, depth, width] = self.sizes;
        let columns_key = item / self.row_blocks();
        let matrix = columns_key / self.column_blocks();
        let first = columns_key % self.column_blocks() * self.block_columns;
        let rows = even_range(height, self.row_blocks(), item % self.row_blocks());
        let left = Strided::of(context.input(0), &self.layouts[0], matrix).rows(rows.clone());
        let right = Strided::of(context.input(1), &self.layouts[1], matrix);
        let right = right.columns(first..width.min(first + self.block_columns));
        let sink = Sink::new(context.output(), width).at(matrix * height + rows.start, first);
        let packed = scratch.start::<f32>();
        // SAFETY: this block of the output is this thread's, and the scratch space has the size asked for.
        unsafe {
            if self.by_dots {
                return with_isa!(self.simd, |isa| for column in 0..right.shape[1] {
                    for row in 0..left.shape[0] {
                        *sink.at(row, column).output = dot(isa, left.at(row, 0), right.at(0, column), depth);
                    }
                });
            }
            if scratch.needs(columns_key) {
                right.pack(self.simd, packed);
            }
            gemm::multiply(self.simd, left.as_left(packed.add(depth * self.block_columns)), right.panels(packed), sink);
        }
    }
}

impl Kernel for MatMul {
    fn name(&self) -> String {
        "matmul".into()
    }

    fn scratch_bytes(&self) -> usize {
        let left_rows = if self.copies_left { self.sizes[0].min(BLOCK_ROWS) } else { 0 };
        if self.by_dots { 0 } else { 4 * self.sizes[1] * (self.block_columns + left_rows) }
    }

    fn flushes_denormals(&self) -> bool {
        true
    }

    unsafe fn run(&self, context: &Context<'_>) {
        let cycles = 100 + (self.sizes[0].min(BLOCK_ROWS) + 2) * self.sizes[1] * self.block_columns / PANEL;
        context.parallel_ranges(self.matrices * self.column_blocks() * self.row_blocks(), cycles, |items, scratch| {
            for item in items {
                // SAFETY: passed on to the caller.
                unsafe { self.block(context, item, scratch) };
            }
        });
    }
}

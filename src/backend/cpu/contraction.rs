//! Matrix products in float64 and int64. They reach a back end as maps that sum the products of two inputs.
//!
//! This is the usual blocked GEMM: strips of both operands are packed, and a microkernel keeps a tile of sums in
//! registers. The compiler vectorises it, since [`Isa`] has vectors of float32 only.

use std::marker::PhantomData;
use std::ops::Range;

use super::kernel::{Context, Kernel, Target};
use super::simd::{Isa, Simd, with_isa};
use crate::graph::{BinaryOp, DType, Instr, Layout, Map, Node, Op, ReduceOp};

/// A tile's sums fill 12 of AVX2's 16 registers.
const TILE_ROWS: usize = 6;
const TILE_COLUMNS: usize = 8;
/// A block's packed rows stay in the second-level cache, and one strip of its packed columns in the first.
const BLOCK_ROWS: usize = 16 * TILE_ROWS;
const BLOCK_COLUMNS: usize = 32 * TILE_COLUMNS;
const BLOCK_DEPTH: usize = 256;

trait Number: Copy + Default + Send + Sync + 'static {
    /// `self + a * b`. Integers wrap.
    fn plus_product<I: Isa>(self, a: Self, b: Self) -> Self;
}

impl Number for f64 {
    #[inline(always)]
    fn plus_product<I: Isa>(self, a: Self, b: Self) -> Self {
        // Every tuned family has a fused multiply-add; elsewhere it would be a call.
        if I::IS_TUNED { a.mul_add(b, self) } else { a * b + self }
    }
}

impl Number for i64 {
    #[inline(always)]
    fn plus_product<I: Isa>(self, a: Self, b: Self) -> Self {
        self.wrapping_add(a.wrapping_mul(b))
    }
}

/// One loop of the map.
#[derive(Clone, Copy)]
struct Loop {
    size: usize,
    /// The strides of the two inputs and of the output.
    strides: [isize; 3],
}

const LEFT: usize = 0;
const RIGHT: usize = 1;
const OUTPUT: usize = 2;

/// Its items are matrices, then blocks of rows, then blocks of columns.
struct Contraction<T> {
    simd: Simd,
    /// Which of the map's inputs are the left and the right operand.
    inputs: [usize; 2],
    /// The offsets of the first elements, in the order of [`Loop::strides`].
    offsets: [isize; 3],
    batch: Vec<Loop>,
    rows: Loop,
    columns: Loop,
    depth: Loop,
    number: PhantomData<T>,
}

/// The kernel for a map that is a product of float64 or int64 matrices; `None` for any other.
pub fn prepare(node: &Node, target: Target) -> Option<Box<dyn Kernel>> {
    match node.dtype {
        DType::F64 => Some(Box::new(Contraction::<f64>::of(node, target.simd)?)),
        DType::I64 => Some(Box::new(Contraction::<i64>::of(node, target.simd)?)),
        _ => None,
    }
}

impl<T: Number> Contraction<T> {
    fn of(node: &Node, simd: Simd) -> Option<Self> {
        let Op::Map(Map { expr, reduction: Some(reduction) }) = &node.op else { return None };
        let [(Instr::Load(first), _), (Instr::Load(second), _), (product, _)] = expr.code[..] else { return None };
        let is_product = matches!(product, Instr::Binary(BinaryOp::Mul, a, b) if a != b);
        let (ReduceOp::Sum, &[depth], true) = (reduction.op, &reduction.shape[..], is_product) else { return None };
        let rank = node.shape.len();
        let output = Layout::dense(&node.shape);
        // The length of the longest loop along which only the other input moves.
        let reuse = |input: usize| {
            let is_broadcast = |axis: &usize| node.inputs[input].layout.strides[*axis] == 0;
            (0..rank).filter(is_broadcast).map(|axis| node.shape[axis]).max().unwrap_or(1)
        };
        // Vectors run along the columns, so those are the longer side.
        let inputs = if reuse(first) >= reuse(second) { [first, second] } else { [second, first] };
        let [left, right] = inputs.map(|input| &node.inputs[input].layout);
        let loop_of = |axis: usize| Loop {
            size: node.shape[axis],
            strides: [left.strides[axis], right.strides[axis], output.strides[axis]],
        };
        let mut batch: Vec<Loop> = (0..rank).map(loop_of).collect();
        let mut take_longest = |unmoved: usize| {
            let candidates = (0..batch.len()).filter(|&index| batch[index].strides[unmoved] == 0);
            candidates.max_by_key(|&index| batch[index].size).map(|index| batch.remove(index))
        };
        let columns = take_longest(LEFT)?;
        let rows = take_longest(RIGHT).unwrap_or(Loop { size: 1, strides: [0; 3] });
        let depth = Loop { size: depth, strides: [left.strides[rank], right.strides[rank], 0] };
        let offsets = [left.offset, right.offset, 0];
        Some(Self { simd, inputs, offsets, batch, rows, columns, depth, number: PhantomData })
    }

    fn blocks(&self) -> [usize; 2] {
        [self.rows.size.div_ceil(BLOCK_ROWS), self.columns.size.div_ceil(BLOCK_COLUMNS)]
    }

    /// # Safety
    /// As for [`Kernel::run`], with `scratch` this thread's own.
    #[inline(always)]
    unsafe fn block<I: Isa>(&self, context: &Context<'_>, item: usize, scratch: *mut T) {
        let [row_blocks, column_blocks] = self.blocks();
        let first_row = item / column_blocks % row_blocks * BLOCK_ROWS;
        let first_column = item % column_blocks * BLOCK_COLUMNS;
        let rows = first_row..self.rows.size.min(first_row + BLOCK_ROWS);
        let columns = first_column..self.columns.size.min(first_column + BLOCK_COLUMNS);
        let mut matrix = item / column_blocks / row_blocks;
        let mut offsets = self.offsets;
        for Loop { size, strides } in &self.batch {
            for (offset, stride) in offsets.iter_mut().zip(strides) {
                *offset += (matrix % size) as isize * stride;
            }
            matrix /= size;
        }
        let output = context.output::<T>().wrapping_offset(offsets[OUTPUT]);
        let place = |row: usize, column: usize| {
            output.wrapping_offset(
                row as isize * self.rows.strides[OUTPUT] + column as isize * self.columns.strides[OUTPUT],
            )
        };
        for first_step in (0..self.depth.size).step_by(BLOCK_DEPTH) {
            let depth = BLOCK_DEPTH.min(self.depth.size - first_step);
            let strip = |operand: usize, across: &Loop, lines: Range<usize>| {
                let step = self.depth.strides[operand];
                let offset =
                    offsets[operand] + first_step as isize * step + lines.start as isize * across.strides[operand];
                let start = context.input::<T>(self.inputs[operand]).wrapping_offset(offset);
                Strip { start, lines: lines.len(), line_stride: across.strides[operand], step }
            };
            // SAFETY: the strips lie within the inputs' views, and the places within this block of the output. The
            // scratch space holds one packed strip of columns, and then all packed rows of a block.
            unsafe {
                let packed_columns = std::slice::from_raw_parts_mut(scratch.cast::<[T; TILE_COLUMNS]>(), depth);
                let packed_rows = std::slice::from_raw_parts_mut(
                    scratch.add(BLOCK_DEPTH * TILE_COLUMNS).cast::<[T; TILE_ROWS]>(),
                    depth * rows.len().div_ceil(TILE_ROWS),
                );
                for (rows, packed) in tiles(&rows, TILE_ROWS).zip(packed_rows.chunks_exact_mut(depth)) {
                    strip(LEFT, &self.rows, rows).pack(packed);
                }
                for columns in tiles(&columns, TILE_COLUMNS) {
                    strip(RIGHT, &self.columns, columns.clone()).pack(packed_columns);
                    for (rows, packed) in tiles(&rows, TILE_ROWS).zip(packed_rows.chunks_exact(depth)) {
                        let mut sums = [[T::default(); TILE_COLUMNS]; TILE_ROWS];
                        if first_step > 0 {
                            for (row, sums) in rows.clone().zip(&mut sums) {
                                for (column, sum) in columns.clone().zip(sums) {
                                    *sum = *place(row, column);
                                }
                            }
                        }
                        for (row, sums) in rows.zip(microkernel::<I, T>(packed, packed_columns, sums)) {
                            for (column, sum) in columns.clone().zip(sums) {
                                *place(row, column) = sum;
                            }
                        }
                    }
                }
            }
        }
    }

    /// # Safety
    /// As for [`Self::block`].
    #[inline(always)]
    unsafe fn run_items<I: Isa>(&self, _: I, context: &Context<'_>, items: Range<usize>, scratch: *mut T) {
        for item in items {
            // SAFETY: passed on to the caller.
            unsafe { self.block::<I>(context, item, scratch) };
        }
    }
}

/// Cuts a range into pieces of `size`; the last may be shorter.
#[inline(always)]
fn tiles(range: &Range<usize>, size: usize) -> impl Iterator<Item = Range<usize>> {
    range.clone().step_by(size).map(move |start| start..range.end.min(start + size))
}

/// A few rows of the left operand, or columns of the right one.
struct Strip<T> {
    start: *const T,
    lines: usize,
    line_stride: isize,
    /// The stride along the depth.
    step: isize,
}

impl<T: Number> Strip<T> {
    /// Interleaves the lines, and repeats the last in place of those that are missing.
    ///
    /// # Safety
    /// Each line is readable for as many steps as `packed` has.
    #[inline(always)]
    unsafe fn pack<const LINES: usize>(&self, packed: &mut [[T; LINES]]) {
        let offsets: [isize; LINES] = std::array::from_fn(|line| line.min(self.lines - 1) as isize * self.line_stride);
        for (step, values) in (0..).zip(packed) {
            for (value, offset) in values.iter_mut().zip(offsets) {
                // SAFETY: passed on to the caller.
                *value = unsafe { *self.start.offset(step * self.step + offset) };
            }
        }
    }
}

#[inline(always)]
fn microkernel<I: Isa, T: Number>(
    left: &[[T; TILE_ROWS]],
    right: &[[T; TILE_COLUMNS]],
    mut sums: [[T; TILE_COLUMNS]; TILE_ROWS],
) -> [[T; TILE_COLUMNS]; TILE_ROWS] {
    for (left, right) in left.iter().zip(right) {
        for row in 0..TILE_ROWS {
            for column in 0..TILE_COLUMNS {
                sums[row][column] = sums[row][column].plus_product::<I>(left[row], right[column]);
            }
        }
    }
    sums
}

impl<T: Number> Kernel for Contraction<T> {
    fn name(&self) -> String {
        "matmul wide".into()
    }

    fn scratch_bytes(&self) -> usize {
        size_of::<T>() * BLOCK_DEPTH * (TILE_COLUMNS + BLOCK_ROWS)
    }

    unsafe fn run(&self, context: &Context<'_>) {
        let matrices: usize = self.batch.iter().map(|it| it.size).product();
        let [row_blocks, column_blocks] = self.blocks();
        let products = self.rows.size.min(BLOCK_ROWS) * self.columns.size.min(BLOCK_COLUMNS) * self.depth.size;
        context.parallel_ranges(matrices * row_blocks * column_blocks, products / 4, |items, scratch| {
            // SAFETY: passed on to the caller; items write separate blocks of the output.
            with_isa!(self.simd, |isa| unsafe { self.run_items(isa, context, items, scratch.start()) });
        });
    }
}

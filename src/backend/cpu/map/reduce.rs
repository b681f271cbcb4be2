//! Reduces the tiles of one group. A tile's elements lie as `[outputs, reduced, outputs]`, where the last axis is 1
//! unless the tiling keeps its columns.

use std::slice;

use super::floats;
use super::registers::{Class, Register};
use super::tiling::{Tile, Tiling};
use super::wide::{self, Held, for_class};
use crate::backend::cpu::simd::{Isa, Simd, Vector, with_isa};
use crate::graph::eval::scalar;
use crate::graph::{BinaryOp, ReduceOp, Scalar};

pub struct Reducer {
    simd: Simd,
    op: ReduceOp,
    /// The three axes of the group's first tile, which is its fullest.
    shape: [usize; 3],
    reduced_len: usize,
    slots: [*mut u8; 2],
    /// The tiles so far, combined element by element; or the best value for each output.
    partial: Register,
    /// Reduced iterations so far.
    seen: usize,
}

impl Reducer {
    pub fn new(simd: Simd, op: ReduceOp, tiling: &Tiling, first: &Tile, slots: [*mut u8; 2]) -> Self {
        let inner = if tiling.keeps_columns { first.columns } else { 1 };
        let reduced = (first.len() / inner).min(tiling.reduced_len);
        let shape = [first.len() / inner / reduced, reduced, inner];
        Self { simd, op, shape, reduced_len: tiling.reduced_len, slots, partial: Register::UNSET, seen: 0 }
    }

    fn combiner(&self) -> Option<BinaryOp> {
        match self.op {
            ReduceOp::Sum | ReduceOp::Mean => Some(BinaryOp::Add),
            ReduceOp::Product => Some(BinaryOp::Mul),
            ReduceOp::Max => Some(BinaryOp::Max),
            ReduceOp::Min => Some(BinaryOp::Min),
            ReduceOp::ArgMax | ReduceOp::ArgMin => None,
        }
    }

    /// # Safety
    /// `value` holds `len` elements, the group's next tile, and stays as it is if that is the only one. The slots are
    /// the reducer's own.
    pub unsafe fn add(&mut self, value: Register, len: usize) {
        let [outer, reduced, inner] = self.shape;
        let size = value.class.dtype().size();
        let full = outer * reduced * inner;
        let [current, other] = self.slots.map(|data| Register { data, ..value });
        // SAFETY: passed on to the caller; a slot holds any tile, and registers are read as their own class.
        unsafe {
            match self.combiner() {
                None => {
                    let positions = other.elements_mut(outer * inner);
                    for_class!(value.class, T => self.track::<T>(value.elements(len), current.elements_mut(outer * inner), positions));
                }
                Some(_) if reduced == self.reduced_len => self.partial = value,
                Some(_) if self.seen == 0 => {
                    current.data.copy_from_nonoverlapping(value.data, len * size);
                    self.partial = current;
                }
                Some(op) => {
                    if value.class == Class::F32 {
                        floats::binary(
                            self.simd,
                            op,
                            current.elements(len),
                            value.elements(len),
                            other.elements_mut(len),
                        );
                    } else {
                        for_class!(value.class, T => wide::binary::<T>(op, current.elements(len), value.elements(len), other.elements_mut(len)));
                    }
                    other
                        .data
                        .add(len * size)
                        .copy_from_nonoverlapping(current.data.add(len * size), (full - len) * size);
                    self.slots.swap(0, 1);
                    self.partial = other;
                }
            }
        }
        self.seen += len / (outer * inner);
    }

    fn track<T: Held>(&self, values: &[T], best: &mut [T], positions: &mut [i64]) {
        let [outer, _, inner] = self.shape;
        let greatest = self.op == ReduceOp::ArgMax;
        if self.seen == 0 {
            best.fill(T::of(Scalar::Float(if greatest { f64::NEG_INFINITY } else { f64::INFINITY })));
            positions.fill(0);
        }
        let outputs = best.chunks_mut(inner).zip(positions.chunks_mut(inner));
        for (values, (best, positions)) in values.chunks(values.len() / outer).zip(outputs) {
            for (row, position) in values.chunks(inner).zip(self.seen as i64..) {
                for ((&x, best), at) in row.iter().zip(&mut *best).zip(&mut *positions) {
                    let is_better = if greatest { x > *best } else { x < *best };
                    if is_better {
                        *best = x;
                        *at = position;
                    }
                }
            }
        }
    }

    /// # Safety
    /// Every tile has been added, and `output` has room for the group's results, which are adjacent.
    pub unsafe fn finish(self, output: *mut u8) {
        let [outer, reduced, inner] = self.shape;
        let len = outer * reduced * inner;
        let count = outer * inner;
        // SAFETY: passed on to the caller; the results have the class of the values, or are int64 positions.
        unsafe {
            let Some(op) = self.combiner() else { return output.copy_from_nonoverlapping(self.slots[1], count * 8) };
            let divisor = (self.op == ReduceOp::Mean).then_some(self.reduced_len);
            if self.partial.class == Class::F32 && op != BinaryOp::Mul {
                let values = self.partial.elements(len);
                let results = slice::from_raw_parts_mut(output.cast(), count);
                with_isa!(self.simd, |isa| fold_floats(isa, op, values, inner, results));
                if let Some(divisor) = divisor {
                    for sum in results {
                        *sum /= divisor as f32;
                    }
                }
            } else {
                for_class!(self.partial.class, T => {
                    fold::<T>(op, divisor, self.partial.elements(len), inner, slice::from_raw_parts_mut(output.cast(), count));
                });
            }
        }
    }
}

fn fold<T: Held>(op: BinaryOp, divisor: Option<usize>, values: &[T], inner: usize, results: &mut [T]) {
    let block = values.len() / results.len() * inner;
    for (index, result) in results.iter_mut().enumerate() {
        let column = values[index / inner * block..][index % inner..block].iter().step_by(inner).map(|x| x.scalar());
        let total = column.reduce(|total, x| scalar::binary(op, total, x)).unwrap_or(Scalar::Int(0));
        *result = T::of(divisor.map_or(total, |divisor| Scalar::Float(total.as_f64() / divisor as f64)));
    }
}

/// Sums, or takes the greatest or the least: the least is the greatest with all signs flipped.
#[inline(always)]
fn fold_floats<I: Isa>(isa: I, op: BinaryOp, values: &[f32], inner: usize, results: &mut [f32]) {
    let is_sum = op == BinaryOp::Add;
    let flip = if op == BinaryOp::Min { -1.0 } else { 1.0 };
    let neutral = isa.splat(if is_sum { 0.0 } else { f32::NEG_INFINITY });
    let lanes = isa.read(&[0., 1., 2., 3., 4., 5., 6., 7., 8., 9., 10., 11., 12., 13., 14., 15.]);
    let block = values.len() / results.len() * inner;
    // Down the rows if they hold several outputs, else along the one row.
    let step = if inner == 1 { I::LANES } else { inner };
    for (values, results) in values.chunks_exact(block).zip(results.chunks_exact_mut(inner)) {
        for (column, results) in (0..).step_by(I::LANES).zip(results.chunks_mut(I::LANES)) {
            let mut total = neutral;
            let mut at = column;
            while at < block {
                let x = isa.read(&values[at..]);
                total = if is_sum {
                    total + x
                } else {
                    let x = I::Vector::select(lanes.less(isa.splat((block - at) as f32)), x * isa.splat(flip), neutral);
                    I::Vector::select(x.equal(x), total.at_least(x), x)
                };
                at += step;
            }
            if inner > 1 {
                (total * isa.splat(flip)).write(results);
            } else if is_sum {
                results[0] = total.sum();
            } else {
                // A NaN lane makes the sum NaN, whether or not `greatest` passes it on.
                results[0] = (total.greatest() + I::Vector::select(total.equal(total), isa.zero(), total).sum()) * flip;
            }
        }
    }
}

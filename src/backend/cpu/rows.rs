//! Softmax and normalisation, each row in a few passes over the cache.

use std::ops::Range;

use super::kernel::{Context, Kernel, Target};
use super::simd::{Isa, MAX_LANES, Simd, Vector, math, with_isa};
use crate::backend::RowFunction;
use crate::graph::Node;

/// Floats that are summed in single precision before the sum goes into a double.
const BLOCK: usize = 2048;
/// Each pass of a normalisation takes up to so many rows, of at most a block together, so that no pass waits for the sums
/// of the one before.
const MOST_ROWS: usize = 16;

#[inline(always)]
pub fn keep_first<I: Isa>(isa: I, values: I::Vector, count: usize, filler: f32) -> I::Vector {
    const LANE_NUMBERS: [f32; MAX_LANES] = [0., 1., 2., 3., 4., 5., 6., 7., 8., 9., 10., 11., 12., 13., 14., 15.];
    if count >= I::LANES {
        return values;
    }
    Vector::select(isa.read(&LANE_NUMBERS).less(isa.splat(count as f32)), values, isa.splat(filler))
}

#[inline(always)]
pub fn lanes_of<I: Isa>(_: I) -> usize {
    I::LANES
}

/// Runs `$body` for each vector of a range, with its position and the count of its lanes that lie within the range.
/// For whole vectors that count is a constant, so they need no mask.
macro_rules! each_vector {
    ($isa:ident, $range:expr, |$at:ident, $count:ident| $body:expr) => {{
        let std::ops::Range { start: mut $at, end } = $range;
        let lanes = $crate::backend::cpu::rows::lanes_of($isa);
        while $at + lanes <= end {
            let $count = lanes;
            $body;
            $at += lanes;
        }
        if $at < end {
            let $count = end - $at;
            $body;
        }
    }};
}
pub(super) use each_vector;

/// The sum over a row of the vectors that `$term` gives.
macro_rules! sum {
    ($isa:ident, $len:expr, |$at:ident, $count:ident| $term:expr) => {{
        let mut total = 0.0f64;
        let mut first = 0;
        while first < $len {
            // Two sums take turns, so that neither waits for its last addition.
            let mut sums = ($isa.zero(), $isa.zero());
            each_vector!($isa, first..$len.min(first + BLOCK), |$at, $count| {
                sums = (sums.1, sums.0 + keep_first($isa, $term, $count, 0.0))
            });
            total += f64::from((sums.0 + sums.1).sum());
            first += BLOCK;
        }
        total
    }};
}

/// Stores the vectors that `$value` gives over a row.
macro_rules! fill {
    ($isa:ident, $target:expr, $len:expr, |$at:ident, $count:ident| $value:expr) => {
        each_vector!($isa, 0..$len, |$at, $count| $value.store_up_to($target.add($at), $count))
    };
}

/// Stores `exp(x - greatest)` for each float of a row, and gives their sum.
///
/// # Safety
/// `len` floats are readable at `source` and writable at `target`, and the two are the same or do not overlap.
#[inline(always)]
pub unsafe fn exponentiate<I: Isa>(
    isa: I,
    source: *const f32,
    target: *mut f32,
    len: usize,
    greatest: I::Vector,
) -> f32 {
    // SAFETY: passed on to the caller.
    unsafe {
        sum!(isa, len, |at, count| {
            let power = math::exp_bounded(isa.load_up_to(source.add(at), count) - greatest);
            power.store_up_to(target.add(at), count);
            power
        }) as f32
    }
}

/// Softmax of a row, or its logarithm.
///
/// # Safety
/// `len` floats are readable at `source` and writable at `target`, and the two are the same or do not overlap.
#[inline(always)]
unsafe fn softmax<I: Isa>(isa: I, source: *const f32, target: *mut f32, len: usize, log: bool) {
    // SAFETY: passed on to the caller.
    unsafe {
        let mut greatest = isa.splat(f32::NEG_INFINITY);
        each_vector!(isa, 0..len, |at, count| {
            greatest =
                greatest.at_least(keep_first(isa, isa.load_up_to(source.add(at), count), count, f32::NEG_INFINITY))
        });
        let greatest = isa.splat(greatest.greatest());
        if log {
            let total = sum!(isa, len, |at, count| math::exp_bounded(isa.load_up_to(source.add(at), count) - greatest));
            let log_total = math::log(isa.splat(total as f32));
            fill!(isa, target, len, |at, count| isa.load_up_to(source.add(at), count) - greatest - log_total);
        } else {
            let share = isa.splat(exponentiate(isa, source, target, len, greatest).recip());
            fill!(isa, target, len, |at, count| isa.load_up_to(target.add(at), count) * share);
        }
    }
}

/// The sum of the products of two rows.
///
/// # Safety
/// `len` floats are readable at both.
#[inline(always)]
pub unsafe fn dot<I: Isa>(isa: I, a: *const f32, b: *const f32, len: usize) -> f32 {
    // SAFETY: passed on to the caller.
    unsafe { sum!(isa, len, |at, count| isa.load_up_to(a.add(at), count) * isa.load_up_to(b.add(at), count)) as f32 }
}

struct RowKernel {
    simd: Simd,
    function: RowFunction,
    rows: usize,
    len: usize,
    /// The offset and the last stride of each input.
    inputs: Vec<(isize, isize)>,
}

pub fn prepare(node: &Node, function: RowFunction, target: Target) -> Box<dyn Kernel> {
    let inputs = node.inputs.iter().map(|view| (view.layout.offset, view.layout.strides[view.layout.rank() - 1]));
    let rows = node.inputs[0].shape()[0];
    let len = node.inputs[0].shape()[1];
    Box::new(RowKernel { simd: target.simd, function, rows, len, inputs: inputs.collect() })
}

impl RowKernel {
    fn input(&self, context: &Context<'_>, index: usize) -> *const f32 {
        context.input::<f32>(index).wrapping_offset(self.inputs[index].0)
    }

    /// # Safety
    /// As for [`Kernel::run`]. No other thread has these rows, which are at most [`MOST_ROWS`].
    #[inline(always)]
    unsafe fn normalize<I: Isa>(&self, isa: I, context: &Context<'_>, rows: Range<usize>, epsilon: f32, center: bool) {
        let len = self.len;
        let sources = self.input(context, 0).wrapping_add(rows.start * len);
        let targets = context.output::<f32>().wrapping_add(rows.start * len);
        let scale = (self.input(context, 1), self.inputs[1].1);
        let bias = (self.input(context, 2), self.inputs[2].1);
        let share = (len as f64).recip();
        let statistics = &mut [(0.0, 0.0); MOST_ROWS][..rows.len()];
        // SAFETY: passed on to the caller.
        unsafe {
            for (row, (mean, _)) in statistics.iter_mut().enumerate().filter(|_| center) {
                let source = sources.add(row * len);
                *mean = (share * sum!(isa, len, |at, count| isa.load_up_to(source.add(at), count))) as f32;
            }
            for (row, (mean, factor)) in statistics.iter_mut().enumerate() {
                let source = sources.add(row * len);
                let squares = sum!(isa, len, |at, count| {
                    let deviation = isa.load_up_to(source.add(at), count) - isa.splat(*mean);
                    deviation * deviation
                });
                *factor = ((share * squares) as f32 + epsilon).sqrt().recip();
            }
            for (row, &(mean, factor)) in statistics.iter().enumerate() {
                let source = sources.add(row * len);
                fill!(isa, targets.add(row * len), len, |at, count| {
                    let normal = (isa.load_up_to(source.add(at), count) - isa.splat(mean)) * isa.splat(factor);
                    normal.mul_add(parameter(isa, scale, at, count), parameter(isa, bias, at, count))
                });
            }
        }
    }
}

/// A vector of a scale or a bias, which is given as its start and its stride.
///
/// # Safety
/// It has `count` floats from position `at` on.
#[inline(always)]
unsafe fn parameter<I: Isa>(isa: I, (start, stride): (*const f32, isize), at: usize, count: usize) -> I::Vector {
    // SAFETY: passed on to the caller.
    unsafe {
        match stride {
            0 => isa.splat(*start),
            1 => isa.load_up_to(start.add(at), count),
            _ => isa.read(&spread(start.offset(at as isize * stride), stride, count)),
        }
    }
}

/// # Safety
/// `count` floats are readable at this stride.
#[cold]
unsafe fn spread(start: *const f32, stride: isize, count: usize) -> [f32; MAX_LANES] {
    // SAFETY: passed on to the caller.
    std::array::from_fn(|lane| unsafe { *start.offset(lane.min(count - 1) as isize * stride) })
}

impl Kernel for RowKernel {
    fn name(&self) -> String {
        if matches!(self.function, RowFunction::Softmax { .. }) { "softmax" } else { "normalize" }.into()
    }

    unsafe fn run(&self, context: &Context<'_>) {
        context.parallel_ranges(self.rows, 20 + self.len / 2, |rows, _| {
            let len = self.len;
            match self.function {
                RowFunction::Softmax { log } => with_isa!(self.simd, |isa| for row in rows {
                    let source = self.input(context, 0).wrapping_add(row * len);
                    // SAFETY: passed on to the caller; the row is this thread's.
                    unsafe { softmax(isa, source, context.output::<f32>().add(row * len), len, log) }
                }),
                RowFunction::Normalize { epsilon, center } => {
                    let step = (BLOCK / len).clamp(1, MOST_ROWS);
                    for first in rows.clone().step_by(step) {
                        let some = first..rows.end.min(first + step);
                        // SAFETY: passed on to the caller; the rows are this thread's.
                        with_isa!(self.simd, |isa| unsafe { self.normalize(isa, context, some, epsilon, center) });
                    }
                }
            }
        });
    }
}

//! Softmax and normalisation, each row in a few passes over the cache.

use super::kernel::{Context, Kernel, Target};
use super::simd::{Isa, MAX_LANES, Simd, Vector, math, with_isa};
use crate::backend::RowFunction;
use crate::graph::Node;

/// Floats that are summed in single precision before the sum goes into a double.
const BLOCK: usize = 2048;

/// The vector of `row` that starts at `at`, with `filler` past its end.
///
/// # Safety
/// `len` floats are readable at `row`, and `at` is below `len`.
#[inline(always)]
unsafe fn load_or<I: Isa>(isa: I, row: *const f32, at: usize, len: usize, filler: f32) -> I::Vector {
    // SAFETY: the caller vouches for `len` floats.
    keep_first(isa, unsafe { isa.load_up_to(row.add(at), len - at) }, len - at, filler)
}

#[inline(always)]
pub fn keep_first<I: Isa>(isa: I, values: I::Vector, count: usize, filler: f32) -> I::Vector {
    const LANE_NUMBERS: [f32; MAX_LANES] = [0., 1., 2., 3., 4., 5., 6., 7., 8., 9., 10., 11., 12., 13., 14., 15.];
    if count >= I::LANES {
        return values;
    }
    Vector::select(isa.read(&LANE_NUMBERS).less(isa.splat(count as f32)), values, isa.splat(filler))
}

/// The sum over a row of `$term`, a vector for each position `$at`.
macro_rules! sum {
    ($isa:ident, $len:expr, |$at:ident| $term:expr) => {{
        let mut total = 0.0f64;
        let mut $at = 0;
        while $at < $len {
            let mut sums = $isa.zero();
            let end = $len.min($at + BLOCK);
            while $at < end {
                sums = sums + keep_first($isa, $term, $len - $at, 0.0);
                $at += I::LANES;
            }
            total += f64::from(sums.sum());
        }
        total
    }};
}

/// Stores `$value`, a vector for each position `$at`, over a row.
macro_rules! fill {
    ($target:expr, $len:expr, |$at:ident| $value:expr) => {{
        let mut $at = 0;
        while $at < $len {
            $value.store_up_to($target.add($at), $len - $at);
            $at += I::LANES;
        }
    }};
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
        sum!(isa, len, |at| {
            let power = math::exp_bounded(isa.load_up_to(source.add(at), len - at) - greatest);
            power.store_up_to(target.add(at), len - at);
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
        let mut at = 0;
        while at < len {
            greatest = greatest.at_least(load_or(isa, source, at, len, f32::NEG_INFINITY));
            at += I::LANES;
        }
        let greatest = isa.splat(greatest.greatest());
        if log {
            let total = sum!(isa, len, |at| math::exp_bounded(load_or(isa, source, at, len, f32::MIN) - greatest));
            let log_total = math::log(isa.splat(total as f32));
            fill!(target, len, |at| isa.load_up_to(source.add(at), len - at) - greatest - log_total);
        } else {
            let share = isa.splat(exponentiate(isa, source, target, len, greatest).recip());
            fill!(target, len, |at| isa.load_up_to(target.add(at), len - at) * share);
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
    unsafe { sum!(isa, len, |at| isa.load_up_to(a.add(at), len - at) * isa.load_up_to(b.add(at), len - at)) as f32 }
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
    /// A vector of the scale or the bias.
    ///
    /// # Safety
    /// `start` has a row's length of floats at this stride, and `at` is within the row.
    #[inline(always)]
    unsafe fn parameter<I: Isa>(&self, isa: I, start: *const f32, stride: isize, at: usize) -> I::Vector {
        // SAFETY: the caller vouches for a row with this stride.
        unsafe {
            match stride {
                0 => isa.splat(*start),
                1 => isa.load_up_to(start.add(at), self.len - at),
                _ => {
                    let mut lanes = [0.0; MAX_LANES];
                    for (lane, at) in lanes[..I::LANES].iter_mut().zip(at..self.len) {
                        *lane = *start.offset(at as isize * stride);
                    }
                    isa.read(&lanes)
                }
            }
        }
    }

    /// # Safety
    /// As for [`Kernel::run`]. No other thread has this row.
    #[inline(always)]
    unsafe fn row<I: Isa>(&self, isa: I, context: &Context<'_>, row: usize) {
        let input = |index: usize| context.input::<f32>(index).wrapping_offset(self.inputs[index].0);
        let len = self.len;
        let source = input(0).wrapping_add(row * self.len);
        let target = context.output::<f32>().wrapping_add(row * len);
        // SAFETY: the row is this thread's.
        unsafe {
            match self.function {
                RowFunction::Softmax { log } => softmax(isa, source, target, len, log),
                RowFunction::Normalize { epsilon, center } => {
                    let total =
                        if center { sum!(isa, len, |at| isa.load_up_to(source.add(at), len - at)) } else { 0.0 };
                    let mean = isa.splat((total / len as f64) as f32);
                    let squares = sum!(isa, len, |at| {
                        let deviation = isa.load_up_to(source.add(at), len - at) - mean;
                        deviation * deviation
                    });
                    let factor = isa.splat(((squares / len as f64) as f32 + epsilon).sqrt().recip());
                    let scale = input(1);
                    let bias = input(2);
                    let strides = [self.inputs[1].1, self.inputs[2].1];
                    fill!(target, len, |at| {
                        let normal = (isa.load_up_to(source.add(at), len - at) - mean) * factor;
                        normal.mul_add(
                            self.parameter(isa, scale, strides[0], at),
                            self.parameter(isa, bias, strides[1], at),
                        )
                    });
                }
            }
        }
    }
}

impl Kernel for RowKernel {
    fn name(&self) -> String {
        if matches!(self.function, RowFunction::Softmax { .. }) { "softmax" } else { "normalize" }.into()
    }

    unsafe fn run(&self, context: &Context<'_>) {
        context.parallel_ranges(self.rows, 40 + self.len, |rows, _| {
            with_isa!(self.simd, |isa| for row in rows {
                // SAFETY: passed on to the caller.
                unsafe { self.row(isa, context, row) }
            });
        });
    }
}

//! The output stage: takes sums that are still in the first-level cache through the epilogue, and requantises them.

use std::ops::Range;

use super::weights::Weights;
use super::{SLAB, flip_to_unsigned};
use crate::Result;
use crate::backend::cpu::image::Geometry;
use crate::backend::cpu::kernel::Context;
use crate::backend::cpu::simd::integers::IntegerIsa;
use crate::backend::cpu::simd::{MAX_LANES, Simd, Vector, math, with_isa};
use crate::backend::narrow_weights::NarrowWeights;
use crate::backend::requantization::{Requantization, Rounding, UNBOUNDED};
use crate::graph::quantized::QuantizedConv;
use crate::graph::{DType, Graph, Node};

/// A matrix of sums with a row for each pixel, of int32 or float32. Its rows are padded to whole vectors.
pub struct Sums {
    pub start: *mut i32,
    pub pitch: usize,
    pub are_floats: bool,
    pub pixels: Range<usize>,
    /// At most [`SLAB`].
    pub filters: Range<usize>,
}

/// Each element `x` of an input of the node adds `x * factor + shift`, once codes have been made unsigned.
#[derive(Clone, Copy)]
struct Residual {
    input: usize,
    offset: usize,
    dtype: DType,
    factor: f32,
    shift: f32,
}

pub struct OutputStage {
    simd: Simd,
    /// For each filter, and then for a slab more.
    numbers: Requantization,
    residual: Option<Residual>,
    dtype: DType,
    filters: usize,
    pitch: usize,
}

impl OutputStage {
    /// `sum_scales` are the weights, if the sums have yet to be multiplied by their scales.
    pub fn new(
        graph: &Graph,
        node: &Node,
        geometry: &Geometry,
        sum_scales: Option<&Weights<'_>>,
        simd: Simd,
    ) -> Result<Self> {
        let weight_scales = sum_scales.and_then(Weights::codes).map(NarrowWeights::first_scales);
        let numbers = Requantization::new(graph, node, weight_scales.as_deref(), SLAB)?;
        let input = node.residual_position();
        let residual = node.inputs.get(input).map(|view| {
            let dtype = graph[view.node].dtype;
            let factor = numbers.residual.scale;
            let shift = -(numbers.residual.zero_point + f32::from(flip_to_unsigned(dtype))) * factor;
            Residual { input, offset: view.layout.offset as usize, dtype, factor, shift }
        });
        Ok(Self { simd, numbers, residual, dtype: node.dtype, filters: geometry.filters, pitch: geometry.output_pitch })
    }

    /// Writes the results of these sums, which it may overwrite.
    ///
    /// # Safety
    /// The context is the node's, the sums are valid, and they and their results are this thread's.
    pub unsafe fn write(&self, context: &Context<'_>, sums: &Sums) {
        let first_result = sums.pixels.start * self.pitch + sums.filters.start;
        let target = context.output::<u8>().wrapping_add(first_result * self.dtype.size());
        if self.dtype == DType::I32 {
            for row in 0..sums.pixels.len() {
                // SAFETY: passed on to the caller.
                unsafe {
                    let results = target.cast::<i32>().add(row * self.pitch);
                    results.copy_from_nonoverlapping(sums.start.add(row * sums.pitch), sums.filters.len());
                }
            }
            return;
        }
        let mut factors = &self.numbers.factors.elements::<f32>()[sums.filters.start..][..SLAB];
        let mut scaled_factors = [0.0; SLAB];
        if let Some(view) = &self.numbers.run_time_scales {
            let offset = view.layout.offset;
            let stride = view.layout.strides[0];
            let scales = context.input::<f32>(QuantizedConv::IMAGE_SCALES);
            for (column, filter) in sums.filters.clone().enumerate() {
                // SAFETY: the node's view lies within its buffer.
                scaled_factors[column] = factors[column] * unsafe { *scales.offset(offset + filter as isize * stride) };
            }
            factors = &scaled_factors;
        }
        let residuals = self.residual.map_or(std::ptr::null(), |residual| {
            let first = residual.offset + sums.pixels.start * self.filters + sums.filters.start;
            context.input::<u8>(residual.input).wrapping_add(first * residual.dtype.size())
        });
        let whole = Pass {
            sums: sums.start,
            sum_pitch: sums.pitch,
            rows: sums.pixels.len(),
            columns: sums.filters.len(),
            steps: Steps {
                converts: !sums.are_floats,
                rounds: self.numbers.rounding.is_some(),
                residual: self.residual.map(|residual| Format::of(residual.dtype)),
                output: Format::of(self.dtype),
            },
            factors: factors.as_ptr(),
            biases: self.numbers.biases.elements::<f32>()[sums.filters.start..].as_ptr(),
            residuals,
            bounds: self.numbers.bounds,
            target,
            target_pitch: self.pitch,
        };
        // SAFETY: passed on to the caller.
        unsafe {
            if self.numbers.activation.is_none() && self.numbers.slopes.is_none() {
                return self.run(&whole);
            }
            let steps = Steps { output: Format::Floats, ..whole.steps };
            self.run(&Pass { steps, bounds: UNBOUNDED, target: sums.start.cast(), target_pitch: sums.pitch, ..whole });
            self.activate(sums);
            let steps = Steps { converts: false, rounds: false, residual: None, ..whole.steps };
            let factors = [self.numbers.steps_per_unit; SLAB];
            let biases = [0.0; SLAB];
            self.run(&Pass { steps, factors: factors.as_ptr(), biases: biases.as_ptr(), ..whole });
        }
    }

    /// # Safety
    /// The sums are valid floats, and this thread's.
    unsafe fn activate(&self, sums: &Sums) {
        let rows = (0..sums.pixels.len()).map(|row| sums.start.wrapping_add(row * sums.pitch).cast::<f32>());
        if let Some(activation) = self.numbers.activation {
            with_isa!(self.simd, |isa| for row in rows {
                // SAFETY: passed on to the caller.
                unsafe { math::activate(isa, activation, row, row, sums.filters.len()) };
            });
        } else if let Some(slopes) = &self.numbers.slopes {
            let slopes = &slopes.elements::<f32>()[sums.filters.clone()];
            for row in rows {
                // SAFETY: passed on to the caller.
                for (x, slope) in unsafe { std::slice::from_raw_parts_mut(row, slopes.len()) }.iter_mut().zip(slopes) {
                    *x = if *x > 0.0 { *x } else { *x * slope };
                }
            }
        }
    }

    /// # Safety
    /// The pass describes valid memory, whose results are this thread's.
    #[inline(never)]
    unsafe fn run(&self, pass: &Pass) {
        const PLAIN: Steps = Steps { converts: true, rounds: false, residual: None, output: Format::Bytes };
        const FROM_FLOATS: Steps = Steps { converts: false, ..PLAIN };
        const TO_FLOATS: Steps = Steps { output: Format::Floats, ..PLAIN };
        const WITH_RESIDUAL: Steps = Steps { rounds: true, residual: Some(Format::Bytes), ..PLAIN };
        // SAFETY: passed on to the caller.
        with_isa!(self.simd, |isa| unsafe {
            // The common passes get loops of their own, from which the choices are gone.
            match pass.steps {
                PLAIN => self.rows(isa, pass, PLAIN),
                FROM_FLOATS => self.rows(isa, pass, FROM_FLOATS),
                TO_FLOATS => self.rows(isa, pass, TO_FLOATS),
                WITH_RESIDUAL => self.rows(isa, pass, WITH_RESIDUAL),
                steps => self.rows(isa, pass, steps),
            }
        });
    }

    /// # Safety
    /// As for [`Self::run`].
    #[inline(always)]
    unsafe fn rows<I: IntegerIsa>(&self, isa: I, pass: &Pass, steps: Steps) {
        let rounding = self.numbers.rounding.unwrap_or(Rounding::UNUSED);
        let numbers = Numbers {
            rounding_low: isa.splat(rounding.bounds.0),
            rounding_high: isa.splat(rounding.bounds.1),
            rounding_factor: isa.splat(rounding.factor),
            residual_flip: isa.splat_word(self.residual.map_or(0, |residual| flip_to_unsigned(residual.dtype).into())),
            residual_factor: isa.splat(self.residual.map_or(0.0, |residual| residual.factor)),
            residual_shift: isa.splat(self.residual.map_or(0.0, |residual| residual.shift)),
            low: isa.splat(pass.bounds.0),
            high: isa.splat(pass.bounds.1),
            zero_point: isa.splat_word(self.numbers.zero_point),
        };
        let residual_pitch = self.filters * steps.residual.map_or(0, Format::size);
        let whole = pass.columns - pass.columns % I::LANES;
        let zero_point = self.numbers.zero_point;
        let mut row = *pass;
        for _ in 0..pass.rows {
            // SAFETY: passed on to the caller.
            unsafe {
                let mut column = 0;
                // Four vectors of codes fill one.
                while steps.output == Format::Bytes && column + 4 * I::LANES <= whole {
                    let mut codes = [isa.splat_word(0); 4];
                    for (index, codes) in codes.iter_mut().enumerate() {
                        *codes = isa.to_words(results(isa, &row, steps, &numbers, column + index * I::LANES, I::LANES));
                    }
                    isa.store_codes(codes, zero_point, row.target.add(column));
                    column += 4 * I::LANES;
                }
                while column < whole {
                    vector(isa, &row, steps, &numbers, column, I::LANES);
                    column += I::LANES;
                }
                if whole < row.columns {
                    vector(isa, &row, steps, &numbers, whole, row.columns - whole);
                }
            }
            row.sums = row.sums.wrapping_add(row.sum_pitch);
            row.residuals = row.residuals.wrapping_add(residual_pitch);
            row.target = row.target.wrapping_add(row.target_pitch * steps.output.size());
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Format {
    Bytes,
    Floats,
}

impl Format {
    fn of(dtype: DType) -> Self {
        if dtype == DType::F32 { Self::Floats } else { Self::Bytes }
    }

    #[inline(always)]
    fn size(self) -> usize {
        if self == Self::Floats { 4 } else { 1 }
    }
}

/// What a pass does besides scaling, shifting and clamping.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Steps {
    /// Whether the sums are integers.
    converts: bool,
    rounds: bool,
    residual: Option<Format>,
    output: Format,
}

/// One pass over a matrix of sums. Pointers are to its first row and column.
#[derive(Clone, Copy)]
struct Pass {
    sums: *const i32,
    sum_pitch: usize,
    rows: usize,
    columns: usize,
    steps: Steps,
    factors: *const f32,
    biases: *const f32,
    residuals: *const u8,
    bounds: (f32, f32),
    target: *mut u8,
    target_pitch: usize,
}

/// The numbers that are the same for all filters, in every lane.
struct Numbers<I: IntegerIsa> {
    rounding_low: I::Vector,
    rounding_high: I::Vector,
    rounding_factor: I::Vector,
    residual_flip: I::Words,
    residual_factor: I::Vector,
    residual_shift: I::Vector,
    low: I::Vector,
    high: I::Vector,
    zero_point: I::Words,
}

/// `count` results of the pass's first row, from `column` on, before they are rounded.
///
/// # Safety
/// They exist, and are at most a vector.
#[inline(always)]
unsafe fn results<I: IntegerIsa>(
    isa: I,
    pass: &Pass,
    steps: Steps,
    numbers: &Numbers<I>,
    column: usize,
    count: usize,
) -> I::Vector {
    // SAFETY: sums, factors and biases are padded to whole vectors, and the caller vouches for the rest.
    unsafe {
        let sums = pass.sums.add(column);
        let sums = if steps.converts { isa.to_floats(isa.load_words(sums)) } else { isa.load(sums.cast()) };
        let mut y = sums.mul_add(isa.load(pass.factors.add(column)), isa.load(pass.biases.add(column)));
        if steps.rounds {
            let rounded = y.at_least(numbers.rounding_low).at_most(numbers.rounding_high).round_half_even();
            y = rounded.mul_add(numbers.rounding_factor, numbers.residual_shift);
        } else if steps.residual.is_some() {
            y = y + numbers.residual_shift;
        }
        if let Some(format) = steps.residual {
            let source = pass.residuals.add(column * format.size());
            let residual = match format {
                Format::Floats => isa.load_up_to(source.cast(), count),
                Format::Bytes => {
                    isa.to_floats(isa.xor_words(load_bytes_up_to(isa, source, count), numbers.residual_flip))
                }
            };
            y = residual.mul_add(numbers.residual_factor, y);
        }
        y.at_least(numbers.low).at_most(numbers.high)
    }
}

/// Stores what [`results`] gives.
///
/// # Safety
/// As for that, and they are this thread's.
#[inline(always)]
unsafe fn vector<I: IntegerIsa>(isa: I, pass: &Pass, steps: Steps, numbers: &Numbers<I>, column: usize, count: usize) {
    // SAFETY: passed on to the caller.
    unsafe {
        let y = results(isa, pass, steps, numbers, column, count);
        let target = pass.target.add(column * steps.output.size());
        match steps.output {
            Format::Floats => y.store_up_to(target.cast(), count),
            Format::Bytes if count == I::LANES => {
                isa.store_bytes(isa.add_words(isa.to_words(y), numbers.zero_point), target)
            }
            Format::Bytes => {
                let mut codes = [0; MAX_LANES];
                isa.store_bytes(isa.add_words(isa.to_words(y), numbers.zero_point), codes.as_mut_ptr());
                copy_few(codes.as_ptr(), target, count);
            }
        }
    }
}

/// As [`IntegerIsa::load_bytes`], with zeros after the first `count`.
///
/// # Safety
/// The lesser of `count` and a vector's lanes of bytes are readable at `source`.
#[inline(always)]
pub unsafe fn load_bytes_up_to<I: IntegerIsa>(isa: I, source: *const u8, count: usize) -> I::Words {
    // SAFETY: passed on to the caller.
    unsafe {
        if count >= I::LANES {
            return isa.load_bytes(source);
        }
        let mut codes = [0; MAX_LANES];
        copy_few(source, codes.as_mut_ptr(), count);
        isa.load_bytes(codes.as_ptr())
    }
}

/// Copies fewer than 16 bytes without a call, which would empty the vector registers.
///
/// # Safety
/// As for [`std::ptr::copy_nonoverlapping`].
#[inline(always)]
unsafe fn copy_few(source: *const u8, target: *mut u8, count: usize) {
    for piece in [8, 4, 2, 1] {
        if count & piece != 0 {
            let done = count & !(2 * piece - 1);
            // SAFETY: the pieces add up to `count`.
            unsafe { target.add(done).copy_from_nonoverlapping(source.add(done), piece) };
        }
    }
}

//! The output stage: takes sums that are still in the first-level cache through the epilogue, and requantises them.

mod pass;

use std::ops::Range;
use std::sync::Arc;

pub use self::pass::Pass;
use self::pass::{Format, Numbers, Steps};
use super::weights::Weights;
use super::{SLAB, flip_to_unsigned};
use crate::Result;
use crate::backend::WeightCache;
use crate::backend::cpu::image::Geometry;
use crate::backend::cpu::kernel::Context;
use crate::backend::cpu::simd::{Simd, math, with_isa};
use crate::backend::narrow_weights::NarrowWeights;
use crate::backend::requantization::{Requantization, Rounding, UNBOUNDED};
use crate::graph::quantized::QuantizedConv;
use crate::graph::{Activation, DType, Graph, Node, Tensor};
use crate::weak_table::wide_hash;

/// A matrix of sums with a row for each pixel, of int32 or float32. Its rows are padded to whole vectors.
pub struct Sums {
    pub start: *mut i32,
    pub pitch: usize,
    pub are_floats: bool,
    pub pixels: Range<usize>,
    /// At most [`SLAB`].
    pub filters: Range<usize>,
}

/// A number for each filter, and then for a slab more. The plans of all shapes share them.
pub struct Tables {
    factors: Tensor,
    biases: Tensor,
}

/// An epilogue that only turns sums into codes.
pub struct Rescaling<'a> {
    pub factors: &'a [f32],
    pub biases: &'a [f32],
    pub bounds: (f32, f32),
    pub zero_point: u8,
}

pub struct OutputStage {
    simd: Simd,
    tables: Arc<Tables>,
    /// For integer sums.
    steps: Steps,
    numbers: Numbers,
    /// The offset and the stride of image scales that only a run tells.
    run_time_scales: Option<(isize, isize)>,
    /// The input that holds it, and the offset.
    residual: Option<(usize, usize)>,
    activation: Option<Activation>,
    slopes: Option<Tensor>,
    steps_per_unit: f32,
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
        shared_tables: &WeightCache<u128, Tables>,
    ) -> Result<Self> {
        let weight_scales = sum_scales.and_then(Weights::codes).map(NarrowWeights::first_scales);
        let epilogue = Requantization::new(graph, node, weight_scales.as_deref(), SLAB)?;
        let Requantization { factors, biases, rounding, .. } = epilogue;
        let key = wide_hash(&[factors.fingerprint(), biases.fingerprint()]);
        let input = node.residual_position();
        let residual = node.inputs.get(input);
        let residual_type = residual.map(|view| graph[view.node].dtype);
        let residual_flip = residual_type.map_or(0, flip_to_unsigned);
        let residual_shift = -(epilogue.residual.zero_point + f32::from(residual_flip)) * epilogue.residual.scale;
        Ok(Self {
            simd,
            tables: shared_tables.get_or_pack(key, || Ok(Tables { factors, biases }))?,
            steps: Steps {
                converts: true,
                rounds: rounding.is_some(),
                residual: residual_type.map(Format::of),
                output: Format::of(node.dtype),
            },
            numbers: Numbers {
                rounding: rounding.unwrap_or(Rounding::UNUSED),
                residual_flip,
                residual_factor: epilogue.residual.scale,
                residual_shift: residual.map_or(0.0, |_| residual_shift),
                bounds: epilogue.bounds,
                zero_point: epilogue.zero_point,
            },
            run_time_scales: epilogue.run_time_scales.map(|view| (view.layout.offset, view.layout.strides[0])),
            residual: residual.map(|view| (input, view.layout.offset as usize)),
            activation: epilogue.activation,
            slopes: epilogue.slopes,
            steps_per_unit: epilogue.steps_per_unit,
            dtype: node.dtype,
            filters: geometry.filters,
            pitch: geometry.output_pitch,
        })
    }

    fn activates(&self) -> bool {
        self.activation.is_some() || self.slopes.is_some()
    }

    /// Whether one pass with the stored factors gives the results.
    fn is_one_pass(&self) -> bool {
        self.dtype != DType::I32 && !self.activates() && self.run_time_scales.is_none()
    }

    #[allow(dead_code, reason = "not every architecture has a kernel that asks")]
    pub fn rescaling(&self) -> Option<Rescaling<'_>> {
        (self.is_one_pass() && self.steps == Steps::PLAIN).then(|| Rescaling {
            factors: self.tables.factors.elements(),
            biases: self.tables.biases.elements(),
            bounds: self.numbers.bounds,
            zero_point: self.numbers.zero_point as u8,
        })
    }

    /// Whether a microkernel can write the results of its integer sums itself, for groups of so many filters.
    pub fn suits_tiles(&self, filters: usize) -> bool {
        self.is_one_pass() && with_isa!(self.simd, |isa| Pass::suits_tiles(isa, self.steps, filters % SLAB))
    }

    /// From this pixel and this filter on.
    pub fn pass(&self, context: &Context<'_>, pixel: usize, filter: usize) -> Pass {
        let residual_size = self.steps.residual.map_or(0, Format::size);
        let residuals = self.residual.map_or(std::ptr::null(), |(input, offset)| {
            context.input::<u8>(input).wrapping_add((offset + pixel * self.filters + filter) * residual_size)
        });
        Pass {
            steps: self.steps,
            numbers: self.numbers,
            columns: self.filters - filter,
            factors: self.tables.factors.elements::<f32>()[filter..].as_ptr(),
            biases: self.tables.biases.elements::<f32>()[filter..].as_ptr(),
            residuals,
            residual_pitch: self.filters * residual_size,
            target: context.output::<u8>().wrapping_add((pixel * self.pitch + filter) * self.dtype.size()),
            target_pitch: self.pitch * self.dtype.size(),
        }
    }

    /// Writes the results of these sums, which it may overwrite.
    ///
    /// # Safety
    /// The context is the node's, the sums are valid, and they and their results are this thread's.
    pub unsafe fn write(&self, context: &Context<'_>, sums: &Sums) {
        let mut whole = self.pass(context, sums.pixels.start, sums.filters.start);
        whole.steps.converts = !sums.are_floats;
        whole.columns = sums.filters.len();
        if self.dtype == DType::I32 {
            for row in 0..sums.pixels.len() {
                // SAFETY: passed on to the caller.
                unsafe {
                    let results = whole.target.cast::<i32>().add(row * self.pitch);
                    results.copy_from_nonoverlapping(sums.start.add(row * sums.pitch), sums.filters.len());
                }
            }
            return;
        }
        let mut scaled_factors;
        if let Some((offset, stride)) = self.run_time_scales {
            let first = offset + sums.filters.start as isize * stride;
            let scales = context.input::<f32>(QuantizedConv::IMAGE_SCALES).wrapping_offset(first);
            // SAFETY: a slab of factors follows each filter, and the node's view lies within its buffer.
            unsafe {
                scaled_factors = *whole.factors.cast::<[f32; SLAB]>();
                if stride == 0 {
                    scaled_factors.iter_mut().for_each(|factor| *factor *= *scales);
                } else {
                    for (column, factor) in scaled_factors[..sums.filters.len()].iter_mut().enumerate() {
                        *factor *= *scales.offset(column as isize * stride);
                    }
                }
            }
            whole.factors = scaled_factors.as_ptr();
        }
        // SAFETY: passed on to the caller.
        unsafe {
            if !self.activates() {
                return self.run(&whole, sums);
            }
            let steps = Steps { output: Format::Floats, ..whole.steps };
            let numbers = Numbers { bounds: UNBOUNDED, ..whole.numbers };
            self.run(&Pass { steps, numbers, target: sums.start.cast(), target_pitch: 4 * sums.pitch, ..whole }, sums);
            self.activate(sums);
            let steps = Steps { converts: false, rounds: false, residual: None, ..whole.steps };
            let factors = [self.steps_per_unit; SLAB];
            let biases = [0.0; SLAB];
            self.run(&Pass { steps, factors: factors.as_ptr(), biases: biases.as_ptr(), ..whole }, sums);
        }
    }

    /// # Safety
    /// The sums are valid floats, and this thread's.
    unsafe fn activate(&self, sums: &Sums) {
        let rows = (0..sums.pixels.len()).map(|row| sums.start.wrapping_add(row * sums.pitch).cast::<f32>());
        if let Some(activation) = self.activation {
            with_isa!(self.simd, |isa| for row in rows {
                // SAFETY: passed on to the caller.
                unsafe { math::activate(isa, activation, row, row, sums.filters.len()) };
            });
        } else if let Some(slopes) = &self.slopes {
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
    unsafe fn run(&self, pass: &Pass, sums: &Sums) {
        let matrix = (sums.start.cast_const(), sums.pitch);
        let rows = sums.pixels.len();
        // SAFETY: passed on to the caller.
        with_isa!(self.simd, |isa| unsafe {
            match pass.steps {
                Steps::PLAIN => pass.over_matrix(isa, Steps::PLAIN, matrix, rows),
                Steps::FROM_FLOATS => pass.over_matrix(isa, Steps::FROM_FLOATS, matrix, rows),
                Steps::TO_FLOATS => pass.over_matrix(isa, Steps::TO_FLOATS, matrix, rows),
                Steps::WITH_RESIDUAL => pass.over_matrix(isa, Steps::WITH_RESIDUAL, matrix, rows),
                steps => pass.over_matrix(isa, steps, matrix, rows),
            }
        });
    }
}

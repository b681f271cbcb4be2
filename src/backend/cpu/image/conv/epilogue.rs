//! A convolution's epilogue. Bias, residual and clamping happen in registers; other activations in a second pass over
//! results that are still in the cache.

use std::ops::Range;

use crate::Result;
use crate::backend::cpu::gemm::{PANEL, Sink};
use crate::backend::cpu::image::{CACHED_IMAGE_BYTES, Geometry, Images};
use crate::backend::cpu::simd::{Isa, Simd, Vector, math, with_isa};
use crate::graph::{Activation, Bytes, Epilogue, Tensor};

pub struct FusedEpilogue {
    /// With a panel of zeros after it.
    bias: Option<Bytes>,
    bounds: (f32, f32),
    slopes: Option<Tensor>,
    /// Any but a clamp.
    activation: Option<Activation>,
    filters: usize,
    pitch: usize,
    is_small: bool,
}

impl FusedEpilogue {
    pub fn new(epilogue: &Epilogue, geometry: &Geometry) -> Result<Self> {
        let padded = |bias: &Tensor| {
            let mut bytes = Bytes::zeroed(4 * (bias.len() + PANEL))?;
            bytes[..4 * bias.len()].copy_from_slice(bias.bytes());
            Ok(bytes)
        };
        let (bounds, activation) = match epilogue.activation {
            Some(Activation::Clamp { low, high }) => ((low, high), None),
            other => ((f32::NEG_INFINITY, f32::INFINITY), other),
        };
        let bias = epilogue.bias.as_ref().map(padded).transpose()?;
        let slopes = epilogue.slopes.clone();
        let filters = geometry.filters;
        let pitch = geometry.output_pitch;
        let is_small = 4 * geometry.pixels() * filters <= CACHED_IMAGE_BYTES;
        Ok(Self { bias, bounds, slopes, activation, filters, pitch, is_small })
    }

    /// A row for each pixel of the output.
    #[inline(always)]
    pub fn sink(&self, images: &Images) -> Sink {
        Sink {
            output: images.output,
            pitch: self.pitch,
            bias: self.bias.as_ref().map_or(std::ptr::null(), |bias| bias.as_ptr().cast()),
            residual: images.residual,
            residual_pitch: self.filters,
            low: self.bounds.0,
            high: self.bounds.1,
            is_cached: self.is_small || images.writes_ring,
        }
    }

    /// Does what the sink has not, for `count` pixels that lie `step` apart.
    ///
    /// # Safety
    /// These filters of these pixels have gone through the sink, and are this thread's.
    #[inline(always)]
    pub unsafe fn complete(&self, simd: Simd, images: &Images, pixels: Pixels, filters: Range<usize>) {
        if self.slopes.is_some() || self.activation.is_some() {
            // SAFETY: passed on to the caller.
            unsafe { self.second_pass(simd, images, pixels, filters) };
        }
    }

    /// # Safety
    /// As for [`Self::complete`].
    #[inline(never)]
    unsafe fn second_pass(&self, simd: Simd, images: &Images, pixels: Pixels, filters: Range<usize>) {
        let start = images.output.wrapping_add(pixels.first * self.pitch + filters.start);
        let pitch = pixels.step * self.pitch;
        let rows = |count| (0..count).map(move |row| start.wrapping_add(row * pitch));
        if let Some(activation) = self.activation {
            let (count, width) =
                if pitch == filters.len() { (1, pixels.count * pitch) } else { (pixels.count, filters.len()) };
            with_isa!(simd, |isa| for row in rows(count) {
                // SAFETY: passed on to the caller.
                unsafe { math::activate(isa, activation, row, row, width) };
            });
        } else if let Some(slopes) = &self.slopes {
            let slopes = &slopes.elements::<f32>()[filters];
            with_isa!(simd, |isa| for row in rows(pixels.count) {
                // SAFETY: passed on to the caller.
                apply_slopes(isa, unsafe { std::slice::from_raw_parts_mut(row, slopes.len()) }, slopes);
            });
        }
    }
}

/// Evenly spaced pixels of the output, numbered through the whole batch.
#[derive(Clone, Copy)]
pub struct Pixels {
    pub first: usize,
    pub count: usize,
    pub step: usize,
}

impl From<Range<usize>> for Pixels {
    fn from(range: Range<usize>) -> Self {
        Self { first: range.start, count: range.len(), step: 1 }
    }
}

#[inline(always)]
fn apply_slopes<I: Isa>(isa: I, values: &mut [f32], slopes: &[f32]) {
    for (values, slopes) in values.chunks_mut(I::LANES).zip(slopes.chunks(I::LANES)) {
        math::leaky(isa.read(values), isa.read(slopes)).write(values);
    }
}

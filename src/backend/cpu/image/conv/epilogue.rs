//! A convolution's epilogue. Bias, residual and clamping happen in registers; other activations in a second pass over
//! results that are still in the cache.

use std::ops::Range;

use crate::Result;
use crate::backend::cpu::gemm::{PANEL, Sink};
use crate::backend::cpu::image::{CACHED_IMAGE_BYTES, Geometry, Images};
use crate::backend::cpu::simd::{Isa, Simd, Vector, math, with_isa};
use crate::graph::{Activation, BinaryOp, Bytes, DType, Epilogue, Instr, Map, Node, Op, Tensor};

/// `x * factor + addend` after the activation, as in PP-LCNet's learnable affine blocks.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Rescaling {
    pub factor: f32,
    pub addend: f32,
}

impl Rescaling {
    /// Adding negative zero changes no number, not even the sign of a zero.
    const NONE: Self = Self { factor: 1.0, addend: -0.0 };

    /// What the node does to its only input, if it is no more than that.
    pub fn of(node: &Node) -> Option<Self> {
        let Op::Map(Map { expr, reduction: None }) = &node.op else { return None };
        let code = &expr.code;
        // The other operand and the number, if the register holds this operation with a constant.
        let with_constant = |register: usize, wanted: BinaryOp| match code[register].0 {
            Instr::Binary(op, a, b) if op == wanted => match (code[a].0, code[b].0) {
                (_, Instr::Const(number)) => Some((a, number.as_f64() as f32)),
                (Instr::Const(number), _) => Some((b, number.as_f64() as f32)),
                _ => None,
            },
            _ => None,
        };
        let last = code.len() - 1;
        let (product, addend) = with_constant(last, BinaryOp::Add).unwrap_or((last, Self::NONE.addend));
        let (x, factor) = with_constant(product, BinaryOp::Mul).unwrap_or((product, Self::NONE.factor));
        let is_all = x != last && code[x].0 == Instr::Load(0) && node.dtype == DType::F32;
        is_all.then_some(Self { factor, addend })
    }
}

pub struct FusedEpilogue {
    /// With a panel of zeros after it.
    bias: Option<Bytes>,
    bounds: (f32, f32),
    slopes: Option<Tensor>,
    /// A clamp only where there is a rescaling.
    activation: Option<Activation>,
    rescaling: Rescaling,
    filters: usize,
    pitch: usize,
    is_small: bool,
}

impl FusedEpilogue {
    pub fn new(epilogue: &Epilogue, rescaling: Option<Rescaling>, geometry: &Geometry) -> Result<Self> {
        let padded = |bias: &Tensor| {
            let mut bytes = Bytes::zeroed(4 * (bias.len() + PANEL))?;
            bytes[..4 * bias.len()].copy_from_slice(bias.bytes());
            Ok(bytes)
        };
        let unbounded = (f32::NEG_INFINITY, f32::INFINITY);
        let (bounds, activation) = match (epilogue.activation, rescaling) {
            (Some(Activation::Clamp { low, high }), None) => ((low, high), None),
            (None, Some(_)) => (unbounded, Some(Activation::Clamp { low: unbounded.0, high: unbounded.1 })),
            (other, _) => (unbounded, other),
        };
        let rescaling = rescaling.unwrap_or(Rescaling::NONE);
        let bias = epilogue.bias.as_ref().map(padded).transpose()?;
        let slopes = epilogue.slopes.clone();
        let filters = geometry.filters;
        let pitch = geometry.output_pitch;
        let is_small = 4 * geometry.pixels() * filters <= CACHED_IMAGE_BYTES;
        Ok(Self { bias, bounds, slopes, activation, rescaling, filters, pitch, is_small })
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
            let Rescaling { factor, addend } = self.rescaling;
            with_isa!(simd, |isa| for row in rows(count) {
                // SAFETY: passed on to the caller.
                unsafe { math::activate_and_rescale(isa, activation, Some([factor, addend]), row, row, width) };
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

//! Products with float32 weights that bfloat16 or float16 holds exactly, as it does those of most published language
//! models. They stay 16 bits wide in memory, which halves the time of a single row, and are computed in float32.
//!
//! Weights are packed in strips `[channels, STRIP]`. A single row reads each strip as one stream, and widens it in
//! registers. For more rows, a strip is widened into the cache first.

use std::ops::Range;
use std::sync::Arc;

use half::slice::HalfFloatSliceExt;

use super::Layer;
use super::output::Sums;
use super::weights::{Arrangement, Packer, Weights};
use crate::Result;
use crate::backend::cpu::gemm::{self, Arithmetic, Next, PANEL, Panels, Rows, Sink};
use crate::backend::cpu::kernel::{Context, Kernel, Scratch, even_range};
use crate::backend::cpu::simd::{Isa, Vector, prefetch, with_isa};
use crate::graph::{Bytes, HalfFormat, Layout, Tensor};

/// The filters of a strip: a cache line for each channel.
const STRIP: usize = 2 * PANEL;
/// The vectors of a strip's channel, on the family with the fewest lanes.
const MOST_VECTORS: usize = STRIP / 4;
/// Up to so many rows are multiplied one by one.
const FEW_ROWS: usize = 3;
/// The most rows that share one widening of the weights.
const MOST_ROWS: usize = 192;
/// The most channels of a strip that are widened at a time.
const MOST_WIDENED: usize = 768;
/// How far ahead of their use weights are fetched, in bytes.
const LOOKAHEAD: usize = 4096;
/// About the products of one cycle, and the bytes of weights that one cycle fetches, for sharing out work.
const PRODUCTS_PER_CYCLE: usize = 16;
const BYTES_PER_CYCLE: usize = 4;

pub struct HalfProduct {
    layer: Layer,
    format: HalfFormat,
    weights: Arc<Bytes>,
    /// Tasks are blocks of rows, and then runs of strips.
    row_blocks: usize,
    strip_runs: usize,
}

/// Packs the strip that starts with filter `first` of weights `[filters, 1, 1, channels]`.
fn pack_strip(tensor: &Tensor, layout: &Layout, format: HalfFormat, first: usize, strip: &mut [u8]) {
    let elements = tensor.unaligned_floats();
    let filters = STRIP.min(layout.shape[0] - first);
    for (channel, packed) in bytemuck::cast_slice_mut::<u8, u16>(strip).chunks_exact_mut(STRIP).enumerate() {
        let start = layout.position(&[first, 0, 0, channel]);
        let mut floats = [0.0; STRIP];
        for (filter, float) in floats[..filters].iter_mut().enumerate() {
            *float = f32::from_ne_bytes(elements[start.wrapping_add_signed(filter as isize * layout.strides[0])]);
        }
        match format {
            HalfFormat::Float16 => bytemuck::cast_slice_mut::<u16, half::f16>(packed).convert_from_f32_slice(&floats),
            HalfFormat::Bfloat16 => packed.copy_from_slice(&floats.map(|float| (float.to_bits() >> 16) as u16)),
        }
    }
}

/// # Safety
/// A vector of weights is readable at `source`.
#[inline(always)]
unsafe fn load<I: Isa, const IS_BFLOAT: bool>(isa: I, source: *const u16) -> I::Vector {
    // SAFETY: passed on to the caller.
    unsafe { if IS_BFLOAT { isa.load_bfloat16(source) } else { isa.load_float16(source) } }
}

/// Stores the products of one row with a strip.
///
/// # Safety
/// Both have `depth` channels, and `sums` has room for a strip's filters.
#[inline(always)]
unsafe fn multiply_row<I: Isa, const IS_BFLOAT: bool>(
    isa: I,
    row: *const f32,
    strip: *const u16,
    depth: usize,
    sums: *mut f32,
) {
    let mut totals = [isa.zero(); MOST_VECTORS];
    let totals = &mut totals[..STRIP / I::LANES];
    // SAFETY: passed on to the caller.
    unsafe {
        for channel in 0..depth {
            let weights = strip.add(channel * STRIP);
            prefetch(weights.wrapping_byte_add(LOOKAHEAD).cast());
            let x = isa.splat(*row.add(channel));
            for (vector, total) in totals.iter_mut().enumerate() {
                *total = load::<I, IS_BFLOAT>(isa, weights.add(vector * I::LANES)).mul_add(x, *total);
            }
        }
        for (vector, total) in totals.iter().enumerate() {
            total.store(sums.add(vector * I::LANES));
        }
    }
}

/// Turns `depth` channels of a strip into panels of floats.
///
/// # Safety
/// So many channels are readable at `strip`, and `panels` has room for them.
#[inline(always)]
unsafe fn widen<I: Isa, const IS_BFLOAT: bool>(isa: I, strip: *const u16, depth: usize, panels: *mut f32) {
    for channel in 0..depth {
        for vector in 0..STRIP / I::LANES {
            let filter = vector * I::LANES;
            // SAFETY: passed on to the caller.
            unsafe {
                let weights = load::<I, IS_BFLOAT>(isa, strip.add(channel * STRIP + filter));
                weights.store(panels.add((filter / PANEL * depth + channel) * PANEL + filter % PANEL));
            }
        }
    }
}

impl HalfProduct {
    pub fn new(layer: Layer, packer: &Packer<'_>, format: HalfFormat) -> Result<Self> {
        let Weights::Floats { tensor, layout } = *packer.weights else { bail!(Internal, "the weights are codes") };
        let strips = layer.geometry.filters.div_ceil(STRIP);
        let strip_bytes = 2 * STRIP * layer.geometry.channels;
        let weights = packer.pack(Arrangement::Halves, strips, strip_bytes, &|index, strip, _| {
            pack_strip(tensor, layout, format, index * STRIP, strip);
        })?;
        let rows = layer.geometry.pixels();
        let cycles = rows.saturating_mul(weights.len() / 2) / PRODUCTS_PER_CYCLE + weights.len() / BYTES_PER_CYCLE;
        let row_blocks = rows.div_ceil(MOST_ROWS);
        let strip_runs = layer.target.tasks_for(cycles).div_ceil(row_blocks).min(strips);
        Ok(Self { layer, format, weights, row_blocks, strip_runs })
    }

    fn most_rows(&self) -> usize {
        self.layer.geometry.pixels().div_ceil(self.row_blocks)
    }

    /// Stores the products of some rows with a strip, a stretch of channels at a time.
    ///
    /// # Safety
    /// The rows and the strip are valid; `sums` has room for their products, and `widened` for a stretch.
    unsafe fn multiply_rows(&self, rows: Rows<'_>, strip: *const u16, sums: *mut f32, widened: *mut f32) {
        let simd = self.layer.target.simd;
        let depth = self.layer.geometry.channels;
        let stretches = depth.div_ceil(MOST_WIDENED);
        for Range { start, end } in (0..stretches).map(|index| even_range(depth, stretches, index)) {
            let channels = end - start;
            let weights = strip.wrapping_add(start * STRIP);
            let panels = Panels {
                arithmetic: Arithmetic::Plain,
                start: widened,
                pitch: channels * PANEL,
                depth: channels,
                columns: STRIP,
                in_matrix: STRIP / PANEL,
                are_cached: true,
                next: Next::Floats(strip.wrapping_add(end * STRIP).cast(), channels * STRIP / 2),
            };
            let earlier = if start == 0 { std::ptr::null() } else { sums.cast_const() };
            let sink = Sink { residual: earlier, residual_pitch: STRIP, ..Sink::new(sums, STRIP) };
            // SAFETY: passed on to the caller.
            unsafe {
                with_isa!(simd, |isa| match self.format {
                    HalfFormat::Bfloat16 => widen::<_, true>(isa, weights, channels, widened),
                    HalfFormat::Float16 => widen::<_, false>(isa, weights, channels, widened),
                });
                gemm::multiply(simd, Rows { start: rows.start.add(start), ..rows }, panels, sink);
            }
        }
    }

    /// # Safety
    /// As for [`Kernel::run`], with `scratch` this thread's own.
    unsafe fn task(&self, context: &Context<'_>, task: usize, scratch: &mut Scratch) {
        let Layer { target, geometry, image_offset, .. } = self.layer;
        let depth = geometry.channels;
        let pixels = even_range(geometry.pixels(), self.row_blocks, task / self.strip_runs);
        let floats = context.input::<f32>(0).wrapping_add(image_offset + pixels.start * depth);
        let sums = scratch.start::<f32>();
        let widened = sums.wrapping_add(self.most_rows() * STRIP);
        for index in even_range(geometry.filters.div_ceil(STRIP), self.strip_runs, task % self.strip_runs) {
            let strip = self.weights.as_ptr().cast::<u16>().wrapping_add(index * STRIP * depth);
            let filters = index * STRIP..geometry.filters.min((index + 1) * STRIP);
            // SAFETY: passed on to the caller; the scratch space holds the sums and the widened weights.
            unsafe {
                if pixels.len() > FEW_ROWS {
                    self.multiply_rows(Rows::new(floats, depth, pixels.len()), strip, sums, widened);
                } else {
                    with_isa!(target.simd, |isa| for row in 0..pixels.len() {
                        let sums = sums.add(row * STRIP);
                        let row = floats.add(row * depth);
                        match self.format {
                            HalfFormat::Bfloat16 => multiply_row::<_, true>(isa, row, strip, depth, sums),
                            HalfFormat::Float16 => multiply_row::<_, false>(isa, row, strip, depth, sums),
                        }
                    });
                }
                let sums = Sums { start: sums.cast(), pitch: STRIP, are_floats: true, pixels: pixels.clone(), filters };
                self.layer.output.write(context, &sums);
            }
        }
    }
}

impl Kernel for HalfProduct {
    fn name(&self) -> String {
        match self.format {
            HalfFormat::Bfloat16 => "product f32, bf16 weights".into(),
            HalfFormat::Float16 => "product f32, f16 weights".into(),
        }
    }

    fn scratch_bytes(&self) -> usize {
        4 * STRIP * (self.most_rows() + self.layer.geometry.channels.min(MOST_WIDENED))
    }

    fn flushes_denormals(&self) -> bool {
        true
    }

    unsafe fn run(&self, context: &Context<'_>) {
        // SAFETY: passed on to the caller; each task has results of its own.
        context
            .parallel(self.row_blocks * self.strip_runs, |task, scratch| unsafe { self.task(context, task, scratch) });
    }
}

//! A depthwise convolution of codes with any window and any epilogue. Each row of the image is
//! converted once to floats, sixteen channels at a time, and multiplied as such. The sums are whole, and exact.

use std::ops::Range;
use std::sync::Arc;

use super::super::output::Sums;
use super::super::weights::{Arrangement, Packer};
use super::super::{ImageCodes, Layer};
use crate::Result;
use crate::backend::cpu::image::Geometry;
use crate::backend::cpu::kernel::{Context, Kernel, even_range};
use crate::backend::cpu::simd::integers::IntegerIsa;
use crate::backend::cpu::simd::{Vector, with_isa};
use crate::graph::Bytes;

/// Channels that are worked on together: a cache line of floats.
const BLOCK: usize = 16;
/// Pixels of a tile. The widths of the usual networks are multiples of it.
const TILE: usize = 7;
/// Float32 holds any sum of so many products of 8-bit codes exactly.
const MOST_TAPS: usize = 256;
/// Pixels of the converted rows under a window, beyond which padding or dilation is too wide for this kernel.
const MOST_RING_PIXELS: usize = 1 << 18;
/// The sums of at least so many pixels go to the output stage together.
const GATHERED_PIXELS: usize = 48;
/// The codes under a band of rows, which every block of channels reads, stay in the second-level cache up to this size.
const BAND_BYTES: usize = 192 << 10;

pub struct Depthwise {
    layer: Layer,
    images: ImageCodes,
    /// `[blocks, taps, BLOCK]` floats: the codes less their zero points.
    weights: Arc<Bytes>,
    /// For each image.
    bands: usize,
    /// For each band.
    block_runs: usize,
}

/// Pixels of a converted row: its padding, and what a last tile reads beyond that.
fn padded_width(geometry: &Geometry) -> usize {
    let window = geometry.window[1];
    (geometry.output[1].next_multiple_of(TILE) - 1).saturating_mul(window.stride).saturating_add(window.span())
}

impl Depthwise {
    pub fn suits(geometry: &Geometry, groups: usize) -> bool {
        groups > 1
            && groups == geometry.channels
            && groups == geometry.filters
            && geometry.taps() <= MOST_TAPS
            && padded_width(geometry).saturating_mul(geometry.window[0].span()) <= MOST_RING_PIXELS
    }

    pub fn new(layer: Layer, images: ImageCodes, packer: &Packer<'_>) -> Result<Self> {
        let geometry = &layer.geometry;
        let channels = geometry.channels;
        let blocks = channels.div_ceil(BLOCK);
        let weights =
            packer.pack(Arrangement::Depthwise, blocks, 4 * geometry.taps() * BLOCK, &|block, panel, filter| {
                let panel: &mut [f32] = bytemuck::cast_slice_mut(panel);
                for lane in 0..BLOCK.min(channels - block * BLOCK) {
                    packer.weights.read(block * BLOCK + lane, filter);
                    for (tap, &code) in filter.codes.iter().enumerate() {
                        panel[tap * BLOCK + lane] = f32::from(code) - f32::from(filter.zero_points[0]);
                    }
                }
            })?;
        let cycles = (geometry.pixels() * blocks).saturating_mul(geometry.taps() + 8);
        let tasks = layer.target.tasks_for(cycles).div_ceil(geometry.batch);
        // Threads share out whole cache lines of the output.
        let lines = channels.div_ceil(64);
        let cached_bands = (geometry.input[0] * geometry.input[1] * channels).div_ceil(BAND_BYTES);
        let shared_bands = tasks.div_ceil(lines).min(geometry.output[0] / 7);
        let bands = cached_bands.max(shared_bands).min(geometry.output[0]);
        Ok(Self { images, weights, bands, block_runs: tasks.div_ceil(bands).min(lines), layer })
    }

    fn ring_floats(&self) -> usize {
        self.layer.geometry.window[0].span() * padded_width(&self.layer.geometry) * BLOCK
    }

    /// Computes some rows of one block of channels of one image.
    ///
    /// # Safety
    /// As for [`Kernel::run`], with `scratch` this thread's own.
    #[inline(always)]
    unsafe fn band<I: IntegerIsa>(
        &self,
        isa: I,
        context: &Context<'_>,
        image: usize,
        block: usize,
        rows: Range<usize>,
        scratch: *mut f32,
    ) {
        let geometry = &self.layer.geometry;
        let [vertical, horizontal] = geometry.window;
        let width = geometry.output[1];
        let channels = block * BLOCK..geometry.channels.min((block + 1) * BLOCK);
        let row_floats = padded_width(geometry) * BLOCK;
        let span = vertical.span();
        let weights = self.weights.elements::<f32>()[block * geometry.taps() * BLOCK..].as_ptr();
        let sums = scratch.wrapping_add(self.ring_floats());
        // Rows are counted from the top of the padding, and row `i` lies in place `i % span` of the ring.
        let mut converted = 0;
        let mut first_gathered = rows.start;
        for y in rows.clone() {
            let top = y * vertical.stride;
            let top_place = top % span;
            let place = |below_top: usize| {
                let place = top_place + below_top;
                scratch.wrapping_add(if place < span { place } else { place - span } * row_floats)
            };
            // SAFETY: passed on to the caller; the scratch space holds the ring and the gathered sums.
            unsafe {
                for row in converted.max(top)..top + span {
                    self.convert(
                        isa,
                        context,
                        image,
                        row.wrapping_sub(vertical.pad_before),
                        channels.clone(),
                        place(row - top),
                    );
                }
                converted = top + span;
                let row_sums = sums.add((y - first_gathered) * width * BLOCK);
                let line = |tap: usize| place(tap * vertical.dilation).cast_const();
                match (horizontal.stride, horizontal.size, horizontal.dilation) {
                    (1, 3, 1) => slide(isa, geometry, [1, 3, 1], line, weights, row_sums),
                    (2, 3, 1) => slide(isa, geometry, [2, 3, 1], line, weights, row_sums),
                    (stride, size, dilation) => slide(isa, geometry, [stride, size, dilation], line, weights, row_sums),
                }
                if y + 1 == rows.end || (y + 1 - first_gathered) * width >= GATHERED_PIXELS {
                    let first_row = image * geometry.output[0];
                    let pixels = (first_row + first_gathered) * width..(first_row + y + 1) * width;
                    let sums =
                        Sums { start: sums.cast(), pitch: BLOCK, are_floats: true, pixels, filters: channels.clone() };
                    self.layer.output.write(context, &sums);
                    first_gathered = y + 1;
                }
            }
        }
    }

    /// Writes some channels of row `y`, which may lie outside the image, as floats between zeros.
    ///
    /// # Safety
    /// As for [`Kernel::run`], and the target is this thread's and has room for the padded width.
    #[inline(always)]
    unsafe fn convert<I: IntegerIsa>(
        &self,
        isa: I,
        context: &Context<'_>,
        image: usize,
        y: usize,
        channels: Range<usize>,
        target: *mut f32,
    ) {
        let geometry = &self.layer.geometry;
        let [height, width] = geometry.input;
        let pitch = geometry.channels;
        let padded = padded_width(geometry);
        let before = geometry.window[1].pad_before.min(padded);
        let inside = if y < height { width.min(padded - before) } else { 0 };
        // SAFETY: passed on to the caller; only pixels inside the image are read.
        unsafe {
            for pixel in (0..before).chain(before + inside..padded) {
                for lane in (0..BLOCK).step_by(I::LANES) {
                    isa.zero().store(target.add(pixel * BLOCK + lane));
                }
            }
            if inside == 0 {
                return;
            }
            let flip = isa.splat_word(self.images.flip.into());
            let zero_point = isa.splat((self.images.zero_point(context) ^ self.images.flip).into());
            let first = self.layer.image_offset + (image * height + y) * width * pitch + channels.start;
            let source = context.input::<u8>(0).add(first);
            let target = target.add(before * BLOCK);
            macro_rules! convert {
                ($count:expr, |$codes:ident| $unsigned:expr) => {
                    for pixel in 0..inside {
                        for vector in 0..BLOCK / I::LANES {
                            let lane = vector * I::LANES;
                            let $codes = isa.load_bytes_up_to(
                                source.wrapping_add(pixel * pitch + lane),
                                $count.saturating_sub(lane),
                            );
                            (isa.to_floats($unsigned) - zero_point).store(target.add(pixel * BLOCK + lane));
                        }
                    }
                };
            }
            match (channels.len(), self.images.flip) {
                (BLOCK, 0) => convert!(BLOCK, |codes| codes),
                (count, _) => convert!(count, |codes| isa.xor_words(codes, flip)),
            }
        }
    }
}

/// Sums one row of the output, in whole tiles. `line` gives the converted row under each row of the kernel.
///
/// # Safety
/// The lines have the padded width, the weights are those of a block, and the sums have room and are this thread's.
#[inline(always)]
unsafe fn slide<I: IntegerIsa>(
    isa: I,
    geometry: &Geometry,
    [stride, size, dilation]: [usize; 3],
    line: impl Fn(usize) -> *const f32,
    weights: *const f32,
    sums: *mut f32,
) {
    for tile in 0..geometry.output[1].div_ceil(TILE) {
        for vector in 0..BLOCK / I::LANES {
            let lane = vector * I::LANES;
            let mut totals = [isa.zero(); TILE];
            // SAFETY: passed on to the caller.
            unsafe {
                for i in 0..geometry.window[0].size {
                    let pixels = line(i).add(tile * TILE * stride * BLOCK + lane);
                    for j in 0..size {
                        let weight = isa.load(weights.add((i * size + j) * BLOCK + lane));
                        for (x, total) in totals.iter_mut().enumerate() {
                            *total = isa.load(pixels.add((x * stride + j * dilation) * BLOCK)).mul_add(weight, *total);
                        }
                    }
                }
                for (x, total) in totals.iter().enumerate() {
                    total.store(sums.add((tile * TILE + x) * BLOCK + lane));
                }
            }
        }
    }
}

impl Kernel for Depthwise {
    fn name(&self) -> String {
        "depthwise int8".into()
    }

    fn scratch_bytes(&self) -> usize {
        4 * (self.ring_floats() + (GATHERED_PIXELS + self.layer.geometry.output[1] + TILE) * BLOCK)
    }

    fn flushes_denormals(&self) -> bool {
        true
    }

    unsafe fn run(&self, context: &Context<'_>) {
        let geometry = &self.layer.geometry;
        context.parallel(geometry.batch * self.bands * self.block_runs, |task, scratch| {
            let band = task / self.block_runs;
            let rows = even_range(geometry.output[0], self.bands, band % self.bands);
            let lines = even_range(geometry.channels.div_ceil(64), self.block_runs, task % self.block_runs);
            let blocks = lines.start * 64 / BLOCK..geometry.channels.min(lines.end * 64).div_ceil(BLOCK);
            with_isa!(self.layer.target.simd, |isa| for block in blocks {
                // SAFETY: passed on to the caller; each task has results of its own.
                unsafe { self.band(isa, context, band / self.bands, block, rows.clone(), scratch.start()) };
            });
        });
    }
}

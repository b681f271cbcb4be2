//! A 3x3 depthwise convolution of codes on dot products. A lane holds one channel's column of three codes, which meets
//! each column of the filter in one instruction. From the image's bytes to the result's, nothing leaves the registers.

use std::ops::Range;
use std::sync::Arc;

use super::super::output::Rescaling;
use super::super::weights::{Arrangement, Packer};
use super::super::{ImageCodes, Layer};
use crate::Result;
use crate::backend::cpu::kernel::{Context, Kernel};
use crate::backend::cpu::simd::integers::columns::{Columns, channel_of};
use crate::backend::cpu::simd::integers::{Dot, DotUnit, IntegerIsa, Words, entered};
use crate::backend::cpu::simd::{Isa, MAX_LANES, Vector};
use crate::graph::Bytes;

/// The vectors of words that a vector of bytes becomes. So many lanes of channels are a block.
const VECTORS: usize = 4;
/// For each block there are the filter's three columns, and the sums of its weights.
const WEIGHT_PARTS: usize = 4;
/// About, for a block of one pixel.
const CYCLES_A_BLOCK: usize = 16;

/// Evaluates an expression for a unit that multiplies bytes.
macro_rules! with_byte_dot {
    ($unit:expr, |$dot:ident| $body:expr) => {
        match $unit {
            #[cfg(target_arch = "x86_64")]
            DotUnit::AvxVnni($dot) => Some(entered!($dot, $body)),
            #[cfg(target_arch = "x86_64")]
            DotUnit::Avx512Vnni($dot) => Some(entered!($dot, $body)),
            #[cfg(target_arch = "aarch64")]
            DotUnit::NeonDot($dot) => Some(entered!($dot, $body)),
            _ => None,
        }
    };
}

pub struct ColumnDepthwise {
    layer: Layer,
    images: ImageCodes,
    /// `[blocks, WEIGHT_PARTS, VECTORS, lanes]` words.
    weights: Arc<Bytes>,
    /// `[blocks, 2, VECTORS, lanes]` floats: factors, then biases.
    numbers: Bytes,
    bounds: (f32, f32),
    zero_point: u8,
}

/// The first channel of each block. The last block overlaps the one before it.
fn block_starts(channels: usize, block: usize) -> impl ExactSizeIterator<Item = usize> {
    (0..channels.div_ceil(block)).map(move |index| (index * block).min(channels.saturating_sub(block)))
}

/// The channels of a block that exist, each with the position of its word.
fn places(start: usize, channels: usize, lanes: usize) -> impl Iterator<Item = (usize, usize)> {
    let all = (0..VECTORS * lanes).map(move |word| (start + channel_of(word / lanes, word % lanes), word));
    all.filter(move |&(channel, _)| channel < channels)
}

impl ColumnDepthwise {
    /// For a depthwise layer.
    pub fn suits(layer: &Layer, packer: &Packer<'_>) -> bool {
        fn fewest_channels<D: Dot<Isa: Columns>>(_: D) -> usize {
            D::Isa::FEWEST_BYTES
        }
        let [vertical, horizontal] = layer.geometry.window;
        with_byte_dot!(layer.unit, |dot| fewest_channels(dot)).is_some_and(|fewest| layer.geometry.channels >= fewest)
            && (vertical.size, horizontal.size, horizontal.dilation) == (3, 3, 1)
            && horizontal.stride <= 2
            && layer.output.rescaling().is_some()
            && packer.weights.is_symmetric()
    }

    pub fn new(layer: Layer, images: ImageCodes, packer: &Packer<'_>) -> Result<Self> {
        let channels = layer.geometry.channels;
        let lanes = layer.unit.lanes();
        let block = VECTORS * lanes;
        let starts: Vec<usize> = block_starts(channels, block).collect();
        let middle = packer.weights.middle();
        let weights =
            packer.pack(Arrangement::Columns, starts.len(), 4 * WEIGHT_PARTS * block, &|index, panel, filter| {
                let words: &mut [i32] = bytemuck::cast_slice_mut(panel);
                for (channel, word) in places(starts[index], channels, lanes) {
                    packer.weights.read(channel, filter);
                    let weight = |tap: usize| filter.codes[tap].wrapping_sub(middle);
                    for x in 0..3 {
                        words[x * block + word] = i32::from_le_bytes([weight(x), weight(3 + x), weight(6 + x), 0]);
                    }
                    words[3 * block + word] = (0..9).map(|tap| i32::from(weight(tap).cast_signed())).sum();
                }
            })?;
        let Some(Rescaling { factors, biases, bounds, zero_point }) = layer.output.rescaling() else {
            bail!(Internal, "the layer does more than rescale its sums")
        };
        let mut numbers = Bytes::zeroed(4 * 2 * block * starts.len())?;
        for (&start, numbers) in starts.iter().zip(numbers.elements_mut::<f32>().chunks_exact_mut(2 * block)) {
            for (channel, word) in places(start, channels, lanes) {
                numbers[word] = factors[channel];
                numbers[block + word] = biases[channel];
            }
        }
        Ok(Self { layer, images, weights, numbers, bounds, zero_point })
    }

    /// Computes some rows of the output, counted through all images.
    ///
    /// # Safety
    /// As for [`Kernel::run`], and the rows are this thread's.
    #[inline(always)]
    unsafe fn rows<D: Dot<Isa: Columns>>(&self, dot: D, context: &Context<'_>, rows: Range<usize>) {
        let isa = dot.isa();
        let geometry = &self.layer.geometry;
        let [height, width] = geometry.input;
        let [vertical, horizontal] = geometry.window;
        let channels = geometry.channels;
        let block = VECTORS * D::Isa::LANES;
        let images = context.input::<u8>(0).wrapping_add(self.layer.image_offset);
        let flip = self.images.flip ^ D::OPERANDS.signed_offset();
        // SAFETY: passed on to the caller.
        let stored_zero = unsafe { self.images.zero_point(context) };
        let zero = i32::from(stored_zero ^ self.images.flip) - i32::from(D::OPERANDS.signed_offset());
        let padding = [stored_zero; VECTORS * MAX_LANES];
        let weights = self.weights.elements::<i32>().as_ptr();
        let numbers = self.numbers.elements::<f32>().as_ptr();
        for row in rows {
            let image = row / geometry.output[0];
            let lines = [0, 1, 2].map(|tap| vertical.source(row % geometry.output[0], tap).cast_unsigned());
            let results = context.output::<u8>().wrapping_add(row * geometry.output[1] * geometry.output_pitch);
            for (index, start) in block_starts(channels, block).enumerate() {
                let mut sources = [(padding.as_ptr(), 0); 3];
                for (source, y) in sources.iter_mut().zip(lines) {
                    if y < height {
                        *source = (images.wrapping_add((image * height + y) * width * channels + start), channels);
                    }
                }
                let mut sweep = Sweep {
                    dot,
                    sources,
                    x: horizontal.pad_before.wrapping_neg(),
                    width,
                    count: channels.min(block),
                    flip: isa.splat_word(i32::from_ne_bytes([flip; 4])),
                    padding: isa.splat_word(i32::from_ne_bytes([stored_zero ^ flip; 4])),
                    weights: [[isa.splat_word(0); VECTORS]; 3],
                    initial: [isa.splat_word(-zero); VECTORS],
                    numbers: numbers.wrapping_add(index * 2 * block),
                    bounds: (isa.splat(self.bounds.0), isa.splat(self.bounds.1)),
                    zero_point: self.zero_point,
                    target: results.wrapping_add(start),
                    target_pitch: geometry.output_pitch,
                };
                // SAFETY: the block has these weights, and the lines and the results are this row's.
                unsafe {
                    sweep.load_weights(weights.add(index * WEIGHT_PARTS * block));
                    match horizontal.stride {
                        1 => sweep.every_column(geometry.output[1]),
                        _ => sweep.every_other_column(geometry.output[1]),
                    }
                }
            }
        }
    }
}

type Block<D> = [Words<D>; VECTORS];

/// One block of channels on its way along one row of the output.
struct Sweep<D: Dot> {
    dot: D,
    /// The first pixel of each line under the window, and the bytes from one to the next.
    sources: [(*const u8, usize); 3],
    /// The next column of the image, which wraps around in the left padding.
    x: usize,
    width: usize,
    /// The channels that exist.
    count: usize,
    flip: Words<D>,
    padding: Words<D>,
    weights: [Block<D>; 3],
    /// What the images' zero point takes from a sum.
    initial: Block<D>,
    numbers: *const f32,
    bounds: (<D::Isa as Isa>::Vector, <D::Isa as Isa>::Vector),
    zero_point: u8,
    target: *mut u8,
    target_pitch: usize,
}

#[allow(clippy::needless_range_loop, reason = "the vectors of several arrays belong together")]
impl<D: Dot<Isa: Columns>> Sweep<D> {
    /// # Safety
    /// The block's weights lie there.
    #[inline(always)]
    unsafe fn load_weights(&mut self, weights: *const i32) {
        let isa = self.dot.isa();
        for vector in 0..VECTORS {
            // SAFETY: passed on to the caller.
            unsafe {
                let words = weights.add(vector * D::Isa::LANES);
                for x in 0..3 {
                    self.weights[x][vector] = isa.load_words(words.add(x * VECTORS * D::Isa::LANES));
                }
                let totals = isa.load_words(words.add(3 * VECTORS * D::Isa::LANES));
                self.initial[vector] = isa.multiply_words(self.initial[vector], totals);
            }
        }
    }

    /// # Safety
    /// The sources are lines of the image, or of padding.
    #[inline(always)]
    unsafe fn next_column(&mut self) -> Block<D> {
        let isa = self.dot.isa();
        let x = self.x;
        self.x = x.wrapping_add(1);
        let mut rows = [self.padding; 3];
        if x < self.width {
            for (row, (line, pitch)) in rows.iter_mut().zip(self.sources) {
                // SAFETY: the pixel lies within its line.
                *row = isa.xor_words(unsafe { isa.load_channels(line.add(x * pitch), self.count) }, self.flip);
            }
        }
        isa.columns(rows)
    }

    /// Adds the products of a column of the image with column `x` of the filter.
    #[inline(always)]
    fn add(&self, mut sums: Block<D>, column: &Block<D>, x: usize) -> Block<D> {
        for vector in 0..VECTORS {
            sums[vector] = self.dot.add_products(sums[vector], column[vector], self.weights[x][vector]);
        }
        sums
    }

    /// # Safety
    /// The numbers are the block's, and the target is a pixel that is this thread's.
    #[inline(always)]
    unsafe fn write(&mut self, mut sums: Block<D>) {
        let isa = self.dot.isa();
        // SAFETY: passed on to the caller.
        unsafe {
            for (vector, sum) in sums.iter_mut().enumerate() {
                let factors = self.numbers.add(vector * D::Isa::LANES);
                let biases = factors.add(VECTORS * D::Isa::LANES);
                let steps = isa.to_floats(*sum).mul_add(isa.load(factors), isa.load(biases));
                *sum = isa.to_words(steps.at_least(self.bounds.0).at_most(self.bounds.1));
            }
            isa.store_channels(isa.codes(sums, self.zero_point), self.target, self.count);
        }
        self.target = self.target.wrapping_add(self.target_pitch);
    }

    /// # Safety
    /// As for [`Self::next_column`], and for [`Self::write`] of so many pixels.
    #[inline(always)]
    unsafe fn every_column(&mut self, pixels: usize) {
        // SAFETY: passed on to the caller.
        unsafe {
            let left = self.next_column();
            let middle = self.next_column();
            let mut older = self.add(self.add(self.initial, &left, 0), &middle, 1);
            let mut newer = self.add(self.initial, &middle, 0);
            for _ in 0..pixels {
                let column = self.next_column();
                self.write(self.add(older, &column, 2));
                older = self.add(newer, &column, 1);
                newer = self.add(self.initial, &column, 0);
            }
        }
    }

    /// # Safety
    /// As for [`Self::next_column`], and for [`Self::write`] of so many pixels.
    #[inline(always)]
    unsafe fn every_other_column(&mut self, pixels: usize) {
        // SAFETY: passed on to the caller.
        unsafe {
            let mut edge = self.next_column();
            for _ in 0..pixels {
                let middle = self.next_column();
                let sums = self.add(self.add(self.initial, &edge, 0), &middle, 1);
                edge = self.next_column();
                self.write(self.add(sums, &edge, 2));
            }
        }
    }
}

impl Kernel for ColumnDepthwise {
    fn name(&self) -> String {
        format!("depthwise int8 {}", self.layer.unit.name())
    }

    fn flushes_denormals(&self) -> bool {
        true
    }

    unsafe fn run(&self, context: &Context<'_>) {
        let geometry = &self.layer.geometry;
        let blocks = geometry.channels.div_ceil(VECTORS * self.layer.unit.lanes());
        let cycles = geometry.output[1] * blocks * CYCLES_A_BLOCK;
        context.parallel_ranges(geometry.batch * geometry.output[0], cycles, |rows, _| {
            // SAFETY: passed on to the caller; each task has rows of its own.
            with_byte_dot!(self.layer.unit, |dot| unsafe { self.rows(dot, context, rows) });
        });
    }
}

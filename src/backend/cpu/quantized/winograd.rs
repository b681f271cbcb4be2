//! Winograd's F(2x2, 3x3) in integers (Lavin and Gray, 2015), for x86 CPUs without VNNI, whose exact products are of
//! int16 anyway. It takes 16 products for 36, and gives the very same sums.
//!
//! The filter transform is doubled along each axis so that it is whole, which makes each sum four times the true one.
//! Transformed pixels are within 1,020 and weights within 2,295. Packed weights are `[slabs, 16 points, strips]` of
//! `[channels / 2, lanes, 2]` int16.

use std::arch::x86_64::*;
use std::array::from_fn;
use std::ops::Range;
use std::sync::Arc;

use super::gemm::{self, Product};
use super::output::Sums;
use super::weights::{Arrangement, Packer};
use super::{ImageCodes, Layer, SLAB, Tiling};
use crate::Result;
use crate::backend::cpu::image::Geometry;
use crate::backend::cpu::kernel::{Context, Kernel, Scratch};
use crate::backend::cpu::simd::integers::{DotUnit, Operands};
use crate::graph::Bytes;

const POINTS: usize = 16;
/// Channels that are transformed together: a vector of int16.
const CHANNEL_STEP: usize = 16;
/// The most tiles of a block, whose transformed pixels and sums stay in the second-level cache.
const MOST_TILES: usize = 30;
/// Fewer tiles use each weight too rarely to repay its larger size.
const LEAST_TILES: usize = 24;
/// Transformed weights take 3.6 times the memory, so larger layers stay direct. No sum of these overflows either.
const MOST_CHANNELS: usize = 384;
/// About the products of one cycle, for sharing out work.
const PRODUCTS_PER_CYCLE: usize = 20;

pub struct Winograd {
    layer: Layer,
    images: ImageCodes,
    weights: Arc<Bytes>,
    /// Along height and width.
    tiles: [usize; 2],
    tiling: Tiling,
}

/// A thread's working memory.
struct Workspace {
    /// `[POINTS, MOST_TILES, SLAB]`
    products: *mut i32,
    /// `[2, 2 * MOST_TILES, SLAB]`: two rows of the output.
    sums: *mut i32,
    /// A pixel of padding.
    padding: *mut u8,
    /// `[POINTS, MOST_TILES, channels]`
    transformed: *mut i16,
}

#[inline(always)]
fn column<const N: usize>(lines: &[[__m256i; N]; 4], j: usize) -> [__m256i; 4] {
    [lines[0][j], lines[1][j], lines[2][j], lines[3][j]]
}

fn transform_taps([a, b, c]: [i16; 3]) -> [i16; 4] {
    [2 * a, a + b + c, a - b + c, 2 * c]
}

/// # Safety
/// The CPU has AVX2.
#[inline]
#[target_feature(enable = "avx2")]
fn transform_pixels([a, b, c, d]: [__m256i; 4]) -> [__m256i; 4] {
    [_mm256_sub_epi16(a, c), _mm256_add_epi16(b, c), _mm256_sub_epi16(c, b), _mm256_sub_epi16(b, d)]
}

/// # Safety
/// The CPU has AVX2.
#[inline]
#[target_feature(enable = "avx2")]
fn transform_products([a, b, c, d]: [__m256i; 4]) -> [__m256i; 2] {
    [_mm256_add_epi32(_mm256_add_epi32(a, b), c), _mm256_sub_epi32(_mm256_sub_epi32(b, c), d)]
}

impl Winograd {
    pub fn suits(geometry: &Geometry, groups: usize, unit: DotUnit) -> bool {
        unit.operands() == Operands::Widened
            && is_x86_feature_detected!("avx2")
            && groups == 1
            && geometry.window.iter().all(|window| [window.size, window.stride, window.dilation] == [3, 1, 1])
            && geometry.channels.is_multiple_of(CHANNEL_STEP)
            && geometry.channels.max(geometry.filters) <= MOST_CHANNELS
            && geometry.output.iter().all(|&size| size >= 4)
            && geometry.pixels() >= 4 * LEAST_TILES
    }

    pub fn new(layer: Layer, images: ImageCodes, packer: &Packer<'_>) -> Result<Self> {
        let Geometry { batch, channels, filters, output, .. } = layer.geometry;
        let lanes = layer.unit.lanes();
        let point_len = channels * lanes;
        let weights = packer.pack(
            Arrangement::Winograd,
            filters.div_ceil(SLAB),
            2 * POINTS * channels * SLAB,
            &|slab, packed, filter| {
                let packed: &mut [i16] = bytemuck::cast_slice_mut(packed);
                for column in 0..SLAB.min(filters - slab * SLAB) {
                    packer.weights.read(slab * SLAB + column, filter);
                    for channel in 0..channels {
                        let tap = |tap: usize| {
                            i16::from(filter.codes[tap * channels + channel]) - i16::from(filter.zero_points[0])
                        };
                        let lines: [[i16; 4]; 3] = from_fn(|i| transform_taps(from_fn(|j| tap(3 * i + j))));
                        let place =
                            column / lanes * point_len + (channel / 2 * lanes + column % lanes) * 2 + channel % 2;
                        for j in 0..4 {
                            for (i, weight) in transform_taps(lines.map(|line| line[j])).into_iter().enumerate() {
                                packed[(4 * i + j) * channels * SLAB + place] = weight;
                            }
                        }
                    }
                }
            },
        )?;
        let tiles = output.map(|size| size.div_ceil(2));
        let count = batch * tiles[0] * tiles[1];
        let tasks = layer.target.tasks_for(count.saturating_mul(POINTS * channels * filters) / PRODUCTS_PER_CYCLE);
        Ok(Self {
            layer,
            images,
            weights,
            tiles,
            tiling: Tiling::new(count, gemm::TILE_ROWS, MOST_TILES, filters, tasks),
        })
    }

    fn workspace(scratch: &Scratch) -> Workspace {
        let products = scratch.start::<i32>();
        let sums = products.wrapping_add(POINTS * MOST_TILES * SLAB);
        let padding = sums.wrapping_add(4 * MOST_TILES * SLAB).cast::<u8>();
        Workspace { products, sums, padding, transformed: padding.wrapping_add(MOST_CHANNELS).cast() }
    }

    /// # Safety
    /// As for [`Kernel::run`], with `scratch` this thread's own, on a CPU with AVX2.
    unsafe fn task(&self, context: &Context<'_>, task: usize, scratch: &mut Scratch) {
        let channels = self.layer.geometry.channels;
        let lanes = self.layer.unit.lanes();
        let workspace = Self::workspace(scratch);
        let tiles = self.tiling.rows(task);
        // SAFETY: passed on to the caller.
        unsafe {
            if scratch.needs(self.tiling.row_block(task)) {
                self.transform_images(context, tiles.clone(), &workspace);
            }
            for filters in self.tiling.slabs(task) {
                for point in 0..POINTS {
                    let product = Product {
                        rows: workspace.transformed.add(point * MOST_TILES * channels).cast(),
                        row_pitch: 2 * channels,
                        row_count: tiles.len(),
                        weights: self.weights[2 * channels * (filters.start * POINTS + point * SLAB)..].as_ptr(),
                        strip_bytes: 2 * channels * lanes,
                        strips: filters.len().div_ceil(lanes),
                        depth: channels,
                        initial: const { &[0; SLAB] }.as_ptr(),
                        sums: workspace.products.add(point * MOST_TILES * SLAB),
                    };
                    gemm::multiply(self.layer.unit, product, None);
                }
                self.finish(context, tiles.clone(), filters, &workspace);
            }
        }
    }

    /// # Safety
    /// As for [`Self::task`].
    #[target_feature(enable = "avx2")]
    unsafe fn transform_images(&self, context: &Context<'_>, tiles: Range<usize>, workspace: &Workspace) {
        let Geometry { input: [height, width], window: [vertical, horizontal], channels, .. } = self.layer.geometry;
        // SAFETY: passed on to the caller; a pixel outside the image is read from the padding.
        unsafe {
            let images = context.input::<u8>(0).add(self.layer.image_offset);
            let zero_point = self.images.zero_point(context);
            workspace.padding.write_bytes(zero_point, channels);
            let flip = _mm_set1_epi8(self.images.flip.cast_signed());
            // The zero point cancels in every point but this one, which is a sum of four pixels.
            let four_zero_points = _mm256_set1_epi16(4 * i16::from(zero_point ^ self.images.flip));
            for (index, tile) in tiles.enumerate() {
                let line = tile / self.tiles[1];
                let image = line / self.tiles[0];
                let top = vertical.source(2 * (line % self.tiles[0]), 0);
                let left = horizontal.source(2 * (tile % self.tiles[1]), 0);
                let mut pixels = [workspace.padding.cast_const(); POINTS];
                for (point, pixel) in pixels.iter_mut().enumerate() {
                    let y = (top + point as isize / 4) as usize;
                    let x = (left + point as isize % 4) as usize;
                    if y < height && x < width {
                        *pixel = images.add(((image * height + y) * width + x) * channels);
                    }
                }
                for channel in (0..channels).step_by(CHANNEL_STEP) {
                    let mut lines = [[_mm256_setzero_si256(); 4]; 4];
                    for (i, line) in lines.iter_mut().enumerate() {
                        for (j, codes) in line.iter_mut().enumerate() {
                            let bytes = _mm_loadu_si128(pixels[4 * i + j].add(channel).cast());
                            *codes = _mm256_cvtepu8_epi16(_mm_xor_si128(bytes, flip));
                        }
                        *line = transform_pixels(*line);
                    }
                    for j in 0..4 {
                        let mut points = transform_pixels(column(&lines, j));
                        if j == 1 {
                            points[1] = _mm256_sub_epi16(points[1], four_zero_points);
                        }
                        for (i, &point) in points.iter().enumerate() {
                            let place = ((4 * i + j) * MOST_TILES + index) * channels + channel;
                            _mm256_storeu_si256(workspace.transformed.add(place).cast(), point);
                        }
                    }
                }
            }
        }
    }

    /// Takes the products back to pixels, a row of tiles at a time, and writes their results.
    ///
    /// # Safety
    /// As for [`Self::task`], once the products of these tiles and filters are in the workspace.
    #[target_feature(enable = "avx2")]
    unsafe fn finish(&self, context: &Context<'_>, tiles: Range<usize>, filters: Range<usize>, workspace: &Workspace) {
        const ROW_LEN: usize = 2 * MOST_TILES * SLAB;
        let [height, width] = self.layer.geometry.output;
        let mut first = tiles.start;
        while first < tiles.end {
            let line = first / self.tiles[1];
            let x = 2 * (first % self.tiles[1]);
            let y = 2 * (line % self.tiles[0]);
            let count = tiles.end.min((line + 1) * self.tiles[1]) - first;
            // SAFETY: passed on to the caller; rows of products and of sums hold a whole slab.
            unsafe {
                for index in 0..count {
                    for column in (0..filters.len()).step_by(8) {
                        let products = workspace.products.add((first - tiles.start + index) * SLAB + column);
                        let mut lines = [[_mm256_setzero_si256(); 2]; 4];
                        for (i, line) in lines.iter_mut().enumerate() {
                            let mut points = [_mm256_setzero_si256(); 4];
                            for (j, point) in points.iter_mut().enumerate() {
                                *point = _mm256_loadu_si256(products.add((4 * i + j) * MOST_TILES * SLAB).cast());
                            }
                            *line = transform_products(points);
                        }
                        for j in 0..2 {
                            let sums = transform_products(self::column(&lines, j));
                            for (i, &sum) in sums.iter().enumerate() {
                                let place = i * ROW_LEN + (2 * index + j) * SLAB + column;
                                _mm256_storeu_si256(workspace.sums.add(place).cast(), _mm256_srai_epi32::<2>(sum));
                            }
                        }
                    }
                }
                for row in 0..(height - y).min(2) {
                    let start = (line / self.tiles[0] * height + y + row) * width;
                    let pixels = start + x..start + width.min(x + 2 * count);
                    let start = workspace.sums.add(row * ROW_LEN);
                    let sums = Sums { start, pitch: SLAB, are_floats: false, pixels, filters: filters.clone() };
                    self.layer.output.write(context, &sums);
                }
            }
            first += count;
        }
    }
}

impl Kernel for Winograd {
    fn name(&self) -> String {
        "conv int8 winograd 2x2".into()
    }

    fn scratch_bytes(&self) -> usize {
        4 * (POINTS + 4) * MOST_TILES * SLAB + MOST_CHANNELS + 2 * POINTS * MOST_TILES * self.layer.geometry.channels
    }

    fn flushes_denormals(&self) -> bool {
        true
    }

    unsafe fn run(&self, context: &Context<'_>) {
        // SAFETY: passed on to the caller; each task has results of its own, and `suits` found AVX2.
        context.parallel(self.tiling.tasks(), |task, scratch| unsafe { self.task(context, task, scratch) });
    }
}

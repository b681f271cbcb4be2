//! Winograd's F(4x4, 3x3) (Lavin and Gray, 2015) in integers, for x86. It takes 36 products of int16 for 144 of bytes,
//! which run at most twice as fast, and gives the very same sums.

mod filters;
mod transforms;

use std::ops::Range;
use std::sync::Arc;

use self::transforms::Lanes;
use super::gemm::{self, Product};
use super::output::Sums;
use super::weights::Packer;
use super::{ImageCodes, Layer, SLAB, Tiling};
use crate::Result;
use crate::backend::cpu::image::Geometry;
use crate::backend::cpu::kernel::{Context, Kernel, Scratch};
use crate::backend::cpu::simd::integers::{Dot, DotUnit, Operands, entered};
use crate::graph::Bytes;

/// Results along each side of a tile, and the pixels under them.
const SIDE: usize = 4;
const SPAN: usize = 6;
const POINTS: usize = SPAN * SPAN;
/// The most tiles of a block, whose transformed pixels and products stay in the second-level cache.
const MOST_TILES: usize = 30;
/// The sums of so many tiles stay in the first-level cache on their way to the output stage.
const GATHERED_TILES: usize = 5;
/// Fewer tiles use each weight too rarely to repay its larger size.
const LEAST_TILES: usize = 9;
/// With fewer channels or filters, the transforms cost more than they save.
const LEAST_CHANNELS: usize = 32;
const MOST_CHANNELS: usize = 512;
/// Transformed weights take eight times the memory, so layers with more channels times filters stay direct. With VNNI,
/// a direct layer is sooner done than such weights are read.
const MOST_KERNELS: usize = 256 * 256;
const MOST_KERNELS_WITH_VNNI: usize = 128 * 128;
/// A tile takes as long as so many pixels of a direct convolution.
const PIXELS_A_TILE: usize = 10;
/// About the products of one cycle, for sharing out work.
const PRODUCTS_PER_CYCLE: usize = 32;

/// Evaluates an expression for a unit that multiplies int16.
macro_rules! with_wide_dot {
    ($unit:expr, |$dot:ident| $body:expr) => {
        match $unit {
            DotUnit::Avx2($dot) => $body,
            DotUnit::AvxVnni($dot) => $body,
            DotUnit::Avx512($dot) => $body,
            DotUnit::Avx512Vnni($dot) => $body,
            DotUnit::Portable(_) => {}
        }
    };
}

/// The transformed weights of a layer that gains from them.
pub struct Filters(Arc<Bytes>);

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
    /// `[SIDE, SIDE * GATHERED_TILES, SLAB]`: some rows of the output.
    sums: *mut i32,
    /// A pixel of padding.
    padding: *mut u8,
    /// `[POINTS, MOST_TILES, channels]`
    transformed: *mut i16,
}

fn tile_count(geometry: &Geometry) -> usize {
    geometry.batch * geometry.output[0].div_ceil(SIDE) * geometry.output[1].div_ceil(SIDE)
}

impl Filters {
    /// For a layer of one group.
    pub fn pack(layer: &Layer, packer: &Packer<'_>) -> Result<Option<Self>> {
        let geometry = &layer.geometry;
        let Geometry { channels, filters, .. } = *geometry;
        let lanes = layer.unit.lanes();
        let tiles = tile_count(geometry);
        let most_tasks = filters.div_ceil(SLAB) * tiles.div_ceil(2 * gemm::TILE_ROWS);
        let most_kernels =
            if layer.unit.operands() == Operands::Widened { MOST_KERNELS } else { MOST_KERNELS_WITH_VNNI };
        let suits = !matches!(layer.unit, DotUnit::Portable(_))
            && geometry.window.iter().all(|window| [window.size, window.stride, window.dilation] == [3, 1, 1])
            && channels.is_multiple_of(2 * lanes)
            && channels.min(filters) >= LEAST_CHANNELS
            && channels <= MOST_CHANNELS
            && channels * filters <= most_kernels
            && (LEAST_TILES..=geometry.pixels() / PIXELS_A_TILE).contains(&tiles)
            && most_tasks >= layer.target.threads;
        Ok(if suits { filters::pack(packer, [filters, channels], lanes)?.map(Self) } else { None })
    }
}

impl Winograd {
    pub fn new(layer: Layer, images: ImageCodes, Filters(weights): Filters) -> Self {
        let Geometry { channels, filters, output, .. } = layer.geometry;
        let count = tile_count(&layer.geometry);
        let tasks = layer.target.tasks_for(count.saturating_mul(POINTS * channels * filters) / PRODUCTS_PER_CYCLE);
        // Each block reads all weights of its slabs, so there are no more than the threads need.
        let tiling = Tiling::new(count, gemm::TILE_ROWS, MOST_TILES, filters, tasks.min(2 * layer.target.threads));
        Self { layer, images, weights, tiles: output.map(|size| size.div_ceil(SIDE)), tiling }
    }

    fn workspace(scratch: &Scratch) -> Workspace {
        let products = scratch.start::<i32>();
        let sums = products.wrapping_add(POINTS * MOST_TILES * SLAB);
        let padding = sums.wrapping_add(SIDE * SIDE * GATHERED_TILES * SLAB).cast::<u8>();
        Workspace { products, sums, padding, transformed: padding.wrapping_add(MOST_CHANNELS).cast() }
    }

    /// # Safety
    /// As for [`Kernel::run`], with `scratch` this thread's own.
    unsafe fn task<D: Dot<Isa: Lanes>>(&self, dot: D, context: &Context<'_>, task: usize, scratch: &mut Scratch) {
        let isa = dot.isa();
        let channels = self.layer.geometry.channels;
        let lanes = self.layer.unit.lanes();
        let workspace = Self::workspace(scratch);
        let tiles = self.tiling.rows(task);
        // SAFETY: passed on to the caller.
        unsafe {
            if scratch.needs(self.tiling.row_block(task)) {
                entered!(dot, self.transform_images(isa, context, tiles.clone(), &workspace));
            }
            for filters in self.tiling.slabs(task) {
                let weights = self.weights[filters.start / SLAB * filters::slab_bytes(channels)..].as_ptr();
                for point in 0..POINTS {
                    let product = Product {
                        rows: workspace.transformed.add(point * MOST_TILES * channels).cast(),
                        row_pitch: 2 * channels,
                        row_count: tiles.len(),
                        weights: weights.add(2 * channels * point * SLAB),
                        strip_bytes: 2 * channels * lanes,
                        strips: filters.len().div_ceil(lanes),
                        depth: channels,
                        initial: const { &[0; SLAB] }.as_ptr(),
                        sums: workspace.products.add(point * MOST_TILES * SLAB),
                    };
                    gemm::multiply_shorts(dot, product);
                }
                entered!(dot, self.finish(isa, context, tiles.clone(), filters, &workspace));
            }
        }
    }

    /// # Safety
    /// As for [`Self::task`].
    #[inline(always)]
    unsafe fn transform_images<I: Lanes>(
        &self,
        isa: I,
        context: &Context<'_>,
        tiles: Range<usize>,
        workspace: &Workspace,
    ) {
        let Geometry { input: [height, width], window: [vertical, horizontal], channels, .. } = self.layer.geometry;
        let point_pitch = MOST_TILES * channels;
        // SAFETY: passed on to the caller; a pixel outside the image is read from the padding.
        unsafe {
            let images = context.input::<u8>(0).add(self.layer.image_offset);
            let zero_point = self.images.zero_point(context);
            workspace.padding.write_bytes(zero_point, channels);
            let flip = isa.splat_short(self.images.flip.into());
            // The zero point cancels in every point but one.
            let zero_point_share = isa.splat_short(36 * i16::from(zero_point ^ self.images.flip));
            for (index, tile) in tiles.enumerate() {
                let line = tile / self.tiles[1];
                let image = line / self.tiles[0];
                let top = vertical.source(SIDE * (line % self.tiles[0]), 0).cast_unsigned();
                let left = horizontal.source(SIDE * (tile % self.tiles[1]), 0).cast_unsigned();
                let mut pixels = [[workspace.padding.cast_const(); SPAN]; SPAN];
                for (i, row) in pixels.iter_mut().enumerate().filter(|&(i, _)| top.wrapping_add(i) < height) {
                    let first = (image * height + top.wrapping_add(i)) * width;
                    for (j, pixel) in row.iter_mut().enumerate().filter(|&(j, _)| left.wrapping_add(j) < width) {
                        *pixel = images.add((first + left.wrapping_add(j)) * channels);
                    }
                }
                for channel in (0..channels).step_by(2 * I::LANES) {
                    let mut lines = [[flip; SPAN]; SPAN];
                    for (line, row) in lines.iter_mut().zip(&pixels) {
                        let mut codes = [flip; SPAN];
                        for (codes, pixel) in codes.iter_mut().zip(row) {
                            *codes = isa.xor_words(isa.load_as_shorts(pixel.add(channel)), flip);
                        }
                        *line = transforms::of_pixels(isa, codes);
                    }
                    let target = workspace.transformed.add(index * channels + channel);
                    for j in 0..SPAN {
                        let mut points = transforms::of_pixels(isa, column(&lines, j));
                        if j == 1 {
                            points[1] = isa.subtract_shorts(points[1], zero_point_share);
                        }
                        for (i, &point) in points.iter().enumerate() {
                            isa.store_words(point, target.add((SPAN * i + j) * point_pitch).cast());
                        }
                    }
                }
            }
        }
    }

    /// Takes the products back to pixels, a few tiles of a row at a time, and writes their results.
    ///
    /// # Safety
    /// As for [`Self::task`], once the products of these tiles and filters are in the workspace.
    #[inline(always)]
    unsafe fn finish<I: Lanes>(
        &self,
        isa: I,
        context: &Context<'_>,
        tiles: Range<usize>,
        filters: Range<usize>,
        workspace: &Workspace,
    ) {
        const ROW_LEN: usize = SIDE * GATHERED_TILES * SLAB;
        let [height, width] = self.layer.geometry.output;
        let zero = isa.splat_word(0);
        let mut first = tiles.start;
        while first < tiles.end {
            let line = first / self.tiles[1];
            let x = SIDE * (first % self.tiles[1]);
            let y = SIDE * (line % self.tiles[0]);
            let count = GATHERED_TILES.min(tiles.end.min((line + 1) * self.tiles[1]) - first);
            // SAFETY: passed on to the caller; rows of products and of sums hold a whole slab.
            unsafe {
                for index in 0..count {
                    for filter in (0..filters.len()).step_by(I::LANES) {
                        let products = workspace.products.add((first - tiles.start + index) * SLAB + filter);
                        let mut lines = [[zero; SIDE]; SPAN];
                        for (i, line) in lines.iter_mut().enumerate() {
                            let mut points = [zero; SPAN];
                            for (j, point) in points.iter_mut().enumerate() {
                                *point = isa.load_words(products.add((SPAN * i + j) * MOST_TILES * SLAB));
                            }
                            *line = transforms::of_products(isa, points);
                        }
                        for j in 0..SIDE {
                            let target = workspace.sums.add((SIDE * index + j) * SLAB + filter);
                            for (i, &sum) in transforms::of_products(isa, column(&lines, j)).iter().enumerate() {
                                isa.store_words(transforms::unscaled(isa, sum), target.add(i * ROW_LEN));
                            }
                        }
                    }
                }
                for row in 0..(height - y).min(SIDE) {
                    let start = (line / self.tiles[0] * height + y + row) * width;
                    let pixels = start + x..start + width.min(x + SIDE * count);
                    let start = workspace.sums.add(row * ROW_LEN);
                    let sums = Sums { start, pitch: SLAB, are_floats: false, pixels, filters: filters.clone() };
                    self.layer.output.write(context, &sums);
                }
            }
            first += count;
        }
    }
}

#[inline(always)]
fn column<T: Copy, const N: usize>(lines: &[[T; N]; SPAN], j: usize) -> [T; SPAN] {
    [lines[0][j], lines[1][j], lines[2][j], lines[3][j], lines[4][j], lines[5][j]]
}

impl Kernel for Winograd {
    fn name(&self) -> String {
        "conv int8 winograd 4x4".into()
    }

    fn scratch_bytes(&self) -> usize {
        let words = (POINTS * MOST_TILES + SIDE * SIDE * GATHERED_TILES) * SLAB;
        4 * words + MOST_CHANNELS + 2 * POINTS * MOST_TILES * self.layer.geometry.channels
    }

    fn flushes_denormals(&self) -> bool {
        true
    }

    unsafe fn run(&self, context: &Context<'_>) {
        context.parallel(self.tiling.tasks(), |task, scratch| {
            // SAFETY: passed on to the caller; each task has results of its own.
            with_wide_dot!(self.layer.unit, |dot| unsafe { self.task(dot, context, task, scratch) })
        });
    }
}

//! Convolution as a sum of one matrix product for each tap (kn2row), over only the pixels for which that tap lies inside
//! the image. It skips the padding, which is most of the work where a dilated window is about as large as the image.
//!
//! A task keeps the sums of some pixels and filters in its scratch space. For each tap it gathers the input pixels into
//! rows, multiplies them by the tap's matrix `[channels, filters]`, and adds each product to its pixel's sums.

use std::ops::Range;
use std::sync::Arc;

use super::{ConvDims, CostModel, Filters, PackedConv};
use crate::Result;
use crate::backend::cpu::gemm::{self, Arithmetic, PANEL, PackedMatrices, PackedShape, Rows, Sink};
use crate::backend::cpu::image::{Geometry, Images, Layer, inside};
use crate::backend::cpu::kernel::{Context, even_range};
use crate::backend::cpu::simd::with_isa;

/// The greatest share of taps inside the image at which skipping the others is considered.
const MOST_USEFUL_SHARE: f32 = 0.7;
/// Larger windows would make many matrices, and estimating their cost slow.
const MOST_TAPS: usize = 256;
/// The most pixels of a task: enough that even a tap which few of them use fills its register tiles.
const TASK_PIXELS: usize = 512;
/// About the most panels of a task.
const MOST_TASK_PANELS: usize = 16;
/// Tasks take whole pairs of panels, and the last also an odd one: the paired and bf16 kernels have no narrower tile.
const UNIT_PANELS: usize = 2;
/// Rows that are gathered for one product.
const BLOCK_ROWS: usize = 48;

pub struct PerTap {
    conv: PackedConv,
    /// Tasks are blocks of pixels, then groups, then ranges of panels.
    pixel_blocks: usize,
    column_tasks: usize,
}

/// Some filters of one group, for some pixels.
struct Task {
    pixels: Range<usize>,
    group: usize,
    columns: Range<usize>,
}

/// A matrix for each tap of each group.
fn shape(dims: &ConvDims, arithmetic: Arithmetic) -> PackedShape {
    let count = dims.groups * dims.geometry.taps();
    PackedShape { arithmetic, count, depth: dims.channels(), columns: dims.filters() }
}

/// The output rows and columns for which a tap lies inside the image.
fn reach(geometry: &Geometry, tap: usize) -> [Range<usize>; 2] {
    let position = [tap / geometry.window[1].size, tap % geometry.window[1].size];
    [0, 1].map(|axis| {
        let window = &geometry.window[axis];
        inside(window.source(0, position[axis]), window.stride, geometry.output[axis], geometry.input[axis])
    })
}

/// For each tap, the output pixels of the whole batch that use it.
fn useful_pixels(geometry: &Geometry) -> impl Iterator<Item = usize> {
    (0..geometry.taps())
        .map(|tap| reach(geometry, tap))
        .map(|[rows, columns]| geometry.batch * rows.len() * columns.len())
}

impl PerTap {
    pub(super) fn suits(dims: &ConvDims) -> bool {
        let geometry = &dims.geometry;
        let most_useful = MOST_USEFUL_SHARE * geometry.taps() as f32 * geometry.pixels() as f32;
        (2..=MOST_TAPS).contains(&geometry.taps()) && useful_pixels(geometry).sum::<usize>() as f32 <= most_useful
    }

    pub(super) fn cycles(dims: &ConvDims, arithmetic: Arithmetic, costs: &CostModel) -> f32 {
        /// To find one pixel, and the vector instructions to copy its channels or to add up its sums.
        const PIXEL_CYCLES: f32 = 20.0;
        const MOVE_OPERATIONS: f32 = 3.0;
        let matrix = PackedShape { count: dims.groups, ..shape(dims, arithmetic) };
        let moves = dims.groups as f32
            * (PIXEL_CYCLES + costs.vector_cycles(dims.channels() + dims.filters(), MOVE_OPERATIONS));
        let of_tap = |pixels: usize| pixels as f32 * moves + costs.product_cycles(&matrix, pixels, BLOCK_ROWS);
        let taps: f32 = useful_pixels(&dims.geometry).filter(|&pixels| pixels > 0).map(of_tap).sum();
        taps + dims.geometry.pixels() as f32 * moves
    }

    pub(super) fn pack(filters: &Filters<'_>, arithmetic: Arithmetic) -> Result<Arc<PackedMatrices>> {
        filters.pack(shape(&filters.dims, arithmetic), &|panel, packer| {
            for (channel, taps) in panel.channels() {
                for (matrix, &weights) in (panel.group * taps.len()..).zip(taps) {
                    // SAFETY: this call alone has the panel.
                    unsafe { packer.put(matrix, panel.index, channel, weights) };
                }
            }
        })
    }

    pub(super) fn new(conv: PackedConv) -> Self {
        let pixels = conv.dims.geometry.pixels();
        let groups = conv.dims.groups;
        let threads = conv.target.threads.min(conv.target.tasks_for(conv.cycles));
        let panels = conv.weights.shape().panels();
        let fewest_blocks = pixels.div_ceil(TASK_PIXELS);
        // Threads rather share out the filters than the pixels, so that each weight is read once.
        let wanted = panels.div_ceil(MOST_TASK_PANELS).next_multiple_of(threads.div_ceil(fewest_blocks * groups));
        let column_tasks = wanted.min(panels / UNIT_PANELS).max(1);
        let pixel_blocks = fewest_blocks.max(threads.div_ceil(groups * column_tasks)).min(pixels);
        Self { conv, pixel_blocks, column_tasks }
    }

    /// Floats from one gathered row to the next: an odd number of cache lines, which spreads them over the cache's sets.
    fn row_pitch(&self) -> usize {
        (self.conv.dims.channels().div_ceil(PANEL) | 1) * PANEL
    }

    /// Floats from one pixel's sums to the next one's.
    fn sum_pitch(&self) -> usize {
        (self.column_units().div_ceil(self.column_tasks) * UNIT_PANELS + 1) * PANEL
    }

    fn column_units(&self) -> usize {
        (self.conv.weights.shape().panels() / UNIT_PANELS).max(1)
    }

    /// Where the prepared rows, the products and the sums start in the scratch space, after the gathered rows.
    fn offsets(&self) -> [usize; 3] {
        let prepared = BLOCK_ROWS * self.row_pitch();
        let products = prepared + BLOCK_ROWS * self.conv.weights.shape().prepared_floats();
        [prepared, products, products + BLOCK_ROWS * self.sum_pitch()]
    }

    fn task(&self, index: usize) -> Task {
        let dims = &self.conv.dims;
        let units = even_range(self.column_units(), self.column_tasks, index % self.column_tasks);
        let end = if units.end == self.column_units() { dims.filters() } else { units.end * UNIT_PANELS * PANEL };
        Task {
            pixels: even_range(dims.geometry.pixels(), self.pixel_blocks, index / self.column_tasks / dims.groups),
            group: index / self.column_tasks % dims.groups,
            columns: units.start * UNIT_PANELS * PANEL..end,
        }
    }

    fn task_count(&self) -> usize {
        self.pixel_blocks * self.conv.dims.groups * self.column_tasks
    }

    /// # Safety
    /// As for [`Layer::run`]. The task's part of the output and the scratch space are this thread's.
    unsafe fn compute(&self, images: &Images, task: &Task, scratch: *mut f32) {
        let PackedConv { target, dims, epilogue, .. } = &self.conv;
        let [.., sums] = self.offsets().map(|offset| scratch.wrapping_add(offset));
        let pitch = self.sum_pitch();
        let first_filter = task.group * dims.filters() + task.columns.start;
        let width = task.columns.len();
        let sink = epilogue.sink(images).at(task.pixels.start, first_filter);
        // SAFETY: the scratch space ends in whole panels of sums for each of the task's pixels.
        unsafe {
            sums.write_bytes(0, task.pixels.len() * pitch);
            for tap in 0..dims.geometry.taps() {
                self.add_tap(images, task, tap, scratch);
            }
            with_isa!(target.simd, |isa| sink.store_sums(isa, Rows::new(sums, pitch, task.pixels.len()), width));
            epilogue.complete(target.simd, images, task.pixels.clone().into(), first_filter..first_filter + width);
        }
    }

    /// Adds one tap's products to the sums of those of the task's pixels that use it.
    ///
    /// # Safety
    /// As for [`Self::compute`].
    unsafe fn add_tap(&self, images: &Images, task: &Task, tap: usize, scratch: *mut f32) {
        let PackedConv { target, dims, weights, .. } = &self.conv;
        let geometry = &dims.geometry;
        let [vertical, horizontal] = &geometry.window;
        let [height, width] = geometry.output;
        let [prepared, products, sums] = self.offsets().map(|offset| scratch.wrapping_add(offset));
        let pitch = self.sum_pitch();
        let matrix = task.group * geometry.taps() + tap;
        let [rows, columns] = reach(geometry, tap);
        let uses_tap = |pixel: &usize| rows.contains(&(pixel / width % height)) && columns.contains(&(pixel % width));
        let mut pixels = task.pixels.clone().filter(uses_tap);
        let count = pixels.clone().count();
        let blocks = count.div_ceil(BLOCK_ROWS);
        for block in 0..blocks {
            let block_pixels = &mut [0; BLOCK_ROWS][..even_range(count, blocks, block).len()];
            for (row, (slot, pixel)) in block_pixels.iter_mut().zip(&mut pixels).enumerate() {
                *slot = pixel;
                let y = vertical.source(pixel / width % height, tap / horizontal.size) as usize;
                let x = horizontal.source(pixel % width, tap % horizontal.size) as usize;
                let offset = x * geometry.channels + task.group * dims.channels();
                // SAFETY: the tap lies inside the image, and the scratch space starts with room for a block's rows.
                unsafe {
                    let source = images.input_row(geometry, pixel / width / height, y).add(offset);
                    source.copy_to_nonoverlapping(scratch.add(row * self.row_pitch()), dims.channels());
                }
            }
            let gathered = Rows::new(scratch, self.row_pitch(), block_pixels.len());
            // SAFETY: the scratch space has separate room for a block's prepared rows, its products, and the sums.
            unsafe {
                let left = weights.prepare(target.simd, matrix, gathered, prepared);
                let right = weights.panels(matrix, task.columns.clone());
                gemm::multiply(target.simd, left, right, Sink::new(products, pitch));
                for (row, pixel) in block_pixels.iter().enumerate() {
                    let products = std::slice::from_raw_parts(products.add(row * pitch), task.columns.len());
                    let sums = std::slice::from_raw_parts_mut(sums.add((pixel - task.pixels.start) * pitch), pitch);
                    for (sum, product) in sums.iter_mut().zip(products) {
                        *sum += product;
                    }
                }
            }
        }
    }
}

impl Layer for PerTap {
    fn name(&self) -> String {
        format!("conv per-tap{}", self.conv.weights.shape().arithmetic.suffix())
    }

    fn geometry(&self) -> &Geometry {
        &self.conv.dims.geometry
    }

    fn scratch_floats(&self) -> usize {
        self.offsets()[2] + self.geometry().pixels().div_ceil(self.pixel_blocks) * self.sum_pitch()
    }

    fn cycles(&self) -> usize {
        self.conv.cycles
    }

    /// Its tasks are not bands of rows, so it leads no chain.
    fn row_step(&self) -> Option<usize> {
        None
    }

    unsafe fn rows(&self, _: &Images, _: Range<usize>, _: *mut f32) {
        unreachable!("a layer without a row step is only run whole");
    }

    unsafe fn run(&self, images: &Images, context: &Context<'_>) {
        context.parallel(self.task_count(), |index, scratch| {
            // SAFETY: passed on to the caller; tasks write separate parts of the output.
            unsafe { self.compute(images, &self.task(index), scratch.start()) }
        });
    }
}

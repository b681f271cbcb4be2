//! im2col: any convolution as a matrix product, with a row for each output pixel, holding the input under its window.
//! Pointwise layers read their rows in place; others gather a block of rows at a time.

use std::ops::Range;
use std::sync::Arc;

use super::{ConvDims, CostModel, Filters, PackedConv};
use crate::Result;
use crate::backend::cpu::gemm::{self, Arithmetic, Next, PANEL, PackedMatrices, PackedShape, Rows, Sink};
use crate::backend::cpu::image::{Geometry, Images, Layer};
use crate::backend::cpu::kernel::{Context, even_range};
use crate::backend::cpu::simd::{Isa, copy_rows, with_isa};

/// Deeper products are split along K, and the partial sums added up, so that enough rows fit the cache.
const SPLIT_K_DEPTH: usize = 2304;
/// Floats of a block of rows, which stays in the second-level cache while the weights stream past.
const BLOCK_FLOATS: usize = 64 << 10;
/// Weights up to this size stay in the cache themselves, so small blocks cost no traffic.
const RESIDENT_BYTES: usize = 160 << 10;

/// The fewest panels of a task, unless threads would be idle.
const FEWEST_TASK_PANELS: usize = 6;

/// Below this share of busy threads, the usual tasks make way for smaller ones.
const LEAST_BUSY_SHARE: f32 = 0.85;
/// Fetching a panel takes about as long as multiplying so many rows by it, and fetching a row as one panel's products.
const PANEL_FETCH_ROWS: usize = 12;

pub struct Im2col {
    conv: PackedConv,
    block_rows: usize,
    /// Tasks are blocks of rows, then groups, then ranges of columns.
    blocks: usize,
    column_tasks: usize,
    /// The panels that a range of columns keeps together.
    unit_panels: usize,
}

/// A matrix for each K split of each group.
fn shape(dims: &ConvDims, arithmetic: Arithmetic) -> PackedShape {
    let depth = dims.geometry.taps() * dims.channels();
    let fewest = if dims.geometry.pixels() < 16 { 1 } else { depth.div_ceil(SPLIT_K_DEPTH) };
    let k_splits = (fewest..4 * fewest).find(|&k_splits| depth.is_multiple_of(k_splits)).unwrap_or(1);
    PackedShape { arithmetic, count: dims.groups * k_splits, depth: depth / k_splits, columns: dims.filters() }
}

fn block_rows(shape: &PackedShape) -> usize {
    let floats = if shape.bytes() <= RESIDENT_BYTES { BLOCK_FLOATS / 4 } else { BLOCK_FLOATS };
    let fewest = if shape.bytes() <= RESIDENT_BYTES || shape.depth > 8 * SPLIT_K_DEPTH { 16 } else { 64 };
    let rows = (floats / shape.depth).clamp(fewest, 256);
    rows.next_multiple_of(if shape.arithmetic == Arithmetic::Plain { 12 } else { 16 })
}

/// How many units of so many panels there are. The last takes in a panel that is left over.
fn column_units(shape: &PackedShape, unit_panels: usize) -> usize {
    (shape.panels() - 1).div_ceil(unit_panels).max(1)
}

impl Im2col {
    pub(super) fn cycles(dims: &ConvDims, arithmetic: Arithmetic, costs: &CostModel) -> f32 {
        let shape = shape(dims, arithmetic);
        let geometry = &dims.geometry;
        let runs = if geometry.is_pointwise() { 0.0 } else { (dims.groups * geometry.taps()) as f32 };
        let gather = runs * geometry.pixels() as f32 * (2.0 + costs.vector_cycles(dims.channels(), 3.0));
        gather + costs.product_cycles(&shape, geometry.pixels(), block_rows(&shape))
    }

    pub(super) fn pack(filters: &Filters<'_>, arithmetic: Arithmetic) -> Result<Arc<PackedMatrices>> {
        let shape = shape(&filters.dims, arithmetic);
        let dims = &filters.dims;
        let k_splits = shape.count / dims.groups;
        let channels = dims.channels();
        filters.pack(shape, &|panel, packer| {
            for (channel, taps) in panel.channels() {
                for (index, &weights) in (channel..).step_by(channels).zip(taps) {
                    let (k_split, row) =
                        if k_splits == 1 { (0, index) } else { (index / shape.depth, index % shape.depth) };
                    // SAFETY: this call alone has the panel.
                    unsafe { packer.put(panel.group * k_splits + k_split, panel.index, row, weights) };
                }
            }
        })
    }

    pub(super) fn new(conv: PackedConv) -> Self {
        let shape = *conv.weights.shape();
        let pixels = conv.dims.geometry.pixels();
        let groups = conv.dims.groups;
        let threads = conv.target.threads;
        let tasks = conv.target.tasks_for(conv.cycles);
        let mut blocks = pixels.div_ceil(block_rows(&shape));
        // Threads keep to their own pixels where that leaves them enough for each pass over the weights.
        let fewest_rows = if shape.bytes() <= RESIDENT_BYTES { 12 } else { 48 };
        if tasks > 1 && pixels / blocks.next_multiple_of(threads) >= fewest_rows {
            blocks = blocks.next_multiple_of(threads);
        }
        // With split-K, rows are gathered anew for each range of columns.
        let wanted = if shape.count > groups { tasks.min(threads) } else { tasks };
        // Tasks beyond one for each thread must leave room for whole tiles, and for fetching ahead.
        let most = (shape.panels() / FEWEST_TASK_PANELS / threads).max(1) * threads;
        let unit_panels = if shape.arithmetic == Arithmetic::Plain { 4 } else { 2 };
        let column_tasks = wanted.div_ceil(blocks * groups).min(most).min(column_units(&shape, unit_panels));
        let mut layer = Self { conv, block_rows: block_rows(&shape).min(pixels), blocks, column_tasks, unit_panels };
        let count = blocks * groups * column_tasks;
        let busy_share = count as f32 / count.next_multiple_of(threads) as f32;
        if tasks >= threads && busy_share < LEAST_BUSY_SHARE {
            layer.share_evenly();
        }
        layer
    }

    /// Cuts a small layer along both axes, in whichever way leaves its busiest thread the least to do.
    fn share_evenly(&mut self) {
        let shape = *self.conv.weights.shape();
        let threads = self.conv.target.threads;
        let pixels = self.conv.dims.geometry.pixels();
        let fewest_blocks = pixels.div_ceil(self.block_rows);
        self.unit_panels = 2;
        let units = column_units(&shape, self.unit_panels);
        let load = |&(blocks, column_tasks): &(usize, usize)| {
            let rows = pixels.div_ceil(blocks);
            let panels = self.unit_panels * units.div_ceil(column_tasks);
            let turns = (blocks * self.conv.dims.groups * column_tasks).div_ceil(threads);
            turns * (rows * panels + PANEL_FETCH_ROWS * panels + rows)
        };
        let cuts = (1..=units.min(threads)).flat_map(|column_tasks| {
            let filling = threads / (column_tasks * self.conv.dims.groups);
            [1, 2].map(|turns| ((turns * filling).min(pixels).max(fewest_blocks), column_tasks))
        });
        (self.blocks, self.column_tasks) = cuts.min_by_key(load).expect("a layer has a column");
    }

    fn gathered_pitch(&self) -> usize {
        // An odd number of cache lines spreads a tile's rows over the cache's sets.
        if self.geometry().is_pointwise() { 0 } else { (self.conv.weights.shape().depth.div_ceil(PANEL) | 1) * PANEL }
    }

    /// Copies the floats `span` of each pixel's row, from the channels of one group.
    ///
    /// # Safety
    /// The images hold the windows of these pixels, and `row` has room for a row for each pixel.
    #[inline(always)]
    unsafe fn gather<I: Isa>(&self, isa: I, images: &Images, at: &Block, span: Range<usize>, mut row: *mut f32) {
        let geometry = self.geometry();
        let channels = self.conv.dims.channels();
        let pitch = self.gathered_pitch();
        let [vertical, horizontal] = &geometry.window;
        let [height, width] = geometry.output;
        let adjacent = horizontal.dilation == 1 && channels == geometry.channels;
        let whole_windows = geometry.whole_windows(1);
        let mut pixel = at.pixels.start;
        while pixel < at.pixels.end {
            let image = pixel / width / height;
            let y = pixel / width % height;
            let x = pixel % width;
            // Neighbours whose windows have the same taps inside the image.
            let count = if whole_windows.contains(&x) { (whole_windows.end - x).min(at.pixels.end - pixel) } else { 1 };
            let rows = geometry.taps_inside(0, y);
            let columns = geometry.taps_inside(1, x);
            if rows.len() * columns.len() < geometry.taps() {
                // SAFETY: the caller vouches for the rows.
                unsafe { row.write_bytes(0, count * pitch) };
            }
            let (runs, length) =
                if adjacent { (columns.len().min(1), columns.len() * channels) } else { (columns.len(), channels) };
            for tap_y in rows {
                let line = images.input_row(geometry, image, vertical.source(y, tap_y) as usize);
                for tap_x in columns.start..columns.start + runs {
                    let first = (tap_y * horizontal.size + tap_x) * channels;
                    let start = first.max(span.start);
                    let end = (first + length).min(span.end);
                    if start >= end {
                        continue;
                    }
                    let offset = horizontal.source(x, tap_x) as usize * geometry.channels + at.group * channels;
                    let source = line.wrapping_add(offset + start - first);
                    let target = row.wrapping_add(start - span.start);
                    let source_pitch = horizontal.stride * geometry.channels;
                    // SAFETY: the taps are inside the image, and the floats inside the span.
                    unsafe { copy_rows(isa, (source, source_pitch), (target, pitch), count, end - start) };
                }
            }
            row = row.wrapping_add(count * pitch);
            pixel += count;
        }
    }

    /// Computes some columns of a group for a block of pixels. If `prepared`, the scratch space holds their rows.
    ///
    /// # Safety
    /// The images hold these pixels. The block's outputs and the scratch space, of [`Layer::scratch_floats`], are this
    /// thread's.
    unsafe fn block(&self, images: &Images, at: &Block, scratch: *mut f32, prepared: bool) {
        let PackedConv { target, dims, weights, epilogue, .. } = &self.conv;
        let simd = target.simd;
        let depth = weights.shape().depth;
        let k_splits = weights.shape().count / dims.groups;
        let pixels = &at.pixels;
        let pitch = self.gathered_pitch();
        let channels = dims.geometry.channels;
        let input = images.input.wrapping_add(at.group * dims.channels());
        let filters = at.group * dims.filters() + at.columns.start..at.group * dims.filters() + at.columns.end;
        let whole = epilogue.sink(images).at(pixels.start, filters.start);
        let ready = scratch.wrapping_add(self.block_rows * pitch);
        for k_split in 0..k_splits {
            let matrix = at.group * k_splits + k_split;
            let span = k_split * depth..(k_split + 1) * depth;
            let rows = match pitch {
                0 => Rows::new(input.wrapping_add(pixels.start * channels + span.start), channels, pixels.len()),
                _ => Rows::new(scratch, pitch, pixels.len()),
            };
            let mut sink = whole;
            let mut panels = weights.panels(matrix, at.columns.clone());
            panels.are_cached = self.conv.weights_are_cached;
            if k_split > 0 {
                sink = Sink { bias: std::ptr::null(), residual: sink.output, residual_pitch: sink.pitch, ..sink };
            }
            if k_split + 1 < k_splits {
                sink.low = f32::NEG_INFINITY;
                sink.high = f32::INFINITY;
                panels.next = Next::Panels(weights.panels(matrix + 1, at.columns.clone()).start);
            } else if at.group + 1 == dims.groups && at.columns.end == dims.filters() {
                panels.next = if pitch == 0 && weights.shape().bytes() <= RESIDENT_BYTES {
                    Next::Floats(images.input.wrapping_add(pixels.end * channels), pixels.len() * channels)
                } else {
                    Next::Panels(weights.panels(0, at.columns.clone()).start)
                };
            }
            // SAFETY: the caller vouches for the images and the scratch space.
            unsafe {
                if !prepared || k_splits > 1 {
                    if pitch > 0 {
                        with_isa!(simd, |isa| self.gather(isa, images, at, span, scratch));
                    }
                    weights.prepare(simd, matrix, rows, ready);
                }
                gemm::multiply(simd, weights.prepared(rows, ready), panels, sink);
            }
        }
        // SAFETY: the block has just been stored.
        unsafe { epilogue.complete(simd, images, pixels.clone().into(), filters) };
    }
}

struct Block {
    pixels: Range<usize>,
    group: usize,
    columns: Range<usize>,
}

impl Layer for Im2col {
    fn name(&self) -> String {
        let kind = if self.geometry().is_pointwise() { "pointwise" } else { "gathered" };
        format!("conv {kind}{}", self.conv.weights.shape().arithmetic.suffix())
    }

    fn geometry(&self) -> &Geometry {
        &self.conv.dims.geometry
    }

    fn scratch_floats(&self) -> usize {
        self.block_rows * (self.gathered_pitch() + self.conv.weights.shape().prepared_floats())
    }

    fn cycles(&self) -> usize {
        self.conv.cycles
    }

    fn weight_bytes(&self) -> usize {
        self.conv.weights.shape().bytes()
    }

    fn reads_rings(&self) -> bool {
        true
    }

    unsafe fn rows(&self, images: &Images, rows: Range<usize>, scratch: *mut f32) {
        let dims = &self.conv.dims;
        let width = self.geometry().output[1];
        let first = rows.start * width;
        let count = rows.len() * width;
        let blocks = count.div_ceil(self.block_rows);
        for pixels in (0..blocks).map(|block| even_range(count, blocks, block)) {
            for group in 0..dims.groups {
                let block =
                    Block { pixels: first + pixels.start..first + pixels.end, group, columns: 0..dims.filters() };
                // SAFETY: passed on to the caller.
                unsafe { self.block(images, &block, scratch, false) };
            }
        }
    }

    unsafe fn run(&self, images: &Images, context: &Context<'_>) {
        let dims = &self.conv.dims;
        let unit = self.unit_panels * PANEL;
        let count = column_units(self.conv.weights.shape(), self.unit_panels);
        context.parallel(self.blocks * dims.groups * self.column_tasks, |task, scratch| {
            let rows = task / self.column_tasks;
            let units = even_range(count, self.column_tasks, task % self.column_tasks);
            let block = Block {
                pixels: even_range(dims.geometry.pixels(), self.blocks, rows / dims.groups),
                group: rows % dims.groups,
                columns: units.start * unit..if units.end == count { dims.filters() } else { units.end * unit },
            };
            // SAFETY: passed on to the caller.
            unsafe { self.block(images, &block, scratch.start(), !scratch.needs(rows)) };
        });
    }
}

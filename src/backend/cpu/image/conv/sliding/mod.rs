//! Convolutions whose filters each read a few channels: depthwise ones, and those with narrow groups.
//!
//! Vectors run along the filters, and neighbouring outputs share loads. A depthwise filter meets its channel in the same
//! lane; a group's channels are broadcast one by one.

mod sweep;
mod tiles;

use std::ops::Range;
use std::sync::Arc;

use self::sweep::sweep;
use self::tiles::depthwise_tiles;
use super::{ConvDims, CostModel, Filters, PackedConv};
use crate::Result;
use crate::backend::cpu::gemm::{Arithmetic, PANEL, PackedMatrices, PackedShape, Sink};
use crate::backend::cpu::image::{Geometry, Images, Layer, inside};
use crate::backend::cpu::kernel::Context;
use crate::backend::cpu::simd::{Isa, Vector, outlined, with_isa};

/// Output pixels in registers at once; most images are a multiple of 7 wide, or not far below one.
const TILE_PIXELS: usize = 7;

/// Wider groups are quicker as matrix products.
const MOST_GROUP_CHANNELS: usize = 16;

pub struct Sliding {
    conv: PackedConv,
    kind: Kind,
}

enum Kind {
    Depthwise,
    Grouped(Vec<FilterVector>),
}

/// One vector of a grouped layer's filters.
struct FilterVector {
    filters: Range<usize>,
    /// The channels that any of them reads, and the offset of the weights for the first.
    channels: Range<usize>,
    weights: usize,
}

/// A matrix for each group, whose rows are the taps of each channel in turn.
fn grouped_shape(dims: &ConvDims) -> PackedShape {
    let depth = dims.channels() * dims.geometry.taps();
    PackedShape { arithmetic: Arithmetic::Plain, count: dims.groups, depth, columns: dims.filters() }
}

/// `groups` is the layer's number of groups before narrow ones were merged.
fn filter_vectors(dims: &ConvDims, groups: usize, lanes: usize) -> impl Iterator<Item = FilterVector> {
    let geometry = dims.geometry;
    let shape = grouped_shape(dims);
    let dims = *dims;
    let own_channels = geometry.channels / groups;
    let own_filters = geometry.filters / groups;
    let starts = (0..dims.groups).flat_map(move |group| (0..shape.columns).step_by(lanes).map(move |at| (group, at)));
    starts.map(move |(group, column)| {
        let filters = group * shape.columns + column..group * shape.columns + shape.columns.min(column + lanes);
        let channels = filters.start / own_filters * own_channels..filters.end.div_ceil(own_filters) * own_channels;
        let row = (channels.start - group * dims.channels()) * geometry.taps();
        let weights = ((group * shape.panels() + column / PANEL) * shape.depth + row) * PANEL + column % PANEL;
        FilterVector { filters, channels, weights }
    })
}

/// One output row, or of a dilated one the pixels that share their inputs.
struct Line<'a> {
    /// The input rows under its windows, and the weights of the first of them.
    rows: &'a [*const f32],
    weights: *const f32,
    panel_pitch: usize,
    /// From the first that these start at.
    channels: usize,
    columns: Columns,
    sink: Sink,
}

/// The pixels of each input row that a line reads, as if they were all.
#[derive(Clone, Copy)]
struct Columns {
    /// Floats to the first, and from one to the next.
    offset: usize,
    pitch: usize,
    count: usize,
    /// The one under the first tap of the first window.
    first: isize,
    outputs: usize,
}

impl Columns {
    /// For every `grids`th output from `grid` on. There are several only with that dilation and a stride of 1.
    fn new(geometry: &Geometry, grid: usize, grids: usize) -> Self {
        let &Geometry { input: [_, width], output: [_, outputs], channels, .. } = geometry;
        let source = geometry.window[1].source(grid, 0);
        let first = source.div_euclid(grids as isize);
        let start = source.rem_euclid(grids as isize) as usize;
        let count = width.saturating_sub(start).div_ceil(grids);
        let outputs = (outputs - grid).div_ceil(grids);
        Self { offset: start * channels, pitch: grids * channels, count, first, outputs }
    }
}

impl Sliding {
    pub(super) fn depthwise_cycles(geometry: &Geometry, costs: &CostModel) -> f32 {
        geometry.pixels() as f32 * costs.vector_cycles(geometry.channels, geometry.taps() as f32 + 4.0)
    }

    pub(super) fn suits_groups(geometry: &Geometry, groups: usize) -> bool {
        let [vertical, horizontal] = &geometry.window;
        let is_unrolled = horizontal.size == 3 && horizontal.stride <= 2 && horizontal.dilation == 1;
        groups > 1 && geometry.channels / groups <= MOST_GROUP_CHANNELS && is_unrolled && vertical.size <= TILE_PIXELS
    }

    pub(super) fn grouped_cycles(dims: &ConvDims, groups: usize, costs: &CostModel) -> f32 {
        let geometry = &dims.geometry;
        let lanes = costs.target.simd.lanes();
        // Pixels that lie whole pages apart compete for one set of the cache.
        let load_cost = if geometry.channels.is_multiple_of(1024) { 0.8 } else { 0.2 };
        let per_channel = geometry.taps() as f32 * (1.0 + load_cost * geometry.window[1].stride as f32);
        let operations =
            filter_vectors(dims, groups, lanes).map(|vector| vector.channels.len() as f32 * per_channel + 8.0);
        let pixels = geometry.rows() * geometry.output[1].next_multiple_of(TILE_PIXELS);
        pixels as f32 * costs.vector_cycles(lanes, operations.sum())
    }

    pub(super) fn depthwise(
        filters: &Filters<'_>,
        conv: impl FnOnce(Arc<PackedMatrices>) -> Result<PackedConv>,
    ) -> Result<Self> {
        let geometry = &filters.dims.geometry;
        let shape =
            PackedShape { arithmetic: Arithmetic::Plain, count: 1, depth: geometry.taps(), columns: geometry.filters };
        Ok(Self { conv: conv(filters.pack_in_order(shape)?)?, kind: Kind::Depthwise })
    }

    pub(super) fn grouped(
        filters: &Filters<'_>,
        groups: usize,
        conv: impl FnOnce(Arc<PackedMatrices>) -> Result<PackedConv>,
    ) -> Result<Self> {
        let conv = conv(filters.pack_in_order(grouped_shape(&filters.dims))?)?;
        Ok(Self { kind: Kind::Grouped(filter_vectors(&conv.dims, groups, conv.target.simd.lanes()).collect()), conv })
    }

    /// A dilated window is a dense one over each of this number of interleaved grids, unless those would be too short.
    fn grids(&self) -> usize {
        let Geometry { window: [_, window], output: [_, width], .. } = self.geometry();
        if window.stride == 1 && window.dilation <= width / 3 { window.dilation } else { 1 }
    }

    /// # Safety
    /// As for [`Layer::rows`]. The filters start a panel, and are all of them unless the layer is depthwise.
    unsafe fn compute(&self, images: &Images, rows: Range<usize>, filters: Range<usize>, scratch: *mut f32) {
        let PackedConv { target, weights, epilogue, .. } = &self.conv;
        let geometry = self.geometry();
        let [height, width] = geometry.output;
        let panels = weights.panels(0, filters.start..weights.shape().columns);
        let grids = self.grids();
        for row in rows {
            let taps = geometry.taps_inside(0, row % height);
            // SAFETY: passed on to the caller.
            unsafe {
                let sources = std::slice::from_raw_parts_mut(scratch.cast::<*const f32>(), taps.len());
                for (source, tap) in sources.iter_mut().zip(taps.clone()) {
                    *source = images
                        .input_row(geometry, row / height, geometry.window[0].source(row % height, tap) as usize)
                        .wrapping_add(filters.start);
                }
                let weights = panels.start.add(taps.start * geometry.window[1].size * PANEL);
                for grid in 0..grids {
                    let sink = epilogue.sink(images).at(row * width + grid, filters.start);
                    let sink = Sink { pitch: grids * sink.pitch, residual_pitch: grids * sink.residual_pitch, ..sink };
                    let columns = Columns::new(geometry, grid, grids);
                    let line = Line {
                        rows: sources,
                        weights,
                        panel_pitch: panels.pitch,
                        channels: filters.len(),
                        columns,
                        sink,
                    };
                    with_isa!(target.simd, |isa| self.line(isa, &line));
                }
                epilogue.complete(target.simd, images, (row * width..(row + 1) * width).into(), filters.clone());
            }
        }
    }

    /// # Safety
    /// The line's rows, weights and sink are this layer's, and its outputs are this thread's.
    #[inline(always)]
    unsafe fn line<I: Isa>(&self, isa: I, line: &Line<'_>) {
        let window = &self.geometry().window[1];
        let unrolled = window.dilation == self.grids();
        // SAFETY: passed on to the caller.
        unsafe {
            if let Kind::Grouped(filter_vectors) = &self.kind {
                return match window.stride {
                    1 => outlined!(isa, self.broadcasting::<I, 1, 9>(isa, line, filter_vectors)),
                    _ => outlined!(isa, self.broadcasting::<I, 2, 15>(isa, line, filter_vectors)),
                };
            }
            let channels = line.channels;
            // Pixels at such a pitch share few sets of the cache, which then loses a line before its other half is read.
            let wants_whole_lines =
                const { I::LANES == PANEL / 2 } && self.geometry().channels.is_multiple_of(4 * PANEL);
            let sweeps = unrolled && channels.is_multiple_of(I::LANES) && line.sink.residual.is_null();
            macro_rules! tiles {
                ($size:literal, $stride:literal) => {
                    if wants_whole_lines {
                        outlined!(isa, depthwise_tiles::<I, $size, $stride, 4, 2>(isa, channels, line))
                    } else {
                        outlined!(isa, depthwise_tiles::<I, $size, $stride, TILE_PIXELS, 1>(isa, channels, line))
                    }
                };
            }
            match (window.size, window.stride, line.rows.len()) {
                (3, 1, 3) if sweeps && !wants_whole_lines => outlined!(isa, sweep::<I, 3, 1>(isa, channels, line)),
                (3, 1, 2) if sweeps && !wants_whole_lines => outlined!(isa, sweep::<I, 2, 1>(isa, channels, line)),
                (3, 2, 3) if sweeps && !wants_whole_lines => outlined!(isa, sweep::<I, 3, 2>(isa, channels, line)),
                (3, 1, _) if unrolled => tiles!(3, 1),
                (3, 2, _) if unrolled => tiles!(3, 2),
                (5, 1, _) if I::IS_TUNED && unrolled => tiles!(5, 1),
                (5, 2, _) if I::IS_TUNED && unrolled => tiles!(5, 2),
                (7, 1, _) if I::IS_TUNED && unrolled => tiles!(7, 1),
                _ => outlined!(isa, self.tap_by_tap(isa, line)),
            }
        }
    }

    /// The grouped kernel, for windows 3 wide. One register tile reads `SPAN` input pixels.
    ///
    /// # Safety
    /// As for [`Self::line`], with a window of this stride.
    #[inline(always)]
    unsafe fn broadcasting<I: Isa, const STRIDE: usize, const SPAN: usize>(
        &self,
        isa: I,
        line: &Line<'_>,
        filter_vectors: &[FilterVector],
    ) {
        let Geometry { input, output, window, channels, .. } = *self.geometry();
        let channel_pitch = self.geometry().taps() * PANEL;
        for x in (0..output[1]).step_by(TILE_PIXELS) {
            let first = window[1].source(x, 0);
            let sink = line.sink.at(x, 0);
            let valid = inside(first, 1, SPAN, input[1]);
            let mask = (1u32 << valid.end) - (1 << valid.start);
            for vector in filter_vectors {
                // SAFETY: only pixels inside the image are read, and only those inside the output are written.
                unsafe {
                    let mut sums = [sink.bias(isa, vector.filters.start); TILE_PIXELS];
                    macro_rules! accumulate {
                        (|$pixel:ident| $exists:expr) => {
                            for (index, row) in line.rows.iter().enumerate() {
                                let mut weights = line.weights.wrapping_add(vector.weights + index * 3 * PANEL);
                                for channel in vector.channels.clone() {
                                    let source = row.wrapping_offset(first * channels as isize).wrapping_add(channel);
                                    let mut values = [isa.zero(); SPAN];
                                    for ($pixel, value) in values.iter_mut().enumerate() {
                                        if $exists {
                                            *value = isa.splat(*source.wrapping_add($pixel * channels));
                                        }
                                    }
                                    slide::<I, 3, STRIDE, SPAN>(isa, &values, weights, &mut sums);
                                    weights = weights.wrapping_add(channel_pitch);
                                }
                            }
                        };
                    }
                    if valid.start <= 1 && valid.end >= SPAN - 1 {
                        accumulate!(|pixel| (1..SPAN - 1).contains(&pixel) || mask >> pixel & 1 == 1);
                    } else {
                        accumulate!(|pixel| mask >> pixel & 1 == 1);
                    }
                    store_pixels(isa, &sink, sums, output[1] - x, vector.filters.start, vector.filters.len());
                }
            }
        }
    }

    /// The depthwise kernel for any window.
    ///
    /// # Safety
    /// As for [`Self::line`].
    #[inline(always)]
    unsafe fn tap_by_tap<I: Isa>(&self, isa: I, line: &Line<'_>) {
        let window = self.geometry().window[1];
        let Line { channels, columns, .. } = *line;
        let dilation = window.dilation / self.grids();
        for x in (0..columns.outputs).step_by(TILE_PIXELS) {
            let sink = line.sink.at(x, 0);
            for channel in (0..channels).step_by(I::LANES) {
                let count = channels - channel;
                let mut weights = line.weights.wrapping_add(channel / PANEL * line.panel_pitch + channel % PANEL);
                // SAFETY: only pixels inside the image are read, and only those inside the output are written.
                unsafe {
                    let mut sums = [sink.bias(isa, channel); TILE_PIXELS];
                    for &row in line.rows {
                        for tap in 0..window.size {
                            let weight = isa.load(weights);
                            for (at, sum) in sums.iter_mut().enumerate() {
                                let pixel =
                                    ((x + at) * window.stride + tap * dilation).wrapping_add_signed(columns.first);
                                if pixel < columns.count {
                                    *sum = isa
                                        .load_up_to(row.add(columns.offset + pixel * columns.pitch + channel), count)
                                        .mul_add(weight, *sum);
                                }
                            }
                            weights = weights.add(PANEL);
                        }
                    }
                    store_pixels(isa, &sink, sums, columns.outputs - x, channel, count);
                }
            }
        }
    }
}

/// Adds one row of taps to each sum of a register tile.
///
/// # Safety
/// `weights` has a row of a panel for each of `SIZE` taps.
#[inline(always)]
unsafe fn slide<I: Isa, const SIZE: usize, const STRIDE: usize, const SPAN: usize>(
    isa: I,
    values: &[I::Vector; SPAN],
    weights: *const f32,
    sums: &mut [I::Vector; TILE_PIXELS],
) {
    for tap in 0..SIZE {
        // SAFETY: the caller vouches for a row of a panel for each tap.
        let weight = unsafe { isa.load(weights.add(tap * PANEL)) };
        for (at, sum) in sums.iter_mut().enumerate() {
            *sum = values[at * STRIDE + tap].mul_add(weight, *sum);
        }
    }
}

/// # Safety
/// The sink has `count` channels from `channel` on, for the lesser of `pixels` and [`TILE_PIXELS`] pixels.
#[inline(always)]
unsafe fn store_pixels<I: Isa>(
    isa: I,
    sink: &Sink,
    sums: [I::Vector; TILE_PIXELS],
    pixels: usize,
    channel: usize,
    count: usize,
) {
    // SAFETY: passed on to the caller.
    unsafe { sink.at(0, channel).store_tile(isa, sums.map(|sum| [sum]), pixels, count) }
}

impl Layer for Sliding {
    fn name(&self) -> String {
        if matches!(self.kind, Kind::Depthwise) { "conv depthwise" } else { "conv grouped" }.into()
    }

    fn geometry(&self) -> &Geometry {
        &self.conv.dims.geometry
    }

    /// For the addresses of a window's rows.
    fn scratch_floats(&self) -> usize {
        2 * self.geometry().window[0].size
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
        // SAFETY: passed on to the caller.
        unsafe { self.compute(images, rows, 0..self.geometry().filters, scratch) }
    }

    /// Shares out channels where threads outnumber rows, each of which would have to fetch its neighbours.
    unsafe fn run(&self, images: &Images, context: &Context<'_>) {
        let geometry = self.geometry();
        let rows = geometry.rows();
        let cycles = self.cycles().max(geometry.fetching_cycles());
        let panels = geometry.filters.div_ceil(PANEL);
        let by_channels = matches!(self.kind, Kind::Depthwise) && rows < context.target.threads.min(panels);
        let count = if by_channels { panels } else { rows };
        context.parallel_ranges(count, cycles / count, |part, scratch| {
            let (rows, filters) = match by_channels {
                true => (0..rows, part.start * PANEL..geometry.filters.min(part.end * PANEL)),
                false => (part, 0..geometry.filters),
            };
            // SAFETY: passed on to the caller.
            unsafe { self.compute(images, rows, filters, scratch.start()) };
        });
    }
}

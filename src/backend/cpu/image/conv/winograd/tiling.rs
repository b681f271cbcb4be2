//! How Winograd's tiles cover an image, and the filters that go with them.

use std::ops::Range;
use std::sync::Arc;

use super::super::filters::FilterPanel;
use super::super::{ConvDims, Filters};
use super::points::{self, ERROR_GROWTH, MOST, MOST_UNTUNED};
use crate::Result;
use crate::backend::CpuIsa;
use crate::backend::cpu::gemm::{Arithmetic, PANEL, PackedMatrices, PackedShape, Packer};
use crate::backend::cpu::image::Geometry;
use crate::backend::cpu::simd::{Isa, Simd, Vector, with_isa};
use crate::graph::Window;

/// The most that both transforms together may multiply rounding errors by, in float32 and in 16 bits.
const MOST_GROWTH: f32 = 24.0;
const MOST_GROWTH_NARROW: f32 = 1.7;

/// The tiles along one axis.
///
/// A strided filter is the sum of `stride` filters, its phases, each over every `stride`th input. Phases count as
/// further channels. An axis without a transform has a phase for each tap. A dilated filter is a dense one over each
/// of `dilation` interleaved grids.
#[derive(Clone, Copy, Debug)]
pub struct Axis {
    pub window: Window,
    pub points: usize,
    pub phases: usize,
    /// The taps of one phase.
    pub taps: usize,
    /// The outputs of one tile.
    pub outputs: usize,
    pub grids: usize,
    /// The tiles of one grid.
    pub tiles: usize,
    size: usize,
}

impl Axis {
    fn new(window: Window, size: usize, points: usize) -> Self {
        let (phases, grids) = if points == 1 { (window.size, 1) } else { (window.stride, window.dilation) };
        let taps = window.size.div_ceil(phases);
        let outputs = points + 1 - taps;
        Self { window, points, phases, taps, outputs, grids, tiles: size.div_ceil(grids).div_ceil(outputs), size }
    }

    /// A phase of one tap gains nothing. 3x3 layers with a stride of 2 were at best a tenth quicker with a transform,
    /// and took up to twice as long on a busy core, with many times the weights.
    fn admits(window: &Window, points: usize) -> bool {
        let has_long_phases = window.size >= 2 * window.stride;
        let taps = window.size.div_ceil(window.stride);
        points == 1 || has_long_phases && taps < points && (window.stride == 1 || window.dilation == 1)
    }

    pub fn count(&self) -> usize {
        self.grids * self.tiles
    }

    /// The first output of a tile, and how many there are in its grid from there on.
    pub fn start(&self, tile: usize) -> (usize, usize) {
        let first = tile / self.tiles + tile % self.tiles * self.outputs * self.grids;
        (first, self.size.saturating_sub(first).div_ceil(self.grids))
    }

    /// The inputs of one grid that `tiles` neighbouring tiles read, from the first to the last.
    pub fn span(&self, tiles: usize) -> usize {
        (tiles * self.outputs + self.taps - 2) * self.window.stride + (self.phases - 1) * self.window.dilation + 1
    }
}

/// The numbers of points along height and width that are accurate enough in this arithmetic.
pub fn choices(geometry: &Geometry, arithmetic: Arithmetic, simd: Simd) -> impl Iterator<Item = [usize; 2]> {
    let most = if simd.family() == CpuIsa::Scalar { MOST_UNTUNED } else { MOST };
    let limit = if arithmetic.is_narrow() { MOST_GROWTH_NARROW } else { MOST_GROWTH };
    let along = move |axis: usize| {
        ERROR_GROWTH
            .into_iter()
            .filter(move |&(points, _)| points <= most && Axis::admits(&geometry.window[axis], points))
    };
    let modest = geometry.taps() <= MOST * MOST
        && geometry.window.iter().all(|window| window.span() <= 1024 && window.stride <= MOST);
    along(0)
        .flat_map(move |(rows, first)| along(1).map(move |(columns, second)| ([rows, columns], first * second)))
        .filter(move |&(points, growth)| modest && points != [1, 1] && growth <= limit)
        .map(|(points, _)| points)
}

/// Tiles are numbered by image, then along the height, then along the width.
#[derive(Clone, Copy, Debug)]
pub struct Tiling(pub [Axis; 2]);

/// Neighbouring tiles of one grid.
pub struct TileRow {
    pub image: usize,
    /// The first output along height and width, and the number of outputs along them.
    pub first: [usize; 2],
    pub outputs: [usize; 2],
    pub tiles: Range<usize>,
}

impl Tiling {
    pub fn new(geometry: &Geometry, points: [usize; 2]) -> Self {
        Self([0, 1].map(|axis| Axis::new(geometry.window[axis], geometry.output[axis], points[axis])))
    }

    /// The tiles of one image.
    pub fn tiles(&self) -> usize {
        self.0[0].count() * self.0[1].count()
    }

    pub fn points(&self) -> usize {
        self.0[0].points * self.0[1].points
    }

    /// A matrix for each point of each group.
    pub fn shape(&self, dims: &ConvDims, arithmetic: Arithmetic) -> PackedShape {
        let depth = self.0[0].phases * self.0[1].phases * dims.channels();
        PackedShape { arithmetic, count: dims.groups * self.points(), depth, columns: dims.filters() }
    }

    /// Cuts tiles into rows of no more than `longest`.
    pub fn tile_rows(&self, mut tiles: Range<usize>, longest: usize) -> impl Iterator<Item = TileRow> {
        let [vertical, horizontal] = &self.0;
        std::iter::from_fn(move || {
            let line = tiles.start / horizontal.count();
            let column = tiles.start % horizontal.count();
            let count = tiles.len().min(longest).min(horizontal.tiles - column % horizontal.tiles);
            let (y, height) = vertical.start(line % vertical.count());
            let (x, width) = horizontal.start(column);
            tiles.start += count;
            (count > 0).then(|| TileRow {
                image: line / vertical.count(),
                first: [y, x],
                outputs: [height.min(vertical.outputs), width.min(count * horizontal.outputs)],
                tiles: tiles.start - count..tiles.start,
            })
        })
    }
}

pub fn pack(filters: &Filters<'_>, arithmetic: Arithmetic, points: [usize; 2]) -> Result<Arc<PackedMatrices>> {
    let dims = &filters.dims;
    let simd = filters.compiler.costs.target.simd;
    let tiling = Tiling::new(&dims.geometry, points);
    let matrices = tiling.0.map(|axis| points::filter_matrix(axis.points, axis.taps));
    filters.pack(tiling.shape(dims, arithmetic), &|panel, packer| {
        with_isa!(simd, |isa| pack_panel(isa, &tiling, &matrices, dims.channels(), panel, packer));
    })
}

#[inline(always)]
fn pack_panel<I: Isa>(
    isa: I,
    tiling: &Tiling,
    matrices: &[[[f32; MOST]; MOST]; 2],
    channels: usize,
    panel: &FilterPanel<'_>,
    packer: &Packer,
) {
    let [vertical, horizontal] = &tiling.0;
    let mut taps = [[0.0; PANEL]; MOST];
    let mut halfway = [[[0.0; PANEL]; MOST]; MOST];
    for phase in 0..vertical.phases * horizontal.phases {
        let top = phase / horizontal.phases;
        let left = phase % horizontal.phases;
        for (channel, filter) in panel.channels() {
            for column in 0..horizontal.taps {
                for (row, tap) in taps[..vertical.taps].iter_mut().enumerate() {
                    let y = top + row * vertical.phases;
                    let x = left + column * horizontal.phases;
                    let exists = y < vertical.window.size && x < horizontal.window.size;
                    *tap = if exists { filter[y * horizontal.window.size + x] } else { [0.0; PANEL] };
                }
                for (halfway, weights) in halfway[..vertical.points].iter_mut().zip(&matrices[0]) {
                    halfway[column] = combine(isa, &taps[..vertical.taps], weights);
                }
            }
            let mut matrix = panel.group * tiling.points();
            for halfway in &halfway[..vertical.points] {
                for weights in &matrices[1][..horizontal.points] {
                    let row = combine(isa, &halfway[..horizontal.taps], weights);
                    // SAFETY: this call alone has the panel.
                    unsafe { packer.put(matrix, panel.index, phase * channels + channel, row) };
                    matrix += 1;
                }
            }
        }
    }
}

#[inline(always)]
fn combine<I: Isa>(isa: I, rows: &[[f32; PANEL]], weights: &[f32]) -> [f32; PANEL] {
    let mut combined = [0.0; PANEL];
    for lane in (0..PANEL).step_by(I::LANES) {
        let mut sum = isa.zero();
        for (row, &weight) in rows.iter().zip(weights) {
            sum = isa.read(&row[lane..]).mul_add(isa.splat(weight), sum);
        }
        sum.write(&mut combined[lane..]);
    }
    combined
}

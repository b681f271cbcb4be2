//! Winograd's minimal filtering: tiles of the input become values at a few points, each point has a matrix product of
//! its own, and the results are interpolated into tiles of the output.
//!
//! A block of tiles has a slot for each point, `[tile][channel]`, which the products then overwrite. Where tiles are
//! many, a thread takes a block through all three stages in its own cache. Where they are few and the weights large,
//! the threads share one block and each reads the weights of its own points.

mod passes;
mod points;
mod tiling;

use std::ops::Range;

pub use tiling::{choices, pack};

use self::passes::{Level, Pass};
use self::tiling::{Run, Tiling};
use super::finish::Pixels;
use super::{Machine, Parts, Sizes};
use crate::backend::cpu::gemm::{self, Arithmetic, PANEL, Rows, Shape, Sink};
use crate::backend::cpu::image::{Geometry, Images, Layer, inside};
use crate::backend::cpu::kernel::{Context, part};
use crate::graph::Window;

/// Channels that are transformed together.
const CHUNK: usize = 64;
/// Floats between the two passes of a transform, which stay in the first-level cache.
const HALFWAY_FLOATS: usize = 5 << 10;
/// Floats of a block that stay in the second-level cache beside the weights that stream through it.
const BLOCK_FLOATS: usize = 100 << 10;

/// How tiles are dealt into blocks.
#[derive(Clone, Copy)]
struct Blocking {
    blocks: usize,
    /// The most in a block.
    tiles: usize,
    /// Whether the threads work on each block together.
    shared: bool,
    /// Floats from tile to tile in a slot.
    pitch: usize,
}

impl Blocking {
    fn new(tiling: &Tiling, sizes: &Sizes, shape: &Shape, threads: usize) -> Self {
        let (total, pitch) =
            (sizes.geometry.batch * tiling.tiles(), shape.depth.max(shape.columns).next_multiple_of(PANEL));
        // Each block reads all weights, so large ones call for large blocks even if those leave the cache.
        let (fewest, most) = match shape.bytes() / sizes.groups {
            ..300_000 => (16, 16),
            300_000..3_000_000 => (16, 64),
            3_000_000..12_000_000 => (32, 64),
            _ => (64, 64),
        };
        let fitting = (BLOCK_FLOATS / (tiling.points() * pitch)).clamp(fewest, most);
        let mut blocks = total.div_ceil(fitting - fitting % 16);
        let uneven = !(blocks * sizes.groups).is_multiple_of(threads) && blocks * sizes.groups < 8 * threads;
        let shared = uneven && total / blocks.next_multiple_of(threads) < fewest * 3 / 4;
        if uneven && !shared {
            blocks = blocks.next_multiple_of(threads);
        }
        Self { blocks, tiles: total.div_ceil(blocks), shared, pitch }
    }
}

pub struct Winograd {
    parts: Parts,
    tiling: Tiling,
    blocking: Blocking,
    /// Floats from slot to slot: an odd number of cache lines, which spreads the slots over the cache's sets.
    slot: usize,
    /// By how many slots the inputs of the products come after their results.
    lead: usize,
    longest_run: usize,
}

/// Some tiles of one group, and the memory of their slots.
struct Block {
    group: usize,
    tiles: Range<usize>,
    slots: *mut f32,
}

// SAFETY: the tasks of a stage write separate parts of the slots.
unsafe impl Sync for Block {}

impl Winograd {
    pub(super) fn cycles(sizes: &Sizes, arithmetic: Arithmetic, points: [usize; 2], machine: &Machine) -> f32 {
        let tiling = Tiling::new(&sizes.geometry, points);
        let (shape, tiles) = (tiling.shape(sizes, arithmetic), sizes.geometry.batch * tiling.tiles());
        let blocking = Blocking::new(&tiling, sizes, &shape, machine.target.threads);
        let spills = blocking.tiles * tiling.points() * blocking.pitch > 2 * BLOCK_FLOATS;
        let operations = 4.0 + 0.3 * (points[0] + points[1]) as f32 + if spills { 3.0 } else { 0.0 };
        let forward = (shape.depth / sizes.channels()) as f32 * machine.vector_cycles(sizes.channels(), operations);
        let transforms = 4.0 + forward + machine.vector_cycles(shape.columns, operations);
        let calls = (shape.count * blocking.blocks) as f32 * 120.0;
        (shape.count * tiles) as f32 * transforms + calls + machine.product_cycles(&shape, tiles, blocking.tiles)
    }

    pub(super) fn new(parts: Parts, points: [usize; 2]) -> Self {
        let (tiling, shape) = (Tiling::new(&parts.sizes.geometry, points), parts.weights.shape());
        let threads = parts.target.threads.min(parts.target.tasks_for(parts.cycles / 4));
        let blocking = Blocking::new(&tiling, &parts.sizes, shape, threads);
        // Only plain arithmetic still reads a slot while it writes results.
        let lead = match shape.arithmetic {
            Arithmetic::Plain if blocking.shared => tiling.points(),
            Arithmetic::Plain => 1,
            _ => 0,
        };
        let per_tile = tiling.points() * tiling.0[1].window.stride * blocking.pitch.min(CHUNK);
        let slot = ((blocking.tiles * blocking.pitch / PANEL) | 1) * PANEL;
        Self { parts, tiling, blocking, slot, lead, longest_run: (HALFWAY_FLOATS / per_tile).max(1) }
    }

    fn block_floats(&self) -> usize {
        (self.tiling.points() + self.lead) * self.slot
    }

    /// The scratch space before a thread's own block: for a transform's halfway values, or for prepared rows.
    fn working_floats(&self) -> usize {
        let ([vertical, horizontal], chunk) = (&self.tiling.0, self.blocking.pitch.min(CHUNK));
        let columns = horizontal.span(self.longest_run).max(self.longest_run * horizontal.points);
        (vertical.points * columns * chunk).max(self.blocking.tiles * self.parts.weights.shape().prepared_floats())
    }

    /// Transforms the input of a run: down the columns that it spans, and then along each tile's rows.
    unsafe fn forward(&self, images: &Images, block: &Block, run: &Run, halfway: *mut f32) {
        let (Parts { target, sizes, .. }, [vertical, horizontal]) = (&self.parts, &self.tiling.0);
        let (geometry, channels, span) = (&sizes.geometry, sizes.channels(), horizontal.span(run.tiles.len()));
        let (left, row_step) = (horizontal.window.source(run.first[1], 0), vertical.window.stride * vertical.grids);
        let columns = inside(left, horizontal.grids, span, geometry.input[1]);
        let slots = block
            .slots
            .wrapping_add(self.lead * self.slot + (run.tiles.start - block.tiles.start) * self.blocking.pitch);
        for phase in 0..vertical.phases {
            let top = vertical.window.source(run.first[0], phase);
            let rows = inside(top, row_step, vertical.points, geometry.input[0]);
            let pixel = ((run.image * geometry.input[0]) as isize + top) * geometry.input[1] as isize + left;
            let pixel = pixel + (columns.start * horizontal.grids) as isize;
            for channel in (0..channels).step_by(CHUNK) {
                let width = CHUNK.min(channels - channel);
                let first = pixel * geometry.channels as isize + (block.group * channels + channel) as isize;
                let (pixel_step, line) = (horizontal.grids * geometry.channels, span * width);
                let joined = if pixel_step == width { columns.len().max(1) } else { 1 };
                let down = Pass {
                    source: images.input.wrapping_offset(first),
                    outer: Level { count: 1, source: 0, target: 0 },
                    inner: Level { count: columns.len() / joined, source: pixel_step, target: width },
                    along: Level {
                        count: vertical.points,
                        source: row_step * geometry.input[1] * geometry.channels,
                        target: line,
                    },
                    width: joined * width,
                };
                // SAFETY: only pixels inside the image are read; the caller vouches for the scratch space.
                unsafe {
                    for padding in [0..columns.start, columns.end..span].into_iter().filter(|range| !range.is_empty()) {
                        for point in 0..vertical.points {
                            halfway.add(point * line + padding.start * width).write_bytes(0, padding.len() * width);
                        }
                    }
                    down.forward(target.simd, rows.clone(), halfway.add(columns.start * width));
                    let Window { stride, dilation, .. } = horizontal.window;
                    let joined = if width == channels && dilation == 1 { horizontal.phases } else { 1 };
                    for column in (0..horizontal.phases).step_by(joined) {
                        let across = Pass {
                            source: halfway.add(column * dilation * width),
                            outer: Level {
                                count: vertical.points,
                                source: line,
                                target: horizontal.points * self.slot,
                            },
                            inner: Level {
                                count: run.tiles.len(),
                                source: horizontal.outputs * stride * width,
                                target: self.blocking.pitch,
                            },
                            along: Level { count: horizontal.points, source: stride * width, target: self.slot },
                            width: joined * width,
                        };
                        let at = (phase * horizontal.phases + column) * channels + channel;
                        across.forward(target.simd, 0..horizontal.points, slots.add(at));
                    }
                }
            }
        }
    }

    unsafe fn multiply(&self, block: &Block, point: usize, prepared: *mut f32) {
        let (Parts { target, sizes, weights, .. }, pitch) = (&self.parts, self.blocking.pitch);
        let matrix = block.group * self.tiling.points() + point;
        let rows = Rows::new(block.slots.wrapping_add((point + self.lead) * self.slot), pitch, block.tiles.len());
        // Whole panels, since the slots have room for them.
        let columns = 0..sizes.filters().next_multiple_of(PANEL);
        let mut panels = weights.panels(matrix, columns.clone());
        panels.next = weights.panels((matrix + 1) % weights.shape().count, columns).start;
        // SAFETY: passed on to the caller.
        unsafe {
            let rows = weights.prepare(target.simd, matrix, rows, prepared);
            gemm::multiply(target.simd, rows, panels, Sink::new(block.slots.add(point * self.slot), pitch));
        }
    }

    /// Interpolates the output of a run: down each tile's columns, and then along its rows.
    unsafe fn backward(&self, images: &Images, block: &Block, run: &Run, halfway: *mut f32) {
        let (Parts { target, sizes, finish, .. }, [vertical, horizontal]) = (&self.parts, &self.tiling.0);
        let ([height, width], pitch) = (sizes.geometry.output, self.blocking.pitch);
        let tiles = run.outputs[1].div_ceil(horizontal.outputs);
        let (pixel, line) = ((run.image * height + run.first[0]) * width + run.first[1], tiles * horizontal.points);
        let (filters, chunk) = (block.group * sizes.filters()..(block.group + 1) * sizes.filters(), pitch.min(CHUNK));
        // SAFETY: only pixels inside the output are written; the caller vouches for the scratch space.
        unsafe {
            for filter in (0..filters.len()).step_by(CHUNK) {
                let count = CHUNK.min(filters.len() - filter);
                let down = Pass {
                    source: block.slots.add((run.tiles.start - block.tiles.start) * pitch + filter),
                    outer: Level { count: horizontal.points, source: self.slot, target: 1 },
                    inner: Level { count: tiles, source: pitch, target: horizontal.points },
                    along: Level { count: vertical.points, source: horizontal.points * self.slot, target: line },
                    width: count.next_multiple_of(PANEL),
                };
                down.backward(target.simd, vertical.outputs, halfway, chunk);
                let across = Pass {
                    source: halfway,
                    outer: Level { count: run.outputs[0], source: line * chunk, target: vertical.grids * width },
                    inner: Level {
                        count: tiles,
                        source: horizontal.points * chunk,
                        target: horizontal.outputs * horizontal.grids,
                    },
                    along: Level { count: horizontal.points, source: chunk, target: horizontal.grids },
                    width: count,
                };
                let sink = finish.sink(images).at(pixel, filters.start + filter);
                across.finish(target.simd, horizontal.outputs, run.outputs[1], sink);
            }
            for row in 0..run.outputs[0] {
                let pixels = Pixels {
                    first: pixel + row * vertical.grids * width,
                    count: run.outputs[1],
                    step: horizontal.grids,
                };
                finish.complete(target.simd, images, pixels, filters.clone());
            }
        }
    }

    /// Takes tiles through all stages on this thread.
    unsafe fn private_block(&self, images: &Images, group: usize, tiles: Range<usize>, scratch: *mut f32) {
        let block = Block { group, tiles: tiles.clone(), slots: scratch.wrapping_add(self.working_floats()) };
        let runs = || self.tiling.runs(tiles.clone(), self.longest_run);
        // SAFETY: passed on to the caller.
        unsafe {
            runs().for_each(|run| self.forward(images, &block, &run, scratch));
            (0..self.tiling.points()).for_each(|point| self.multiply(&block, point, scratch));
            runs().for_each(|run| self.backward(images, &block, &run, scratch));
        }
    }

    unsafe fn shared_block(&self, images: &Images, block: &Block, context: &Context<'_>) {
        let cycles = 8 * self.tiling.points() * self.blocking.pitch / PANEL;
        let transform = |stage: unsafe fn(&Self, &Images, &Block, &Run, *mut f32)| {
            context.parallel_ranges(block.tiles.len(), cycles, |tiles, scratch| {
                let tiles = block.tiles.start + tiles.start..block.tiles.start + tiles.end;
                // SAFETY: passed on to the caller.
                self.tiling
                    .runs(tiles, self.longest_run)
                    .for_each(|run| unsafe { stage(self, images, block, &run, scratch.start()) });
            });
        };
        transform(Self::forward);
        // SAFETY: passed on to the caller.
        context
            .parallel(self.tiling.points(), |point, scratch| unsafe { self.multiply(block, point, scratch.start()) });
        transform(Self::backward);
    }
}

impl Layer for Winograd {
    fn name(&self) -> String {
        let ([vertical, horizontal], arithmetic) = (&self.tiling.0, self.parts.weights.shape().arithmetic);
        format!("conv winograd {}x{}{}", vertical.outputs, horizontal.outputs, arithmetic.suffix())
    }

    fn geometry(&self) -> &Geometry {
        &self.parts.sizes.geometry
    }

    fn scratch_floats(&self) -> usize {
        self.working_floats() + if self.blocking.shared { 0 } else { self.block_floats() }
    }

    fn shared_floats(&self) -> usize {
        if self.blocking.shared { self.block_floats() } else { 0 }
    }

    fn cycles(&self) -> usize {
        self.parts.cycles
    }

    fn weight_bytes(&self) -> usize {
        self.parts.weights.shape().bytes()
    }

    fn row_step(&self) -> Option<usize> {
        let [vertical, horizontal] = &self.tiling.0;
        (vertical.grids == 1 && !self.blocking.shared && horizontal.count() >= 12).then_some(vertical.outputs)
    }

    /// The rows lie within one image.
    unsafe fn rows(&self, images: &Images, rows: Range<usize>, scratch: *mut f32) {
        let ([vertical, horizontal], height) = (&self.tiling.0, self.geometry().output[0]);
        let first =
            rows.start / height * self.tiling.tiles() + rows.start % height / vertical.outputs * horizontal.count();
        let count = rows.len().div_ceil(vertical.outputs) * horizontal.count();
        let blocks = count.div_ceil(self.blocking.tiles);
        for tiles in (0..blocks).map(|block| part(count, blocks, block)) {
            for group in 0..self.parts.sizes.groups {
                // SAFETY: passed on to the caller.
                unsafe { self.private_block(images, group, first + tiles.start..first + tiles.end, scratch) };
            }
        }
    }

    unsafe fn run(&self, images: &Images, context: &Context<'_>) {
        let (blocks, groups) = (self.blocking.blocks, self.parts.sizes.groups);
        let tasks = blocks * groups;
        let tiles = |task: usize| part(self.geometry().batch * self.tiling.tiles(), blocks, task / groups);
        // SAFETY: passed on to the caller.
        unsafe {
            if self.blocking.shared {
                for task in 0..tasks {
                    self.shared_block(
                        images,
                        &Block { group: task % groups, tiles: tiles(task), slots: context.shared() },
                        context,
                    );
                }
            } else {
                context.parallel(tasks, |task, scratch| {
                    self.private_block(images, task % groups, tiles(task), scratch.start())
                });
            }
        }
    }
}

//! Winograd's minimal filtering (Lavin and Gray, 2016): tiles of the input become values at a few points, each point
//! has a matrix product of its own, and the results are interpolated into tiles of the output.
//!
//! A block of tiles has a slot for each point, `[tile][channel]`, which the products then overwrite. Where tiles are
//! many, a thread takes a block through all three steps in its own cache. Where they are few and the weights large,
//! the threads share one block and each reads the weights of its own points.

mod blocking;
mod passes;
mod points;
mod tiling;
mod transforms;

use std::ops::Range;

pub(super) use blocking::cycles;
pub use tiling::{choices, pack};

use self::blocking::Blocking;
use self::tiling::{TileRow, Tiling};
use self::transforms::CHUNK;
use super::PackedConv;
use crate::backend::cpu::gemm::{self, Arithmetic, Next, PANEL, Rows, Sink};
use crate::backend::cpu::image::{Geometry, Images, Layer};
use crate::backend::cpu::kernel::{Context, even_range};

/// Floats between the two passes of a transform, which stay in the first-level cache.
const HALFWAY_FLOATS: usize = 5 << 10;

/// The panels that a task keeps together. Fetching its tiles costs about as much as one more.
const UNIT_PANELS: usize = 2;

pub struct Winograd {
    conv: PackedConv,
    tiling: Tiling,
    blocking: Blocking,
    /// Floats from slot to slot: an odd number of cache lines, which spreads the slots over the cache's sets.
    slot: usize,
    /// By how many slots the inputs of the products come after their results.
    lead: usize,
    longest_row: usize,
    /// The tasks of each point's product in a shared block.
    column_tasks: usize,
}

/// Some tiles of one group, and the memory of their slots.
struct Block {
    group: usize,
    tiles: Range<usize>,
    slots: *mut f32,
}

// SAFETY: the tasks of each transform and of the products write separate parts of the slots.
unsafe impl Sync for Block {}

/// Into how many ranges of filters each point's product is cut, so that few points still keep the threads busy.
fn column_tasks(points: usize, panels: usize, threads: usize) -> usize {
    let units = (panels / UNIT_PANELS).max(1);
    let busiest = |parts: usize| (points * parts).div_ceil(threads) * (units.div_ceil(parts) * UNIT_PANELS + 1);
    (1..=units.min(threads)).min_by_key(|&parts| busiest(parts)).unwrap_or(1)
}

impl Winograd {
    pub(super) fn new(conv: PackedConv, points: [usize; 2]) -> Self {
        let tiling = Tiling::new(&conv.dims.geometry, points);
        let shape = conv.weights.shape();
        let threads = conv.target.threads.min(conv.target.tasks_for(conv.cycles / 4));
        let blocking = Blocking::new(&tiling, &conv.dims, shape, threads);
        let column_tasks = if blocking.shared { column_tasks(tiling.points(), shape.panels(), threads) } else { 1 };
        // Only plain arithmetic, or another task, still reads a slot while results are written.
        let lead = match shape.arithmetic {
            _ if column_tasks > 1 => tiling.points(),
            Arithmetic::Plain if blocking.shared => tiling.points(),
            Arithmetic::Plain => 1,
            _ => 0,
        };
        let per_tile = tiling.points() * tiling.0[1].window.stride * blocking.pitch.min(CHUNK);
        let slot = ((blocking.tiles * blocking.pitch / PANEL) | 1) * PANEL;
        Self { conv, tiling, blocking, slot, lead, longest_row: (HALFWAY_FLOATS / per_tile).max(1), column_tasks }
    }

    fn block_floats(&self) -> usize {
        (self.tiling.points() + self.lead) * self.slot
    }

    /// The scratch space before a thread's own block: for a transform's halfway values, or for prepared rows.
    fn working_floats(&self) -> usize {
        let [vertical, horizontal] = &self.tiling.0;
        let chunk = self.blocking.pitch.min(CHUNK);
        let columns = horizontal.span(self.longest_row).max(self.longest_row * horizontal.points);
        (vertical.points * columns * chunk).max(self.blocking.tiles * self.conv.weights.shape().prepared_floats())
    }

    /// Multiplies the tiles of a block by one of [`Self::column_tasks`] parts of a point's matrix.
    ///
    /// # Safety
    /// The block's inputs are transformed, that part of the point's slot is this thread's, and `prepared` has
    /// [`Self::working_floats`].
    unsafe fn multiply(&self, block: &Block, point: usize, part: usize, prepared: *mut f32) {
        let PackedConv { target, weights, .. } = &self.conv;
        let pitch = self.blocking.pitch;
        let matrix = block.group * self.tiling.points() + point;
        let rows = Rows::new(block.slots.wrapping_add((point + self.lead) * self.slot), pitch, block.tiles.len());
        // Whole panels, since the slots have room for them.
        let all_panels = weights.shape().panels();
        let units = even_range((all_panels / UNIT_PANELS).max(1), self.column_tasks, part);
        let is_last = part + 1 == self.column_tasks;
        let columns =
            units.start * UNIT_PANELS * PANEL..PANEL * if is_last { all_panels } else { units.end * UNIT_PANELS };
        let results = block.slots.wrapping_add(point * self.slot + columns.start);
        let mut panels = weights.panels(matrix, columns.clone());
        if is_last {
            panels.next = Next::Panels(weights.panels((matrix + 1) % weights.shape().count, 0..columns.len()).start);
        }
        // SAFETY: passed on to the caller.
        unsafe {
            let rows = weights.prepare(target.simd, matrix, rows, prepared);
            gemm::multiply(target.simd, rows, panels, Sink::new(results, pitch));
        }
    }

    /// Takes tiles through both transforms and the products on this thread.
    ///
    /// # Safety
    /// The images hold these tiles, which are at most a block. Their outputs and the scratch space, of
    /// [`Layer::scratch_floats`], are this thread's.
    unsafe fn private_block(&self, images: &Images, group: usize, tiles: Range<usize>, scratch: *mut f32) {
        let block = Block { group, tiles: tiles.clone(), slots: scratch.wrapping_add(self.working_floats()) };
        let tile_rows = || self.tiling.tile_rows(tiles.clone(), self.longest_row);
        // SAFETY: passed on to the caller.
        unsafe {
            for tile_row in tile_rows() {
                self.forward(images, &block, &tile_row, scratch);
            }
            for point in 0..self.tiling.points() {
                self.multiply(&block, point, 0, scratch);
            }
            for tile_row in tile_rows() {
                self.backward(images, &block, &tile_row, scratch);
            }
        }
    }

    /// Takes a block through both transforms and the products on all threads together.
    ///
    /// # Safety
    /// As for [`Layer::run`], with the block's slots in the shared scratch space.
    unsafe fn shared_block(&self, images: &Images, block: &Block, context: &Context<'_>) {
        let cycles = 8 * self.tiling.points() * self.blocking.pitch / PANEL;
        let transform = |direction: unsafe fn(&Self, &Images, &Block, &TileRow, *mut f32)| {
            context.parallel_ranges(block.tiles.len(), cycles, |tiles, scratch| {
                let tiles = block.tiles.start + tiles.start..block.tiles.start + tiles.end;
                for tile_row in self.tiling.tile_rows(tiles, self.longest_row) {
                    // SAFETY: passed on to the caller.
                    unsafe { direction(self, images, block, &tile_row, scratch.start()) };
                }
            });
        };
        transform(Self::forward);
        // SAFETY: passed on to the caller.
        context.parallel(self.tiling.points() * self.column_tasks, |task, scratch| unsafe {
            self.multiply(block, task / self.column_tasks, task % self.column_tasks, scratch.start());
        });
        transform(Self::backward);
    }
}

impl Layer for Winograd {
    fn name(&self) -> String {
        let [vertical, horizontal] = &self.tiling.0;
        let arithmetic = self.conv.weights.shape().arithmetic;
        format!("conv winograd {}x{}{}", vertical.outputs, horizontal.outputs, arithmetic.suffix())
    }

    fn geometry(&self) -> &Geometry {
        &self.conv.dims.geometry
    }

    fn scratch_floats(&self) -> usize {
        self.working_floats() + if self.blocking.shared { 0 } else { self.block_floats() }
    }

    fn shared_floats(&self) -> usize {
        if self.blocking.shared { self.block_floats() } else { 0 }
    }

    fn cycles(&self) -> usize {
        self.conv.cycles
    }

    fn weight_bytes(&self) -> usize {
        self.conv.weights.shape().bytes()
    }

    fn row_step(&self) -> Option<usize> {
        let [vertical, horizontal] = &self.tiling.0;
        (vertical.grids == 1 && !self.blocking.shared && horizontal.count() >= 12).then_some(vertical.outputs)
    }

    /// The rows lie within one image.
    unsafe fn rows(&self, images: &Images, rows: Range<usize>, scratch: *mut f32) {
        let [vertical, horizontal] = &self.tiling.0;
        let height = self.geometry().output[0];
        let first =
            rows.start / height * self.tiling.tiles() + rows.start % height / vertical.outputs * horizontal.count();
        let count = rows.len().div_ceil(vertical.outputs) * horizontal.count();
        let blocks = count.div_ceil(self.blocking.tiles);
        for tiles in (0..blocks).map(|block| even_range(count, blocks, block)) {
            for group in 0..self.conv.dims.groups {
                // SAFETY: passed on to the caller.
                unsafe { self.private_block(images, group, first + tiles.start..first + tiles.end, scratch) };
            }
        }
    }

    unsafe fn run(&self, images: &Images, context: &Context<'_>) {
        let blocks = self.blocking.blocks;
        let groups = self.conv.dims.groups;
        let tasks = blocks * groups;
        let tiles = |task: usize| even_range(self.geometry().batch * self.tiling.tiles(), blocks, task / groups);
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

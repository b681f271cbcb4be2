//! The time loop of a recurrent layer.
//!
//! The hidden units are cut into groups of [`GROUP`]. For each group a step multiplies the state by the weights of all
//! the group's gates, and applies the cell while the sums are in the cache. A thread keeps the same groups from step to
//! step, and sweeps them back and forth, so that it starts on the weights that its cache still holds.

mod cell;
mod float64;
mod lockstep;
mod pass;
mod single;
mod weights;

use std::ops::Range;
use std::sync::Arc;

pub use weights::Cache;

use self::lockstep::{Lockstep, Progress};
use self::pass::Pass;
use self::weights::Matrix;
use super::gemm::PANEL;
use super::irregular::Dense;
use super::kernel::{Context, Kernel, Target, even_range};
use super::simd::{Simd, with_isa};
use crate::Result;
use crate::graph::{Bytes, Cell, DType, Graph, Node, Recurrence, RecurrenceInputs, RecurrenceSizes};

/// The units that go through a cell together: enough for the latencies of their functions to overlap.
const GROUP: usize = 2 * PANEL;
const MOST_GATES: usize = 4;
/// The sequences whose sums for one group stay in the first-level cache.
const BLOCK_ROWS: usize = 24;
/// What a cell costs for one group of one sequence.
const CELL_CYCLES: usize = 400;
/// The least work of a thread in a step that is worth meeting the others afterwards.
const PART_CYCLES: usize = 2500;
/// The work between two looks at whether the run is still wanted: about a millisecond.
const STRETCH_CYCLES: usize = 3_000_000;

/// A number for each unit of a group.
type Block = [f32; GROUP];

pub fn prepare(
    graph: &Graph,
    node: &Node,
    recurrence: &Recurrence,
    target: Target,
    cache: &Cache,
) -> Result<Box<dyn Kernel>> {
    let sizes = recurrence.sizes(node);
    let inputs = recurrence.inputs(|index| Dense::of(node, index));
    let recurrence = recurrence.clone();
    if node.dtype == DType::F64 {
        return Ok(Box::new(float64::Float64 { recurrence, sizes, inputs }));
    }
    let RecurrenceSizes { batch, hidden, width, .. } = sizes;
    let mut shared_blocks = 0;
    let mut reserve = |blocks: usize| {
        shared_blocks += blocks;
        shared_blocks - blocks
    };
    let mut products = Vec::new();
    for matrix in Matrix::of(&recurrence, sizes, &inputs) {
        let weights = match graph[node.inputs[matrix.input].node].constant() {
            Some(tensor) => Weights::Packed(cache.get_or_pack(&matrix, tensor, target.simd)?),
            None => Weights::PackedEachRun { place: reserve(matrix.blocks()) },
        };
        products.push(Product { matrix, weights });
    }

    let groups = hidden.div_ceil(GROUP);
    // With few sequences the weights' traffic costs more than the arithmetic.
    let product_cycles: usize = products.iter().map(|product| product.matrix.blocks() * GROUP / PANEL).sum();
    let step_cycles = (batch + 1).saturating_mul(product_cycles + groups * CELL_CYCLES);
    let parts = divide(&products, batch, (step_cycles / products.len() / PART_CYCLES).clamp(1, target.threads));
    let places = Places {
        states: [reserve(batch * width.div_ceil(GROUP)), reserve(batch * width.div_ceil(GROUP))],
        memory: reserve(batch * groups),
        halfway: reserve(batch * groups),
        sums_ahead: reserve(groups * MOST_GATES),
        progress: reserve(parts.len() * size_of::<Progress>().div_ceil(size_of::<Block>())),
    };
    Ok(Box::new(Float32 {
        simd: target.simd,
        looks_ahead: batch == 1 && sizes.steps > 1 && products.len() == 1,
        stretch_steps: STRETCH_CYCLES.div_ceil(step_cycles / parts.len()),
        recurrence,
        sizes,
        inputs,
        products,
        parts,
        places,
        shared_blocks,
    }))
}

/// What one thread does in each step.
struct Part {
    /// For each product.
    groups: Vec<Range<usize>>,
    rows: Range<usize>,
}

/// Divides the groups among the threads, and then the sequences if there are too few groups.
fn divide(products: &[Product], batch: usize, threads: usize) -> Vec<Part> {
    let unit_parts = threads.min(products[0].matrix.groups());
    let row_parts = (threads / unit_parts).min(batch);
    let part = |index: usize| Part {
        groups: products.iter().map(|it| even_range(it.matrix.groups(), unit_parts, index % unit_parts)).collect(),
        rows: even_range(batch, row_parts, index / unit_parts),
    };
    (0..unit_parts * row_parts).map(part).collect()
}

enum Weights {
    Packed(Arc<Bytes>),
    /// They are computed, or an input of the model.
    PackedEachRun {
        place: usize,
    },
}

struct Product {
    matrix: Matrix,
    weights: Weights,
}

/// Where the buffers start in the shared memory, in blocks. Each sequence has a whole number of blocks in each.
struct Places {
    /// A step reads one and writes the other.
    states: [usize; 2],
    /// An LSTM's memory, or a GRU's update gate.
    memory: usize,
    /// What the first product of a step leaves for the second to multiply.
    halfway: usize,
    /// See [`single::Lookahead`].
    sums_ahead: usize,
    progress: usize,
}

struct Float32 {
    simd: Simd,
    recurrence: Recurrence,
    sizes: RecurrenceSizes,
    inputs: RecurrenceInputs<Dense>,
    /// Those of one step, each of which is a round for the threads.
    products: Vec<Product>,
    looks_ahead: bool,
    parts: Vec<Part>,
    stretch_steps: usize,
    places: Places,
    shared_blocks: usize,
}

impl Kernel for Float32 {
    fn name(&self) -> String {
        format!("recurrence {}", cell_name(&self.recurrence.cell))
    }

    fn scratch_bytes(&self) -> usize {
        self.sizes.batch.min(BLOCK_ROWS) * MOST_GATES * size_of::<Block>()
    }

    fn shared_bytes(&self) -> usize {
        self.shared_blocks.saturating_mul(size_of::<Block>())
    }

    fn flushes_denormals(&self) -> bool {
        true
    }

    unsafe fn run(&self, context: &Context<'_>) {
        let pass = Pass { kernel: self, context };
        let parts = self.parts.len();
        let steps = self.sizes.steps;
        let products = self.products.len();
        // SAFETY: passed on to the caller.
        unsafe { pass.start() };
        for first in (0..steps).step_by(self.stretch_steps) {
            if context.is_cancelled() {
                return;
            }
            // SAFETY: the place has room for each part, and no thread is at work.
            let lockstep = unsafe { Lockstep::new(pass.block(self.places.progress).cast(), parts) };
            let rounds = self.stretch_steps.min(steps - first) * products;
            context.parallel(parts, |home, scratch| {
                lockstep.take_part(home, rounds, &|round, part| {
                    let (step, index) = if products == 1 { (round, 0) } else { (round / 2, round % 2) };
                    // SAFETY: each part of a round goes to one thread, once all earlier rounds are complete.
                    with_isa!(self.simd, |isa| unsafe {
                        pass.compute(isa, first + step, index, &self.parts[part], scratch.start());
                    });
                });
            });
        }
        // SAFETY: passed on to the caller.
        unsafe { pass.finish() };
    }
}

fn cell_name(cell: &Cell) -> &'static str {
    match cell {
        Cell::Simple { .. } => "simple",
        Cell::Lstm { .. } => "lstm",
        Cell::Gru { .. } => "gru",
    }
}

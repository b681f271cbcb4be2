//! How many tiles go through the transforms and the products together, and what the layer then costs.

use super::super::{ConvDims, CostModel};
use super::tiling::Tiling;
use crate::backend::cpu::gemm::{Arithmetic, PANEL, PackedShape};

/// Floats of a block that stay in the second-level cache beside the weights that stream through it.
const BLOCK_FLOATS: usize = 100 << 10;
/// Bounds a shared block, since each thread has room to prepare all of its tiles.
const MOST_JOINED_BLOCKS: usize = 8;

// Part of the cost model: `cost.rs` says where its numbers come from.
/// Vector instructions to transform one value: a fixed number, more for each point along the two axes, and more if the
/// block leaves the second-level cache.
const TRANSFORM_OPERATIONS: f32 = 4.0;
const OPERATIONS_PER_POINT: f32 = 0.3;
const SPILL_OPERATIONS: f32 = 3.0;
/// How much longer the input transform takes for the phases of a strided filter, except on AMD's cores with AVX-512.
/// Measured on Zen 3 and Emerald Rapids, for 3x3 layers with a stride of 2 and 16 to 128 channels.
const STRIDED_SLOWDOWN: f32 = 3.5;
/// Cycles of loop overhead for each point of each tile.
const POINT_CYCLES: f32 = 4.0;
/// Cycles to start the product of one block with one point's matrix.
const CALL_CYCLES: f32 = 120.0;

/// How tiles are dealt into blocks.
#[derive(Clone, Copy)]
pub struct Blocking {
    pub blocks: usize,
    /// The most in a block.
    pub tiles: usize,
    /// Whether the threads work on each block together.
    pub shared: bool,
    /// Floats from tile to tile in a slot.
    pub pitch: usize,
}

impl Blocking {
    pub fn new(tiling: &Tiling, dims: &ConvDims, shape: &PackedShape, threads: usize) -> Self {
        let total = dims.geometry.batch * tiling.tiles();
        let pitch = shape.depth.max(shape.columns).next_multiple_of(PANEL);
        // Each block reads all weights, so large ones call for large blocks even if those leave the cache.
        let (fewest, most) = match shape.bytes() / dims.groups {
            ..300_000 => (16, 48),
            300_000..3_000_000 => (16, 64),
            3_000_000..12_000_000 => (32, 64),
            _ => (64, 64),
        };
        let fitting = (BLOCK_FLOATS / (tiling.points() * pitch)).clamp(fewest, most);
        // Whole register tiles, where they are few.
        let whole = if shape.arithmetic == Arithmetic::Plain { (fitting + 2) / 6 * 6 } else { fitting - fitting % 8 };
        let mut blocks = total.div_ceil(whole);
        let uneven = !(blocks * dims.groups).is_multiple_of(threads) && blocks * dims.groups < 8 * threads;
        let shared = uneven && total / blocks.next_multiple_of(threads) < fewest * 3 / 4;
        if uneven && !shared {
            blocks = blocks.next_multiple_of(threads);
        } else if shared {
            // A shared block lies in the caches of all threads, and each costs them three meetings.
            blocks = blocks.div_ceil(threads.div_ceil(2).min(MOST_JOINED_BLOCKS));
        }
        Self { blocks, tiles: total.div_ceil(blocks), shared, pitch }
    }
}

pub fn cycles(dims: &ConvDims, arithmetic: Arithmetic, points: [usize; 2], costs: &CostModel) -> f32 {
    let tiling = Tiling::new(&dims.geometry, points);
    let shape = tiling.shape(dims, arithmetic);
    let tiles = dims.geometry.batch * tiling.tiles();
    let blocking = Blocking::new(&tiling, dims, &shape, costs.target.threads);
    let spills = blocking.tiles * tiling.points() * blocking.pitch > 2 * BLOCK_FLOATS;
    let operations = TRANSFORM_OPERATIONS
        + OPERATIONS_PER_POINT * (points[0] + points[1]) as f32
        + if spills { SPILL_OPERATIONS } else { 0.0 };
    let phases = shape.depth / dims.channels();
    let is_strided = dims.geometry.window.iter().any(|window| window.stride > 1);
    let gathers_quickly = costs.target.simd.lanes() == PANEL && costs.core.has_separate_adders;
    let pace = if is_strided && !gathers_quickly { STRIDED_SLOWDOWN } else { 1.0 };
    let forward = pace * phases as f32 * costs.vector_cycles(dims.channels(), operations);
    let transforms =
        (shape.count * tiles) as f32 * (POINT_CYCLES + forward + costs.vector_cycles(shape.columns, operations));
    let calls = (shape.count * blocking.blocks) as f32 * CALL_CYCLES;
    let memory = costs.price_of_memory(dims, shape.bytes());
    transforms + calls + memory + costs.product_cycles(&shape, tiles, blocking.tiles)
}

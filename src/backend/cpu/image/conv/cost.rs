//! Estimates, in cycles of one core, that the choice of an algorithm rests on.
//!
//! The model was tuned on Zen 5 with AVX-512, and `core.rs` has what differs on other CPUs. No measurement is on record for
//! any single constant here, so judge a change by `make bench ARGS="NETWORK --steps"`.

use std::borrow::Cow;

use super::core::Core;
use super::{Arithmetics, ConvDims};
use crate::backend::CpuIsa;
use crate::backend::cpu::gemm::{Arithmetic, PANEL, PackedShape, RowTiles};
use crate::backend::cpu::kernel::Target;

/// The share of the second-level cache in which a layer's weights stay from one block of rows to the next.
const L2_WEIGHT_SHARE: f32 = 0.57;
/// Weights of one layer that stay in the third-level cache from one block of rows to the next.
const L3_WEIGHT_BYTES: f32 = 12e6;
/// The weights of a network that stay in the third-level cache from run to run, even after Winograd's transform.
const CACHED_NETWORK_BYTES: usize = 3 << 20;
/// Of the shorter of fetching and computing, the share that does not hide behind the longer.
const EXPOSED_SHARE: f32 = 0.25;

/// The cycles of each run that a byte of memory is worth in a large network. It falls to nothing in a small one.
const CYCLES_PER_BYTE: f32 = 0.3;
const LARGE_NETWORK_BYTES: f32 = 100e6;
/// The same for weights that would multiply a network's memory. It keeps Piper's within a fifth of ONNX Runtime's.
const CYCLES_PER_DEAR_BYTE: f32 = 0.6;
/// The bytes that each layer may add to its weights at no price.
const FREE_BYTES: usize = 3 << 19;

/// A network that stays in the cache may grow by this factor, which a strided transform can exceed fourfold. YOLOv8's
/// layers on Zen 3 were no quicker for that memory.
const CACHED_GROWTH: usize = 6;
/// The weights of a layer that are too few to matter, however much they have grown.
const NEGLIGIBLE_BYTES: usize = 256 << 10;

/// Cycles for each element of an image that is copied into another layout.
pub const COPY_CYCLES: f32 = 3.0;
/// The time of a matrix-vector product on unpacked weights, as a share of that on packed ones.
pub const MATRIX_VECTOR_SHARE: f32 = 0.8;
/// The overhead of each group's short loops, as the number of further channels that would take as long.
const GROUP_OVERHEAD_CHANNELS: f32 = 12.0;

/// What a microkernel costs for one row of the left matrix, in multiply-adds across one panel.
struct RowCost {
    /// For each step of the depth and each panel, in a tile of many rows.
    per_step: f32,
    /// For each step of the depth and each panel, the least that a whole tile takes: it waits for its own sums.
    latency: f32,
    /// For each panel, to start and to store its sums.
    per_panel: f32,
    /// To bring the row into the form that the arithmetic reads: once, and for each step of the depth.
    prepare: f32,
    prepare_per_step: f32,
}

const PLAIN: RowCost = RowCost { per_step: 1.0, latency: 4.0, per_panel: 3.0, prepare: 0.0, prepare_per_step: 0.0 };
const PAIRED: RowCost = RowCost { per_step: 0.7, latency: 2.7, per_panel: 5.0, prepare: 55.0, prepare_per_step: 0.6 };
const BF16: RowCost = RowCost { per_step: 0.52, latency: 3.0, per_panel: 3.0, prepare: 4.0, prepare_per_step: 0.12 };
/// A tile takes as long with one row as with all, on AMX of 16 and in float16 of 6.
const BF16_AMX: RowCost = RowCost { per_step: 0.14, latency: 2.2, per_panel: 9.0, ..BF16 };
const F16: RowCost = RowCost { per_step: 0.55, latency: 3.3, per_panel: 6.0, prepare: 4.0, prepare_per_step: 0.12 };
/// A paired step is also bound by its loads: those of each row, and those of the weights, which a tile's rows share.
const PAIRED_ROW_LOADS: f32 = 0.5;
const PAIRED_WEIGHT_LOADS: f32 = 1.2;
/// The panels of a plain tile, whose sums hide each other's latency.
const PLAIN_TILE_PANELS: usize = 4;

/// The CPU and the size of the network, as far as they decide between algorithms.
#[derive(Clone, Debug)]
pub struct CostModel {
    pub target: Target,
    pub(super) arithmetics: Arithmetics,
    pub(super) core: Core,
    /// Cycles for multiply-adds across one panel.
    panel_cycles: f32,
    /// Whether the network's weights stay in the cache from run to run.
    pub(super) caches_weights: bool,
    cycles_per_byte: f32,
}

impl CostModel {
    /// For a network whose weights take `network_bytes`.
    pub fn new(target: Target, arithmetics: Arithmetics, network_bytes: usize) -> Self {
        let core = Core::detect();
        let panel_cycles = match target.simd.family() {
            CpuIsa::Avx512 if !core.has_separate_adders => 0.6,
            CpuIsa::Avx512 | CpuIsa::Avx2 => 1.0,
            CpuIsa::Neon => 2.0,
            CpuIsa::Scalar => 3.0,
        };
        let packed_bytes =
            if arithmetics.usable.iter().any(|it| it.is_narrow()) { network_bytes / 2 } else { network_bytes };
        let cycles_per_byte = CYCLES_PER_BYTE * (packed_bytes as f32 / LARGE_NETWORK_BYTES).min(1.0).powi(2);
        let caches_weights = network_bytes <= CACHED_NETWORK_BYTES;
        Self { target, arithmetics, core, panel_cycles, caches_weights, cycles_per_byte }
    }

    pub fn for_target(&self, target: Target) -> Cow<'_, Self> {
        if target.threads == self.target.threads {
            Cow::Borrowed(self)
        } else {
            Cow::Owned(Self { target, ..self.clone() })
        }
    }

    /// The cycles that an algorithm must save to justify weights that are larger than the filters, and take time to make.
    pub(super) fn price_of_memory(&self, dims: &ConvDims, packed_bytes: usize) -> f32 {
        let filter_bytes = dims.filter_bytes();
        if self.caches_weights && packed_bytes > NEGLIGIBLE_BYTES.max(CACHED_GROWTH * filter_bytes) {
            return f32::INFINITY;
        }
        // Networks for sound have dozens of layers that each stay within the allowance, which would triple their weights.
        if dims.geometry.input[0] == 1 && !self.caches_weights {
            return CYCLES_PER_DEAR_BYTE * packed_bytes.saturating_sub(filter_bytes) as f32;
        }
        self.cycles_per_byte * packed_bytes.saturating_sub(filter_bytes + FREE_BYTES) as f32
    }

    /// Cycles to apply `operations` vector instructions to each of `floats` values.
    pub(super) fn vector_cycles(&self, floats: usize, operations: f32) -> f32 {
        floats.next_multiple_of(self.target.simd.lanes()) as f32 / PANEL as f32 * operations * self.panel_cycles
    }

    /// Cycles to multiply `rows` rows, `block_rows` at a time, by each of the matrices.
    pub(super) fn product_cycles(&self, shape: &PackedShape, rows: usize, block_rows: usize) -> f32 {
        let Core { l2_bytes, l3_rate, memory_rate, .. } = self.core;
        let block_rows = block_rows.min(rows);
        let compute = (shape.count * rows) as f32 * self.row_cost(shape, block_rows) * self.panel_cycles;
        let bytes = shape.bytes() as f32;
        let refetches =
            if bytes > L2_WEIGHT_SHARE * l2_bytes as f32 { (rows.div_ceil(block_rows) - 1) as f32 } else { 0.0 };
        let starts_in_cache = self.caches_weights && shape.bytes() <= CACHED_NETWORK_BYTES / 2;
        let first_rate = if starts_in_cache { l3_rate } else { memory_rate };
        let later_rate = if bytes > L3_WEIGHT_BYTES { memory_rate } else { l3_rate };
        // The first block's fetching cannot hide behind the computing of later ones.
        let overlapped = |compute: f32, fetch: f32| compute.max(fetch) + EXPOSED_SHARE * compute.min(fetch);
        let first = compute * block_rows as f32 / rows as f32;
        overlapped(first, bytes / first_rate) + overlapped(compute - first, refetches * bytes / later_rate)
    }

    /// The work to multiply one row of a block by one matrix, in multiply-adds across one panel.
    fn row_cost(&self, shape: &PackedShape, block_rows: usize) -> f32 {
        let depth = if shape.arithmetic.is_narrow() { shape.padded_depth() } else { shape.depth } as f32;
        let tiles = RowTiles::new(shape.arithmetic, self.target.simd, block_rows, shape.panels()).tiles;
        let tile_rows = block_rows as f32 / tiles as f32;
        let cost = match shape.arithmetic {
            Arithmetic::Plain => PLAIN,
            Arithmetic::Paired => PAIRED,
            Arithmetic::Bf16 => BF16,
            Arithmetic::Bf16Amx => BF16_AMX,
            Arithmetic::F16 => F16,
        };
        let waiting = cost.latency / tile_rows;
        let bound = match shape.arithmetic {
            Arithmetic::Plain => waiting / shape.panels().min(PLAIN_TILE_PANELS) as f32,
            Arithmetic::Paired => waiting.max(PAIRED_ROW_LOADS + PAIRED_WEIGHT_LOADS / tile_rows),
            Arithmetic::Bf16 | Arithmetic::Bf16Amx | Arithmetic::F16 => waiting,
        };
        let per_panel = depth * cost.per_step.max(bound) + cost.per_panel;
        per_panel * shape.panels() as f32 + (cost.prepare + depth * cost.prepare_per_step)
    }
}

/// The cycles that an algorithm must save to justify a further copy of weights that are packed for another.
pub(super) fn price_of_second_packing(dims: &ConvDims) -> f32 {
    CYCLES_PER_DEAR_BYTE * dims.filter_bytes().saturating_sub(NEGLIGIBLE_BYTES) as f32
}

/// The factor by which narrow groups slow gathers, transforms and products, whose loops they leave too short.
pub(super) fn slowdown_of_groups(dims: &ConvDims) -> f32 {
    if dims.groups > 1 { 1.0 + GROUP_OVERHEAD_CHANNELS / dims.channels() as f32 } else { 1.0 }
}

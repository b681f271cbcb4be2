//! Estimates, in cycles of one core, that the choice of an algorithm rests on.

use super::ConvDims;
use crate::backend::cpu::gemm::{Arithmetic, PANEL, PackedShape, RowTiles};
use crate::backend::cpu::kernel::Target;
use crate::backend::{CpuIsa, Precision};

/// Bytes that one core streams in a cycle from main memory, and from the cache that the cores share.
const MEMORY_RATE: f32 = 5.5;
const SHARED_CACHE_RATE: f32 = 14.0;
/// The weights of a network that still fit that cache after Winograd's transform has enlarged them.
const CACHED_NETWORK_BYTES: usize = 3 << 20;

/// The cycles of each run that a byte of memory is worth in a large network. It falls to nothing in a small one.
const CYCLES_PER_BYTE: f32 = 0.3;
const LARGE_NETWORK_BYTES: f32 = 100e6;
/// What each layer may add at no price.
const FREE_BYTES: usize = 3 << 19;

/// The CPU, as far as it decides between algorithms.
#[derive(Clone, Debug)]
pub struct CostModel {
    pub target: Target,
    pub(super) arithmetics: Vec<Arithmetic>,
    /// Cycles for multiply-adds across one panel.
    line_cycles: f32,
    /// Whether the network's weights stay in the cache from run to run.
    pub(super) caches_weights: bool,
    cycles_per_byte: f32,
}

impl CostModel {
    /// For a network with so many bytes of weights.
    pub fn new(target: Target, precision: Precision, network_bytes: usize) -> Self {
        let adders = has_separate_adders();
        let wanted =
            [(Arithmetic::Plain, true), (Arithmetic::Paired, adders), (Arithmetic::Bf16, precision == Precision::Bf16)];
        let usable = wanted.into_iter().filter(|&(arithmetic, wanted)| wanted && arithmetic.runs_on(target.simd));
        let line_cycles = match target.simd.family() {
            CpuIsa::Avx512 if !adders => 0.6,
            CpuIsa::Avx512 | CpuIsa::Avx2 => 1.0,
            CpuIsa::Neon => 2.0,
            CpuIsa::Scalar => 3.0,
        };
        let arithmetics: Vec<_> = usable.map(|(arithmetic, _)| arithmetic).collect();
        let packed_bytes = network_bytes >> usize::from(arithmetics.contains(&Arithmetic::Bf16));
        let cycles_per_byte = CYCLES_PER_BYTE * (packed_bytes as f32 / LARGE_NETWORK_BYTES).min(1.0).powi(2);
        Self {
            cycles_per_byte,
            target,
            arithmetics,
            line_cycles,
            caches_weights: network_bytes <= CACHED_NETWORK_BYTES,
        }
    }

    /// What an algorithm must save to justify so many more bytes of weights, which also take time to make.
    pub(super) fn price_of_memory(&self, bytes: usize) -> f32 {
        self.cycles_per_byte * bytes.saturating_sub(FREE_BYTES) as f32
    }

    /// For so many operations on each of so many floats.
    pub(super) fn vector_cycles(&self, floats: usize, operations: f32) -> f32 {
        floats.next_multiple_of(self.target.simd.lanes()) as f32 / PANEL as f32 * operations * self.line_cycles
    }

    /// For multiplying `rows` rows, in blocks of `block`, by each of the matrices.
    pub(super) fn product_cycles(&self, shape: &PackedShape, rows: usize, block: usize) -> f32 {
        let depth = shape.depth as f32;
        let block = block.min(rows);
        let tile = block as f32 / RowTiles::new(shape.arithmetic, self.target.simd, block, shape.panels()).tiles as f32;
        // For one row: across a panel, and to prepare it. A tile of few rows waits for its own sums.
        let (across, prepare) = match shape.arithmetic {
            Arithmetic::Plain => (depth * (4.0 / tile / shape.panels().min(4) as f32).max(1.0) + 3.0, 0.0),
            Arithmetic::Paired => (depth * 0.7f32.max(0.5 + 1.2 / tile).max(2.7 / tile) + 5.0, 55.0 + depth * 0.6),
            Arithmetic::Bf16 => (depth * 0.52f32.max(3.0 / tile) + 3.0, 4.0 + depth * 0.12),
        };
        let compute = (shape.count * rows) as f32 * (across * shape.panels() as f32 + prepare) * self.line_cycles;
        let bytes = shape.bytes() as f32;
        let again = if bytes > 600e3 { (rows.div_ceil(block) - 1) as f32 } else { 0.0 };
        let first_rate = if self.caches_weights && shape.bytes() <= CACHED_NETWORK_BYTES / 2 {
            SHARED_CACHE_RATE
        } else {
            MEMORY_RATE
        };
        let later_rate = if bytes > 12e6 { MEMORY_RATE } else { SHARED_CACHE_RATE };
        // Fetching overlaps computing, though not perfectly, and the first block cannot hide behind later ones.
        let overlapped = |compute: f32, fetch: f32| compute.max(fetch) + 0.25 * compute.min(fetch);
        let first = compute * block as f32 / rows as f32;
        overlapped(first, bytes / first_rate) + overlapped(compute - first, again * bytes / later_rate)
    }
}

/// Narrow groups leave the loops of gathers, transforms and products too short for their usual pace.
pub(super) fn slowdown_of_groups(dims: &ConvDims) -> f32 {
    if dims.groups > 1 { 1.0 + 12.0 / dims.channels() as f32 } else { 1.0 }
}

/// AMD's cores with AVX-512 add in two pipes beside the two that multiply.
#[cfg(target_arch = "x86_64")]
fn has_separate_adders() -> bool {
    use std::arch::x86_64::__cpuid;
    use std::sync::atomic::{AtomicU8, Ordering::Relaxed};
    // Remembered, since a virtual machine traps the instruction.
    static KNOWN: AtomicU8 = AtomicU8::new(0);
    if KNOWN.load(Relaxed) == 0 {
        #[allow(unused_unsafe, reason = "safe only in later versions of Rust")]
        // SAFETY: every x86-64 CPU has these two leaves.
        let (vendor, version) = unsafe { (__cpuid(0).ebx, __cpuid(1).eax) };
        let family = (version >> 8 & 0xf) + (version >> 20 & 0xff);
        KNOWN.store(1 + u8::from(vendor.to_le_bytes() == *b"Auth" && family >= 0x19), Relaxed);
    }
    KNOWN.load(Relaxed) == 2
}

#[cfg(not(target_arch = "x86_64"))]
fn has_separate_adders() -> bool {
    false
}

//! Bounds on the size of a graph, all far above real models. `docs/limits.md` lists them for users.
//! Under a fuzzer some are low, so that it does not spend its time on models that are merely large.

/// Primitives that a model lowers to.
pub const PRIMITIVES: usize = if cfg!(fuzzing) { 2_000 } else { 4_000_000 };
/// Axes of a tensor.
pub const RANK: usize = 32;
/// Elements of one tensor, and iterations of one primitive's loop nest.
pub const ELEMENTS: u64 = if cfg!(fuzzing) { 1 << 13 } else { 1 << 40 };
/// Bytes of one allocation, the arena of a plan included.
pub const ALLOCATION_BYTES: u64 = if usize::BITS < 64 { isize::MAX as u64 / 2 } else { 1 << 38 };
/// Sample points along each side of a pooled region.
pub const REGION_SAMPLES: usize = 4096;

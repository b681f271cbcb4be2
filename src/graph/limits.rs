//! Bounds on what a model may ask for, all far above real models. `docs/limits.md` lists them for users.
//! Under a fuzzer some are low, so that it does not spend its time on models that are merely large.

/// Bytes of one model or weights file.
pub const FILE_BYTES: u64 = 1 << 36;
/// Bytes of a symbol's JSON text.
pub const SYMBOL_BYTES: usize = 1 << 28;
/// Lists in a symbol's JSON text: one for each node, and one for each of its inputs.
pub const SYMBOL_LISTS: usize = 5_000_000;
/// Nodes in a model file.
pub const SOURCE_NODES: usize = 1_000_000;
/// Nodes, attributes, tensors and other messages in an ONNX file.
pub const ONNX_MESSAGES: usize = 4_000_000;
/// Fields and list entries in an ONNX file, the elements of tensors aside.
pub const ONNX_FIELDS: usize = 24_000_000;
/// Attributes of one ONNX node or function.
pub const ONNX_ATTRIBUTES: usize = 256;
/// Tensors in one ONNX sequence.
pub const ONNX_SEQUENCE: usize = 16_384;
/// Primitives that a model lowers to.
pub const PRIMITIVES: usize = if cfg!(fuzzing) { 2_000 } else { 4_000_000 };
/// Depth of nested ONNX subgraphs and function calls. Each level takes about 10 kB of stack in an unoptimised build.
pub const ONNX_NESTING: usize = 16;
/// Depth of nested JSON values.
pub const NESTING: usize = 32;
/// Axes of a tensor.
pub const RANK: usize = 32;
/// Elements of one tensor, and iterations of one primitive's loop nest.
pub const ELEMENTS: u64 = if cfg!(fuzzing) { 1 << 13 } else { 1 << 40 };
/// Bytes of one allocation, the arena of a plan included.
pub const ALLOCATION_BYTES: u64 = if usize::BITS < 64 { isize::MAX as u64 / 2 } else { 1 << 38 };
/// Sample points along each side of a pooled region.
pub const REGION_SAMPLES: usize = 4096;
/// Threads that compute one run.
pub const THREADS: usize = 512;
/// Places in a predictor's queue.
pub const QUEUE_DEPTH: usize = 65_536;

//! Bounds on what a model's files may hold, all far above real models. `docs/limits.md` lists them for users.

/// Nodes in a model file.
pub const SOURCE_NODES: usize = 1_000_000;

/// Bytes of a symbol's JSON text.
pub const SYMBOL_BYTES: usize = 1 << 28;
/// Lists in a symbol's JSON text: one for each node, and one for each of its inputs.
pub const SYMBOL_LISTS: usize = 5_000_000;
/// Depth of nested values in a symbol's JSON text.
pub const NESTING: usize = 32;

/// Nodes, attributes, tensors and other messages in an ONNX file.
pub const ONNX_MESSAGES: usize = 4_000_000;
/// Fields and list entries in an ONNX file, the elements of tensors aside.
pub const ONNX_FIELDS: usize = 24_000_000;
/// Attributes of one ONNX node or function.
pub const ONNX_ATTRIBUTES: usize = 256;
/// Tensors in one ONNX sequence.
pub const ONNX_SEQUENCE: usize = 16_384;
/// Depth of nested ONNX subgraphs and function calls. Each level takes about 10 kB of stack in an unoptimised build.
pub const ONNX_NESTING: usize = 16;

//! Tensors, views and the closed set of primitives. Knows no file format and no device.
//!
//! Every [`Node`] computes one dense row-major buffer. Its operands are [`View`]s of earlier nodes, so reshaping,
//! transposing, slicing and broadcasting are never steps of their own.

#![forbid(unsafe_code)]

mod builder;
mod dtype;
pub mod eval;
mod expr;
mod layout;
pub mod limits;
mod memory;
mod network;
mod op;
pub mod quantized;
mod realigned;
mod recurrence;
mod tensor;
mod verify;
pub mod walk;

pub use builder::{Builder, Deformation, Operand, PadMode, Recurrent, Taps, Value, broadcast_shapes};
pub use dtype::{DType, Element, Scalar};
pub use expr::{Activation, BinaryOp, Expr, Instr, Reg, UnaryOp};
pub use layout::{Axes, Layout, coalesce, element_count};
pub use memory::{Bytes, ensure_fits};
pub use network::{Check, Graph, Input, Node, NodeId, Output, Port, View};
pub use op::{
    Attention, Conv, Epilogue, Map, Nms, Op, Pool, PoolKind, ReduceOp, Reduction, RegionMode, ScatterOp, Window,
};
pub use recurrence::{Cell, GateActivation, GateFunction, MemoryClip, Recurrence, RecurrenceInputs, RecurrenceSizes};
pub use tensor::{HalfFormat, Memory, Storage, Tensor};

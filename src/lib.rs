//! Runs trained MXNet and ONNX networks asynchronously on CPUs and CUDA GPUs.
//!
//! Data flows one way through the modules: [`import`] turns bytes into a [`graph`], [`optimize`] rewrites it, a
//! [`backend`] compiles it into a plan, and [`runtime`] queues runs of that plan. Only [`runtime`] and the errors are
//! a stable interface; the other modules are public for the project's own tests and tools.

#![cfg_attr(small, allow(dead_code, unused_imports, reason = "it has fewer C functions to call them"))]

#[macro_use]
mod error;

#[doc(hidden)]
pub mod graph;

#[doc(hidden)]
pub mod import;

#[doc(hidden)]
pub mod optimize;

#[doc(hidden)]
pub mod backend;

pub mod runtime;

mod capi;
mod lock;
mod machine;
mod mapped_file;
mod ndarray;
mod sorting;
mod weak_table;

pub use error::{Error, ErrorCode, Result};
pub use graph::DType;

//! Predictors, their queues and their completions: the safe Rust API.
//!
//! A [`Model`] is a parsed file. Its [`Builder`] makes a [`Predictor`] of it for a device, which queues [`Run`]s, each
//! with shapes of its own. `docs/async.md` gives the rules that they follow.

mod builder;
mod engine;
mod inputs;
mod lengths;
mod merging;
mod model;
mod network;
mod padding;
mod planner;
mod ports;
mod predictor;
mod process;
mod profile;
mod program;
mod queue;
mod record;
mod run;
mod settings;
mod source;
mod state_links;
mod statistics;
#[cfg(test)]
mod tests;
mod zero_copy;

pub use builder::Builder;
pub use model::Model;
pub use ports::TensorRef;
pub use predictor::Predictor;
pub use process::wait_for_all;
pub use profile::{Profiler, Row as ProfileRow};
pub use record::RunTime;
pub use run::Run;
pub use settings::Device;
pub use statistics::Statistics;
pub use zero_copy::MappedInput;

pub(crate) use queue::Listener;

pub use crate::backend::cpu::{available_isas, available_threads};
pub use crate::backend::{Algorithms, CpuInt8, CpuIsa, GpuInfo, Precision, Quantize, Step, gpus};
pub use crate::graph::{Element, Port, Tensor};
pub use crate::import::{DeclaredInput, Summary};

/// The library's version.
pub const VERSION: &str = env!("CARGO_PKG_VERSION");

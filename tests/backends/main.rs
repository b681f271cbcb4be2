//! One suite for all back ends: each optimised plan against the reference on the graph as it was built.
//! The GPU's share runs with `cargo test --test backends -- --ignored`.

#[macro_use]
mod harness;

mod cpu_accuracy;
mod cpu_plans;
#[cfg(feature = "cuda")]
mod cuda;
mod fusion;
mod irregular;
mod layers;
mod lowering;
mod maps;
#[cfg(feature = "quantized")]
mod quantized;
mod recognition;
mod recurrent;
mod spelling;
mod verification;

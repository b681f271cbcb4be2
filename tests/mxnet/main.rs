//! The MXNet importer: files, refusals, operators against MXNet's recorded answers, and random graphs.
//! The GPU's share runs with `cargo test --test mxnet gpu -- --ignored`.

#[macro_use]
#[allow(dead_code, reason = "the back ends' suite uses the rest")]
#[path = "../backends/harness.rs"]
mod harness;

mod control_flow;
mod damage;
mod files;
mod generator;
mod inference;
mod manual;
mod mutation;
mod random_graphs;
mod recorded;
mod refusals;
mod support;

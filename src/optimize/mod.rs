//! Graph to graph, a file a pass. Passes leave the nodes that they replace behind; `schedule` sweeps them away.

#![forbid(unsafe_code)]

mod copies;
mod epilogue;
mod fold;
mod fuse;
mod powers;
mod recognize;
mod repeats;
mod schedule;
mod tidy;

use crate::Result;
use crate::graph::Graph;
use crate::graph::eval::Evaluator;

/// The graph that back ends compile: no dead nodes, nothing constant left to compute, and results as early as their
/// order allows. `evaluate` computes the constants.
pub fn optimize(mut graph: Graph, evaluate: Evaluator) -> Result<Graph> {
    schedule::run(&mut graph);
    fold::run(&mut graph, evaluate)?;
    schedule::run(&mut graph);
    // The importers' maps are single operations, which is what the next two passes match on.
    recognize::run(&mut graph, evaluate)?;
    schedule::run(&mut graph);
    epilogue::run(&mut graph)?;
    schedule::run(&mut graph);
    graph.nodes.iter_mut().for_each(powers::expand);
    fuse::run(&mut graph);
    copies::run(&mut graph);
    repeats::run(&mut graph);
    schedule::run(&mut graph);
    Ok(graph)
}

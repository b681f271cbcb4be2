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
    debug_verify(&graph, "lowering")?;
    fold::run(&mut graph, evaluate)?;
    schedule::run(&mut graph);
    debug_verify(&graph, "fold")?;
    // The importers' maps are single operations, which is what the next two passes match on.
    recognize::run(&mut graph, evaluate)?;
    schedule::run(&mut graph);
    debug_verify(&graph, "recognize")?;
    epilogue::run(&mut graph)?;
    schedule::run(&mut graph);
    debug_verify(&graph, "epilogue")?;
    for node in &mut graph.nodes {
        powers::expand(node);
    }
    debug_verify(&graph, "powers")?;
    fuse::run(&mut graph);
    debug_verify(&graph, "fuse")?;
    copies::run(&mut graph);
    debug_verify(&graph, "copies")?;
    repeats::run(&mut graph);
    schedule::run(&mut graph);
    debug_verify(&graph, "repeats")?;
    Ok(graph)
}

/// Names the pass that broke a graph, in builds with debug assertions. Back ends verify the final graph in every build.
fn debug_verify(graph: &Graph, pass: &str) -> Result<()> {
    if cfg!(debug_assertions) {
        graph.verify().map_err(|error| error.context(format_args!("after {pass}")))?;
    }
    Ok(())
}

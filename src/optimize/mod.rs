//! Graph to graph, a file a pass. Passes leave the nodes that they replace behind; `schedule` sweeps them away.

#![forbid(unsafe_code)]

mod copies;
mod epilogue;
mod fold;
mod fold_cache;
mod fuse;
mod lookups;
mod powers;
mod quantized;
mod recognize;
mod repeats;
mod schedule;
mod stacking;
mod tidy;

pub use fold_cache::{FoldCache, KeptConstants};
pub use schedule::run as put_in_order;
pub use stacking::is_stack_of;

use crate::Result;
use crate::graph::eval::Evaluator;
use crate::graph::{Builder, Graph, Node, NodeId};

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
    quantized::run(&mut graph)?;
    epilogue::run(&mut graph)?;
    schedule::run(&mut graph);
    debug_verify(&graph, "epilogue")?;
    for node in &mut graph.nodes {
        powers::expand(node);
    }
    debug_verify(&graph, "powers")?;
    fuse::run(&mut graph);
    debug_verify(&graph, "fuse")?;
    lookups::run(&mut graph);
    debug_verify(&graph, "lookups")?;
    copies::run(&mut graph);
    debug_verify(&graph, "copies")?;
    repeats::run(&mut graph);
    schedule::run(&mut graph);
    debug_verify(&graph, "repeats")?;
    Ok(graph)
}

/// An optimised graph in which a node works on codes only if it `has_kernel`. Scales stay out of the convolutions'
/// epilogues, from where they would be folded into weights that are whole numbers.
pub fn define_in_floats(
    graph: Graph,
    evaluate: Evaluator,
    has_kernel: &dyn Fn(&Graph, &Node) -> bool,
) -> Result<Graph> {
    let lacks_kernel = |&id: &NodeId| graph[id].works_on_codes() && !has_kernel(&graph, &graph[id]);
    let nodes: Vec<NodeId> = (0..graph.nodes.len()).filter(lacks_kernel).collect();
    if nodes.is_empty() {
        return Ok(graph);
    }
    let mut graph = Builder::define_in_floats(graph, &nodes)?;
    schedule::run(&mut graph);
    fold::run(&mut graph, evaluate)?;
    schedule::run(&mut graph);
    fuse::run(&mut graph);
    copies::run(&mut graph);
    schedule::run(&mut graph);
    Ok(graph)
}

/// Names the pass that broke a graph, in builds with debug assertions. Back ends verify the final graph in every build.
fn debug_verify(graph: &Graph, pass: &str) -> Result<()> {
    if cfg!(debug_assertions) {
        graph.verify().map_err(|error| error.context(format_args!("after {pass}")))?;
    }
    Ok(())
}

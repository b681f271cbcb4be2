//! Finds the layers that an exporter spelled out in small operations, and puts one primitive in their place.
//!
//! A rule looks back from one node and replaces that node alone, so whatever else reads the old pieces still can.

mod activation;
mod attention;
mod halves;
mod normalize;
mod terms;

use crate::Result;
use crate::graph::eval::Evaluator;
use crate::graph::{DType, Graph, Instr, Node, NodeId, Op, Tensor, View};
use terms::Patterns;

pub fn run(graph: &mut Graph, evaluate: Evaluator) -> Result<()> {
    let mut readers = graph.reader_counts();
    let has_caches = graph.nodes.iter().any(|node| matches!(node.op, Op::Append { .. }));
    for id in 0..graph.nodes.len() {
        if graph[id].dtype != DType::F32 || graph[id].is_empty() || !graph[id].is_computed() {
            continue;
        }
        let patterns = Patterns { graph, readers: &readers };
        let old_sources = graph[id].sources();
        if let Some(found) = activation::find(&patterns, id) {
            found.replace(graph, id);
        } else if let Some(found) = normalize::find(&patterns, id) {
            found.replace(graph, id)?;
        } else if let Some(found) = normalize::find_affine(&patterns, id) {
            found.replace(graph, id)?;
        } else if let Some(found) = halves::find(&patterns, id) {
            found.replace(graph, id)?;
        } else if let Some(found) = attention::find(&patterns, id, has_caches) {
            found.replace(graph, id, evaluate)?;
        } else {
            continue;
        }
        account_for(graph, &mut readers, id, old_sources.into_vec());
    }
    Ok(())
}

/// Updates the counts of readers for a replaced node and those that were added for it. The new primitive
/// takes over the layers of the pieces that nothing reads any more.
fn account_for(graph: &mut Graph, readers: &mut Vec<usize>, id: NodeId, mut released: Vec<NodeId>) {
    let added = readers.len()..graph.nodes.len();
    readers.resize(added.end, 0);
    for source in added.clone().chain([id]).flat_map(|id| graph[id].sources()) {
        readers[source] += 1;
    }
    let heir = added.last().filter(|&last| matches!(graph[last].op, Op::Attention(_))).unwrap_or(id);
    let mut pieces = Vec::new();
    while let Some(piece) = released.pop() {
        readers[piece] -= 1;
        if readers[piece] == 0 && graph[piece].is_computed() {
            released.extend(graph[piece].sources());
            pieces.push(piece);
        }
    }
    pieces.sort_unstable();
    for piece in pieces.into_iter().rev() {
        let absorbed = graph[piece].clone();
        graph[heir].inherit_layers(&absorbed);
    }
}

/// Adds a float32 node for the layers of `origin`, and gives the view of all of it.
fn add_node(graph: &mut Graph, origin: NodeId, op: Op, inputs: Vec<View>, shape: &[usize]) -> View {
    let layers = graph[origin].layers.clone();
    graph.nodes.push(Node { op, inputs, dtype: DType::F32, shape: shape.to_vec(), layers });
    terms::whole(graph.nodes.len() - 1, shape)
}

fn add_constant(graph: &mut Graph, origin: NodeId, tensor: Tensor) -> View {
    let shape = tensor.shape().to_vec();
    add_node(graph, origin, Op::Constant(tensor), Vec::new(), &shape)
}

/// The view itself if it is of float32 and `fits`, or else a dense float32 copy.
fn usable(graph: &mut Graph, origin: NodeId, view: View, fits: bool) -> View {
    if fits && graph[view.node].dtype == DType::F32 {
        return view;
    }
    let shape = view.shape().to_vec();
    add_node(graph, origin, terms::map(&[Instr::Load(0)]), vec![view], &shape)
}

//! Finds the layers that an exporter spelled out in small operations, and puts one primitive in their place.
//!
//! A rule looks back from one node and replaces that node alone, so whatever else reads the old pieces still can.

mod activation;
mod attention;
mod normalize;
mod powers;
mod terms;

use crate::Result;
use crate::graph::eval::Evaluator;
use crate::graph::{DType, Graph, Instr, Node, NodeId, Op, Tensor, View};
use terms::Patterns;

pub fn run(graph: &mut Graph, evaluate: Evaluator) -> Result<()> {
    let (readers, count) = (graph.reader_counts(), graph.nodes.len());
    for id in 0..count {
        if graph[id].dtype != DType::F32 || graph[id].is_empty() {
            continue;
        }
        let patterns = Patterns { graph, readers: &readers };
        if let Some(found) = activation::find(&patterns, id) {
            found.replace(graph, id);
        } else if let Some(found) = normalize::find(&patterns, id) {
            found.replace(graph, id)?;
        } else if let Some(found) = normalize::find_affine(&patterns, id) {
            found.replace(graph, id)?;
        } else if let Some(found) = attention::find(&patterns, id) {
            found.replace(graph, id, evaluate)?;
        }
    }
    graph.nodes.iter_mut().for_each(powers::expand);
    Ok(())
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

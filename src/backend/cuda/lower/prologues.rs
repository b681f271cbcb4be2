//! Lets a small step compute its own operand, where a launch would take longer than the work: products of few rows take
//! in the normalisation or the map before them, and a cache takes in the map that gives its new places.

use std::collections::HashMap;

use super::caches;
use super::few_rows::RowShape;
use crate::backend::cuda::launch::needs_wide_indices;
use crate::graph::{DType, Graph, Map, Node, NodeId, Op, View};

/// Every block of a product repeats its prologue.
const MOST_INSTRUCTIONS: usize = 16;
/// A block keeps the rows that it normalises in registers.
const MOST_NORMALIZED_TERMS: usize = 8192;

fn suits_product(graph: &Graph, source: &Node, shape: RowShape) -> bool {
    let matrix = [shape.rows, shape.depth];
    match &source.op {
        Op::Normalize { .. } => {
            let [_, gains, shifts] = &source.inputs[..] else { return false };
            let are_constant = [gains, shifts].iter().all(|view| graph[view.node].constant().is_some());
            let fits = source.shape == matrix && shape.padded_rows() * shape.depth <= MOST_NORMALIZED_TERMS;
            fits && are_constant && matches!(shifts.layout.strides[0], 0 | 1)
        }
        Op::Map(Map { expr, reduction: None }) => {
            let layouts = || source.inputs.iter().map(|view| &view.layout);
            let is_cheap = expr.code.len() <= MOST_INSTRUCTIONS && !needs_wide_indices(layouts());
            let has_rows = !source.inputs.is_empty() && layouts().all(|layout| layout.reshaped(&matrix).is_some());
            is_cheap && has_rows && source.dtype == DType::F32
        }
        _ => false,
    }
}

/// The operand that a node could compute itself.
fn operand<'a>(graph: &'a Graph, node: &'a Node, few_rows: Option<RowShape>) -> Option<&'a View> {
    let (view, suits) = match (few_rows, &node.op) {
        (Some(shape), _) => (&node.inputs[0], suits_product(graph, &graph[node.inputs[0].node], shape)),
        (None, &Op::Append { axis, .. }) => {
            let view = &node.inputs[1];
            let source = &graph[view.node];
            let is_map = matches!(source.op, Op::Map(Map { reduction: None, .. })) && source.dtype == node.dtype;
            (view, is_map && caches::new_places(&node.shape, axis, view.shape()).reshaped(&source.shape).is_some())
        }
        _ => return None,
    };
    let reads = node.inputs.iter().filter(|other| other.node == view.node).count();
    (suits && reads == 1 && graph.is_whole(view)).then_some(view)
}

/// Retires each node that all its readers can compute, and returns those by reader. A reader's inputs are then followed
/// by its prologue's, which keeps them alive.
pub fn fuse(graph: &mut Graph, few_rows: &[Option<RowShape>]) -> HashMap<NodeId, Node> {
    let mut other_readers = graph.reader_counts();
    let candidate = |id: NodeId| Some((id, operand(graph, &graph[id], few_rows[id])?.node));
    let mut candidates: Vec<(NodeId, NodeId)> = (0..graph.nodes.len()).filter_map(candidate).collect();
    for &(_, source) in &candidates {
        other_readers[source] -= 1;
    }
    candidates.retain(|&(_, source)| other_readers[source] == 0);
    let prologues = candidates.iter().map(|&(reader, source)| (reader, graph[source].clone())).collect();
    for &(reader, source) in &candidates {
        let prologue = graph[source].clone();
        graph[reader].inherit_layers(&prologue);
        graph[reader].inputs.extend(prologue.inputs);
    }
    for (_, source) in candidates {
        graph[source].retire();
    }
    prologues
}

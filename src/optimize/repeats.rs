//! Computes a map once where several do the same, as when each layer of a transformer builds the same mask.

use std::collections::HashMap;

use crate::graph::{Graph, NodeId, Op};

pub fn run(graph: &mut Graph) {
    let results = graph.result_indices();
    let mut first_of_kind = HashMap::new();
    let mut standing_for: Vec<NodeId> = (0..graph.nodes.len()).collect();
    for (id, node) in graph.nodes.iter_mut().enumerate() {
        for input in &mut node.inputs {
            input.node = standing_for[input.node];
        }
        if let (Op::Map(map), None) = (&node.op, results[id]) {
            // As text, since floats do not hash, and 0 and -0 compare equal.
            let kind = (format!("{map:?}"), node.dtype, node.shape.clone(), node.inputs.clone());
            standing_for[id] = *first_of_kind.entry(kind).or_insert(id);
        }
    }
}

//! Orders the nodes for running, and drops those that no result needs.

use crate::graph::{Graph, NodeId};

/// Inputs come first, then each result in turn behind what it needs, depth first, which keeps few tensors alive.
/// The nodes may be in any order before.
pub fn run(graph: &mut Graph) {
    const UNPLACED: NodeId = NodeId::MAX;
    let mut position = vec![UNPLACED; graph.nodes.len()];
    let mut order = Vec::new();
    // A node, and how many of its inputs have been visited.
    let mut path: Vec<(NodeId, usize)> = Vec::new();
    for root in graph.inputs.iter().map(|input| input.node).chain(graph.results()) {
        path.push((root, 0));
        while let Some((id, visited)) = path.pop() {
            if position[id] != UNPLACED {
                continue;
            }
            if let Some(input) = graph[id].inputs.get(visited) {
                path.extend([(id, visited + 1), (input.node, 0)]);
            } else {
                position[id] = order.len();
                order.push(id);
            }
        }
    }
    // In place, since nodes are large and most stay where they are.
    let mut original: Vec<NodeId> = (0..graph.nodes.len()).collect();
    let mut current = original.clone();
    for (place, &id) in order.iter().enumerate() {
        let from = current[id];
        graph.nodes.swap(place, from);
        current[original[place]] = from;
        original[from] = original[place];
    }
    graph.nodes.truncate(order.len());
    let views = graph.nodes.iter_mut().flat_map(|node| &mut node.inputs).map(|view| &mut view.node);
    for id in views.chain(graph.inputs.iter_mut().map(|input| &mut input.node)) {
        *id = position[*id];
    }
    for id in graph.results_mut() {
        *id = position[*id];
    }
}

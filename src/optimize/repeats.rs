//! Computes a map once where several do the same, as when each layer of a transformer builds the same mask.

use std::collections::HashMap;
use std::collections::hash_map::Entry;

use crate::graph::{Graph, Node, NodeId, Op};
use crate::weak_table::wide_hash;

pub fn run(graph: &mut Graph) {
    let results = graph.result_indices();
    // Hashing a map is slow, so it waits until a second one reads the same nodes, and reduces alike.
    let mut unhashed_reader: HashMap<_, Option<NodeId>> = HashMap::new();
    let mut first_of_kind = HashMap::new();
    let mut standing_for: Vec<NodeId> = (0..graph.nodes.len()).collect();
    let mut first_check_of_kind = HashMap::new();
    let mut is_repeated_check = vec![false; graph.nodes.len()];
    let kind = |node: &Node| match &node.op {
        Op::Map(map) => wide_hash(&(map, node.dtype, &node.shape, &node.inputs)),
        _ => 0,
    };
    for (id, result) in results.into_iter().enumerate() {
        for input in &mut graph[id].inputs {
            input.node = standing_for[input.node];
        }
        let Op::Map(map) = &graph[id].op else { continue };
        let reduction = map.reduction.as_ref().map(|reduction| reduction.op);
        match result {
            None => match unhashed_reader.entry((graph[id].sources(), reduction)) {
                Entry::Vacant(entry) => _ = entry.insert(Some(id)),
                Entry::Occupied(mut entry) => {
                    first_of_kind.extend(entry.get_mut().take().map(|first| (kind(&graph[first]), first)));
                    standing_for[id] = *first_of_kind.entry(kind(&graph[id])).or_insert(id);
                }
            },
            // The first check of a kind fails a run before the others could.
            Some(check) if check < graph.checks.len() => {
                is_repeated_check[id] = *first_check_of_kind.entry(kind(&graph[id])).or_insert(check) < check;
            }
            Some(_) => {}
        }
    }
    graph.checks.retain(|check| !is_repeated_check[check.node]);
}

//! Removes copies that leave the elements in their order.

use crate::graph::{Graph, NodeId, View};

pub fn run(graph: &mut Graph) {
    let plain_source = |graph: &Graph, id: NodeId| -> Option<View> {
        let view = graph[id].copied_view()?;
        (view.layout.is_dense() && graph[view.node].dtype == graph[id].dtype).then(|| view.clone())
    };
    for id in 0..graph.nodes.len() {
        for input in 0..graph[id].inputs.len() {
            if let Some(source) = plain_source(graph, graph[id].inputs[input].node) {
                let view = &mut graph[id].inputs[input];
                view.node = source.node;
                view.layout.offset += source.layout.offset;
            }
        }
    }
    // The node that a result copies can write the result itself, but only one.
    let mut results: Vec<NodeId> = graph.results().collect();
    let mut taken = graph.result_indices();
    for (index, id) in results.iter_mut().enumerate() {
        if let Some(source) = plain_source(graph, *id)
            && graph.is_whole(&source)
            && graph[source.node].is_computed()
            && *taken[source.node].get_or_insert(index) == index
        {
            *id = source.node;
        }
    }
    for (result, id) in graph.results_mut().zip(results) {
        *result = id;
    }
}

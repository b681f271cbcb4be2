//! Convolutions that do the work of the node before them.

use std::collections::HashMap;

use crate::backend::cuda::conv::Layer;
use crate::graph::{Graph, NodeId, Op, View};

/// Images of up to this many channels are picked element by element wherever they lie.
const FEW_CHANNELS: usize = 7;

/// The view that a convolution can read instead of `copy`, which only rearranges it.
fn source_of_copy(graph: &Graph, images: &View) -> Option<View> {
    let source = graph[images.node].copied_view()?;
    let fits = images.shape()[3] <= FEW_CHANNELS && graph[source.node].dtype.widened() == graph[images.node].dtype;
    Some(View { node: source.node, layout: source.layout.reshaped(images.shape()).filter(|_| fits)? })
}

/// Lets convolutions read through copies and through depthwise convolutions, and returns the latter by their readers.
pub fn fuse(graph: &mut Graph) -> HashMap<NodeId, Layer> {
    let readers = graph.reader_counts();
    let mut depthwise = HashMap::new();
    for id in 0..graph.nodes.len() {
        let (Op::Conv(conv), [images, others @ ..]) = (&graph[id].op, &graph[id].inputs[..]) else { continue };
        let before = images.node;
        let absorbed = &graph[images.node];
        let is_alone = readers[before] == 1 && others.iter().all(|other| other.node != before);
        if conv.groups > 1 || !is_alone || !graph.is_whole(images) {
            continue;
        }
        let source = match (Layer::of(graph, before), Layer::of(graph, id)) {
            (Some(first), Some(second)) => {
                let fuses = absorbed.inputs.len() == 2 && absorbed.shape == images.shape() && first.fuses_into(&second);
                if !fuses {
                    continue;
                }
                depthwise.insert(id, first);
                Some(absorbed.inputs[0].clone())
            }
            _ => source_of_copy(graph, images),
        };
        if let Some(source) = source {
            let absorbed = absorbed.clone();
            graph[id].inputs[0] = source;
            graph[id].inherit_layers(&absorbed);
            graph[before].retire();
        }
    }
    depthwise
}

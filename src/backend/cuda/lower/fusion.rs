//! Convolutions that do the work of the node before them.

use std::collections::HashMap;

use crate::backend::cuda::conv::Layer;
use crate::backend::cuda::operand::four;
use crate::graph::{Conv, Graph, Layout, NodeId, Op, View, Window};

/// Images of up to this many channels are picked element by element wherever they lie.
const FEW_CHANNELS: usize = 7;
/// Larger patches have so many filters that each would be picked many times over.
const LEAST_PATCH: usize = 128;

/// The view that a convolution can read instead of `copy`, which only rearranges it.
fn source_of_copy(graph: &Graph, images: &View) -> Option<View> {
    let source = graph[images.node].copied_view()?;
    let fits = images.shape()[3] <= FEW_CHANNELS && graph[source.node].dtype.widened() == graph[images.node].dtype;
    Some(View { node: source.node, layout: source.layout.reshaped(images.shape()).filter(|_| fits)? })
}

/// Turns a convolution of patches that do not overlap, as at the start of a vision transformer, into a product with
/// those patches as rows. The copy that made its images then makes the rows.
fn unfold_patches(graph: &mut Graph, id: NodeId) -> Option<()> {
    let Op::Conv(conv) = &graph[id].op else { return None };
    let [y, x] = conv.window;
    let is_tiling = |window: Window| window == Window { size: window.size, stride: window.size, ..Window::POINT };
    let [images, weights, ..] = &graph[id].inputs[..] else { return None };
    let [filters, _, _, channels] = four(weights.shape());
    let depth = y.size * x.size * channels;
    let source = source_of_copy(graph, images).filter(|_| is_tiling(y) && is_tiling(x) && depth >= LEAST_PATCH)?;
    let [count, height, width, _] = four(&graph[id].shape);
    let [image_step, y_step, x_step, channel_step] = four(&source.layout.strides);
    // Terms follow the order in which files keep weights: channel, row, column.
    let weights_layout = weights.layout.permuted(&[0, 3, 1, 2]).reshaped(&[filters, 1, 1, depth])?;
    let patches = Layout {
        shape: vec![count, height, width, channels, y.size, x.size].into(),
        strides: vec![image_step, y_step * y.size as isize, x_step * x.size as isize, channel_step, y_step, x_step]
            .into(),
        offset: source.layout.offset,
    };
    let conv = Conv { window: [Window::POINT; 2], ..Conv::clone(conv) };
    let copy = images.node;
    graph[copy].shape = patches.shape.to_vec();
    graph[copy].inputs = vec![View { node: source.node, layout: patches }];
    graph[id].inputs[0].layout = Layout::dense(&[count, height, width, depth]);
    graph[id].inputs[1].layout = weights_layout;
    graph[id].op = Op::Conv(Box::new(conv));
    Some(())
}

/// Lets convolutions read through copies and through depthwise convolutions, and returns the latter by their readers.
pub fn fuse(graph: &mut Graph) -> HashMap<NodeId, Layer> {
    let readers = graph.reader_counts();
    let mut depthwise = HashMap::new();
    for id in 0..graph.nodes.len() {
        let (Op::Conv(conv), [images, others @ ..]) = (&graph[id].op, &graph[id].inputs[..]) else { continue };
        let before = images.node;
        let is_alone = readers[before] == 1 && others.iter().all(|other| other.node != before);
        if conv.groups > 1 || !is_alone || !graph.is_whole(images) {
            continue;
        }
        if graph[before].inputs.len() == 1 && unfold_patches(graph, id).is_some() {
            continue;
        }
        let images = &graph[id].inputs[0];
        let absorbed = &graph[before];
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

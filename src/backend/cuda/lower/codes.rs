//! Prepares a graph's quantised nodes for the kernels. Those that have none become their float definition.

use crate::Result;
use crate::backend::cuda::conv::{WORD_CHANNELS, has_integer_kernel};
use crate::backend::evaluate_constant;
use crate::backend::narrow_weights::NarrowWeights;
use crate::graph::quantized::{QuantizedConv, is_bytes};
use crate::graph::{DType, Graph, Layout, Node, Op, View};
use crate::optimize;

/// Whether a node multiplies images that are codes.
pub fn multiplies_codes(graph: &Graph, node: &Node) -> bool {
    matches!(node.op, Op::QuantizedConv(_)) && is_bytes(graph[node.inputs[QuantizedConv::IMAGES].node].dtype)
}

fn has_kernel(graph: &Graph, node: &Node) -> bool {
    let Op::QuantizedConv(op) = &node.op else { return true };
    if multiplies_codes(graph, node) {
        return NarrowWeights::of(graph, node, op).is_ok_and(|weights| has_integer_kernel(node, op, &weights));
    }
    let has_known_scales = graph[node.inputs[QuantizedConv::IMAGE_SCALES].node].constant().is_some();
    let adds_floats = node.inputs.get(QuantizedConv::RESIDUAL).is_none_or(|view| graph[view.node].dtype == DType::F32);
    has_known_scales && adds_floats && op.rounding.is_none() && op.output.is_none()
}

/// Pads images of codes to whole words, by a concatenation that nothing fills up: the extra channels meet zero weights.
/// Whatever computes the images then writes them there.
fn pad_images(graph: &mut Graph) {
    let count = graph.nodes.len();
    for id in 0..count {
        if !multiplies_codes(graph, &graph[id]) || graph[id].convolution().is_some_and(|conv| conv.groups > 1) {
            continue;
        }
        let images = graph[id].inputs[QuantizedConv::IMAGES].clone();
        let mut shape = images.shape().to_vec();
        shape[3] = shape[3].next_multiple_of(WORD_CHANNELS);
        if shape == images.shape() && (images.layout.offset as usize).is_multiple_of(WORD_CHANNELS) {
            continue;
        }
        graph[id].inputs[QuantizedConv::IMAGES] = View { node: graph.nodes.len(), layout: Layout::dense(&shape) };
        let dtype = graph[images.node].dtype;
        let layers = graph[id].layers.clone();
        graph.nodes.push(Node { op: Op::Concat { axis: 3 }, inputs: vec![images], dtype, shape, layers });
    }
    if graph.nodes.len() > count {
        optimize::put_in_order(graph);
    }
}

pub fn prepare(graph: Graph) -> Result<Graph> {
    let mut graph = optimize::define_in_floats(graph, evaluate_constant, &has_kernel)?;
    pad_images(&mut graph);
    Ok(graph)
}

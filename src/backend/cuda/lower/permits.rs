//! What each node may do in 16 bits. `storage` then decides where that pays.

use super::accuracy::Accuracy;
use super::{bounds, codes, flash};
use crate::backend::cuda::element::Element;
use crate::backend::cuda::filters::Weights;
use crate::backend::cuda::target::Target;
use crate::graph::quantized::QuantizedConv;
use crate::graph::{Graph, Instr, Node, Op, Tensor, UnaryOp};

/// The lists have an entry for each node.
pub struct Permits {
    /// Float32, if nothing may be narrow.
    pub narrow: Element,
    /// Whether half floats only stand in for `tf32`, which rounds nothing but the operands of products.
    pub stands_in: bool,
    /// The narrowest element that it may multiply in.
    pub multiplied: Vec<Element>,
    /// Whether its results have the range of the narrow type.
    pub fits: Vec<bool>,
    /// Whether it is attention that may read narrow operands.
    pub is_flash: Vec<bool>,
}

impl Permits {
    pub fn of(graph: &Graph, target: &Target, accuracy: &Accuracy) -> Self {
        let stands_in = target.narrow == Element::FLOAT && target.passes == 1;
        let narrow = if stands_in { Element::HALF } else { target.narrow };
        let fits =
            if stands_in { bounds::fit_halves(graph) } else { vec![narrow != Element::FLOAT; graph.nodes.len()] };
        let may_round = |node: &Node, operands: usize| {
            node.inputs[..operands].iter().all(|view| fits[view.node]) && accuracy.target_for(node, target).passes == 1
        };
        let multiplied_in = |node: &Node| {
            let keeps_floats = || !may_round(node, 1) || !bounds::weights_fit_halves(graph, node);
            let is_float_product = node.convolution().is_some() && !codes::multiplies_codes(graph, node);
            if stands_in && is_float_product && keeps_floats() {
                Element::FLOAT
            } else {
                by_weights(graph, node, narrow)
            }
        };
        let mut multiplied: Vec<_> = graph.nodes.iter().map(multiplied_in).collect();
        for input in graph.nodes.iter().filter(|node| takes_logarithm(node)).flat_map(|node| &node.inputs) {
            if narrow == Element::HALF && matches!(graph[input.node].op, Op::Conv(_)) {
                multiplied[input.node] = Element::FLOAT;
            }
        }
        let is_flash = graph.nodes.iter().map(|node| flash::suits(node) && may_round(node, 3)).collect();
        Self { narrow, stands_in, multiplied, fits, is_flash }
    }
}

/// Half floats cannot hold every layer's weights.
fn by_weights(graph: &Graph, node: &Node, narrow: Element) -> Element {
    let fits = match &node.op {
        // All that a convolution of codes reads and writes keeps its type.
        _ if codes::multiplies_codes(graph, node) => return Element::Plain(graph[node.inputs[0].node].dtype),
        _ if narrow != Element::HALF => true,
        Op::Conv(conv) => {
            let fits = |weights| Weights::fit_halves(weights, &conv.epilogue, node.inputs.len() > 2);
            graph[node.inputs[1].node].constant().is_some_and(fits)
        }
        Op::QuantizedConv(op) => Weights::HALF_RANGE.contains(&greatest_weight(graph, node, op)),
        _ => true,
    };
    if fits { narrow } else { Element::FLOAT }
}

/// A bound on the weights that codes are unpacked to.
fn greatest_weight(graph: &Graph, node: &Node, op: &QuantizedConv) -> f32 {
    let scales = [QuantizedConv::SCALES, QuantizedConv::IMAGE_SCALES].map(|at| graph[node.inputs[at].node].constant());
    let bounds = scales.into_iter().chain([op.conv.epilogue.scale.as_ref()]).flatten().map(Tensor::bounds);
    bounds.map(|(least, greatest)| greatest.max(-least) as f32).product::<f32>() * (1 << op.codes.packing.bits) as f32
}

/// As of a mel spectrogram, whose smallest energies then count as much as its largest. Half floats would lose them.
/// The logarithm in a softplus undoes an exponential.
fn takes_logarithm(node: &Node) -> bool {
    let Op::Map(map) = &node.op else { return false };
    let has = |op: UnaryOp| map.expr.code.iter().any(|(instr, _)| matches!(*instr, Instr::Unary(own, _) if own == op));
    has(UnaryOp::Log) && !has(UnaryOp::Exp)
}

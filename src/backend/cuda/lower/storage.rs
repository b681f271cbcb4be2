//! Which float32 tensors are kept in 16 bits.
//!
//! Only feature maps are: what a convolution or attention reads, and what flows into that through pooling, joining and
//! plain element-wise steps. Whatever else a network computes, such as indices, box coordinates, statistics and the
//! residual sums of a transformer, stays wide. Under `tf32` only attention's operands can be narrow.

use super::accuracy::Accuracy;
use super::{bounds, codes, flash, map};
use crate::backend::cuda::element::Element;
use crate::backend::cuda::filters::Weights;
use crate::backend::cuda::target::Target;
use crate::graph::quantized::QuantizedConv;
use crate::graph::{DType, Graph, Instr, Layout, Map, Node, Op, Tensor, UnaryOp, View};

/// From so many queries and keys on, narrow attention saves more than a copy of its operands costs.
const LONG_SEQUENCE: usize = 128;

/// What a reader says to its input being narrow. The greatest of all readers' votes decides.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Vote {
    Indifferent,
    /// It would save traffic.
    For,
    /// It would cost precision that the reader's result keeps.
    Against,
    /// The reader would round it anyway.
    Needed,
    /// The reader's kernel takes floats only.
    Impossible,
}

fn is_plain(map: &Map) -> bool {
    map.expr
        .code
        .iter()
        .all(|(instr, dtype)| !matches!(instr, Instr::Gather { .. }) && matches!(dtype, DType::F32 | DType::Bool))
}

/// `is_narrow` says so of the reader's result.
fn vote(reader: &Node, is_narrow: bool, input: usize, source: &Node) -> Vote {
    let is_feature_map =
        matches!(source.op, Op::Conv(_) | Op::QuantizedConv(_) | Op::Pool(_)) || source.len() == reader.len();
    match &reader.op {
        Op::Conv(_) | Op::QuantizedConv(_) if input == 0 => Vote::Needed,
        Op::QuantizedConv(_) if is_narrow && input == QuantizedConv::RESIDUAL => Vote::For,
        Op::Conv(_) | Op::Pool(_) | Op::Concat { .. } if is_narrow => Vote::For,
        Op::Map(map) if map.reduction.is_some() && is_plain(map) => Vote::Indifferent,
        Op::Map(map) if is_narrow && is_plain(map) && is_feature_map && !matches!(source.op, Op::Map(_)) => Vote::For,
        Op::Conv(_) | Op::Pool(_) | Op::Concat { .. } | Op::Map(_) => Vote::Against,
        Op::Normalize { .. } if input == 0 && is_narrow && is_depthwise(source) => Vote::For,
        Op::Softmax { .. } | Op::Normalize { .. } if input == 0 => Vote::Against,
        _ => Vote::Impossible,
    }
}

/// With one filter a channel and no residual, the results are about as large as the inputs.
fn is_depthwise(node: &Node) -> bool {
    matches!((&node.op, &node.inputs[..]), (Op::Conv(_), [_, weights]) if weights.shape()[3] == 1)
}

/// The narrowest element that each node may multiply in.
pub fn multiplied(graph: &Graph, narrow: Element) -> Vec<Element> {
    let mut multiplied: Vec<_> = graph.nodes.iter().map(|node| by_weights(graph, node, narrow)).collect();
    for input in graph.nodes.iter().filter(|node| takes_logarithm(node)).flat_map(|node| &node.inputs) {
        if narrow == Element::HALF && matches!(graph[input.node].op, Op::Conv(_)) {
            multiplied[input.node] = Element::FLOAT;
        }
    }
    multiplied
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

/// For each node, whether it is attention that may read 16-bit operands. Half floats have the mantissa of `tf32`, and so
/// serve it too wherever they are sure to have the range.
pub fn narrow_attention(graph: &Graph, target: &Target, accuracy: &Accuracy) -> Vec<bool> {
    let may_be_narrow = |node: &Node| {
        let fit_halves = || node.inputs[..3].iter().all(|view| bounds::fits_halves(graph, view.node));
        target.narrow != Element::FLOAT || accuracy.target_for(node, target).passes == 1 && fit_halves()
    };
    graph.nodes.iter().map(|node| flash::suits(node) && may_be_narrow(node)).collect()
}

/// What each node is stored as, and what it may multiply in.
pub struct Storage {
    pub elements: Vec<Element>,
    pub multiplied: Vec<Element>,
}

/// Gives long attention copies of the operands that have to stay wide: inputs, outputs such as a prompt's keys, and
/// what other products read too. The nodes are then out of order.
pub fn copy_wide_operands(graph: &mut Graph, target: &Target, accuracy: &Accuracy) {
    let is_flash = narrow_attention(graph, target, accuracy);
    let is_long = |id: usize| graph[id].inputs[..2].iter().all(|view| view.shape()[2] >= LONG_SEQUENCE);
    let long: Vec<usize> = (0..graph.nodes.len()).filter(|&id| is_flash[id] && is_long(id)).collect();
    if long.is_empty() {
        return;
    }
    let multiplied = multiplied(graph, target.narrow);
    let elements = count_votes(graph, target.narrow, &multiplied, &is_flash);
    for id in long {
        // The results of a layer whose weights are out of range may be too.
        if graph[id].inputs[..3].iter().any(|view| multiplied[view.node] != target.narrow) {
            continue;
        }
        for input in 0..3 {
            let view = graph[id].inputs[input].clone();
            if elements[view.node] != Element::FLOAT {
                continue;
            }
            let layout = view.layout.without_repeats();
            let shape = layout.shape.to_vec();
            let copied = Layout::dense(&shape).repeated_to(view.shape());
            graph[id].inputs[input] = View { node: graph.nodes.len(), layout: copied };
            let op = Op::Map(Map { expr: map::identity(DType::F32), reduction: None });
            let inputs = vec![View { node: view.node, layout }];
            graph.nodes.push(Node { op, inputs, dtype: DType::F32, shape, layers: graph[id].layers.clone() });
        }
    }
}

/// `is_flash` is the [`narrow_attention`] from before any projections were merged.
pub fn choose(graph: &Graph, narrow: Element, mut is_flash: Vec<bool>) -> Storage {
    let multiplied = multiplied(graph, narrow);
    // Attention reads narrow operands only if all three can be. One that cannot may take others with it.
    loop {
        let elements = count_votes(graph, narrow, &multiplied, &is_flash);
        let is_mixed = |id: usize| {
            let is_wide = |input: &View| elements[input.node] == Element::FLOAT;
            is_flash[id] && (!flash::suits(&graph[id]) || graph[id].inputs[..3].iter().any(is_wide))
        };
        let mixed: Vec<usize> = (0..graph.nodes.len()).filter(|&id| is_mixed(id)).collect();
        if mixed.is_empty() {
            return Storage { elements, multiplied };
        }
        for id in mixed {
            is_flash[id] = false;
        }
    }
}

fn count_votes(graph: &Graph, narrow: Element, multiplied: &[Element], is_flash: &[bool]) -> Vec<Element> {
    let mut elements: Vec<_> = graph.nodes.iter().map(|node| Element::Plain(node.dtype)).collect();
    let mut votes = vec![Vote::Indifferent; graph.nodes.len()];
    for id in graph.results() {
        votes[id] = Vote::Impossible;
    }
    for (id, node) in graph.nodes.iter().enumerate().rev() {
        let can_store = match &node.op {
            Op::Conv(_) | Op::QuantizedConv(_) | Op::Pool(_) | Op::Concat { .. } => true,
            Op::Normalize { .. } | Op::Attention(_) => true,
            Op::Map(map) => map.reduction.is_none() || votes[id] == Vote::Needed,
            _ => false,
        };
        let in_range = multiplied[id] == narrow;
        let is_narrow =
            can_store && in_range && node.dtype == DType::F32 && matches!(votes[id], Vote::For | Vote::Needed);
        if is_narrow {
            elements[id] = if narrow == Element::FLOAT { Element::HALF } else { narrow };
        }
        for (input, view) in node.inputs.iter().enumerate() {
            let vote = match in_range {
                false => Vote::Impossible,
                true if is_flash[id] && input < 3 => Vote::Needed,
                true if narrow == Element::FLOAT => Vote::Impossible,
                true => vote(node, is_narrow, input, &graph[view.node]),
            };
            votes[view.node] = votes[view.node].max(vote);
        }
    }
    elements
}

//! Which float32 tensors are kept in 16 bits.
//!
//! Only feature maps are: what a convolution or attention reads, and what flows into that through pooling, joining and
//! plain element-wise steps. Whatever else a network computes, such as indices, box coordinates, statistics and the
//! residual sums of a transformer, stays wide.

use super::permits::Permits;
use super::{flash, map};
use crate::backend::cuda::element::Element;
use crate::graph::quantized::QuantizedConv;
use crate::graph::{DType, Graph, Instr, Layout, Map, Node, Op, View};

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

/// What each node is stored as, and what it may multiply in.
pub struct Storage {
    pub elements: Vec<Element>,
    pub multiplied: Vec<Element>,
}

/// Gives long attention copies of the operands that have to stay wide: inputs, outputs such as a prompt's keys, and
/// what other products read too. The nodes are then out of order.
pub fn copy_wide_operands(graph: &mut Graph, permits: &Permits) {
    let is_long = |id: usize| graph[id].inputs[..2].iter().all(|view| view.shape()[2] >= LONG_SEQUENCE);
    // The results of a layer whose weights are out of range may be too.
    let is_in_range =
        |id: usize| graph[id].inputs[..3].iter().all(|view| permits.multiplied[view.node] == permits.narrow);
    let long: Vec<usize> =
        (0..graph.nodes.len()).filter(|&id| permits.is_flash[id] && is_long(id) && is_in_range(id)).collect();
    let elements = if long.is_empty() { Vec::new() } else { count_votes(graph, permits) };
    for (id, input) in long.into_iter().flat_map(|id| (0..3).map(move |input| (id, input))) {
        let view = graph[id].inputs[input].clone();
        if elements[view.node] == permits.narrow {
            continue;
        }
        let layout = view.layout.without_repeats();
        let shape = layout.shape.to_vec();
        graph[id].inputs[input] =
            View { node: graph.nodes.len(), layout: Layout::dense(&shape).repeated_to(view.shape()) };
        let op = Op::Map(Map { expr: map::identity(DType::F32), reduction: None });
        let inputs = vec![View { node: view.node, layout }];
        graph.nodes.push(Node { op, inputs, dtype: DType::F32, shape, layers: graph[id].layers.clone() });
    }
}

pub fn choose(graph: &Graph, mut permits: Permits) -> Storage {
    // Attention reads narrow operands only if all three can be. One that cannot may take others with it.
    loop {
        let elements = count_votes(graph, &permits);
        let is_wide = |input: &View| elements[input.node] != permits.narrow;
        // Merging its projections may have moved the operands.
        let cannot = |node: &Node| !flash::suits(node) || node.inputs[..3].iter().any(is_wide);
        let mixed: Vec<usize> =
            (0..graph.nodes.len()).filter(|&id| permits.is_flash[id] && cannot(&graph[id])).collect();
        if mixed.is_empty() {
            return Storage { elements, multiplied: permits.multiplied };
        }
        for id in mixed {
            permits.is_flash[id] = false;
        }
    }
}

fn count_votes(graph: &Graph, permits: &Permits) -> Vec<Element> {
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
        let in_range = permits.multiplied[id] == permits.narrow;
        let may_be_narrow = can_store && in_range && permits.fits[id] && node.dtype == DType::F32;
        let is_narrow = may_be_narrow && matches!(votes[id], Vote::For | Vote::Needed);
        if is_narrow {
            elements[id] = permits.narrow;
        }
        for (input, view) in node.inputs.iter().enumerate() {
            let is_residual = matches!(node.op, Op::Conv(_)) && input == node.residual_position();
            let vote = match vote(node, is_narrow, input, &graph[view.node]) {
                _ if permits.is_flash[id] && input < 3 => Vote::Needed,
                // Where a transformer normalises its sums, each residual is the rounded operand of a product too.
                _ if permits.stands_in && is_residual => Vote::Against,
                Vote::Against if permits.stands_in => Vote::Impossible,
                _ if !in_range => Vote::Impossible,
                vote => vote,
            };
            votes[view.node] = votes[view.node].max(vote);
        }
    }
    elements
}

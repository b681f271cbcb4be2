//! Which float32 tensors are kept in 16 bits.
//!
//! Only feature maps are: what a convolution reads, and what flows into that through pooling, joining and plain
//! element-wise steps. Whatever else a network computes, such as indices, box coordinates and statistics, stays wide.

use std::collections::HashMap;

use crate::backend::cuda::element::Element;
use crate::graph::{DType, Graph, Instr, Map, Node, Op, Tensor};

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

fn vote(reader: &Node, is_narrow: bool, input: usize, source: &Node) -> Vote {
    let is_feature_map = matches!(source.op, Op::Conv(_) | Op::Pool(_)) || source.len() == reader.len();
    match &reader.op {
        Op::Conv(_) if input == 0 => Vote::Needed,
        Op::Conv(_) | Op::Pool(_) | Op::Concat { .. } if is_narrow => Vote::For,
        Op::Map(map) if map.reduction.is_some() && is_plain(map) => Vote::Indifferent,
        Op::Map(map) if is_narrow && is_plain(map) && is_feature_map && !matches!(source.op, Op::Map(_)) => Vote::For,
        Op::Conv(_) | Op::Pool(_) | Op::Concat { .. } | Op::Map(_) => Vote::Against,
        Op::Softmax { .. } | Op::Normalize { .. } if input == 0 => Vote::Against,
        _ => Vote::Impossible,
    }
}

fn greatest_magnitude(tensor: &Tensor) -> f32 {
    f32::from_bits(tensor.elements::<f32>().iter().map(|x| x.abs().to_bits()).max().unwrap_or(0))
}

/// For each node, the narrowest element that it may multiply in: half floats cannot hold every layer's weights.
pub fn multiplied(graph: &Graph, narrow: Element) -> Vec<Element> {
    let mut magnitudes = HashMap::new();
    let element = |node: &Node| {
        let (Op::Conv(conv), Element::HALF) = (&node.op, narrow) else { return narrow };
        let weights = node.inputs[1].node;
        let measure = || graph[weights].constant().filter(|t| t.dtype() == DType::F32).map_or(1.0, greatest_magnitude);
        let scale = conv.epilogue.scale.as_ref().map_or(1.0, greatest_magnitude);
        if (1e-4..6e4).contains(&(*magnitudes.entry(weights).or_insert_with(measure) * scale)) {
            narrow
        } else {
            Element::FLOAT
        }
    };
    graph.nodes.iter().map(element).collect()
}

/// The element of each node, given what [`multiplied`] found.
pub fn choose(graph: &Graph, narrow: Element, multiplied: &[Element]) -> Vec<Element> {
    let mut elements: Vec<_> = graph.nodes.iter().map(|node| Element::Plain(node.dtype)).collect();
    let mut votes = vec![Vote::Indifferent; graph.nodes.len()];
    for id in graph.results() {
        votes[id] = Vote::Impossible;
    }
    for (id, node) in graph.nodes.iter().enumerate().rev() {
        let can_store = match &node.op {
            Op::Conv(_) | Op::Pool(_) | Op::Concat { .. } | Op::Normalize { .. } | Op::Attention { .. } => true,
            Op::Map(map) => map.reduction.is_none() || votes[id] == Vote::Needed,
            _ => false,
        };
        let in_range = multiplied[id] == narrow;
        let is_narrow =
            can_store && in_range && node.dtype == DType::F32 && matches!(votes[id], Vote::For | Vote::Needed);
        if is_narrow {
            elements[id] = narrow;
        }
        for (input, view) in node.inputs.iter().enumerate() {
            let vote = if in_range { vote(node, is_narrow, input, &graph[view.node]) } else { Vote::Impossible };
            votes[view.node] = votes[view.node].max(vote);
        }
    }
    elements
}

//! Which float32 tensors are kept in 16 bits.
//!
//! Only feature maps are: what a convolution reads, and what flows into that through pooling, joining and plain
//! element-wise steps. Whatever else a network computes, such as indices, box coordinates and statistics, stays wide.

use crate::backend::cuda::element::Element;
use crate::graph::{DType, Graph, Instr, Map, Node, Op};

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

/// The element of each node.
pub fn choose(graph: &Graph, narrow: Element) -> Vec<Element> {
    let mut elements: Vec<_> = graph.nodes.iter().map(|node| Element::Plain(node.dtype)).collect();
    let mut votes = vec![Vote::Indifferent; graph.nodes.len()];
    graph.results().for_each(|id| votes[id] = Vote::Impossible);
    for (id, node) in graph.nodes.iter().enumerate().rev() {
        let can_store = match &node.op {
            Op::Conv(_) | Op::Pool(_) | Op::Concat { .. } | Op::Normalize { .. } | Op::Attention { .. } => true,
            Op::Map(map) => map.reduction.is_none() || votes[id] == Vote::Needed,
            _ => false,
        };
        let is_narrow = can_store && node.dtype == DType::F32 && matches!(votes[id], Vote::For | Vote::Needed);
        if is_narrow {
            elements[id] = narrow;
        }
        for (input, view) in node.inputs.iter().enumerate() {
            votes[view.node] = votes[view.node].max(vote(node, is_narrow, input, &graph[view.node]));
        }
    }
    elements
}

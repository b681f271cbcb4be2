//! Which products keep float32's accuracy although `tf32` permits rounding.

use std::borrow::Cow;

use crate::backend::cuda::element::Element;
use crate::backend::cuda::operand::four;
use crate::backend::cuda::target::{Path, Target};
use crate::graph::{Graph, Node, Op};

/// The longest ranking whose scores are usually far apart, such as a classifier's best labels.
const SHORT_RANKING: usize = 10;
/// Up to so many products for each float that it reads or writes, a layer spends much of its time on memory.
const THIN_PRODUCTS: usize = 100;
/// Sums of up to so many terms are one step of the tensor cores, so their time is that of moving the data.
const SHALLOW_DEPTH: usize = 8;

pub struct Accuracy {
    /// Rounding would reorder the nearly equal scores of a detector, and so change which boxes it finds.
    ranks: bool,
    /// The bottlenecks between depthwise layers cancel large sums, which magnifies each rounding many times.
    has_bottlenecks: bool,
}

impl Accuracy {
    pub fn of(graph: &Graph) -> Self {
        let is_depthwise =
            |node: &Node| matches!(&node.op, Op::Conv(conv) if conv.groups > 1) && node.inputs[1].shape()[3] == 1;
        Self { ranks: ranks_products(graph), has_bottlenecks: graph.nodes.iter().any(is_depthwise) }
    }

    /// What a node is lowered for. A 16-bit precision asks for speed, and gives none up but for positions.
    pub fn target_for<'a>(&self, node: &Node, target: &'a Target) -> Cow<'a, Target> {
        let is_sensitive = match target.narrow {
            Element::FLOAT => self.ranks || is_shallow(node) || self.has_bottlenecks && is_thin(node),
            _ => matches!(node.op, Op::MatMul) && is_shallow(node),
        };
        if is_sensitive && target.passes == 1 {
            return Cow::Owned(Target { path: Path::Mma, passes: 3, ..target.clone() });
        }
        Cow::Borrowed(target)
    }
}

/// Such products transform coordinates and positions, of which ten bits would lose whole units.
fn is_shallow(node: &Node) -> bool {
    match node.op {
        Op::Conv(_) => node.inputs[1].shape()[1..].iter().product::<usize>() <= SHALLOW_DEPTH,
        Op::MatMul => node.inputs[0].shape().last().is_some_and(|&depth| depth <= SHALLOW_DEPTH),
        _ => false,
    }
}

fn is_thin(node: &Node) -> bool {
    matches!(node.op, Op::Conv(_)) && {
        let [filters, rows, columns, channels] = four(node.inputs[1].shape());
        filters * rows * columns * channels <= THIN_PRODUCTS * (filters + channels)
    }
}

fn ranks_products(graph: &Graph) -> bool {
    let mut follows_product = Vec::with_capacity(graph.nodes.len());
    for node in &graph.nodes {
        let follows = node.inputs.iter().any(|input| follows_product[input.node]);
        let ranks = matches!(node.op, Op::Nms(_) | Op::SelectBoxes(_))
            || matches!(node.op, Op::Sort { .. }) && node.shape[1] > SHORT_RANKING;
        if follows && ranks {
            return true;
        }
        follows_product
            .push(follows || matches!(node.op, Op::Conv(_) | Op::QuantizedConv(_) | Op::MatMul | Op::Attention(_)));
    }
    false
}

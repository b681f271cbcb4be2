//! Has normalisations, products and attention write their rows where later copies would put them. Swin shifts its
//! tokens and cuts them into windows before each attention, and undoes that before it adds the residual.

use std::collections::HashMap;

use crate::backend::cuda::conv::Layer;
use crate::backend::cuda::row_order::{Axis, RowOrder};
use crate::graph::{BinaryOp, DType, Graph, Instr, Layout, Map, Node, NodeId, Op, View, Window, coalesce};

/// Shorter rows would be scattered in pieces of less than a cache sector or two.
const LEAST_ROW: usize = 16;
/// The kernels count rows in 32 bits.
const MOST_ROWS: usize = 1 << 30;

/// Where a copy of `view` puts each row of its source, if it moves whole rows and each of them once.
fn transposition(graph: &Graph, view: &View, row: usize) -> Option<Vec<Axis>> {
    let mut merged = [view.layout.clone()];
    coalesce(&mut merged, view.layout.rank());
    let [mut source] = merged;
    let last = source.rank().checked_sub(1)?;
    let has_rows = source.strides[last] == 1 && source.shape[last].is_multiple_of(row);
    let order = source.memory_order();
    if !has_rows || !graph.is_whole(&View { node: view.node, layout: source.permuted(&order) }) {
        return None;
    }
    source.shape[last] /= row;
    let target = Layout::dense(&source.shape).permuted(&order);
    Some(target.axes().rev().map(|(size, stride)| Axis { size, shift: 0, stride: stride as usize }).collect())
}

/// The same for a concatenation of the end of an axis with its start.
fn rotation(graph: &Graph, node: &Node, axis: usize, row: usize) -> Option<Vec<Axis>> {
    let [end, start] = &node.inputs[..] else { return None };
    let whole = Layout::dense(&node.shape);
    let inner = whole.strides[axis] as usize;
    let is_part = |view: &View, first: usize| {
        let keeps_strides =
            view.layout.axes().zip(&whole.strides).all(|((size, own), &stride)| size == 1 || own == stride);
        keeps_strides && view.layout.offset == (first * inner) as isize
    };
    let is_one_source = end.node == start.node && graph[end.node].len() == node.len();
    let size = node.shape[axis];
    (is_one_source && is_part(start, 0) && is_part(end, start.shape()[axis]) && inner.is_multiple_of(row)).then(|| {
        vec![
            Axis { size: inner / row, shift: 0, stride: 1 },
            Axis { size, shift: end.shape()[axis], stride: inner / row },
            Axis { size: node.len() / inner / size, shift: 0, stride: size * inner / row },
        ]
    })
}

/// The two terms of a node that only adds them.
fn terms(node: &Node) -> Option<[&View; 2]> {
    let Op::Map(Map { expr, reduction: None }) = &node.op else { return None };
    match expr.code[..] {
        [(Instr::Load(a), _), (Instr::Load(b), _), (Instr::Binary(BinaryOp::Add, 0, 1), _)] => {
            Some([&node.inputs[a], &node.inputs[b]])
        }
        _ => None,
    }
}

/// `writer` as it is once it does the work of `reader` too, and its order then.
fn absorb(graph: &Graph, writer: NodeId, order: &RowOrder, reader: &Node) -> Option<(Node, RowOrder)> {
    let node = &graph[writer];
    let takes_residual = match &node.op {
        Op::Normalize { .. } | Op::Attention(_) => false,
        Op::Conv(conv) if conv.window == [Window::POINT; 2] && conv.groups == 1 && node.inputs.len() == 2 => {
            conv.epilogue.activation.is_none() && conv.epilogue.slopes.is_none()
        }
        _ => return None,
    };
    let row = *node.shape.last().filter(|&&row| row >= LEAST_ROW && node.len() / row < MOST_ROWS)?;
    let mut residual = None;
    let axes = match (&reader.op, reader.copied_view()) {
        (Op::Concat { axis }, _) => rotation(graph, reader, *axis, row)?,
        (_, Some(view)) if view.node == writer => transposition(graph, view, row)?,
        _ => {
            let [a, b] = terms(reader).filter(|_| takes_residual)?;
            let (own, other) = if a.node == writer { (a, b) } else { (b, a) };
            let is_residual = other.node != writer && other.layout.is_dense() && graph[other.node].dtype == DType::F32;
            residual = Some(is_residual.then(|| other.clone())?);
            transposition(graph, own, row)?
        }
    };
    let order = order.then(axes).filter(|order| !order.is_identity())?;
    let mut absorbing = Node { layers: reader.layers.clone(), ..node.clone() };
    absorbing.inherit_layers(node);
    absorbing.inputs.extend(residual);
    Some((absorbing, order))
}

/// Moves each writer to the place of the last reader that it absorbs, and returns the orders by those places.
/// `fused` are the convolutions that compute a depthwise one.
pub fn fuse(graph: &mut Graph, fused: &HashMap<NodeId, Layer>) -> HashMap<NodeId, RowOrder> {
    let readers = graph.reader_counts();
    let mut orders = HashMap::new();
    for id in 0..graph.nodes.len() {
        if !matches!(graph[id].op, Op::Map(_) | Op::Concat { .. }) || graph[id].dtype != DType::F32 {
            continue;
        }
        for writer in
            graph[id].sources().into_iter().filter(|writer| readers[*writer] == 1 && !fused.contains_key(writer))
        {
            let order = orders.get(&writer).cloned().unwrap_or_default();
            if let Some((absorbing, order)) = absorb(graph, writer, &order, &graph[id]) {
                graph[id] = absorbing;
                graph[writer].retire();
                orders.remove(&writer);
                orders.insert(id, order);
                break;
            }
        }
    }
    orders
}

//! Lets a large batch start on its first samples while the rest are uploaded: the first layers are repeated for each
//! quarter of the batch, and their results joined in place.

use std::ops::Range;

use crate::backend::cuda::buffer::{SLICED_BYTES, SLICES};
use crate::graph::quantized::QuantizedConv;
use crate::graph::{Graph, Instr, Layout, Node, NodeId, Op, View, Window};

/// The pixels that a slice of a layer must have to fill a large card.
const LEAST_PIXELS: usize = 16_000;
/// Bounds the extra launches.
const MOST_NODES: usize = 48;
// Rates of an H100 on PCIe 5, from profiles of whole networks. They only set how many layers are repeated.
const UPLOADED_BYTES_PER_MICROSECOND: f64 = 30e3;
const MOVED_ELEMENTS_PER_MICROSECOND: f64 = 700e3;
const PRODUCTS_PER_MICROSECOND: f64 = 220e6;
const LAUNCH_MICROS: f64 = 3.0;

pub struct Slicing {
    /// The index of the input that arrives in slices.
    pub input: usize,
    /// The last node of each slice but the last, which runs on into the rest of the network.
    pub ends: Vec<NodeId>,
}

/// The axis that holds the samples, perhaps merged with their rows: the first of more than one element.
fn batch_axis(shape: &[usize]) -> usize {
    shape.iter().position(|&size| size > 1).unwrap_or(0)
}

/// The part of a view that belongs to some of the samples of a batch.
fn samples_of(layout: &Layout, samples: &Range<usize>, batch: usize) -> Layout {
    let axis = batch_axis(&layout.shape);
    let per_sample = layout.shape[axis] / batch;
    let mut part = layout.clone();
    part.shape[axis] = samples.len() * per_sample;
    part.offset += (samples.start * per_sample) as isize * layout.strides[axis];
    part
}

/// Whether each sample of the view picks from that sample alone of a buffer of `len` elements.
fn keeps_samples_apart(layout: &Layout, batch: usize, len: usize) -> bool {
    let sample = (len / batch) as isize;
    let Some((size, stride)) = layout.axes().nth(batch_axis(&layout.shape)) else { return false };
    size.is_multiple_of(batch) && (size / batch) as isize * stride == sample && {
        let (low, high) = samples_of(layout, &(0..1), batch).bounds();
        low >= 0 && high < sample
    }
}

/// Whether the node's input with this index serves all samples alike.
fn is_weight(node: &Node, index: usize) -> bool {
    matches!(
        (&node.op, index),
        (Op::Conv(_), 1) | (Op::QuantizedConv(_), 1..QuantizedConv::RESIDUAL) | (Op::Normalize { .. }, 1 | 2)
    )
}

/// Whether each sample of the result needs only that sample of the operands.
fn is_separable(node: &Node, batch: usize) -> bool {
    let axis = batch_axis(&node.shape);
    let has_samples = node.shape.get(axis).is_some_and(|size| size.is_multiple_of(batch)) && !node.is_empty();
    let is_pointwise = node.convolution().is_some_and(|conv| conv.window == [Window::POINT; 2]);
    has_samples
        && match &node.op {
            Op::Conv(_) | Op::QuantizedConv(_) => axis == 0 || axis < 3 && is_pointwise,
            Op::Pool(_) | Op::Normalize { .. } | Op::Attention(_) => axis == 0,
            Op::Map(map) => !map.expr.code.iter().any(|(instr, _)| matches!(instr, Instr::Gather { .. })),
            Op::Concat { axis: joined } => *joined > axis,
            _ => false,
        }
}

/// Whether slices of the node run about as efficiently as the whole. Squeeze-and-excite's layers of one pixel a sample
/// cost a launch either way.
fn is_worth_slicing(node: &Node, batch: usize) -> bool {
    let (Op::Conv(_) | Op::QuantizedConv(_) | Op::Pool(_)) = node.op else { return true };
    let pixels: usize = node.shape[..3].iter().product();
    pixels >= SLICES * LEAST_PIXELS || pixels == batch && node.inputs[0].layout.len() < LEAST_PIXELS
}

/// A rough time for all slices of a node.
fn micros(node: &Node) -> f64 {
    let terms = match node.op {
        Op::Conv(_) => node.inputs[1].shape()[1..].iter().product(),
        Op::QuantizedConv(ref op) => op.codes.layout.shape[1..].iter().product(),
        Op::Attention(_) => 2 * node.inputs[1].shape()[2],
        _ => 0,
    };
    let moved = node.len() + node.inputs.iter().map(|view| view.layout.distinct_len()).sum::<usize>();
    let multiplying = node.len() as f64 * terms as f64 / PRODUCTS_PER_MICROSECOND;
    SLICES as f64 * LAUNCH_MICROS + multiplying.max(moved as f64 / MOVED_ELEMENTS_PER_MICROSECOND)
}

/// The first nodes that compute each sample of `input` on its own, as many as take about as long as its upload.
fn head(graph: &Graph, input: NodeId, batch: usize) -> Vec<NodeId> {
    let results = graph.result_indices();
    let upload_bytes = graph[input].len() * graph[input].dtype.size();
    let mut micros_left = upload_bytes as f64 / UPLOADED_BYTES_PER_MICROSECOND;
    let mut head = Vec::new();
    for (id, node) in graph.nodes.iter().enumerate().filter(|&(id, _)| results[id].is_none()) {
        if micros_left <= 0.0 || head.len() == MOST_NODES {
            break;
        }
        let is_sliced = |view: &View| view.node == input || head.contains(&view.node);
        let reads_samples = |(index, view): (usize, &View)| match graph[view.node].constant() {
            Some(_) => is_weight(node, index) || node.convolution().is_none(),
            None if is_weight(node, index) => false,
            None => is_sliced(view) && keeps_samples_apart(&view.layout, batch, graph[view.node].len()),
        };
        if node.inputs.iter().any(is_sliced)
            && is_separable(node, batch)
            && is_worth_slicing(node, batch)
            && node.inputs.iter().enumerate().all(reads_samples)
        {
            head.push(id);
            micros_left -= micros(node);
        }
    }
    // A copy, a depthwise layer or a projection at the end would lose the reader that it fuses with.
    let attention = || graph.nodes.iter().filter(|node| matches!(node.op, Op::Attention(_)));
    let can_end = |&id: &NodeId| match graph[id].op {
        Op::Conv(ref conv) if conv.groups == 1 => {
            !attention().any(|node| node.inputs.iter().any(|view| view.node == id))
        }
        Op::QuantizedConv(_) | Op::Pool(_) | Op::Concat { .. } => true,
        _ => false,
    };
    head.truncate(head.iter().rposition(can_end).map_or(0, |last| last + 1));
    head
}

pub fn slice_batch(graph: &mut Graph) -> Option<Slicing> {
    let (input, port) = graph.inputs.iter().enumerate().max_by_key(|(_, input)| input.port.byte_len())?;
    let batch =
        port.port.shape.first().copied().filter(|&batch| batch >= SLICES && port.port.byte_len() >= SLICED_BYTES)?;
    if graph.nodes.iter().any(|node| matches!(node.op, Op::Append { .. })) {
        return None;
    }
    let head = head(graph, port.node, batch);
    if !head.iter().any(|&id| graph[id].convolution().is_some()) {
        return None;
    }
    let old = std::mem::take(&mut graph.nodes);
    let mut new_ids = vec![usize::MAX; old.len()];
    let add = |nodes: &mut Vec<Node>, node: Node| {
        nodes.push(node);
        nodes.len() - 1
    };
    for (id, node) in old.iter().enumerate().filter(|(_, node)| !node.is_computed()) {
        new_ids[id] = add(&mut graph.nodes, node.clone());
    }

    let mut pieces = vec![Vec::new(); head.len()];
    let mut ends = Vec::new();
    for slice in 0..SLICES {
        let samples = batch * slice / SLICES..batch * (slice + 1) / SLICES;
        for (&id, pieces) in head.iter().zip(&mut pieces) {
            let mut node = old[id].clone();
            for (index, view) in node.inputs.iter_mut().enumerate() {
                if !is_weight(&old[id], index) {
                    // What a slice computes starts at its own first sample.
                    let own = if old[view.node].is_computed() { 0..samples.len() } else { samples.clone() };
                    view.layout = samples_of(&view.layout, &own, batch);
                }
                view.node = new_ids[view.node];
            }
            node.shape = samples_of(&Layout::dense(&node.shape), &samples, batch).shape.to_vec();
            let layout = Layout::dense(&node.shape);
            new_ids[id] = add(&mut graph.nodes, node);
            pieces.push(View { node: new_ids[id], layout });
        }
        ends.extend((slice + 1 < SLICES).then_some(graph.nodes.len() - 1));
    }

    let rest = || old.iter().enumerate().filter(|(id, node)| node.is_computed() && !head.contains(id));
    for (&id, inputs) in head.iter().zip(pieces) {
        if rest().any(|(_, node)| node.inputs.iter().any(|view| view.node == id)) {
            new_ids[id] = add(
                &mut graph.nodes,
                Node { op: Op::Concat { axis: batch_axis(&old[id].shape) }, inputs, ..old[id].clone() },
            );
        }
    }
    for (id, node) in rest() {
        let mut node = node.clone();
        for view in &mut node.inputs {
            view.node = new_ids[view.node];
        }
        new_ids[id] = add(&mut graph.nodes, node);
    }
    for input in &mut graph.inputs {
        input.node = new_ids[input.node];
    }
    for id in graph.results_mut() {
        *id = new_ids[*id];
    }
    Some(Slicing { input, ends })
}

//! Lets a large batch start on its first samples while the rest are uploaded: the first layers are repeated for each
//! quarter of the batch, and their results joined in place.

use crate::backend::cuda::buffer::{SLICED_BYTES, SLICES};
use crate::graph::{Conv, Graph, Instr, Layout, Node, NodeId, Op, View};

/// The pixels that a slice of a layer must have to fill a large card.
const LEAST_PIXELS: usize = 16_000;
/// Bounds the extra launches.
const MOST_NODES: usize = 24;

pub struct Slicing {
    /// The index of the input that arrives in slices.
    pub input: usize,
    /// The last node of each slice but the last, which runs on into the rest of the network.
    pub ends: Vec<NodeId>,
}

/// Whether each index of the view's first axis picks from that sample alone of a buffer of `len` elements.
fn keeps_samples_apart(layout: &Layout, batch: usize, len: usize) -> bool {
    let sample = (len / batch) as isize;
    layout.axes().next() == Some((batch, sample)) && {
        let (low, high) = layout.bounds();
        low >= 0 && high < sample * batch as isize && high - sample * (batch as isize - 1) < sample
    }
}

/// The nodes that compute each sample of `input` on its own, on large images.
fn head(graph: &Graph, input: NodeId, batch: usize) -> Vec<NodeId> {
    let results = graph.result_indices();
    let mut head = Vec::new();
    for (id, node) in graph.nodes.iter().enumerate().filter(|&(id, _)| results[id].is_none()) {
        let is_sliced = |view: &View| view.node == input || head.contains(&view.node);
        let is_separable = match &node.op {
            Op::Conv(_) | Op::Pool(_) => node.shape[..3].iter().product::<usize>() >= SLICES * LEAST_PIXELS,
            Op::Map(map) => !map.expr.code.iter().any(|(instr, _)| matches!(instr, Instr::Gather { .. })),
            Op::Concat { axis } => *axis > 0,
            _ => false,
        };
        let reads_samples = |(index, view): (usize, &View)| match graph[view.node].constant() {
            Some(_) => matches!(node.op, Op::Map(_)) || matches!(node.op, Op::Conv(_)) && index == 1,
            None => is_sliced(view) && keeps_samples_apart(&view.layout, batch, graph[view.node].len()),
        };
        let fits = is_separable && node.shape.first() == Some(&batch) && node.inputs.iter().any(is_sliced);
        if fits && node.inputs.iter().enumerate().all(reads_samples) && head.len() < MOST_NODES {
            head.push(id);
        }
    }
    // A copy or a depthwise layer at the end would lose the reader that it fuses with.
    let can_end = |op: &Op| matches!(op, Op::Conv(Conv { groups: 1, .. }) | Op::Pool(_) | Op::Concat { .. });
    head.truncate(head.iter().rposition(|&id| can_end(&graph[id].op)).map_or(0, |last| last + 1));
    head
}

pub fn slice_batch(graph: &mut Graph) -> Option<Slicing> {
    let (input, port) = graph.inputs.iter().enumerate().max_by_key(|(_, input)| input.port.byte_len())?;
    let batch =
        port.port.shape.first().copied().filter(|&batch| batch >= SLICES && port.port.byte_len() >= SLICED_BYTES)?;
    let head = head(graph, port.node, batch);
    if !head.iter().any(|&id| matches!(graph[id].op, Op::Conv(_))) {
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
        let first = batch * slice / SLICES;
        let end = batch * (slice + 1) / SLICES;
        for (&id, pieces) in head.iter().zip(&mut pieces) {
            let mut node = old[id].clone();
            let weights = matches!(node.op, Op::Conv(_)).then_some(1);
            for (index, view) in node.inputs.iter_mut().enumerate() {
                if Some(index) != weights {
                    view.layout.shape[0] = end - first;
                    view.layout.offset +=
                        if old[view.node].is_computed() { 0 } else { first as isize * view.layout.strides[0] };
                }
                view.node = new_ids[view.node];
            }
            node.shape[0] = end - first;
            let layout = Layout::dense(&node.shape);
            new_ids[id] = add(&mut graph.nodes, node);
            pieces.push(View { node: new_ids[id], layout });
        }
        ends.extend((slice + 1 < SLICES).then_some(graph.nodes.len() - 1));
    }

    let rest = || old.iter().enumerate().filter(|(id, node)| node.is_computed() && !head.contains(id));
    for (&id, inputs) in head.iter().zip(pieces) {
        if rest().any(|(_, node)| node.inputs.iter().any(|view| view.node == id)) {
            new_ids[id] = add(&mut graph.nodes, Node { op: Op::Concat { axis: 0 }, inputs, ..old[id].clone() });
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

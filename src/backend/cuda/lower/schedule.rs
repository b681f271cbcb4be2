//! When each node runs. Nodes that share a step run side by side; steps are cut into segments, after each of which
//! the results so far go to the host.

use crate::backend::cuda::buffer::SMALL_BYTES;
use crate::graph::{Graph, NodeId, Op};

/// How many steps a node may move ahead of its place in the graph, which was chosen to keep little memory alive.
const REACH: usize = 8;
/// The bytes that the rest of a run must write, counting each kernel as `KERNEL_BYTES`, for a small output to be
/// worth a segment. Either is about 30 us, several times what a segment costs.
const LONG_BYTES: usize = 16 << 20;
const KERNEL_BYTES: usize = 1 << 20;
/// Keeps the graphs of long unrolled networks at a size that the driver builds quickly.
const MOST_STEPS: usize = 2048;

pub struct Schedule {
    /// For each node, from 1 on. One that launches nothing has the last step of its inputs.
    pub steps: Vec<usize>,
    /// The last step of each segment.
    pub segment_ends: Vec<usize>,
}

pub fn schedule(graph: &Graph, breaks: &[NodeId], launches: impl Fn(NodeId) -> bool) -> Schedule {
    let bytes = |id: NodeId| graph[id].len() * graph[id].dtype.size();
    let work = |id: NodeId| if launches(id) { bytes(id).min(LONG_BYTES) + KERNEL_BYTES } else { 0 };
    let mut work_left: u64 = (0..graph.nodes.len()).map(|id| work(id) as u64).sum();
    let mut is_output = vec![false; graph.nodes.len()];
    // A cache does not go to the host.
    for output in graph.outputs.iter().filter(|output| !matches!(graph[output.node].op, Op::Append { .. })) {
        is_output[output.node] = true;
    }
    let mut steps = Vec::with_capacity(graph.nodes.len());
    let mut segment_ends = Vec::new();
    let mut latest = 0usize;
    for (id, node) in graph.nodes.iter().enumerate() {
        let ready = node.inputs.iter().map(|input| steps[input.node]).max().unwrap_or(0);
        let floor = segment_ends.last().copied().unwrap_or(0);
        steps.push(if launches(id) { ready.max(floor).max(latest.saturating_sub(REACH)) + 1 } else { ready });
        latest = latest.max(steps[id]);
        work_left -= work(id) as u64;
        let pays = work_left >= LONG_BYTES as u64 || bytes(id) > SMALL_BYTES && work_left > 0;
        if is_output[id] && pays && latest > floor || breaks.contains(&id) || latest - floor >= MOST_STEPS {
            segment_ends.push(latest);
        }
    }
    segment_ends.push(usize::MAX);
    Schedule { steps, segment_ends }
}

//! Attention's masks. One that many heads or layers share is summed up once, by `mask_summary.cu`. The kernels then skip
//! the keys that it hides, and read a bit for each of the others.

use std::collections::{HashMap, HashSet};

use super::attention::MOST_FEW_QUERIES;
use crate::Result;
use crate::backend::cuda::kernel::Kernel;
use crate::backend::cuda::launch::{Launch, Params};
use crate::backend::cuda::operand::{Operand, four};
use crate::graph::{DType, Expr, Graph, Instr, Layout, Map, Node, NodeId, Op, Scalar, View};

/// Positions among attention's inputs.
pub const MASK: usize = 3;
pub const SUMMARY: usize = 4;
/// Of a `StoredTile`: its queries, its keys and its size in int64.
const STRIP_QUERIES: usize = 16;
const STRIP_KEYS: usize = 128;
const TILE_WORDS: usize = 34;
/// Summing a mask up takes about as long as reading it for so many heads.
const LEAST_USES: usize = 4;

/// If the node is attention.
fn split_inputs(node: &Node) -> Option<(&[View], &[View])> {
    let Op::Attention(op) = node.op else { return None };
    Some(op.split_slack(&node.inputs))
}

/// Its inputs are the mask and perhaps the slack. No primitive computes it: a gather stands in, which no pass moves or fuses.
fn summary_node(graph: &Graph, inputs: Vec<View>) -> Node {
    let [batch, heads, queries, _] = four(&inputs[0].layout.without_repeats().shape);
    let tiles = inputs[0].shape()[3].div_ceil(STRIP_KEYS);
    let mut expr = Expr::default();
    let offset = expr.push(Instr::Const(Scalar::Int(0)), DType::I64);
    expr.push(Instr::Gather { input: 0, offset }, DType::I64);
    Node {
        op: Op::Map(Map { expr, reduction: None }),
        dtype: DType::I64,
        shape: vec![batch, heads, queries.div_ceil(STRIP_QUERIES), tiles * TILE_WORDS],
        layers: graph[inputs[0].node].layers.clone(),
        inputs,
    }
}

/// Leaves out the masks that are constant zeros, and gives attention a summary where that pays. The nodes are then out
/// of order.
pub fn prepare(graph: &mut Graph) {
    let mut uses = HashMap::<Vec<View>, usize>::new();
    let mut masked = Vec::new();
    for id in 0..graph.nodes.len() {
        let Some(([_, _, _, mask], slack)) = split_inputs(&graph[id]) else { continue };
        let [_, heads, queries, _] = four(mask.shape());
        if graph[mask.node].constant().is_some_and(|tensor| tensor.greatest_magnitude() == 0.0) {
            graph[id].inputs.remove(MASK);
        } else if queries > MOST_FEW_QUERIES {
            let inputs: Vec<View> = [mask].into_iter().chain(slack).cloned().collect();
            *uses.entry(inputs.clone()).or_default() += if mask.layout.strides[1] == 0 { heads } else { 1 };
            masked.push((id, inputs));
        }
    }
    let mut summaries = HashMap::new();
    for (id, inputs) in masked.into_iter().filter(|(_, inputs)| uses[inputs] >= LEAST_USES) {
        let node = *summaries.entry(inputs).or_insert_with_key(|inputs| {
            graph.nodes.push(summary_node(graph, inputs.clone()));
            graph.nodes.len() - 1
        });
        let layout = Layout::dense(&graph[node].shape);
        graph[id].inputs.insert(SUMMARY, View { node, layout });
    }
}

/// The nodes that `prepare` has added.
pub fn summaries(graph: &Graph) -> HashSet<NodeId> {
    graph.nodes.iter().filter_map(|node| Some(split_inputs(node)?.0.get(SUMMARY)?.node)).collect()
}

/// `inputs` are the mask and perhaps the slack.
pub fn sum_up(inputs: &[Operand], out: &Operand) -> Result<Launch> {
    let mask = &inputs[0];
    let [batch, heads, strips, _] = four(&out.layout.shape);
    let mut params = Params::default();
    params.pointer(out.address()).pointer(mask.address()).pointer(inputs.get(1).map(Operand::address));
    params
        .longs(mask.layout.strides.iter().copied())
        .divisors([strips, heads])
        .ints(mask.layout.shape[2..].iter().copied());
    Ok(Launch::new(Kernel::new("mask_summary"), params, [batch * heads * strips, 1, 1], [256, 1])?
        .labelled("mask summary"))
}

/// Adds the `MaskSummary` to a kernel's parameters.
pub fn describe_summary(summary: Option<&Operand>, params: &mut Params) {
    let none = Layout::dense(&[1; 4]);
    let layout = summary.map_or(&none, |summary| &summary.layout);
    let [batch, head, strip, _] =
        four(&layout.repeated_to(&layout.shape).strides).map(|stride| stride as usize / TILE_WORDS);
    params.pointer(summary.map(Operand::address)).ints([batch, head, strip, layout.shape[2] - 1]);
}

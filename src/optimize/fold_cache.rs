//! Keeps large folded constants, so that a new shape does not convert or rearrange a model's weights again.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use crate::Result;
use crate::graph::eval::Evaluator;
use crate::graph::{Graph, NodeId, Op, Tensor};
use crate::weak_table::{WeakTable, wide_hash};

/// Below this many elements, folding again is as quick as finding the result.
const FEWEST_ELEMENTS: usize = 4096;
/// Fewer take less memory than an entry does.
const FEWEST_SHARED_ELEMENTS: usize = 64;

/// Constants by a hash of how they are computed, each kept only while some plan holds it.
#[derive(Default)]
pub struct FoldCache {
    constants: WeakTable<Tensor>,
    /// A model's first graph keeps nothing: if it stays the only one, the packed weights are all that is needed.
    has_seen_a_graph: AtomicBool,
}

/// The constants that a graph's plan is to hold.
#[derive(Default)]
pub struct KeptConstants {
    tensors: Vec<Arc<Tensor>>,
    /// Of those that no other plan had.
    pub new_bytes: usize,
}

/// For each node, whether it is a constant or computed from constants by maps and joins alone.
fn foldable(graph: &Graph) -> Vec<bool> {
    let results = graph.result_indices();
    let mut is_foldable = Vec::with_capacity(graph.nodes.len());
    for (node, result) in graph.nodes.iter().zip(results) {
        let is_simple = matches!(node.op, Op::Constant(_) | Op::Map(_) | Op::Concat { .. }) && result.is_none();
        is_foldable.push(is_simple && node.inputs.iter().all(|input| is_foldable[input.node]));
    }
    is_foldable
}

/// For each node, whether one of the roots depends on it through nodes that `passes`.
fn ancestors(graph: &Graph, roots: impl Iterator<Item = NodeId>, passes: impl Fn(NodeId) -> bool) -> Vec<bool> {
    let mut is_needed = vec![false; graph.nodes.len()];
    for root in roots {
        is_needed[root] = true;
    }
    for (id, node) in graph.nodes.iter().enumerate().rev() {
        if is_needed[id] && passes(id) {
            for input in &node.inputs {
                is_needed[input.node] = true;
            }
        }
    }
    is_needed
}

/// The hash of each node that the wanted ones depend on.
pub(super) fn hashes(graph: &Graph, wanted: &[NodeId]) -> Vec<u128> {
    let mut hashes = vec![0; graph.nodes.len()];
    for (id, _) in ancestors(graph, wanted.iter().copied(), |_| true).into_iter().enumerate().filter(|&(_, is)| is) {
        let node = &graph[id];
        let operation = match &node.op {
            Op::Constant(tensor) => tensor.fingerprint(),
            Op::Map(map) => wide_hash(map),
            op => wide_hash(&format!("{op:?}")),
        };
        let own = wide_hash(&(operation, node.dtype, &node.shape));
        hashes[id] = node.inputs.iter().fold(own, |hash, input| wide_hash(&(hash, hashes[input.node], &input.layout)));
    }
    hashes
}

impl FoldCache {
    /// Folds the large constants that a run reads, or finds them folded.
    pub fn fold(&self, graph: &mut Graph, evaluate: Evaluator) -> Result<KeptConstants> {
        if !self.has_seen_a_graph.swap(true, Ordering::Relaxed) {
            return Ok(KeptConstants::default());
        }
        let is_foldable = foldable(graph);
        let is_read = ancestors(graph, graph.results(), |id| !is_foldable[id]);
        let is_worth_keeping = |&id: &NodeId| graph[id].is_computed() && graph[id].len() >= FEWEST_ELEMENTS;
        let wanted = (0..graph.nodes.len()).filter(|&id| is_read[id] && is_foldable[id]).filter(is_worth_keeping);
        let wanted: Vec<NodeId> = wanted.collect();
        let hashes = hashes(graph, &wanted);

        let mut kept = KeptConstants::default();
        // One at a time, since each layer of a transformer may ask for the same table.
        for id in wanted {
            let known = self.constants.get(hashes[id]);
            if let Some(tensor) = known {
                graph[id].op = Op::Constant((*tensor).clone());
                graph[id].inputs.clear();
                kept.tensors.push(tensor);
            } else {
                let tensor = graph.evaluate(id, evaluate)?;
                self.keep(hashes[id], &tensor, &mut kept);
            }
        }
        Ok(kept)
    }

    /// Replaces the rows of numbers that the optimiser has made, such as a normalisation's, by equal ones of other plans.
    pub fn share_rows(&self, graph: &mut Graph, kept: &mut KeptConstants) {
        for node in &mut graph.nodes {
            let Op::Constant(tensor) = &mut node.op else { continue };
            if tensor.is_shared() || !(FEWEST_SHARED_ELEMENTS..=FEWEST_ELEMENTS).contains(&tensor.len()) {
                continue;
            }
            let hash = tensor.fingerprint();
            let known = self.constants.get(hash);
            match known.filter(|known| (known.dtype(), known.shape()) == (tensor.dtype(), tensor.shape())) {
                Some(known) => {
                    *tensor = (*known).clone();
                    kept.tensors.push(known);
                }
                None => self.keep(hash, tensor, kept),
            }
        }
    }

    fn keep(&self, hash: u128, tensor: &Tensor, kept: &mut KeptConstants) {
        kept.new_bytes += tensor.unaligned_bytes().len();
        kept.tensors.push(self.constants.insert(hash, tensor.clone()));
    }
}

//! Finds branches of small layers that need nothing from each other, and divides the threads among them.
//!
//! Many threads get little out of one small layer: they spend its time meeting, and fetching what others have written.
//! A few threads on each branch meet more cheaply, and less often.

use std::ops::Range;

use super::image::conv::CostModel;
use super::steps::estimated_cycles;
use super::threads::MOST_DIVIDED_THREADS;
use crate::graph::{Graph, NodeId};

/// With fewer, a meeting is cheap and a share is too coarse.
const FEWEST_THREADS: usize = 4;
/// What a layer costs beside its work, for each doubling of its threads. Measured on 16 Xeon cores.
const MEETING_CYCLES: f32 = 7000.0;
/// The estimates are rough, and the slowest branch sets the pace.
const LEAST_GAIN: f32 = 1.1;

/// Keeps the search linear, and a cancelled run short.
const LONGEST_BRANCH: usize = 16;

/// The threads that compute a node, if it belongs to a fork.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Branch {
    /// The first node of the fork.
    pub fork: NodeId,
    pub seats: Range<usize>,
}

#[derive(Default)]
struct Layers {
    nodes: Vec<NodeId>,
    cycles: f32,
}

impl Layers {
    fn time_on(&self, threads: usize) -> f32 {
        self.cycles / threads as f32 + self.nodes.len() as f32 * MEETING_CYCLES * (threads as f32).log2()
    }
}

/// The threads of each branch, if running them side by side is expected to be quicker.
fn divide(branches: &[Layers], threads: usize) -> Option<Vec<usize>> {
    let mut shares = vec![1; branches.len()];
    let slowest = |shares: &[usize]| {
        let times = branches.iter().zip(shares).map(|(layers, &share)| layers.time_on(share));
        times.enumerate().max_by(|a, b| a.1.total_cmp(&b.1))
    };
    for _ in 0..threads.checked_sub(branches.len())? {
        let (branch, _) = slowest(&shares)?;
        shares[branch] += 1;
    }
    let in_turn: f32 = branches.iter().map(|layers| layers.time_on(threads)).sum();
    let together = slowest(&shares)?.1 + MEETING_CYCLES;
    (LEAST_GAIN * together < in_turn).then_some(shares)
}

struct Search<'a> {
    graph: &'a Graph,
    costs: &'a CostModel,
    /// Of the fork that the next layer may still join.
    open: Vec<Vec<NodeId>>,
    found: Vec<Option<Branch>>,
}

impl Search<'_> {
    fn close(&mut self) {
        let open = std::mem::take(&mut self.open);
        if open.len() < 2 {
            return;
        }
        let fork = open[0][0];
        let cycles = |nodes: &[NodeId]| nodes.iter().map(|&id| estimated_cycles(self.graph, id, self.costs)).sum();
        let branches: Vec<Layers> = open.into_iter().map(|nodes| Layers { cycles: cycles(&nodes), nodes }).collect();
        let mut first_seat = 0;
        for (layers, share) in branches.iter().zip(divide(&branches, self.costs.target.threads).unwrap_or_default()) {
            for &id in &layers.nodes {
                self.found[id] = Some(Branch { fork, seats: first_seat..first_seat + share });
            }
            first_seat += share;
        }
    }

    fn add(&mut self, id: NodeId, readers: &[usize]) {
        let sources = self.graph[id].sources();
        let is_read = |nodes: &Vec<NodeId>| sources.iter().any(|source| nodes.contains(source));
        let read: Vec<usize> = (0..self.open.len()).filter(|&branch| is_read(&self.open[branch])).collect();
        match read[..] {
            [] if self.open.len() < self.costs.target.threads => return self.open.push(vec![id]),
            // A lone branch ends where others would part from it.
            [branch] if self.open.len() > 1 || sources.iter().all(|&source| !self.is_shared(source, readers)) => {
                return self.open[branch].push(id);
            }
            _ => self.close(),
        }
        self.open.push(vec![id]);
    }

    fn is_shared(&self, source: NodeId, readers: &[usize]) -> bool {
        readers[source] > 1 && self.open[0].contains(&source)
    }
}

/// For each node. `is_layer` says which may be part of a fork: each is one step, or a part of one.
pub fn find(graph: &Graph, costs: &CostModel, is_layer: &dyn Fn(NodeId) -> bool) -> Vec<Option<Branch>> {
    let mut search = Search { graph, costs, open: Vec::new(), found: vec![None; graph.nodes.len()] };
    if !(FEWEST_THREADS..=MOST_DIVIDED_THREADS).contains(&costs.target.threads) {
        return search.found;
    }
    let readers = graph.reader_counts();
    let results = graph.result_indices();
    for id in (0..graph.nodes.len()).filter(|&id| graph[id].is_computed()) {
        // A result is delivered as soon as it is complete, and so waits for no other branch.
        if is_layer(id) && results[id].is_none() && search.open.iter().all(|nodes| nodes.len() < LONGEST_BRANCH) {
            search.add(id, &readers);
        } else {
            search.close();
        }
    }
    search.close();
    search.found
}

#[cfg(test)]
mod tests {
    use super::*;

    fn shares(cycles: &[f32], threads: usize) -> Option<Vec<usize>> {
        divide(&Vec::from_iter(cycles.iter().map(|&cycles| Layers { nodes: vec![0], cycles })), threads)
    }

    #[test]
    fn small_branches_share_the_threads_by_their_work() {
        assert_eq!(shares(&[1e5, 7e5], 16), Some(vec![2, 14]));
    }

    #[test]
    fn large_layers_keep_all_threads() {
        assert_eq!(shares(&[1e7, 7e7], 16), None);
    }
}

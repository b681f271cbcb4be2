//! The nodes of a graph that no input reaches, and their values where the proof needs them.

use std::collections::HashMap;

use crate::graph::eval::Evaluator;
use crate::graph::{Axes, Graph, Layout, NodeId, Op, Tensor};
use crate::optimize::fold_cache::hashes;

/// Tables that differ between the graphs are compared element by element, up to this many.
pub const MOST_COMPARED: usize = 1 << 24;

pub struct Constants<'a> {
    graph: &'a Graph,
    evaluate: Evaluator,
    is_constant: Vec<bool>,
    hashes: Vec<u128>,
    values: HashMap<NodeId, Tensor>,
}

impl<'a> Constants<'a> {
    pub fn of(graph: &'a Graph, evaluate: Evaluator) -> Self {
        let mut is_constant: Vec<bool> = Vec::with_capacity(graph.nodes.len());
        for node in &graph.nodes {
            is_constant.push(!matches!(node.op, Op::Input) && node.inputs.iter().all(|input| is_constant[input.node]));
        }
        let ids: Vec<NodeId> = (0..graph.nodes.len()).filter(|&id| is_constant[id]).collect();
        Self { graph, evaluate, hashes: hashes(graph, &ids), is_constant, values: HashMap::new() }
    }

    /// Equal for nodes that are computed in the same way from the same tensors. `None` if an input reaches the node.
    pub fn hash(&self, id: NodeId) -> Option<u128> {
        self.is_constant[id].then_some(self.hashes[id])
    }

    /// It leaves the graph as it is, since the proof also reads how offsets are computed.
    pub fn value(&mut self, root: NodeId) -> Option<Tensor> {
        let mut pending = vec![root];
        while let Some(&id) = pending.last() {
            let node = &self.graph[id];
            let waiting = pending.len();
            pending.extend(node.sources().into_iter().filter(|source| !self.values.contains_key(source)));
            if pending.len() > waiting {
                continue;
            }
            pending.pop();
            if !self.values.contains_key(&id) {
                let buffers: Vec<Tensor> = node.inputs.iter().map(|view| self.values[&view.node].clone()).collect();
                self.values.insert(id, (self.evaluate)(node, &buffers).ok()?);
            }
        }
        self.values.get(&root).cloned()
    }

    /// The layout whose positions are the integers in this view, if they rise evenly along each axis.
    pub fn as_positions(&mut self, id: NodeId, view: &Layout) -> Option<Layout> {
        let tensor = self.value(id).filter(|_| view.len() <= MOST_COMPARED)?;
        let at = |position: isize| i32::try_from(tensor.get(position as usize).as_i64()).ok().map(|n| n as isize);
        let offset = at(view.offset)?;
        let step = |(size, stride)| if size > 1 { Some(at(view.offset + stride)? - offset) } else { Some(0) };
        let strides = view.axes().map(step).collect::<Option<Axes<_>>>()?;
        let fitted = Layout { shape: view.shape.clone(), strides, offset };
        let fits = view.positions().zip(fitted.positions()).all(|(from, to)| at(from as isize) == Some(to as isize));
        fits.then_some(fitted)
    }
}

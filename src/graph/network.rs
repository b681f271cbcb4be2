//! A whole network: nodes in an order that they can run in, with named inputs and outputs.

use std::ops::{Index, IndexMut};
use std::sync::Arc;

use smallvec::SmallVec;

use super::eval::Evaluator;
use super::quantized::QuantizedConv;
use super::{Conv, DType, Instr, Layout, Map, Op, Tensor};
use crate::Result;

/// A position in [`Graph::nodes`].
pub type NodeId = usize;

/// Some elements of a node's buffer.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct View {
    pub node: NodeId,
    pub layout: Layout,
}

impl View {
    pub fn shape(&self) -> &[usize] {
        &self.layout.shape
    }
}

/// A primitive and the dense row-major buffer that it fills.
#[derive(Clone, Debug)]
pub struct Node {
    pub op: Op,
    pub inputs: Vec<View>,
    pub dtype: DType,
    pub shape: Vec<usize>,
    /// The layers of the model that it stands for. The names are untrusted text.
    pub layers: Vec<Arc<str>>,
}

impl Node {
    pub fn len(&self) -> usize {
        self.shape.iter().product()
    }

    pub fn is_empty(&self) -> bool {
        self.shape.contains(&0)
    }

    /// Whether a run has to compute it.
    pub fn is_computed(&self) -> bool {
        !matches!(self.op, Op::Input | Op::Constant(_))
    }

    pub fn constant(&self) -> Option<&Tensor> {
        if let Op::Constant(tensor) = &self.op { Some(tensor) } else { None }
    }

    /// Of either kind of convolution.
    pub fn convolution(&self) -> Option<&Conv> {
        match &self.op {
            Op::Conv(conv) => Some(conv),
            Op::QuantizedConv(op) => Some(&op.conv),
            _ => None,
        }
    }

    /// The position that a convolution's residual has among its inputs, if there is one.
    pub fn residual_position(&self) -> usize {
        if matches!(self.op, Op::QuantizedConv(_)) { QuantizedConv::RESIDUAL } else { 2 }
    }

    /// The nodes that it reads, each once.
    pub fn sources(&self) -> SmallVec<[NodeId; 4]> {
        let mut ids: SmallVec<_> = self.inputs.iter().map(|input| input.node).collect();
        ids.sort_unstable();
        ids.dedup();
        ids
    }

    /// The sizes of its axes and then, if it reduces, of the reduced ones.
    pub fn loop_shape(&self) -> Vec<usize> {
        match &self.op {
            Op::Map(Map { reduction: Some(reduction), .. }) => [&self.shape[..], &reduction.shape].concat(),
            _ => self.shape.clone(),
        }
    }

    /// Puts the layers of a node that it has absorbed before its own. Long chains keep their first and last names.
    pub fn inherit_layers(&mut self, absorbed: &Node) {
        const MOST_NAMES: usize = 32;
        let own = std::mem::replace(&mut self.layers, absorbed.layers.clone());
        self.layers.extend(own.into_iter().filter(|name| !absorbed.layers.contains(name)));
        if self.layers.len() > MOST_NAMES {
            self.layers.drain(MOST_NAMES - 1..self.layers.len() - 1);
        }
    }

    /// Releases what a node holds once nothing reads it any more.
    pub fn retire(&mut self) {
        *self = Self { op: Op::Input, inputs: Vec::new(), dtype: self.dtype, shape: Vec::new(), layers: Vec::new() };
    }

    /// The view that it copies, if that is all it does. The source's type may still be float16 where this is float32,
    /// or the reverse.
    pub fn copied_view(&self) -> Option<&View> {
        match &self.op {
            Op::Map(Map { expr, reduction: None }) => match expr.code[..] {
                [(Instr::Load(input), _)] => Some(&self.inputs[input]),
                _ => None,
            },
            _ => None,
        }
    }
}

/// An input or output as the caller sees it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Port {
    pub name: String,
    pub dtype: DType,
    pub shape: Vec<usize>,
}

impl Port {
    pub fn len(&self) -> usize {
        self.shape.iter().product()
    }

    pub fn is_empty(&self) -> bool {
        self.shape.contains(&0)
    }

    pub fn byte_len(&self) -> usize {
        self.len() * self.dtype.size()
    }
}

#[derive(Clone, Debug)]
pub struct Input {
    pub port: Port,
    /// An [`Op::Input`], which nothing need read.
    pub node: NodeId,
    /// Its value until the caller sets it; zeros if there is none.
    pub initial: Option<Tensor>,
}

#[derive(Clone, Debug)]
pub struct Output {
    pub port: Port,
    /// A computed node of the port's type and length, which no other result shares. Later nodes may read it.
    pub node: NodeId,
    /// Whether it is for a later stage of the model, and so need not leave the device.
    pub is_carried: bool,
}

/// A condition on a run's data. To a back end it is one more result.
#[derive(Clone, Debug)]
pub struct Check {
    /// One computed boolean: true fails the run.
    pub node: NodeId,
    pub message: String,
}

#[derive(Clone, Debug, Default)]
pub struct Graph {
    /// Each reads only earlier ones.
    pub nodes: Vec<Node>,
    pub inputs: Vec<Input>,
    pub checks: Vec<Check>,
    pub outputs: Vec<Output>,
}

impl Graph {
    /// What a run delivers, in order: the checks, then the outputs.
    pub fn results(&self) -> impl Iterator<Item = NodeId> {
        self.checks.iter().map(|check| check.node).chain(self.outputs.iter().map(|output| output.node))
    }

    pub fn results_mut(&mut self) -> impl Iterator<Item = &mut NodeId> {
        self.checks
            .iter_mut()
            .map(|check| &mut check.node)
            .chain(self.outputs.iter_mut().map(|output| &mut output.node))
    }

    /// For each node, its position among the results, if it is one.
    pub fn result_indices(&self) -> Vec<Option<usize>> {
        let mut indices = vec![None; self.nodes.len()];
        for (index, id) in self.results().enumerate() {
            indices[id] = Some(index);
        }
        indices
    }

    /// For each node, how many other nodes read it, plus one if it is a result.
    pub fn reader_counts(&self) -> Vec<usize> {
        let mut counts = vec![0; self.nodes.len()];
        for id in self.nodes.iter().flat_map(Node::sources).chain(self.results()) {
            counts[id] += 1;
        }
        counts
    }

    /// Makes a computed node a constant, if all of its inputs are.
    pub fn fold(&mut self, id: NodeId, evaluate: Evaluator) -> Result<()> {
        let buffers: Option<Vec<Tensor>> = self[id].inputs.iter().map(|v| self[v.node].constant().cloned()).collect();
        if let Some(buffers) = buffers.filter(|_| self[id].is_computed()) {
            self[id].op = Op::Constant(evaluate(&self[id], &buffers)?);
            self[id].inputs.clear();
        }
        Ok(())
    }

    /// The buffer of a node that no input reaches. What has to be computed for it becomes [`Op::Constant`] on the way.
    pub fn evaluate(&mut self, root: NodeId, evaluate: Evaluator) -> Result<Tensor> {
        let mut pending = vec![root];
        while let Some(&id) = pending.last() {
            let waiting = pending.len();
            pending.extend(self[id].inputs.iter().map(|input| input.node).filter(|&input| self[input].is_computed()));
            if pending.len() == waiting {
                self.fold(id, evaluate)?;
                pending.pop();
            }
        }
        self[root].constant().cloned().ok_or_else(|| error!(Internal, "a constant depends on an input"))
    }

    /// Whether the view is all of its node's buffer, in order.
    pub fn is_whole(&self, view: &View) -> bool {
        view.layout.offset == 0 && view.layout.is_dense() && view.layout.len() == self[view.node].len()
    }
}

impl Index<NodeId> for Graph {
    type Output = Node;

    fn index(&self, id: NodeId) -> &Node {
        &self.nodes[id]
    }
}

impl IndexMut<NodeId> for Graph {
    fn index_mut(&mut self, id: NodeId) -> &mut Node {
        &mut self.nodes[id]
    }
}

//! Turns a graph's nodes into kernels, fusing those that gain from it.

use std::sync::Arc;

use super::image::conv::{self, Problem, Workshop};
use super::image::{Chain, Geometry, Layer, Pooling, Stage};
use super::kernel::{Kernel, Target};
use super::rows::{self, RowFunction};
use super::{attention, concat, irregular, map, matmul};
use crate::Result;
use crate::backend::memory_plan::{Home, concat_homes};
use crate::graph::{DType, Graph, Node, NodeId, Op, View};

/// A kernel and the nodes whose buffers it works on.
pub struct Draft {
    /// `None` for a node that earlier steps have already written.
    pub kernel: Option<Box<dyn Kernel>>,
    pub inputs: Vec<NodeId>,
    pub output: NodeId,
    pub layers: Vec<Arc<str>>,
}

/// The steps of a graph, and the nodes that they write straight into a concatenation.
pub fn prepare(graph: &Graph, workshop: &Workshop<'_>) -> Result<(Vec<Draft>, Vec<Option<Home>>)> {
    let mut uses = vec![0; graph.nodes.len()];
    let readers = graph.nodes.iter().flat_map(|node| &node.inputs).map(|view| view.node);
    readers.chain(graph.results()).for_each(|id| uses[id] += 1);
    let mut bypasses = vec![0; graph.nodes.len()];
    for node in graph.nodes.iter().filter(|node| view_behind_copy(graph, node).is_some()) {
        bypasses[node.inputs[0].node] += 1;
    }
    let homes = concat_homes(graph, |id, home| match graph[id].op {
        _ if home.is_contiguous() => true,
        Op::Conv(_) | Op::Pool(_) => graph[id].shape.last() == Some(&home.row),
        Op::Concat { .. } => true,
        _ => false,
    });
    let mut steps = Steps { graph, workshop, homes: &homes, drafts: Vec::new(), open: None };
    for (id, node) in graph.nodes.iter().enumerate().filter(|&(id, node)| node.is_computed() && uses[id] > bypasses[id])
    {
        let outcome = match node.op {
            Op::Conv(_) | Op::Pool(_) => steps.add_layer(id, uses[node.inputs[0].node] == 1),
            _ => steps.add_kernel(id),
        };
        outcome.map_err(|error| match node.layers.first() {
            Some(layer) => error.context(layer),
            None => error,
        })?;
    }
    steps.close_chain();
    Ok((steps.drafts, homes))
}

fn geometry(node: &Node, home: Option<Home>) -> Option<Geometry> {
    let window = match &node.op {
        Op::Conv(conv) => conv.window,
        Op::Pool(pool) => pool.window,
        _ => return None,
    };
    let (input, output) = (node.inputs[0].shape(), &node.shape);
    Some(Geometry {
        batch: input[0],
        input: [input[1], input[2]],
        output: [output[1], output[2]],
        window,
        channels: input[3],
        filters: output[3],
        output_pitch: home.filter(|home| !home.is_contiguous()).map_or(output[3], |home| home.pitch),
    })
}

/// If the node is a convolution that can read what its input is merely a copy of, that view.
fn view_behind_copy(graph: &Graph, node: &Node) -> Option<View> {
    let Op::Conv(convolution) = &node.op else { return None };
    let input = &node.inputs[0];
    let source = graph[input.node].copied_view().filter(|view| graph[view.node].dtype == DType::F32)?;
    let readable = graph.is_whole(input) && conv::reads_any_layout(&geometry(node, None)?, convolution);
    Some(View { node: source.node, layout: source.layout.reshaped(input.shape()).filter(|_| readable)? })
}

/// A chain that the next layer may still join.
struct OpenChain {
    draft: Draft,
    stages: Vec<Stage>,
    input_offset: usize,
}

struct Steps<'a> {
    graph: &'a Graph,
    workshop: &'a Workshop<'a>,
    homes: &'a [Option<Home>],
    drafts: Vec<Draft>,
    open: Option<OpenChain>,
}

impl Steps<'_> {
    fn target(&self) -> Target {
        self.workshop.machine.target
    }

    fn add_kernel(&mut self, id: NodeId) -> Result<()> {
        self.close_chain();
        let (graph, node, target) = (self.graph, &self.graph[id], self.target());
        let kernel = match node.op {
            _ if node.is_empty() => None,
            Op::Concat { .. } => concat::prepare(graph, id, self.homes),
            Op::MatMul => Some(matmul::prepare(node, target)),
            Op::Attention { scale } => Some(attention::prepare(node, scale, target)),
            Op::Softmax { log } => Some(rows::prepare(node, RowFunction::Softmax { log }, target)),
            Op::Normalize { epsilon, center } => {
                Some(rows::prepare(node, RowFunction::Normalize { epsilon, center }, target))
            }
            Op::Map(_) => Some(map::prepare(graph, node, target)?),
            _ => Some(irregular::prepare(graph, node, target)?),
        };
        let inputs = node.inputs.iter().map(|view| view.node).collect();
        self.drafts.push(Draft { kernel, inputs, output: id, layers: node.layers.clone() });
        Ok(())
    }

    fn layer(&self, id: NodeId, source: Option<&View>) -> Result<Box<dyn Layer>> {
        let node = &self.graph[id];
        match (&node.op, geometry(node, self.homes[id])) {
            (Op::Pool(pool), Some(geometry)) => {
                Ok(Box::new(Pooling { simd: self.target().simd, geometry, kind: pool.kind }))
            }
            (Op::Conv(conv), Some(geometry)) => {
                let weights = self.graph[node.inputs[1].node].constant();
                let weights = weights.ok_or_else(|| error!(Internal, "a convolution's weights are not constant"))?;
                let input_strides = source.map(|view| std::array::from_fn(|axis| view.layout.strides[axis]));
                Problem { geometry, conv, weights, weight_layout: &node.inputs[1].layout, input_strides }
                    .prepare(self.workshop)
            }
            _ => bail!(Internal, "{} is not a layer on images", node.op.name()),
        }
    }

    fn add_layer(&mut self, id: NodeId, sole_reader: bool) -> Result<()> {
        let (graph, node, target) = (self.graph, &self.graph[id], self.target());
        let source = view_behind_copy(graph, node);
        let layer = self.layer(id, source.as_ref())?;
        let input = source.as_ref().unwrap_or(&node.inputs[0]);
        let joins = self.open.as_ref().is_some_and(|open| {
            let follows =
                open.draft.output == input.node && graph.is_whole(input) && graph[input.node].shape == input.shape();
            follows && sole_reader && Chain::should_extend(&open.stages, &*layer, target)
        });
        if !joins {
            self.close_chain();
        }
        let open = self.open.get_or_insert_with(|| OpenChain {
            draft: Draft { kernel: None, inputs: vec![input.node], output: id, layers: Vec::new() },
            stages: Vec::new(),
            input_offset: input.layout.offset as usize,
        });
        let residual = node.inputs.get(2).map(|view| {
            open.draft.inputs.push(view.node);
            (open.draft.inputs.len() - 1, view.layout.offset as usize)
        });
        open.stages.push(Stage { layer, residual });
        open.draft.output = id;
        if source.is_some() {
            open.draft.layers.extend_from_slice(&graph[node.inputs[0].node].layers);
        }
        open.draft.layers.extend_from_slice(&node.layers);
        open.draft.layers.dedup();
        Ok(())
    }

    fn close_chain(&mut self) {
        if let Some(OpenChain { draft, stages, input_offset }) = self.open.take() {
            self.drafts.push(Draft { kernel: Some(Box::new(Chain::new(stages, input_offset))), ..draft });
        }
    }
}

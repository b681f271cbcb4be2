//! Turns a graph's nodes into kernels, fusing those that gain from it.

use std::borrow::Cow;
use std::sync::Arc;

use super::forks::{self, Branch};
use super::image::conv::{Compiler, CostModel, Problem, Rescaling};
use super::image::{Chain, Geometry, Layer, Link, Pooling};
use super::kernel::{Kernel, Target};
use super::quantized::QuantizedKernels;
use super::{append, attention, concat, contraction, irregular, matmul, recurrent, rows};
use crate::Result;
use crate::backend::RowFunction;
use crate::backend::memory_plan::{ConcatSlot, assign_concat_slots};
use crate::graph::{DType, Graph, Node, NodeId, Op, View};

/// A kernel and the nodes whose buffers it works on.
pub struct PreparedStep {
    /// `None` for a node that earlier steps have already written.
    pub kernel: Option<Box<dyn Kernel>>,
    pub inputs: Vec<NodeId>,
    pub output: NodeId,
    /// An input that is read only at the place about to be written, so that the two can share their memory.
    pub overwrites: Option<NodeId>,
    pub layers: Vec<Arc<str>>,
    pub branch: Option<Branch>,
}

impl PreparedStep {
    pub fn fork(&self) -> Option<NodeId> {
        self.branch.as_ref().map(|branch| branch.fork)
    }
}

/// The steps of a graph, and the nodes that they write straight into a concatenation.
pub fn prepare(
    graph: &Graph,
    compiler: &Compiler<'_>,
    quantized: &QuantizedKernels,
) -> Result<(Vec<PreparedStep>, Vec<Option<ConcatSlot>>)> {
    let mut uses = vec![0; graph.nodes.len()];
    let readers = graph.nodes.iter().flat_map(|node| &node.inputs).map(|view| view.node);
    for id in readers.chain(graph.results()) {
        uses[id] += 1;
    }
    let mut bypasses = vec![0; graph.nodes.len()];
    // The feature is asked here, so that a build without it drops the kernels.
    let takes = |node: &Node| cfg!(feature = "quantized") && quantized.takes(graph, node);
    let taken: Vec<bool> = graph.nodes.iter().map(takes).collect();
    let is_quantized = |id: NodeId| cfg!(feature = "quantized") && taken[id];
    for node in (0..graph.nodes.len()).filter(|&id| !is_quantized(id)).map(|id| &graph[id]) {
        if view_behind_copy(graph, node, compiler.costs).is_some() {
            bypasses[node.inputs[0].node] += 1;
        } else if irregular::scores_behind_copy(graph, node).is_some() {
            bypasses[node.inputs[1].node] += 1;
        }
    }
    let concat_slots = assign_concat_slots(graph, |id, slot| match graph[id].op {
        _ if slot.is_contiguous() => true,
        Op::Conv(_) | Op::QuantizedConv(_) | Op::Pool(_) => graph[id].shape.last() == Some(&slot.row),
        Op::Concat { .. } => true,
        _ => false,
    });
    let is_layer = |id: NodeId| matches!(graph[id].op, Op::Conv(_) | Op::Pool(_)) && !is_quantized(id);
    let branches = forks::find(graph, compiler.costs, &is_layer);
    let mut steps =
        StepList { graph, compiler, concat_slots: &concat_slots, branches, prepared_steps: Vec::new(), open: None };
    for (id, node) in graph.nodes.iter().enumerate() {
        let is_needed = node.is_computed() && uses[id] > bypasses[id];
        if !is_needed || steps.open.as_ref().is_some_and(|open| open.prepared.output == id) {
            continue;
        }
        let outcome = match node.op {
            _ if is_quantized(id) => steps.add_quantized(id, quantized),
            Op::Conv(_) | Op::Pool(_) => {
                let rescaling = rescaling_after(graph, id).filter(|_| uses[id] == 1);
                steps.add_layer(id, uses[node.inputs[0].node] == 1, rescaling)
            }
            _ => steps.add_kernel(id),
        };
        outcome.map_err(|error| match node.layers.first() {
            Some(layer) => error.context(layer),
            None => error,
        })?;
    }
    steps.close_chain();
    Ok((steps.prepared_steps, concat_slots))
}

fn geometry(node: &Node, slot: Option<ConcatSlot>) -> Option<Geometry> {
    let window = match &node.op {
        Op::Conv(conv) => conv.window,
        Op::QuantizedConv(op) => op.conv.window,
        Op::Pool(pool) => pool.window,
        _ => return None,
    };
    let input = node.inputs[0].shape();
    let output = &node.shape;
    Some(Geometry {
        batch: input[0],
        input: [input[1], input[2]],
        output: [output[1], output[2]],
        window,
        channels: input[3],
        filters: output[3],
        output_pitch: slot.filter(|slot| !slot.is_contiguous()).map_or(output[3], |slot| slot.pitch),
    })
}

fn problem<'a>(graph: &'a Graph, node: &'a Node, slot: Option<ConcatSlot>) -> Option<Problem<'a>> {
    let Op::Conv(conv) = &node.op else { return None };
    let weights = graph[node.inputs[1].node].constant()?;
    let weight_layout = &node.inputs[1].layout;
    Some(Problem {
        geometry: geometry(node, slot)?,
        conv,
        weights,
        weight_layout,
        input_strides: None,
        rescaling: None,
    })
}

/// For one thread, of a float convolution or a pooling.
pub fn estimated_cycles(graph: &Graph, id: NodeId, costs: &CostModel) -> f32 {
    let node = &graph[id];
    let fetching = geometry(node, None).map_or(0, |geometry| geometry.fetching_cycles()) as f32;
    let computing = match (&node.op, geometry(node, None)) {
        (Op::Pool(pool), Some(geometry)) => {
            Pooling { simd: costs.target.simd, geometry, kind: pool.kind }.cycles() as f32
        }
        _ => problem(graph, node, None).map_or(0.0, |problem| problem.least_cycles(costs)),
    };
    computing + fetching
}

/// What the node after a convolution does to its result, if the convolution's epilogue can do that too.
fn rescaling_after(graph: &Graph, id: NodeId) -> Option<Rescaling> {
    let Op::Conv(conv) = &graph[id].op else { return None };
    let reader = graph.nodes.get(id + 1)?;
    let [input] = &reader.inputs[..] else { return None };
    Rescaling::of(reader).filter(|_| input.node == id && graph.is_whole(input) && conv.epilogue.slopes.is_none())
}

/// If the node is a convolution that had better read what its input is merely a copy of, that view.
fn view_behind_copy(graph: &Graph, node: &Node, costs: &CostModel) -> Option<View> {
    let problem = problem(graph, node, None)?;
    let input = &node.inputs[0];
    let source = graph[input.node].copied_view().filter(|view| graph[view.node].dtype == DType::F32)?;
    let layout = (graph.is_whole(input) && problem.prefers_any_layout(costs)).then_some(&source.layout)?;
    Some(View { node: source.node, layout: layout.reshaped(input.shape())? })
}

/// A chain that the next layer may still join.
struct OpenChain {
    prepared: PreparedStep,
    links: Vec<Link>,
    input_offset: usize,
}

struct StepList<'a> {
    graph: &'a Graph,
    compiler: &'a Compiler<'a>,
    concat_slots: &'a [Option<ConcatSlot>],
    branches: Vec<Option<Branch>>,
    prepared_steps: Vec<PreparedStep>,
    open: Option<OpenChain>,
}

impl StepList<'_> {
    fn target(&self) -> Target {
        self.compiler.costs.target
    }

    /// With the threads of its branch, if it has one.
    fn target_of(&self, branch: Option<&Branch>) -> Target {
        Target { threads: branch.map_or(self.target().threads, |branch| branch.seats.len()), ..self.target() }
    }

    fn add_kernel(&mut self, id: NodeId) -> Result<()> {
        self.close_chain();
        let graph = self.graph;
        let mut node = Cow::Borrowed(&graph[id]);
        if let Some(scores) = irregular::scores_behind_copy(graph, &node) {
            node.to_mut().inputs[1] = scores;
        }
        let node = &*node;
        let target = self.target();
        let kernel = match node.op {
            _ if node.is_empty() => None,
            Op::Concat { .. } => concat::prepare(graph, id, self.concat_slots),
            Op::MatMul => Some(matmul::prepare(node, target)),
            Op::Attention(op) => Some(attention::prepare(node, op, target)),
            Op::Append { axis, end } => Some(append::prepare(node, axis, end)),
            Op::Softmax { log } => Some(rows::prepare(node, RowFunction::Softmax { log }, target)),
            Op::Normalize { epsilon, center } => {
                Some(rows::prepare(node, RowFunction::Normalize { epsilon, center }, target))
            }
            Op::Recurrence(ref layer) => {
                Some(recurrent::prepare(graph, node, layer, target, &self.compiler.packed.recurrent)?)
            }
            Op::Map(_) => match contraction::prepare(node, target) {
                Some(kernel) => Some(kernel),
                None => Some(self.compiler.packed.maps.prepare(graph, node, target)?),
            },
            _ => Some(irregular::prepare(graph, node, target)?),
        };
        self.push(id, node, kernel);
        Ok(())
    }

    fn add_quantized(&mut self, id: NodeId, kernels: &QuantizedKernels) -> Result<()> {
        self.close_chain();
        let node = &self.graph[id];
        let geometry = geometry(node, self.concat_slots[id]).ok_or_else(|| error!(Internal, "it has no window"))?;
        self.push(id, node, Some(kernels.prepare(self.graph, node, geometry, self.compiler.team)?));
        Ok(())
    }

    fn push(&mut self, id: NodeId, node: &Node, kernel: Option<Box<dyn Kernel>>) {
        let mut inputs: Vec<NodeId> = node.inputs.iter().map(|view| view.node).collect();
        if let Op::Conv(_) = node.op {
            // The kernel has its weights packed, so the plan need not hold their source.
            inputs[1] = inputs[0];
        }
        self.prepared_steps.push(PreparedStep {
            kernel,
            inputs,
            output: id,
            overwrites: None,
            layers: node.layers.clone(),
            branch: None,
        });
    }

    fn layer(&self, id: NodeId, source: Option<&View>, rescaling: Option<Rescaling>) -> Result<Box<dyn Layer>> {
        let node = &self.graph[id];
        if let (Op::Pool(pool), Some(geometry)) = (&node.op, geometry(node, self.concat_slots[id])) {
            return Ok(Box::new(Pooling { simd: self.target().simd, geometry, kind: pool.kind }));
        }
        let problem = problem(self.graph, node, self.concat_slots[id]);
        let problem = problem.ok_or_else(|| error!(Internal, "a convolution's weights are not constant"))?;
        let input_strides = source.map(|view| std::array::from_fn(|axis| view.layout.strides[axis]));
        let costs = &self.compiler.costs.for_target(self.target_of(self.branches[id].as_ref()));
        let compiler = Compiler { costs, ..*self.compiler };
        Problem { input_strides, rescaling, ..problem }.prepare(self.compiler.permitted[id], &compiler)
    }

    /// With a rescaling, the layer computes the next node too.
    fn add_layer(&mut self, id: NodeId, sole_reader: bool, rescaling: Option<Rescaling>) -> Result<()> {
        let graph = self.graph;
        let node = &self.graph[id];
        let branch = self.branches[id].clone();
        let target = self.target_of(branch.as_ref());
        let source = view_behind_copy(graph, node, self.compiler.costs);
        let layer = self.layer(id, source.as_ref(), rescaling)?;
        let input = source.as_ref().unwrap_or(&node.inputs[0]);
        let joins = self.open.as_ref().is_some_and(|open| {
            let Geometry { batch, output: [height, width], filters, .. } =
                *open.links[open.links.len() - 1].layer.geometry();
            let has_same_shape = input.shape() == [batch, height, width, filters];
            let follows = open.prepared.output == input.node && graph.is_whole(input) && has_same_shape;
            follows
                && sole_reader
                && open.prepared.branch == branch
                && Chain::should_extend(&open.links, &*layer, target)
        });
        if !joins {
            self.close_chain();
        }
        let open = self.open.get_or_insert_with(|| OpenChain {
            prepared: PreparedStep {
                kernel: None,
                inputs: vec![input.node],
                output: id,
                overwrites: None,
                layers: Vec::new(),
                branch,
            },
            links: Vec::new(),
            input_offset: input.layout.offset as usize,
        });
        let is_only_residual = |view: &&View| graph.is_whole(view) && !open.prepared.inputs.contains(&view.node);
        open.prepared.overwrites = node.inputs.get(2).filter(is_only_residual).map(|view| view.node);
        let residual = node.inputs.get(2).map(|view| {
            open.prepared.inputs.push(view.node);
            (open.prepared.inputs.len() - 1, view.layout.offset as usize)
        });
        open.links.push(Link { layer, residual });
        open.prepared.output = if rescaling.is_some() { id + 1 } else { id };
        if source.is_some() {
            open.prepared.layers.extend_from_slice(&graph[node.inputs[0].node].layers);
        }
        for computed in &graph.nodes[id..=open.prepared.output] {
            open.prepared.layers.extend_from_slice(&computed.layers);
        }
        open.prepared.layers.dedup();
        Ok(())
    }

    fn close_chain(&mut self) {
        if let Some(OpenChain { prepared, links, input_offset }) = self.open.take() {
            let chain = Chain::new(links, input_offset, self.target_of(prepared.branch.as_ref()).threads);
            self.prepared_steps.push(PreparedStep { kernel: Some(Box::new(chain)), ..prepared });
        }
    }
}

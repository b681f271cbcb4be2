//! Proves that a graph for a batch computes, for each sample, what the graph for one sample does.
//!
//! That rules out samples that affect each other, and also answers that depend on the batch's size or on a sample's
//! place in it. The proof goes backwards through both graphs. It starts from the [`Claim`] that the outputs agree, and
//! replaces each claim by claims on the operands until only inputs and constants are left. What it cannot follow counts
//! as not proven.

mod claim;
mod constants;
#[cfg(test)]
mod tests;

use std::collections::HashSet;

use crate::graph::eval::Evaluator;
use crate::graph::quantized::QuantizedConv;
use crate::graph::{BinaryOp, Graph, Instr, Layout, Map, Node, NodeId, Op, Tensor, View, Window};
use claim::{BATCH, Claim, SINGLE};
use constants::{Constants, MOST_COMPARED};

/// A node is usually met with one or two claims. The bound keeps the proof's time linear.
const MOST_CLAIMS_PER_NODE: usize = 16;

/// Whether each output of `batch` is the outputs of `single` for each of its `samples`, joined along the first axis.
/// Inputs for which `is_stacked` holds are joined so too, and the others are the same for every sample.
///
/// Both graphs are as an importer lowered them, and there are at least two samples.
pub fn is_stack_of(batch: &Graph, single: &Graph, samples: usize, is_stacked: &[bool], evaluate: Evaluator) -> bool {
    let graphs = [batch, single];
    let constants = graphs.map(|graph| Constants::of(graph, evaluate));
    let mut proof = Proof { graphs, constants, samples, is_stacked, open: Vec::new(), seen: HashSet::new() };
    proof.run().is_some()
}

fn require(condition: bool) -> Option<()> {
    condition.then_some(())
}

/// Its methods give `None` once it has failed.
struct Proof<'a> {
    graphs: [&'a Graph; 2],
    constants: [Constants<'a>; 2],
    samples: usize,
    is_stacked: &'a [bool],
    open: Vec<Claim>,
    seen: HashSet<Claim>,
}

impl<'a> Proof<'a> {
    fn run(&mut self) -> Option<()> {
        let [batch, single] = self.graphs;
        // A check fails the batch if any element breaks it, and so whenever it would fail one of the samples.
        let messages = self.graphs.map(|graph| graph.checks.iter().map(|check| &check.message).collect::<Vec<_>>());
        require(messages[BATCH] == messages[SINGLE] && batch.outputs.len() == single.outputs.len())?;
        for (whole, part) in batch.outputs.iter().zip(&single.outputs) {
            require(self.widened_axis([&whole.port.shape, &part.port.shape]) == Some(0))?;
            self.add(Claim::of_whole_buffers([whole.node, part.node], 1, self.samples, part.port.len()))?;
        }
        while let Some(claim) = self.open.pop() {
            self.reduce(&claim)?;
        }
        Some(())
    }

    fn nodes(&self, ids: [NodeId; 2]) -> [&'a Node; 2] {
        [BATCH, SINGLE].map(|side| &self.graphs[side][ids[side]])
    }

    /// The one axis on which two shapes differ, if it is longer in the batch by the number of samples.
    fn widened_axis(&self, [batch, single]: [&[usize]; 2]) -> Option<usize> {
        require(batch.len() == single.len())?;
        let axis = (0..batch.len()).find(|&axis| batch[axis] != single[axis])?;
        (batch[axis] == self.samples * single[axis] && batch[axis + 1..] == single[axis + 1..]).then_some(axis)
    }

    fn add(&mut self, claim: Claim) -> Option<()> {
        if claim.layouts[BATCH].is_empty() {
            return Some(());
        }
        let mut claim = claim.simplified();
        let [batch, single] = self.nodes(claim.nodes);
        require(claim.is_within(self.graphs) && batch.dtype == single.dtype)?;
        match [BATCH, SINGLE].map(|side| self.constants[side].hash(claim.nodes[side])) {
            [None, None] => {}
            [Some(a), Some(b)] if a == b && claim.layouts[BATCH] == claim.layouts[SINGLE] => return Some(()),
            [Some(_), Some(_)] => return self.compare_values(&claim),
            _ => return None,
        }
        // The readers of a node's parts then share one claim.
        if let Some(unit) = claim.unit(self.graphs).filter(|&unit| unit > 0) {
            claim = Claim::of_whole_buffers(claim.nodes, single.len() / unit, self.samples, unit).simplified();
        }
        if self.seen.insert(claim.clone()) {
            self.open.push(claim);
        }
        require(self.seen.len() <= MOST_CLAIMS_PER_NODE * self.graphs[BATCH].nodes.len())
    }

    fn compare_values(&mut self, claim: &Claim) -> Option<()> {
        require(claim.layouts[BATCH].len() <= MOST_COMPARED)?;
        let batch = self.constants[BATCH].value(claim.nodes[BATCH])?;
        let single = self.constants[SINGLE].value(claim.nodes[SINGLE])?;
        let size = batch.dtype().size();
        let mut positions = claim.layouts[BATCH].positions().zip(claim.layouts[SINGLE].positions());
        let batch = batch.unaligned_bytes();
        let single = single.unaligned_bytes();
        require(positions.all(|(a, b)| batch[a * size..][..size] == single[b * size..][..size]))
    }

    /// Replaces a claim by those that imply it.
    fn reduce(&mut self, claim: &Claim) -> Option<()> {
        let nodes = self.nodes(claim.nodes);
        // A reshaping that is a view of one sample may need a copy of several.
        let copied = [BATCH, SINGLE].map(|side| {
            nodes[side].copied_view().filter(|view| self.graphs[side][view.node].dtype == nodes[side].dtype)
        });
        match (copied, &nodes[BATCH].op, &nodes[SINGLE].op) {
            ([Some(view), None], ..) => self.skip_copy(claim, BATCH, view),
            ([None, Some(view)], ..) => self.skip_copy(claim, SINGLE, view),
            (_, Op::Input, Op::Input) => self.input(claim),
            (_, Op::Map(batch), Op::Map(single)) => self.map(claim, [batch, single]),
            _ => self.primitive(claim),
        }
    }

    fn skip_copy(&mut self, claim: &Claim, side: usize, view: &View) -> Option<()> {
        let mut claim = claim.clone();
        claim.look_through(side, &view.layout)?;
        claim.nodes[side] = view.node;
        self.add(claim)
    }

    fn input(&self, claim: &Claim) -> Option<()> {
        let index = self.graphs[BATCH].inputs.iter().position(|input| input.node == claim.nodes[BATCH])?;
        let single = self.graphs[SINGLE].inputs.get(index)?;
        let expected = if *self.is_stacked.get(index)? { single.port.len() } else { 0 };
        require(single.node == claim.nodes[SINGLE] && claim.unit(self.graphs)? == expected)
    }

    fn map(&mut self, claim: &Claim, maps: [&Map; 2]) -> Option<()> {
        let reductions = maps.map(|map| map.reduction.as_ref().map(|reduction| reduction.op));
        require(maps[BATCH].expr == maps[SINGLE].expr && reductions[BATCH] == reductions[SINGLE])?;
        match maps[BATCH].expr.code[..] {
            [(Instr::Load(offsets), _), (Instr::Gather { input, offset: 0 }, _)] => self.gather(claim, input, offsets),
            _ => (0..self.nodes(claim.nodes)[BATCH].inputs.len()).try_for_each(|index| {
                require(!maps[BATCH].expr.gathers(index))?;
                self.add(self.operand_of_map(claim, index)?)
            }),
        }
    }

    /// The claim on what the claimed elements of two maps read of one operand.
    fn operand_of_map(&self, claim: &Claim, index: usize) -> Option<Claim> {
        let nodes = self.nodes(claim.nodes);
        let mut claim = claim.clone();
        let mut reduced = [Vec::new(), Vec::new()];
        for side in [BATCH, SINGLE] {
            let View { node, layout } = nodes[side].inputs.get(index)?;
            let kept: Vec<usize> = (0..nodes[side].shape.len()).collect();
            claim.look_through(side, &layout.permuted(&kept))?;
            claim.nodes[side] = *node;
            reduced[side].extend(layout.axes().skip(kept.len()).filter(|&(size, _)| size != 1));
        }
        require(reduced[BATCH].len() == reduced[SINGLE].len())?;
        for (&(size, batch_stride), &(single_size, single_stride)) in reduced[BATCH].iter().zip(&reduced[SINGLE]) {
            require(size == single_size)?;
            claim.add_axis(size, [batch_stride, single_stride]);
        }
        Some(claim)
    }

    fn gather(&mut self, claim: &Claim, source: usize, offsets: usize) -> Option<()> {
        let mut claim = claim.clone();
        for (side, node) in self.nodes(claim.nodes).into_iter().enumerate() {
            claim.split_along(side, &node.shape);
        }
        let mut on_source = self.operand_of_map(&claim, source)?;
        let on_offsets = self.operand_of_map(&claim, offsets)?;
        let terms = [BATCH, SINGLE].map(|side| offset_terms(self.graphs[side], on_offsets.nodes[side]));
        if let [Some(batch), Some(single)] = &terms
            && batch == single
        {
            // Equal offsets may then reach any of the elements that the terms allow.
            for &(size, stride) in batch {
                on_source.add_axis(size, [stride; 2]);
            }
            self.add(on_offsets)?;
            return self.add(on_source);
        }
        // Fixed offsets, such as each sample's own number, may amount to a view.
        require(on_source.layouts[BATCH].shape == on_offsets.layouts[BATCH].shape)?;
        for side in [BATCH, SINGLE] {
            self.constants[side].hash(on_offsets.nodes[side])?;
            let shifts = self.constants[side].as_positions(on_offsets.nodes[side], &on_offsets.layouts[side])?;
            let layout = &mut on_source.layouts[side];
            layout.offset += shifts.offset;
            for (stride, shift) in layout.strides.iter_mut().zip(shifts.strides) {
                *stride += shift;
            }
        }
        self.add(on_source)
    }

    /// Any primitive but a map: it must work on each sample apart, and its whole operands must agree.
    fn primitive(&mut self, claim: &Claim) -> Option<()> {
        let nodes @ [batch, single] = self.nodes(claim.nodes);
        require(is_same_operation(&batch.op, &single.op) && batch.inputs.len() == single.inputs.len())?;
        let unit = claim.unit(self.graphs)?;
        let shapes = [result_shape(batch)?, result_shape(single)?];
        let mut samples_axis = None;
        if unit == 0 {
            require(shapes[BATCH] == shapes[SINGLE])?;
        } else {
            let axis = self.widened_axis([&shapes[BATCH], &shapes[SINGLE]])?;
            let stride = Layout::dense(&shapes[SINGLE]).strides[axis] as usize;
            require(unit.is_multiple_of(stride) && shapes[SINGLE][axis].is_multiple_of(unit / stride))?;
            require(works_apart_along(batch, axis))?;
            samples_axis = Some((axis, unit / stride));
        }
        for index in 0..batch.inputs.len() {
            let views = nodes.map(|node| &node.inputs[index]);
            let ids = views.map(|view| view.node);
            let layouts = views.map(|view| &view.layout);
            if views[BATCH].shape() == views[SINGLE].shape() {
                self.add(Claim::of_shared(ids, layouts, self.samples))?;
                continue;
            }
            let (axis, run) = samples_axis?;
            let own_axis = if matches!(batch.op, Op::Recurrence(_)) && index > 0 { 0 } else { axis };
            require(self.widened_axis(views.map(View::shape))? == own_axis)?;
            require(views[SINGLE].shape()[own_axis] == shapes[SINGLE][axis])?;
            self.add(Claim::of_interleaved(ids, layouts, self.samples, own_axis, run))?;
        }
        Some(())
    }
}

/// The node's shape. A recurrence's flat result counts as `[steps and states, batch, width]`, where it is that regular.
fn result_shape(node: &Node) -> Option<Vec<usize>> {
    let Op::Recurrence(layer) = &node.op else { return Some(node.shape.clone()) };
    let sizes = layer.sizes(node);
    (sizes.hidden == sizes.width).then(|| vec![node.len() / (sizes.batch * sizes.width), sizes.batch, sizes.width])
}

/// Whether each position along this axis of the result comes, by one rule, from the same position of the operands that
/// have the axis.
fn works_apart_along(node: &Node, axis: usize) -> bool {
    let in_images = |window: &[Window; 2]| axis == 0 || window.get(axis - 1) == Some(&Window::POINT);
    match &node.op {
        Op::Conv(conv) => in_images(&conv.window) && node.inputs.len() == 2,
        Op::QuantizedConv(op) => in_images(&op.conv.window) && node.inputs.len() == QuantizedConv::RESIDUAL,
        Op::Pool(pool) => in_images(&pool.window),
        Op::Concat { axis: joined } => axis != *joined,
        Op::MatMul => true,
        Op::CumulativeSum => axis != 1,
        Op::Recurrence(_) => axis == 1,
        Op::Softmax { .. } | Op::Normalize { .. } | Op::Attention(_) | Op::Sort { .. } | Op::Nms(_) => axis == 0,
        _ => false,
    }
}

fn is_same_operation(a: &Op, b: &Op) -> bool {
    let epilogue_tensors = |op: &Op| {
        let epilogue = match op {
            Op::Conv(conv) => &conv.epilogue,
            Op::QuantizedConv(op) => &op.conv.epilogue,
            _ => return [None; 3],
        };
        [&epilogue.scale, &epilogue.bias, &epilogue.slopes].map(|tensor| tensor.as_ref().map(Tensor::fingerprint))
    };
    // The text has every attribute, but of a tensor only the shape.
    format!("{a:?}") == format!("{b:?}") && epilogue_tensors(a) == epilogue_tensors(b)
}

/// The size and the stride of each axis that a gather's offsets move along. The builder sums a term
/// `min(max(index, 0), size - 1) * stride` for each.
fn offset_terms(graph: &Graph, offsets: NodeId) -> Option<Vec<(usize, isize)>> {
    let mut terms = Vec::new();
    let mut summands = vec![offsets];
    while let Some(id) = summands.pop() {
        require(terms.len() + summands.len() < crate::graph::limits::RANK)?;
        let node = &graph[id];
        if let Op::Map(Map { expr, reduction: None }) = &node.op
            && let [(Instr::Load(0), _), (Instr::Load(1), _), (Instr::Binary(BinaryOp::Add, 0, 1), _)] = expr.code[..]
        {
            summands.extend(node.inputs.iter().map(|view| view.node));
            continue;
        }
        let stride = number_operand(node, BinaryOp::Mul)?;
        let clamped = &graph[node.inputs.first()?.node];
        let last = number_operand(clamped, BinaryOp::Min)?;
        require(number_operand(&graph[clamped.inputs.first()?.node], BinaryOp::Max)? == 0)?;
        terms.push((usize::try_from(last).ok()? + 1, stride as isize));
    }
    Some(terms)
}

/// The number on the right, if the node applies `op` to something and a number.
fn number_operand(node: &Node, op: BinaryOp) -> Option<i64> {
    let Op::Map(Map { expr, reduction: None }) = &node.op else { return None };
    match expr.code[..] {
        [_, (Instr::Const(number), _), (Instr::Binary(found, 0, 1), _)] if found == op => Some(number.as_i64()),
        _ => None,
    }
}

//! Graph to launches. Nothing here needs a GPU.

mod accuracy;
mod attention;
mod bounds;
mod caches;
mod codes;
mod expression;
mod few_rows;
mod flash;
mod fusion;
mod gates;
mod joining;
mod map;
mod masks;
mod matrices;
mod ordering;
mod permits;
mod placement;
mod pooling;
mod products;
mod projections;
mod prologues;
mod recurrence;
mod reordering;
mod schedule;
mod slices;
mod storage;

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use accuracy::Accuracy;
use expression::MapInput;
use few_rows::RowShape;
pub use map::float_copy;
use permits::Permits;
use placement::Placement;

use super::constant::Constants;
use super::conv::{Convolution, Gating, Layer};
use super::driver::Order;
use super::element::Element;
use super::kernel::Kernel;
use super::launch::Launch;
use super::operand::Operand;
use super::row_order::RowOrder;
use super::target::Target;
use crate::Result;
use crate::backend::RowFunction;
use crate::graph::{Attention, Graph, Map, Node, NodeId, Op, View};
use crate::optimize;

pub enum Work {
    Ready(Launch),
    /// It has variants, one of which is still to be chosen.
    Convolution(Box<Convolution>),
}

pub struct Task {
    pub work: Work,
    pub order: Order,
    pub layers: Vec<Arc<str>>,
}

/// Tasks that are launched as one graph.
#[derive(Default)]
pub struct Segment {
    pub tasks: Vec<Task>,
    /// The indices of the results that are complete after it, and were not before.
    pub results: Vec<usize>,
}

pub struct Lowered {
    pub segments: Vec<Segment>,
    pub constants: Constants,
    pub arena_bytes: usize,
    /// The input of which the first segments each need only one more slice.
    pub sliced_input: Option<usize>,
}

struct Lowering<'a> {
    graph: &'a Graph,
    target: &'a Target,
    accuracy: Accuracy,
    placement: Placement<'a>,
    /// The depthwise layers that were fused, by the nodes that compute them.
    fused: HashMap<NodeId, Layer>,
    /// The layers whose filters follow a node's own.
    merged: HashMap<NodeId, Vec<Layer>>,
    gatings: HashMap<NodeId, Gating>,
    mask_summaries: HashSet<NodeId>,
    /// Of the nodes that write their rows in another order.
    orders: HashMap<NodeId, RowOrder>,
    /// For each node that is a product of few rows.
    few_rows: Vec<Option<RowShape>>,
    /// The nodes that were retired, by the nodes that compute them.
    prologues: HashMap<NodeId, Node>,
    constants: Constants,
    /// The step of the latest recurrence, if it has no partner yet.
    lone_recurrence: Option<usize>,
}

impl Lowering<'_> {
    /// Adds a constant to those of the plan.
    fn operand(&mut self, view: &View) -> Result<Operand> {
        self.placement.operand(view, &mut self.constants)
    }

    fn operands(&mut self, views: &[View]) -> Result<Vec<Operand>> {
        let mut operands = Vec::new();
        for view in views {
            operands.push(self.operand(view)?);
        }
        Ok(operands)
    }

    fn attention(
        &mut self,
        node: &Node,
        op: Attention,
        target: &Target,
        out: &Operand,
        order: RowOrder,
    ) -> Result<Launch> {
        let (tensors, slack) = op.split_slack(&node.inputs);
        let inputs = self.operands(tensors)?;
        let operands = attention::Operands { inputs, slack: self.operands(slack)?.pop(), out: out.clone(), order };
        match operands.inputs[0].element {
            Element::FLOAT => attention::launch(target, op, &operands),
            _ => flash::launch(target, op, &operands),
        }
    }

    fn map_inputs(&mut self, views: &[View]) -> Result<Vec<MapInput>> {
        let graph = self.graph;
        let source = |(operand, view): (_, &View)| MapInput { operand, buffer_len: graph[view.node].len() };
        Ok(self.operands(views)?.into_iter().zip(views).map(source).collect())
    }

    fn map(&mut self, node: &Node, Map { expr, reduction }: &Map, out: &Operand) -> Result<Launch> {
        let sources = self.map_inputs(&node.inputs)?;
        match reduction {
            None => map::map(expr, &sources, node.dtype, out),
            Some(reduction) => map::reduce(&self.target.card, expr, reduction, &sources, node.dtype, out),
        }
    }

    fn append(&mut self, id: NodeId, axis: usize, end: usize, out: &Operand) -> Result<Launch> {
        let node = &self.graph[id];
        let added = node.inputs[1].shape();
        let (expr, views, shape) = match self.prologues.remove(&id) {
            Some(Node { op: Op::Map(map), inputs, shape, .. }) => (map.expr, inputs, shape),
            _ => (map::identity(node.dtype.widened()), node.inputs[1..2].to_vec(), added.to_vec()),
        };
        let sources = self.map_inputs(&views)?;
        let new = caches::Addition { expr: &expr, sources: &sources, dtype: node.dtype, shape: &shape, added };
        caches::append(axis, end, &new, [&self.operand(&node.inputs[0])?, &self.operand(&node.inputs[2])?, out])
    }

    fn partner_for(&mut self, recurrence: NodeId) -> recurrence::Partner {
        let step = self.placement.schedule.steps[recurrence];
        if self.lone_recurrence.take() == Some(step) {
            return recurrence::Partner::Second;
        }
        self.lone_recurrence = Some(step);
        recurrence::Partner::First
    }

    /// What computes a node. Its launches run in turn, except those of a concatenation.
    fn work(&mut self, id: NodeId, out: &Operand) -> Result<Vec<Work>> {
        let node = &self.graph[id];
        let target = &*self.accuracy.target_for(node, self.target);
        let order = self.orders.remove(&id).unwrap_or_default();
        let launches = match &node.op {
            Op::Conv(_) | Op::QuantizedConv(_) => return self.convolution(id, target, out, order),
            &Op::Attention(op) => vec![self.attention(node, op, target, out, order)?],
            _ if self.mask_summaries.contains(&id) => vec![masks::sum_up(&self.operands(&node.inputs)?, out)?],
            Op::Map(map) => vec![self.map(node, map, out)?],
            &Op::Append { axis, end } => vec![self.append(id, axis, end, out)?],
            Op::Concat { .. } => {
                let mut copies = Vec::new();
                for (view, to) in self.placement.concat_copies(id)? {
                    copies.push(map::copy(self.operand(view)?, node.dtype, &to)?);
                }
                copies
            }
            op => {
                let inputs = &self.operands(&node.inputs)?[..];
                match *op {
                    Op::Pool(pool) => vec![pooling::pool(&target.card, &pool, &inputs[0], out)?],
                    Op::RegionPool(mode) => vec![pooling::region_pool(mode, inputs, out)?],
                    Op::MatMul => vec![matrices::matmul(target, inputs, out)?],
                    Op::Softmax { log } => vec![matrices::rows(RowFunction::Softmax { log }, inputs, out, &order)?],
                    Op::Normalize { epsilon, center } => {
                        vec![matrices::rows(RowFunction::Normalize { epsilon, center }, inputs, out, &order)?]
                    }
                    Op::Sort { descending } => ordering::sort(descending, &inputs[0], out)?,
                    Op::Scatter(op) => ordering::scatter(op, node.dtype, inputs, out)?,
                    Op::CumulativeSum => vec![ordering::cumulative_sum(&inputs[0], out)?],
                    Op::Nms(nms) => vec![ordering::nms(nms, inputs, out)?],
                    Op::SelectBoxes(nms) => ordering::select_boxes(nms, inputs, out)?,
                    Op::Recurrence(ref layer) => {
                        vec![recurrence::launch(&target.card, layer, node, inputs, out, self.partner_for(id))?]
                    }
                    Op::Input
                    | Op::Constant(_)
                    | Op::Conv(_)
                    | Op::QuantizedConv(_)
                    | Op::Append { .. }
                    | Op::Attention(_)
                    | Op::Map(_)
                    | Op::Concat { .. } => Vec::new(),
                }
            }
        };
        Ok(launches.into_iter().map(Work::Ready).collect())
    }
}

pub fn lower(graph: &Graph, target: &Target) -> Result<Lowered> {
    let mut graph = codes::prepare(graph.clone())?;
    let accuracy = Accuracy::of(&graph);
    let count = graph.nodes.len();
    let permits = Permits::of(&graph, target, &accuracy);
    storage::copy_wide_operands(&mut graph, &permits);
    masks::prepare(&mut graph);
    if graph.nodes.len() > count {
        optimize::put_in_order(&mut graph);
    }
    let slicing = slices::slice_batch(&mut graph);
    let fused = fusion::fuse(&mut graph);
    let orders = reordering::fuse(&mut graph, &fused);
    // From here on the nodes keep their places.
    let mut permits = Permits::of(&graph, target, &accuracy);
    let merged = projections::merge(&mut graph, &permits.multiplied, &orders);
    let is_plain = |id: &NodeId| !fused.contains_key(id) && !orders.contains_key(id);
    let has_many_rows = |graph: &Graph, id: NodeId| RowShape::of(&target.card, graph, &graph[id]).is_none();
    let gatings =
        gates::fuse(&mut graph, &mut permits.multiplied, |graph, id| is_plain(&id) && has_many_rows(graph, id));
    let row_shape = |id: NodeId| RowShape::of(&target.card, &graph, &graph[id]).filter(|_| is_plain(&id));
    let few_rows: Vec<_> = (0..graph.nodes.len()).map(row_shape).collect();
    // Types are chosen first, so that weights are packed as for many rows, and a prompt and a token share them.
    let storage = storage::choose(&graph, permits);
    let prologues = prologues::fuse(&mut graph, &few_rows);
    let breaks = slicing.as_ref().map_or(&[][..], |slicing| &slicing.ends);
    let placement = Placement::new(&graph, storage, breaks)?;
    let steps = placement.schedule.steps.clone();
    let ends = placement.schedule.segment_ends.clone();
    let segment_of = |id: NodeId| ends.partition_point(|&end| end < steps[id]);
    let mut segments: Vec<Segment> = ends.iter().map(|_| Segment::default()).collect();
    for (index, id) in graph.results().enumerate() {
        segments[segment_of(id)].results.push(index);
    }

    let mut lowering = Lowering {
        graph: &graph,
        target,
        accuracy,
        placement,
        fused,
        merged,
        gatings,
        mask_summaries: masks::summaries(&graph),
        orders,
        few_rows,
        prologues,
        constants: Constants::default(),
        lone_recurrence: None,
    };
    let mut sequence: Vec<NodeId> = (0..graph.nodes.len()).collect();
    sequence.sort_by_key(|&id| steps[id]);
    // Maps are joined only in a decoder's step. Elsewhere each new combination would be one more kernel to compile.
    let joins_maps = graph.nodes.iter().any(|node| matches!(node.op, Op::Append { .. }));
    let mut open_step = 0;
    for id in sequence {
        let Some(out) = lowering.placement.result(id) else { continue };
        let node = &graph[id];
        let place = || format!("{} {:?}", node.op.name(), node.layers.first().map_or("", |layer| layer));
        let works = lowering.work(id, &out).map_err(|error| error.context(place()))?;
        for (index, work) in works.into_iter().enumerate() {
            let work = match work {
                Work::Ready(launch) if joins_maps && launch.kernel.name == "map" => Work::Ready(launch.joinable()),
                other => other,
            };
            let is_free = index == 0 || matches!(node.op, Op::Concat { .. });
            let order = if is_free && open_step == steps[id] { Order::Beside } else { Order::After };
            open_step = steps[id];
            segments[segment_of(id)].tasks.push(Task { work, order, layers: node.layers.clone() });
        }
    }
    // Unrolled networks launch the same few kernels thousands of times.
    let mut kernels = HashSet::<Arc<Kernel>>::new();
    for segment in &mut segments {
        segment.tasks = joining::join(std::mem::take(&mut segment.tasks))?;
        for task in &mut segment.tasks {
            if let Work::Ready(launch) = &mut task.work {
                launch.kernel = kernels.get(&launch.kernel).unwrap_or(&launch.kernel).clone();
                kernels.insert(launch.kernel.clone());
            }
        }
    }
    let sliced_input = slicing.map(|slicing| slicing.input);
    Ok(Lowered { segments, sliced_input, arena_bytes: lowering.placement.arena_bytes, constants: lowering.constants })
}

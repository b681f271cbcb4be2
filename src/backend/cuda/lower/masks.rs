//! Attention's masks. One that many heads or layers share is summed up once for each tile, and the kernels then skip
//! the tiles that it hides and do not read it where it is open.

use std::collections::HashMap;

use crate::Result;
use crate::backend::cuda::constant::{Constant, Constants};
use crate::backend::cuda::element::Element;
use crate::backend::cuda::launch::Params;
use crate::backend::cuda::operand::{Operand, four};
use crate::graph::{
    Axes, BinaryOp, DType, Expr, Graph, Instr, Layout, Map, Node, NodeId, Op, ReduceOp, Reduction, Scalar, Tensor, View,
};

/// The position of the mask among attention's inputs. The summary follows it.
pub const MASK: usize = 3;
/// The queries and the keys of a tile of `mask_tiles.cuh`.
const TILE: usize = 64;
/// With fewer, there is hardly a tile to skip.
const LEAST_KEYS: usize = 2 * TILE + 1;
const LEAST_QUERIES: usize = TILE / 2;
/// Summing a mask up takes about as long as reading it for so many heads.
const LEAST_USES: usize = 4;
/// A key whose mask is this low has no weight beside an open one, whatever their likely scores.
const FILL: f64 = -1e30;

fn mask_of(node: &Node) -> Option<&View> {
    let Op::Attention(op) = node.op else { return None };
    node.inputs[..node.inputs.len() - usize::from(op.is_padded)].get(MASK)
}

fn add_node(graph: &mut Graph, op: Op, inputs: Vec<View>, dtype: DType, shape: &[usize]) -> NodeId {
    graph.nodes.push(Node { op, inputs, dtype, shape: shape.to_vec(), layers: Vec::new() });
    graph.nodes.len() - 1
}

/// From a mask and the offsets of a row and of a column: 0 for a zero, 2 for a fill, and 1 for all else.
fn element_kind() -> Expr {
    let mut expr = Expr::default();
    let [row, column] = [1, 2].map(|input| expr.push(Instr::Load(input), DType::I64));
    let offset = expr.push(Instr::Binary(BinaryOp::Add, row, column), DType::I64);
    let added = expr.push(Instr::Gather { input: 0, offset }, DType::F32);
    let [zero, one, two, fill] = [0.0, 1.0, 2.0, FILL].map(|x| expr.push(Instr::Const(Scalar::Float(x)), DType::F32));
    let is_open = expr.push(Instr::Binary(BinaryOp::Equal, added, zero), DType::Bool);
    let is_hidden = expr.push(Instr::Binary(BinaryOp::LessEqual, added, fill), DType::Bool);
    let closed = expr.push(Instr::Select(is_hidden, two, one), DType::F32);
    expr.push(Instr::Select(is_open, zero, closed), DType::F32);
    expr
}

/// Adds the node that gives `MaskTiles` its means. Tiles that reach past the mask repeat its last row or column.
fn add_summary(graph: &mut Graph, mask: &View) -> Result<View> {
    let distinct = mask.layout.without_repeats();
    let [batch, heads, queries, _] = four(&distinct.shape);
    let [batch_stride, head_stride, row_stride, column_stride] = four(&distinct.strides);
    let keys = mask.shape()[3];
    let loops = [batch, heads, queries.div_ceil(TILE), 2 * keys.div_ceil(2 * TILE), queries.min(TILE), TILE];
    let over_loops =
        |strides: [isize; 6], offset| Layout { shape: loops[..].into(), strides: strides[..].into(), offset };
    let layout = over_loops([batch_stride, head_stride, 0, 0, 0, 0], mask.layout.offset);
    let mut inputs = vec![View { node: mask.node, layout }];
    for (axis, count, stride) in [(2, queries, row_stride), (3, keys, column_stride)] {
        let len = loops[axis] * TILE;
        let offsets = Tensor::from_fn(DType::I64, &[len], |at| at.min(count - 1) as i64 * stride as i64)?;
        let mut strides = [0; 6];
        strides[axis] = TILE as isize;
        strides[axis + 2] = 1;
        let node = add_node(graph, Op::Constant(offsets), Vec::new(), DType::I64, &[len]);
        inputs.push(View { node, layout: over_loops(strides, 0) });
    }
    let (shape, tile) = loops.split_at(4);
    let reduction = Some(Reduction { op: ReduceOp::Mean, shape: tile.to_vec() });
    let node = add_node(graph, Op::Map(Map { expr: element_kind(), reduction }), inputs, DType::F32, shape);
    graph[node].layers = graph[mask.node].layers.clone();
    Ok(View { node, layout: Layout::dense(shape) })
}

/// Leaves out the masks that are constant zeros, and gives attention a summary where that pays. The nodes are then out
/// of order.
pub fn prepare(graph: &mut Graph) -> Result<()> {
    let mut uses = HashMap::<View, usize>::new();
    let mut masked = Vec::new();
    for id in 0..graph.nodes.len() {
        let Some(mask) = mask_of(&graph[id]).cloned() else { continue };
        let [_, heads, queries, keys] = four(mask.shape());
        if graph[mask.node].constant().is_some_and(|tensor| tensor.greatest_magnitude() == 0.0) {
            graph[id].inputs.remove(MASK);
        } else if queries >= LEAST_QUERIES && keys >= LEAST_KEYS {
            *uses.entry(mask.clone()).or_default() += if mask.layout.strides[1] == 0 { heads } else { 1 };
            masked.push((id, mask));
        }
    }
    let mut summaries = HashMap::<View, View>::new();
    for (id, mask) in masked.into_iter().filter(|(_, mask)| uses[mask] >= LEAST_USES) {
        if !summaries.contains_key(&mask) {
            summaries.insert(mask.clone(), add_summary(graph, &mask)?);
        }
        graph[id].inputs.insert(MASK + 1, summaries[&mask].clone());
    }
    Ok(())
}

/// A constant mask that does not lie along the keys, laid out so that it does.
pub fn laid_along_keys(graph: &Graph, view: &View, constants: &mut Constants) -> Option<Operand> {
    let is_scattered = view.layout.strides[3] > 1 || view.layout.strides[2] < 0;
    let tensor = graph[view.node].constant().filter(|_| is_scattered)?;
    let distinct = view.layout.without_repeats();
    let layout = Layout::dense(&distinct.shape).repeated_to(view.shape());
    Some(Operand { base: constants.add(Constant::Selected(tensor.clone(), distinct)), element: Element::FLOAT, layout })
}

/// Adds the `MaskTiles` to a kernel's parameters.
pub fn describe_tiles(summary: Option<&Operand>, params: &mut Params) {
    let strides = |summary: &Operand| summary.layout.repeated_to(&summary.layout.shape).strides;
    let [batch, head, row, _] = four(&summary.map_or(Axes::from_elem(0, 4), strides));
    params.pointer(summary.map(Operand::address)).ints([batch, head, row, 0]);
}

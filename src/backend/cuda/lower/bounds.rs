//! Bounds on what a network can compute from any input, which follow from its normalisations and its weights.

use std::ops::Range;

use crate::backend::cuda::conv::Layer;
use crate::graph::{BinaryOp, DType, Expr, Graph, Instr, Map, Node, NodeId, Op, Tensor, UnaryOp, View};

/// The nodes that are looked through: a rotary embedding, its table, and a normalisation of each head.
const MOST_STEPS: usize = 4;
/// A bound is hundreds of times the usual value, so under a smaller one half floats would be subnormal.
const HALF_BOUNDS: Range<f32> = 1.0..6e4;

/// Whether half floats hold a node's results as exactly as `tf32` does.
pub fn fits_halves(graph: &Graph, id: NodeId) -> bool {
    greatest(graph, id, MOST_STEPS).is_some_and(|bound| HALF_BOUNDS.contains(&bound))
}

fn of_constant(graph: &Graph, view: &View) -> Option<f32> {
    graph[view.node].constant().filter(|tensor| tensor.dtype() == DType::F32).map(Tensor::greatest_magnitude)
}

/// Of a normalisation: the greatest scale and the greatest bias.
fn scale_and_bias(graph: &Graph, node: &Node) -> Option<(f32, f32)> {
    let (Op::Normalize { .. }, [_, scale, bias]) = (&node.op, &node.inputs[..]) else { return None };
    of_constant(graph, scale).zip(of_constant(graph, bias))
}

/// Of a linear product of whole normalised rows. The mean magnitude of such a row is at most 1.
fn of_projection(graph: &Graph, node: &Node) -> Option<f32> {
    let (Op::Conv(conv), [rows, weights]) = (&node.op, &node.inputs[..]) else { return None };
    let normalization = &graph[rows.node];
    let (scale, bias) = scale_and_bias(graph, normalization)?;
    let channels = rows.shape()[3];
    // One of few channels might have taken in a depthwise layer.
    let takes_rows = graph.is_whole(rows) && normalization.shape[1] == channels && channels > Layer::FUSED_CHANNELS;
    let taps = weights.shape()[1] * weights.shape()[2];
    let epilogue = &conv.epilogue;
    let factor = epilogue.scale.as_ref().map_or(1.0, Tensor::greatest_magnitude) * of_constant(graph, weights)?;
    let bound = factor * (taps * channels) as f32 * (scale + bias)
        + epilogue.bias.as_ref().map_or(0.0, Tensor::greatest_magnitude);
    (takes_rows && epilogue.activation.is_none() && epilogue.slopes.is_none()).then_some(bound)
}

fn of_expression(expr: &Expr, of_input: impl Fn(usize) -> Option<f32>) -> Option<f32> {
    let mut bounds: Vec<Option<f32>> = Vec::new();
    for &(instr, dtype) in &expr.code {
        let bound = || match instr {
            Instr::Load(input) | Instr::Gather { input, .. } => of_input(input),
            Instr::Const(number) => Some(number.as_f64().abs() as f32),
            Instr::Unary(UnaryOp::Sin | UnaryOp::Cos, _) => Some(1.0),
            Instr::Unary(UnaryOp::Neg, x) | Instr::RoundToF16(x) => bounds[x],
            Instr::Binary(BinaryOp::Add | BinaryOp::Sub, a, b) => Some(bounds[a]? + bounds[b]?),
            Instr::Binary(BinaryOp::Mul, a, b) => Some(bounds[a]? * bounds[b]?),
            _ => None,
        };
        bounds.push(if dtype == DType::F32 { bound() } else { None });
    }
    bounds.pop()?
}

/// A bound on the magnitudes of a node's results.
fn greatest(graph: &Graph, id: NodeId, steps_left: usize) -> Option<f32> {
    let node = &graph[id];
    let of_input = |input: usize| greatest(graph, node.inputs[input].node, steps_left.checked_sub(1)?);
    match &node.op {
        _ if node.dtype != DType::F32 => None,
        Op::Constant(tensor) => Some(tensor.greatest_magnitude()),
        Op::Normalize { .. } => {
            scale_and_bias(graph, node).map(|(scale, bias)| (node.shape[1] as f32).sqrt() * scale + bias)
        }
        Op::Conv(_) => of_projection(graph, node),
        Op::Map(Map { expr, reduction: None }) => of_expression(expr, of_input),
        Op::Concat { .. } if node.inputs.len() == 2 => Some(of_input(0)? + of_input(1)?),
        _ => None,
    }
}

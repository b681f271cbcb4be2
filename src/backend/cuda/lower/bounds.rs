//! Bounds on what a network can compute from any input, which follow from its normalisations and its weights. Half
//! floats have the mantissa of `tf32`, and so can stand in for it wherever they are sure to have the range.

use std::ops::Range;

use crate::backend::cuda::conv::Layer;
use crate::backend::cuda::filters::Weights;
use crate::graph::{Activation, BinaryOp, DType, Expr, Graph, Instr, Map, Node, Op, Tensor, UnaryOp, View};

/// A bound is up to thousands of times the usual value, so under a smaller one half floats would be subnormal.
const HALF_BOUNDS: Range<f32> = 1.0..6e4;
/// Where the greatest weight of a layer must lie. Under a smaller one, weights that matter would be subnormal. A
/// greater one could magnify activations that are.
const HALF_WEIGHTS: Range<f32> = 1e-2..1e2;

/// For each node, whether half floats hold its results as exactly as `tf32` does.
pub fn fit_halves(graph: &Graph) -> Vec<bool> {
    let mut bounds = Vec::with_capacity(graph.nodes.len());
    for node in &graph.nodes {
        bounds.push(greatest(graph, node, &bounds).filter(|_| node.dtype == DType::F32));
    }
    bounds.into_iter().map(|bound| bound.is_some_and(|bound| HALF_BOUNDS.contains(&bound))).collect()
}

/// The same for a product's weights. Those of a faint residual branch are raised first.
pub fn weights_fit_halves(graph: &Graph, node: &Node) -> bool {
    greatest_weight(graph, node).is_some_and(|weight| {
        let is_raised = weight < Weights::HALF_RANGE.start;
        HALF_WEIGHTS.contains(&if is_raised { weight * Weights::GAIN as f32 } else { weight })
    })
}

fn of_constant(graph: &Graph, view: &View) -> Option<f32> {
    graph[view.node].constant().filter(|tensor| tensor.dtype() == DType::F32).map(Tensor::greatest_magnitude)
}

/// Of a convolution with one group. One of few channels might have taken in a depthwise layer.
fn greatest_weight(graph: &Graph, node: &Node) -> Option<f32> {
    let Op::Conv(conv) = &node.op else { return None };
    let is_plain = conv.groups == 1 && node.inputs[0].shape()[3] > Layer::FUSED_CHANNELS;
    let scale = conv.epilogue.scale.as_ref().map_or(1.0, Tensor::greatest_magnitude);
    Some(scale * is_plain.then(|| of_constant(graph, &node.inputs[1]))??)
}

/// Of a normalisation: the greatest scale and the greatest bias.
fn scale_and_bias(graph: &Graph, node: &Node) -> Option<(f32, f32)> {
    let (Op::Normalize { .. }, [_, scale, bias]) = (&node.op, &node.inputs[..]) else { return None };
    of_constant(graph, scale).zip(of_constant(graph, bias))
}

fn never_magnifies(activation: Activation) -> bool {
    match activation {
        Activation::Clamp { low, high } => (low..=high).contains(&0.0),
        Activation::Swish { .. } | Activation::HardSwish | Activation::Gelu | Activation::GeluTanh => true,
        _ => false,
    }
}

/// Of a product of whole normalised rows. The mean magnitude of such a row is at most 1.
fn of_projection(graph: &Graph, node: &Node) -> Option<f32> {
    let (Op::Conv(conv), [rows, weights]) = (&node.op, &node.inputs[..]) else { return None };
    let normalization = &graph[rows.node];
    let (scale, bias) = scale_and_bias(graph, normalization)?;
    let takes_rows = graph.is_whole(rows) && normalization.shape[1] == rows.shape()[3];
    let terms: usize = weights.shape()[1..].iter().product();
    let epilogue = &conv.epilogue;
    let own_bias = epilogue.bias.as_ref().map_or(0.0, Tensor::greatest_magnitude);
    let bound = terms as f32 * greatest_weight(graph, node)? * (scale + bias) + own_bias;
    (takes_rows && epilogue.activation.is_none_or(never_magnifies) && epilogue.slopes.is_none()).then_some(bound)
}

fn of_expression(expr: &Expr, of_input: impl Fn(usize) -> Option<f32>) -> Option<f32> {
    let mut bounds: Vec<Option<f32>> = Vec::new();
    for &(instr, dtype) in &expr.code {
        let bound = || match instr {
            Instr::Load(input) | Instr::Gather { input, .. } => of_input(input),
            Instr::Const(number) => Some(number.as_f64().abs() as f32),
            Instr::Unary(UnaryOp::Sin | UnaryOp::Cos, _) | Instr::Activate(Activation::Sigmoid, _) => Some(1.0),
            Instr::Unary(UnaryOp::Neg, x) | Instr::RoundToF16(x) => bounds[x],
            Instr::Activate(activation, x) if never_magnifies(activation) => bounds[x],
            Instr::Binary(BinaryOp::Add | BinaryOp::Sub, a, b) => Some(bounds[a]? + bounds[b]?),
            Instr::Binary(BinaryOp::Mul, a, b) => Some(bounds[a]? * bounds[b]?),
            _ => None,
        };
        bounds.push(if dtype == DType::F32 { bound() } else { None });
    }
    bounds.pop()?
}

/// Of a table, such as a rotary embedding's. Its usual magnitude is not known, so it has no bound of its own.
fn of_table(graph: &Graph, view: &View) -> Option<f32> {
    let Op::Map(Map { expr, reduction: None }) = &graph[view.node].op else { return of_constant(graph, view) };
    of_expression(expr, |input| of_constant(graph, &graph[view.node].inputs[input]))
}

/// A bound on the magnitudes of a node's results, if they come from a normalisation. `earlier` are those of its sources.
fn greatest(graph: &Graph, node: &Node, earlier: &[Option<f32>]) -> Option<f32> {
    let of_input = |input: usize| earlier[node.inputs[input].node];
    match &node.op {
        Op::Normalize { .. } => {
            scale_and_bias(graph, node).map(|(scale, bias)| (node.shape[1] as f32).sqrt() * scale + bias)
        }
        Op::Conv(_) => of_projection(graph, node),
        // A weighted mean of the values.
        Op::Attention(_) => of_input(2),
        Op::Concat { .. } => (0..node.inputs.len()).try_fold(0f32, |bound, input| Some(bound.max(of_input(input)?))),
        Op::Map(Map { expr, reduction: None }) if (0..node.inputs.len()).any(|input| of_input(input).is_some()) => {
            of_expression(expr, |input| of_input(input).or_else(|| of_table(graph, &node.inputs[input])))
        }
        _ => None,
    }
}

//! Which convolutions may use Winograd's algorithm or paired arithmetic, judged by what reads their results.
//!
//! A direct sum errs in proportion to its own products, so zeros stay zeros and non-negative terms give a non-negative
//! sum. The fast algorithms err in proportion to other values too: Winograd to the pixels nearby, paired arithmetic to
//! the pixel's other channels. Most networks never notice, but a root, a logarithm, a divisor or a comparison does.
//! This pass goes backward from those, as a liveness analysis would, to the layers that feed them.

use crate::backend::Algorithms;
use crate::graph::eval::scalar;
use crate::graph::{
    Activation, BinaryOp, Conv, DType, Expr, Graph, Instr, Map, Node, Op, ReduceOp, Reg, Tensor, UnaryOp,
};

/// A bias of this size lifts a zero far above the noise of activations of an ordinary size.
const LEAST_BIAS: f64 = 1e-3;
/// Added to a square, this hides its noise, as in local response normalisation.
const LEAST_OFFSET: f32 = 1e-2;
/// Added to a variance over a whole image, this is enough: the large values that cause the noise are part of the sum.
const LEAST_EPSILON: f32 = 1e-7;

/// The fast algorithms that one convolution may use.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Permitted {
    pub winograd: bool,
    pub paired: bool,
}

impl Permitted {
    pub const ALL: Self = Self { winograd: true, paired: true };
    pub const NONE: Self = Self { winograd: false, paired: false };
}

/// What the readers of a value rely on.
#[derive(Clone, Copy, Default, PartialEq)]
struct Demand {
    /// Small values must be accurate, since a root, a logarithm or a division magnifies them. The number is the
    /// constant that is added on the way there.
    small_values: Option<f32>,
    /// Exact values must stay exact, since they are compared, ranked or rounded down.
    exact_values: bool,
    /// A pixel that is zero throughout must stay so.
    zero_pixels: bool,
}

impl Demand {
    const NONE: Self = Self { small_values: None, exact_values: false, zero_pixels: false };
    const SMALL_VALUES: Self = Self { small_values: Some(0.0), ..Self::NONE };
    const EXACT_VALUES: Self = Self { exact_values: true, ..Self::NONE };
    const ZERO_PIXELS: Self = Self { zero_pixels: true, ..Self::NONE };

    fn and(self, other: Self) -> Self {
        Self {
            small_values: self.small_values.into_iter().chain(other.small_values).reduce(f32::min),
            exact_values: self.exact_values || other.exact_values,
            zero_pixels: self.zero_pixels || other.zero_pixels,
        }
    }

    /// On the argument of an exponential, whose small results are as accurate as its large ones.
    fn before_exponential(self) -> Self {
        Self { small_values: None, ..self }
    }

    /// On a value to which a constant is added, or which is raised to at least that constant.
    fn before_offset(self, offset: f64) -> Self {
        Self { small_values: self.small_values.map(|later| later.max(offset as f32)), ..self }
    }

    /// On a value of which only the square or the magnitude is used.
    fn before_magnitude(self, sums_whole_images: bool) -> Self {
        match self.small_values {
            Some(offset) if sums_whole_images && offset >= LEAST_EPSILON => Self::NONE,
            Some(offset) if offset >= LEAST_OFFSET => Self { small_values: None, zero_pixels: true, ..self },
            _ => self,
        }
    }

    /// On the terms of a sum with weights of both signs, whose result is only exact where they are all zero.
    fn before_mixing(self) -> Self {
        Self { zero_pixels: self != Self::NONE, ..Self::NONE }
    }
}

/// For each node that is a convolution, what its readers permit. Its weights may still forbid more.
pub fn permitted_algorithms(graph: &Graph, algorithms: Algorithms) -> Vec<Permitted> {
    if algorithms == Algorithms::Direct {
        return vec![Permitted::NONE; graph.nodes.len()];
    }
    let image_pixels = image_pixels(graph);
    let mut permitted = vec![Permitted::ALL; graph.nodes.len()];
    let mut demands = vec![Demand::NONE; graph.nodes.len()];
    // What a later stage does with a value is not known here, so its zeros and whole numbers must be exact.
    for output in graph.outputs.iter().filter(|output| output.is_carried) {
        demands[output.node] = Demand::ZERO_PIXELS.and(Demand::EXACT_VALUES);
    }
    for (id, node) in graph.nodes.iter().enumerate().rev() {
        let Some(pixels) = image_pixels[id] else { continue };
        let demand = demands[id];
        let mut require = |input: usize, demand: Demand| {
            if let Some(view) = node.inputs.get(input) {
                demands[view.node] = demands[view.node].and(demand);
            }
        };
        match &node.op {
            Op::Conv(_) if demand == Demand::NONE => {}
            Op::Conv(conv) => {
                let layer = judge_layer(conv, graph[node.inputs[1].node].constant(), demand);
                permitted[id] = layer.permitted;
                require(0, layer.on_input);
                require(2, layer.on_residual);
            }
            Op::Map(map) => trace_map(graph, node, map, pixels, demand, &mut require),
            Op::Softmax { .. } => require(0, demand.before_exponential()),
            Op::Attention(_) => require(2, demand.before_mixing()),
            Op::Normalize { epsilon, .. } if *epsilon >= LEAST_EPSILON && node.shape[1].is_multiple_of(pixels) => {}
            Op::Normalize { .. } => require(0, Demand::ZERO_PIXELS),
            Op::Recurrence(_) => require(0, demand.before_mixing()),
            Op::SelectBoxes(_) => require(1, Demand::EXACT_VALUES),
            Op::Sort { .. } => require(0, Demand::EXACT_VALUES),
            _ => {
                for input in 0..node.inputs.len() {
                    require(input, demand);
                }
            }
        }
    }
    permitted
}

/// For each node that a convolution feeds, the pixels in one image of the nearest such layer.
fn image_pixels(graph: &Graph) -> Vec<Option<usize>> {
    let mut pixels: Vec<Option<usize>> = Vec::with_capacity(graph.nodes.len());
    for node in &graph.nodes {
        pixels.push(match node.op {
            Op::Conv(_) => Some(node.shape[1] * node.shape[2]),
            _ => node.inputs.iter().find_map(|view| pixels[view.node]),
        });
    }
    pixels
}

struct Judgement {
    permitted: Permitted,
    on_input: Demand,
    on_residual: Demand,
}

fn judge_layer(conv: &Conv, weights: Option<&Tensor>, demand: Demand) -> Judgement {
    let activation = conv.epilogue.activation;
    let demand = activation.map_or(demand, |activation| before_activation(activation, demand));
    let is_biased = conv.epilogue.bias.as_ref().is_some_and(|bias| is_trained_bias(bias, activation));
    // After a trained bias a value is zero, or equals a threshold, only by chance.
    let on_sum = if is_biased { Demand { small_values: demand.small_values, ..Demand::NONE } } else { demand };
    let permitted =
        Permitted { winograd: on_sum == Demand::NONE, paired: on_sum.small_values.is_none() && !on_sum.exact_values };
    let on_residual = if is_biased { Demand::NONE } else { demand };
    let passes_small_values = weights.is_some_and(Tensor::keeps_small_values);
    let on_input = if passes_small_values { on_sum } else { on_residual.before_mixing() };
    Judgement { permitted, on_input, on_residual }
}

fn is_trained_bias(bias: &Tensor, activation: Option<Activation>) -> bool {
    let values = bias.elements::<f32>();
    let activated = |value: f32| activation.map_or(value.into(), |it| scalar::activate(it, value.into()));
    !bias.is_for_counting() && !values.contains(&0.0) && values.iter().any(|&it| activated(it).abs() >= LEAST_BIAS)
}

fn before_activation(activation: Activation, demand: Demand) -> Demand {
    match activation {
        Activation::Sigmoid => demand.before_exponential(),
        Activation::Clamp { low, .. } => demand.before_offset(low.into()),
        _ => demand,
    }
}

/// Follows the demand on a map's result back through its instructions, and hands it to `require` for each input.
fn trace_map(
    graph: &Graph,
    node: &Node,
    map: &Map,
    image_pixels: usize,
    on_result: Demand,
    require: &mut dyn FnMut(usize, Demand),
) {
    let code = &map.expr.code;
    let reduction = map.reduction.as_ref();
    let ranks = reduction.is_some_and(|it| matches!(it.op, ReduceOp::ArgMax | ReduceOp::ArgMin));
    let sums_whole_images = reduction.is_some_and(|it| {
        matches!(it.op, ReduceOp::Sum | ReduceOp::Mean)
            && it.shape.iter().product::<usize>().is_multiple_of(image_pixels)
    });
    let is_bias = |register: Reg| {
        let Instr::Load(input) = code[register].0 else { return false };
        let tensor = graph[node.inputs[input].node].constant();
        tensor.is_some_and(|it| it.dtype() == DType::F32 && it.len() < node.len() && is_trained_bias(it, None))
    };
    let mut demands = [Demand::NONE; Map::MOST_INSTRUCTIONS];
    demands[code.len() - 1] = if ranks { Demand::EXACT_VALUES } else { on_result };
    for (register, &(instr, _)) in code.iter().enumerate().rev() {
        let demand = demands[register];
        let on_operands = match instr {
            Instr::Load(input) | Instr::Gather { input, .. } => {
                require(input, demand);
                continue;
            }
            Instr::Unary(UnaryOp::Abs, _) => [demand.before_magnitude(sums_whole_images); 3],
            Instr::Binary(BinaryOp::Mul, a, b) if a == b => [demand.before_magnitude(sums_whole_images); 3],
            Instr::Binary(BinaryOp::Add, a, b) if demand != Demand::NONE && (is_bias(a) || is_bias(b)) => {
                [Demand { small_values: demand.small_values, ..Demand::NONE }; 3]
            }
            _ => demands_on_operands(&map.expr, register, demand),
        };
        for (operand, demand) in instr.operands().zip(on_operands) {
            demands[operand] = demands[operand].and(demand);
        }
    }
}

/// What an instruction needs of each of its operands, in their order, to meet the demand on its result.
fn demands_on_operands(expr: &Expr, register: Reg, demand: Demand) -> [Demand; 3] {
    use {BinaryOp as B, UnaryOp as U};
    let (instr, dtype) = expr.code[register];
    let magnified = demand.and(Demand::SMALL_VALUES);
    let on_all = match instr {
        Instr::Unary(U::Sqrt | U::Cbrt | U::Log | U::Log1p | U::Gamma | U::LogGamma, _) => magnified,
        // Noise could take a value at the edge of these functions' domains over it.
        Instr::Unary(U::Asin | U::Acos | U::Acosh | U::Atanh | U::ErfInv, _) => magnified,
        Instr::Unary(U::Sign | U::Floor | U::Ceil | U::Trunc, _) => Demand::EXACT_VALUES,
        // Rounding to the nearest removes the noise around zero, so fake quantisation demands nothing.
        Instr::Unary(U::RoundHalfEven | U::RoundHalfAway, _) => Demand::NONE,
        Instr::Unary(U::Exp, _) => demand.before_exponential(),
        Instr::Activate(activation, _) => before_activation(activation, demand),
        Instr::Cast(x) if expr.code[x].1.is_float() && !dtype.is_float() => Demand::EXACT_VALUES,
        Instr::Binary(B::Div, ..) => return [demand, magnified, Demand::NONE],
        Instr::Binary(B::Pow, _, exponent) => {
            let is_product = constant(expr, exponent).is_some_and(|it| it >= 0.0 && it.fract() == 0.0);
            return [if is_product { demand } else { magnified }, demand.before_exponential(), Demand::NONE];
        }
        Instr::Binary(B::Atan2, ..) => magnified,
        Instr::Binary(B::Rem, ..) => magnified.and(Demand::EXACT_VALUES),
        Instr::Binary(B::Add | B::Max, a, b) => {
            constant(expr, a).or(constant(expr, b)).map_or(demand, |offset| demand.before_offset(offset))
        }
        // A value differs from itself only if it is NaN.
        Instr::Binary(op, a, b) if op.is_comparison() && (a == b || joins_continuously(expr, register, a, b)) => {
            Demand::NONE
        }
        Instr::Binary(op, ..) if op.is_comparison() => Demand::EXACT_VALUES,
        _ => demand,
    };
    [on_all; 3]
}

fn constant(expr: &Expr, register: Reg) -> Option<f64> {
    if let Instr::Const(value) = expr.code[register].0 { Some(value.as_f64()) } else { None }
}

/// Whether a comparison with a number only chooses between branches that meet at that number, as in ELU.
fn joins_continuously(expr: &Expr, comparison: Reg, left: Reg, right: Reg) -> bool {
    let (variable, threshold) = match (constant(expr, left), constant(expr, right)) {
        (None, Some(threshold)) => (left, threshold),
        (Some(threshold), None) => (right, threshold),
        _ => return false,
    };
    // The value of each register where the variable is at the threshold, if nothing else affects it.
    let mut values: Vec<Option<f64>> = Vec::with_capacity(expr.code.len());
    for (register, &(instr, dtype)) in expr.code.iter().enumerate() {
        values.push(match instr {
            _ if register == variable => Some(threshold),
            _ if !dtype.is_float() => None,
            Instr::Const(value) => Some(value.as_f64()),
            Instr::Unary(op, x) => values[x].map(|x| scalar::unary(op, x.into()).as_f64()),
            Instr::Activate(activation, x) => values[x].map(|x| scalar::activate(activation, x)),
            Instr::Binary(BinaryOp::Mul, a, b) if values[a] == Some(0.0) || values[b] == Some(0.0) => Some(0.0),
            Instr::Binary(op, a, b) => values[a].zip(values[b]).map(|(a, b)| scalar::binary_float(op, a, b)),
            _ => None,
        });
    }
    let meet = |a: Reg, b: Reg| values[a].zip(values[b]).is_some_and(|(a, b)| (a - b).abs() <= f32::EPSILON.into());
    let is_result = comparison == expr.code.len() - 1;
    let mut readers = expr.code.iter().filter(|(instr, _)| instr.operands().any(|operand| operand == comparison));
    !is_result && readers.all(|&(instr, _)| matches!(instr, Instr::Select(_, a, b) if meet(a, b)))
}

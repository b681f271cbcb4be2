//! Moves what follows a convolution into its [`Epilogue`]: batch normalisation, bias, residual and activation.

use crate::Result;
use crate::graph::{Activation, BinaryOp, DType, Epilogue, Graph, Instr, Map, Node, NodeId, Op, Reg, Tensor, View};

pub fn run(graph: &mut Graph) -> Result<()> {
    let readers = graph.reader_counts();
    for id in 0..graph.nodes.len() {
        // The convolution takes the map's place, where a residual has already been computed.
        for input in 0..graph[id].inputs.len().min(2) {
            let view = &graph[id].inputs[input];
            let source = view.node;
            let exclusive = readers[source] == 1 && graph[id].inputs.iter().filter(|v| v.node == source).count() == 1;
            if exclusive
                && graph.is_whole(view)
                && let Some(mut conv) = absorb(graph, source, &graph[id], input)?
            {
                conv.layers.clone_from(&graph[id].layers);
                conv.inherit_layers(&graph[source]);
                graph[id] = conv;
                graph[source].retire();
                break;
            }
        }
    }
    Ok(())
}

/// The convolution `source` with `reader`, whose input number `input` it is, in its epilogue.
fn absorb(graph: &Graph, source: NodeId, reader: &Node, input: usize) -> Result<Option<Node>> {
    let (Op::Conv(conv), Op::Map(Map { expr, reduction: None })) = (&graph[source].op, &reader.op) else {
        return Ok(None);
    };
    let mut conv = conv.clone();
    let mut inputs = graph[source].inputs.clone();
    let filters = graph[source].shape[3];
    let is_sum = |reg: Reg| expr.code[reg].0 == Instr::Load(input);
    let epilogue = &mut conv.epilogue;
    let is_linear = epilogue.activation.is_none() && epilogue.slopes.is_none();
    let absorbed = match expr.code[expr.code.len() - 1].0 {
        _ if reader.dtype != DType::F32 => false,
        Instr::Activate(activation, x) if is_sum(x) => add_activation(epilogue, activation),
        Instr::Binary(op, a, b) if is_sum(a) || is_sum(b) && commutes(op) => {
            let other = expr.code[if is_sum(a) { b } else { a }].0;
            match (op, per_filter(graph, reader, other, filters), other) {
                (BinaryOp::Max, _, Instr::Const(low)) => add_clamp(epilogue, low.as_f64() as f32, f32::INFINITY),
                (BinaryOp::Min, _, Instr::Const(high)) => add_clamp(epilogue, f32::NEG_INFINITY, high.as_f64() as f32),
                _ if !is_linear => false,
                // A product with the reciprocal can fall just short of a whole quotient.
                (BinaryOp::Div, ..) if graph[inputs[1].node].constant().is_some_and(Tensor::is_for_counting) => false,
                (_, Some(values), _) => add_constants(epilogue, op, values, inputs.len() > 2)?,
                (BinaryOp::Add, _, Instr::Load(other)) if inputs.len() == 2 => {
                    inputs.push(reader.inputs[other].clone());
                    inputs[2].layout.is_dense() && graph[inputs[2].node].dtype == DType::F32
                }
                _ => false,
            }
        }
        _ => false,
    };
    let shape = graph[source].shape.clone();
    Ok(absorbed.then(|| Node { op: Op::Conv(conv), inputs, dtype: DType::F32, shape, layers: Vec::new() }))
}

fn commutes(op: BinaryOp) -> bool {
    matches!(op, BinaryOp::Add | BinaryOp::Mul | BinaryOp::Max | BinaryOp::Min)
}

/// The operand's value for each filter, if it is a constant that depends on nothing else.
pub(super) fn per_filter(graph: &Graph, reader: &Node, operand: Instr, filters: usize) -> Option<Vec<f32>> {
    match operand {
        Instr::Const(value) => Some(vec![value.as_f64() as f32; filters]),
        Instr::Load(input) => {
            let View { node, layout } = &reader.inputs[input];
            let tensor = graph[*node].constant()?;
            let pixels = layout.len() / filters;
            let matrix = layout.reshaped(&[pixels, filters]).filter(|matrix| pixels == 1 || matrix.strides[0] == 0)?;
            Some(tensor.floats(matrix.offset as usize, matrix.strides[1], filters))
        }
        _ => None,
    }
}

pub(super) fn add_activation(epilogue: &mut Epilogue, activation: Activation) -> bool {
    epilogue.activation = Some(match (epilogue.activation, activation) {
        _ if epilogue.slopes.is_some() => return false,
        (None, _) => activation,
        (Some(Activation::Clamp { low: first_low, high: first_high }), Activation::Clamp { low, high }) => {
            Activation::Clamp { low: first_low.clamp(low, high), high: first_high.clamp(low, high) }
        }
        _ => return false,
    });
    true
}

fn add_clamp(epilogue: &mut Epilogue, low: f32, high: f32) -> bool {
    low <= high && add_activation(epilogue, Activation::Clamp { low, high })
}

pub(super) fn add_constants(
    epilogue: &mut Epilogue,
    op: BinaryOp,
    mut values: Vec<f32>,
    has_residual: bool,
) -> Result<bool> {
    for value in &mut values {
        match op {
            BinaryOp::Sub => *value = -*value,
            BinaryOp::Div => *value = value.recip(),
            _ => {}
        }
    }
    let update = |slot: &mut Option<Tensor>, combine: fn(f32, f32) -> f32| -> Result<()> {
        let combined = slot.as_ref().map(|old| old.elements().iter().zip(&values).map(|(&a, &b)| combine(a, b)));
        *slot = Some(Tensor::from_slice(&[values.len()], &combined.map_or_else(|| values.clone(), Vec::from_iter))?);
        Ok(())
    };
    match op {
        BinaryOp::Add | BinaryOp::Sub => update(&mut epilogue.bias, |a, b| a + b)?,
        // An infinite factor would turn weights of zero into NaN.
        BinaryOp::Mul | BinaryOp::Div if !has_residual && values.iter().all(|x| x.is_finite()) => {
            update(&mut epilogue.scale, |a, b| a * b)?;
            if epilogue.bias.is_some() {
                update(&mut epilogue.bias, |a, b| a * b)?;
            }
        }
        BinaryOp::PRelu => update(&mut epilogue.slopes, |_, slope| slope)?,
        _ => return Ok(false),
    }
    Ok(true)
}

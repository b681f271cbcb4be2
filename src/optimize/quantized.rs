//! Moves what follows a [`QuantizedConv`] into it, so that activations stay codes from layer to layer: the rescaling of
//! integer sums, bias, residual, activation, and the quantising and dequantising between them.

use smallvec::smallvec;

use super::epilogue::{add_activation, add_constants, per_filter};
use crate::Result;
use crate::graph::quantized::{Dequantizer, QuantizedConv, Quantizer};
use crate::graph::{Activation, BinaryOp, DType, Graph, Instr, Layout, Map, Node, NodeId, Op, Reg, View};

pub fn run(graph: &mut Graph) -> Result<()> {
    if !graph.nodes.iter().any(|node| matches!(node.op, Op::QuantizedConv(_))) {
        return Ok(());
    }
    let readers = graph.reader_counts();
    for id in 0..graph.nodes.len() {
        if !matches!(graph[id].op, Op::Map(Map { reduction: None, .. })) {
            continue;
        }
        for input in 0..graph[id].inputs.len().min(2) {
            if let Some(mut conv) = conv_behind(graph, &readers, &graph[id], input)
                && absorb(graph, &mut conv, &graph[id], input)?
            {
                graph[id].inherit_layers(&conv);
                conv.layers = std::mem::take(&mut graph[id].layers);
                graph[id] = conv;
                break;
            }
        }
    }
    super::schedule::run(graph);
    Ok(())
}

/// The node that an input is all of, if nothing else reads it.
fn sole_source(graph: &Graph, readers: &[usize], reader: &Node, input: usize) -> Option<NodeId> {
    let view = &reader.inputs[input];
    let reads = reader.inputs.iter().filter(|other| other.node == view.node).count();
    (readers[view.node] == 1 && reads == 1 && graph.is_whole(view)).then_some(view.node)
}

/// A convolution that gives the reader's input. One whose codes are dequantised on the way rounds its result instead.
fn conv_behind(graph: &Graph, readers: &[usize], reader: &Node, input: usize) -> Option<Node> {
    let source = &graph[sole_source(graph, readers, reader, input)?];
    if matches!(source.op, Op::QuantizedConv(_)) {
        return Some(source.clone());
    }
    let affine = Dequantizer::of(source)?.affine()?;
    let producer = &graph[sole_source(graph, readers, source, 0)?];
    let Op::QuantizedConv(op) = &producer.op else { return None };
    let mut rounding = op.output.filter(|output| output.affine == affine)?;
    if op.rounding.is_some() || op.conv.epilogue.slopes.is_some() || producer.inputs.len() > QuantizedConv::RESIDUAL {
        return None;
    }
    match op.conv.epilogue.activation {
        Some(Activation::Clamp { low, high }) => {
            rounding = Quantizer { low: rounding.code(low.into()), high: rounding.code(high.into()), ..rounding };
        }
        Some(_) => return None,
        None => {}
    }
    let mut op = QuantizedConv { rounding: Some(rounding), output: None, ..(**op).clone() };
    op.conv.epilogue.activation = None;
    let mut conv = Node {
        op: Op::QuantizedConv(Box::new(op)),
        inputs: producer.inputs.clone(),
        dtype: DType::F32,
        shape: producer.shape.clone(),
        layers: source.layers.clone(),
    };
    conv.inherit_layers(producer);
    Some(conv)
}

/// Makes the convolution do what the map that reads it as `input` does, if it can.
fn absorb(graph: &Graph, conv: &mut Node, reader: &Node, input: usize) -> Result<bool> {
    let (Op::QuantizedConv(op), Op::Map(Map { expr, .. })) = (&mut conv.op, &reader.op) else { return Ok(false) };
    let is_sum = |register: Reg| expr.code[register].0 == Instr::Load(input);
    let last = expr.code[expr.code.len() - 1].0;
    match (conv.dtype, reader.dtype) {
        (DType::I32, DType::F32) => {
            conv.dtype = DType::F32;
            return Ok(matches!(last, Instr::Cast(x) if is_sum(x)));
        }
        (DType::F32, DType::U8 | DType::I8) => {
            conv.dtype = reader.dtype;
            op.output = Quantizer::of(reader);
            return Ok(op.output.is_some());
        }
        (DType::F32, DType::F32) => {}
        _ => return Ok(false),
    }
    let epilogue = &mut op.conv.epilogue;
    let (operation, other) = match last {
        Instr::Activate(activation, x) => return Ok(is_sum(x) && add_activation(epilogue, activation)),
        Instr::Binary(operation, a, b) if is_sum(a) => (operation, expr.code[b].0),
        Instr::Binary(operation @ (BinaryOp::Add | BinaryOp::Mul), a, b) if is_sum(b) => (operation, expr.code[a].0),
        _ => return Ok(false),
    };
    if epilogue.activation.is_some() || epilogue.slopes.is_some() {
        return Ok(false);
    }
    // A product with the reciprocal can fall just short of a whole quotient.
    if operation == BinaryOp::Div {
        return Ok(false);
    }
    let filters = conv.shape[3];
    let has_residual = conv.inputs.len() > QuantizedConv::RESIDUAL;
    // The bias comes before the rounding, and the slopes after it.
    let takes_constants = op.rounding.is_none() || operation == BinaryOp::PRelu;
    if let Some(values) = per_filter(graph, reader, other, filters) {
        return Ok(takes_constants && add_constants(epilogue, operation, values, has_residual)?);
    }
    let Instr::Load(other) = other else { return Ok(false) };
    let view = &reader.inputs[other];
    if has_residual || graph[view.node].dtype != DType::F32 {
        return Ok(false);
    }
    match operation {
        BinaryOp::Add if view.layout.is_dense() => {
            let source = &graph[view.node];
            let residual = match Dequantizer::of(source).and_then(Dequantizer::affine) {
                Some(affine) => {
                    op.residual = affine;
                    let codes = &source.inputs[0];
                    View { node: codes.node, layout: view.layout.shifted(codes.layout.offset) }
                }
                None => view.clone(),
            };
            conv.inputs.push(residual);
            Ok(true)
        }
        BinaryOp::Mul if op.rounding.is_none() && epilogue.bias.is_none() => {
            let scales = &mut conv.inputs[QuantizedConv::IMAGE_SCALES];
            let is_unscaled = graph[scales.node].constant().is_some_and(|scales| scales.bounds() == (1.0, 1.0));
            let Some(layout) = along_filters(&view.layout, filters).filter(|_| is_unscaled) else { return Ok(false) };
            *scales = View { node: view.node, layout };
            if let Some((number, constants)) = scaled_constants(graph, scales, filters)
                && add_constants(epilogue, BinaryOp::Mul, constants, false)?
            {
                *scales = number;
            }
            Ok(true)
        }
        _ => Ok(false),
    }
}

/// An operand of a map over a convolution's result as `[filters]`, if it is the same for all pixels.
fn along_filters(layout: &Layout, filters: usize) -> Option<Layout> {
    let pixels = layout.len() / filters;
    let matrix = layout.reshaped(&[pixels, filters]).filter(|matrix| pixels == 1 || matrix.strides[0] == 0)?;
    Some(Layout { shape: smallvec![filters], strides: smallvec![matrix.strides[1]], offset: matrix.offset })
}

/// The two factors of scales that are one number of the run, as `[filters]`, times a constant for each filter.
fn scaled_constants(graph: &Graph, scales: &View, filters: usize) -> Option<(View, Vec<f32>)> {
    let product = &graph[scales.node];
    let Op::Map(Map { expr, reduction: None }) = &product.op else { return None };
    let [(first, _), (second, _), (Instr::Binary(BinaryOp::Mul, 0, 1), DType::F32)] = expr.code[..] else {
        return None;
    };
    let is_all = scales.layout.offset == 0 && (product.len() == 1 || graph.is_whole(scales));
    [(first, second), (second, first)].into_iter().filter(|_| is_all).find_map(|(number, constant)| {
        let Instr::Load(number) = number else { return None };
        let View { node, layout } = &product.inputs[number];
        if layout.distinct_len() != 1 || graph[*node].dtype != DType::F32 {
            return None;
        }
        let mut constants = per_filter(graph, product, constant, product.len())?;
        constants.resize(filters, constants[0]);
        let layout = Layout { shape: smallvec![filters], strides: smallvec![0], offset: layout.offset };
        Some((View { node: *node, layout }, constants))
    })
}

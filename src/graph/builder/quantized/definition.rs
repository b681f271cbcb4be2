//! The primitives that work on codes, spelled in those that work on floats, for a back end that lacks their kernels.

use std::cell::RefCell;
use std::rc::Rc;

use super::integer::HEADROOM;
use crate::Result;
use crate::graph::builder::State;
use crate::graph::quantized::{Affine, Codes, QuantizedConv, Quantizer, is_bytes};
use crate::graph::{BinaryOp, Builder, Conv, DType, Epilogue, Graph, Node, NodeId, Op, Pool, Tensor, Value};

impl Node {
    /// Whether it is a convolution or a pooling that works on codes.
    pub fn works_on_codes(&self) -> bool {
        matches!(self.op, Op::QuantizedConv(_)) || matches!(self.op, Op::Pool(_)) && is_bytes(self.dtype)
    }
}

impl Builder {
    /// The graph with these nodes, which work on codes, replaced by their definitions. Its nodes are then out of order.
    pub fn define_in_floats(graph: Graph, nodes: &[NodeId]) -> Result<Graph> {
        let is_constant = graph.nodes.iter().map(|node| node.constant().is_some()).collect();
        let builder = Self(Rc::new(RefCell::new(State { graph, is_constant, ..State::default() })));
        for &id in nodes {
            let node = builder.0.borrow().graph[id].clone();
            builder.0.borrow_mut().layer = node.layers.first().cloned();
            let inputs: Vec<Value> = node.inputs.iter().map(|view| builder.value_of(view.clone())).collect();
            let defined = match &node.op {
                Op::QuantizedConv(op) => conv(op, &inputs, &node)?,
                Op::Pool(op) => pool(*op, &inputs[0], &node)?,
                other => bail!(Internal, "a {} does not work on codes", other.name()),
            };
            let copy = defined.store(node.dtype)?.view.node;
            let graph = &mut builder.0.borrow_mut().graph;
            graph[id] = Node { layers: node.layers, ..graph[copy].clone() };
        }
        Ok(builder.finish())
    }
}

fn pool(op: Pool, images: &Value, node: &Node) -> Result<Value> {
    let pooled = images.builder.compute(Op::Pool(op), &[&images.to_float()?], DType::F32, &node.shape)?;
    pooled.max(node.dtype.range().0)?.convert(node.dtype)
}

fn conv(op: &QuantizedConv, inputs: &[Value], node: &Node) -> Result<Value> {
    let images = &inputs[QuantizedConv::IMAGES];
    let scales = inputs[QuantizedConv::SCALES].convert(DType::F32)?;
    let codes = unpacked(&inputs[QuantizedConv::CODES], &op.codes)?;
    let zero_points = unpacked(&inputs[QuantizedConv::ZERO_POINTS], &op.zero_points)?;
    let [filters, _, _, channels] = codes.dims()?;
    let per_channel =
        |blocks: &Value| blocks.repeat(1, op.block)?.slice(1, 0..channels)?.reshape(&[filters, 1, 1, channels]);
    let steps = codes.to_float()?.sub(per_channel(&zero_points)?.to_float()?)?;
    let convolve = |images: &Value, weights: &Value| {
        let plain = Op::Conv(Box::new(Conv { epilogue: Epilogue::default(), ..op.conv }));
        images.builder.compute(plain, &[&images.dense()?, weights], DType::F32, &node.shape)
    };
    let sums = if is_bytes(images.dtype) {
        // Whole numbers of 8 bits lose nothing in a tensor core, so the scales come after the sum.
        let images = images.to_float()?.sub(inputs[QuantizedConv::IMAGE_ZERO_POINT].to_float()?)?;
        if node.dtype == DType::I32 {
            let sums = images.move_axis(3, 1)?.exact_conv(&steps.move_axis(3, 1)?, &op.conv.window, op.conv.groups)?;
            return sums.move_axis(1, 3);
        }
        convolve(&images.div(HEADROOM)?, &steps)?.mul(scales.flatten()?.mul(HEADROOM)?)?
    } else {
        convolve(images, &steps.mul(per_channel(&scales)?)?)?
    };
    finish(op, sums.mul(&inputs[QuantizedConv::IMAGE_SCALES])?, inputs.get(QuantizedConv::RESIDUAL), node.dtype)
}

fn unpacked(bytes: &Value, codes: &Codes) -> Result<Value> {
    let all = if codes.packing.bits == 8 { bytes.clone() } else { bytes.unpack(codes.packing)? };
    Ok(all.viewed(codes.layout.clone()))
}

fn finish(op: &QuantizedConv, mut y: Value, residual: Option<&Value>, dtype: DType) -> Result<Value> {
    let epilogue = &op.conv.epilogue;
    let with = |y: Value, op: BinaryOp, operand: &Option<Tensor>| match operand {
        Some(tensor) => y.binary(op, y.builder.constant(tensor.clone())?),
        None => Ok(y),
    };
    y = with(y, BinaryOp::Mul, &epilogue.scale)?;
    y = with(y, BinaryOp::Add, &epilogue.bias)?;
    if let Some(rounding) = op.rounding {
        y = dequantize(&quantize(&y, rounding, DType::F32)?, rounding.affine)?;
    }
    if let Some(residual) = residual {
        y = y.add(dequantize(&residual.reshape(y.shape())?, op.residual)?)?;
    }
    y = with(y, BinaryOp::PRelu, &epilogue.slopes)?;
    if let Some(activation) = epilogue.activation {
        y = y.activate(activation)?;
    }
    op.output.map_or_else(|| Ok(y.clone()), |output| quantize(&y, output, dtype))
}

fn quantize(real: &Value, quantizer: Quantizer, dtype: DType) -> Result<Value> {
    let scale = real.builder.full(DType::F32, &[], f64::from(quantizer.affine.scale))?;
    let zero_point = real.builder.full(dtype, &[], f64::from(quantizer.affine.zero_point))?;
    real.quantize(&scale, &zero_point, (quantizer.low.into(), quantizer.high.into()))
}

fn dequantize(codes: &Value, affine: Affine) -> Result<Value> {
    codes.to_float()?.sub(f64::from(affine.zero_point))?.mul(f64::from(affine.scale))
}

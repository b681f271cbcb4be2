//! Quantising by a tensor's own range, as a dynamically quantised model does before each product.

use crate::Result;
use crate::graph::builder::map::LoopNest;
use crate::graph::{Activation, BinaryOp, DType, Instr, ReduceOp, Scalar, UnaryOp, Value};

// Each of these is one map, since such a model has dozens and is planned for every length of a sentence.

fn scale_between(least: &Value, greatest: &Value) -> Result<Value> {
    let mut nest = LoopNest::new(&[least, greatest])?;
    let least = nest.load(0);
    let greatest = nest.load(1);
    let mut push = |instr, dtype| nest.expr.push(instr, dtype);
    let [zero, one, steps] = [0.0, 1.0, 255.0].map(|number| push(Instr::Const(Scalar::Float(number)), DType::F32));
    let low = push(Instr::Binary(BinaryOp::Min, least, zero), DType::F32);
    let high = push(Instr::Binary(BinaryOp::Max, greatest, zero), DType::F32);
    let span = push(Instr::Binary(BinaryOp::Sub, high, low), DType::F32);
    let step = push(Instr::Binary(BinaryOp::Div, span, steps), DType::F32);
    let is_flat = push(Instr::Binary(BinaryOp::Equal, step, zero), DType::Bool);
    push(Instr::Select(is_flat, one, step), DType::F32);
    nest.finish(DType::F32)
}

fn zero_point_above(least: &Value, scale: &Value) -> Result<Value> {
    let mut nest = LoopNest::new(&[least, scale])?;
    let least = nest.load(0);
    let step = nest.load(1);
    let mut push = |instr| nest.expr.push(instr, DType::F32);
    let depth = push(Instr::Unary(UnaryOp::Neg, least));
    let steps = push(Instr::Binary(BinaryOp::Div, depth, step));
    let whole = push(Instr::Unary(UnaryOp::RoundHalfEven, steps));
    let code = push(Instr::Activate(Activation::Clamp { low: 0.0, high: 255.0 }, whole));
    nest.expr.push(Instr::Cast(code), DType::U8);
    nest.finish(DType::U8)
}

impl Value {
    /// The uint8 codes, the scale and the zero point that span its elements and 0.
    pub fn quantize_by_range(&self) -> Result<[Value; 3]> {
        ensure!(self.is_f32(), InvalidModel, "expected float32, found {}", self.dtype);
        let x = self.convert(DType::F32)?;
        let least = x.reduce(ReduceOp::Min, &x.all_axes(), false)?;
        let greatest = x.reduce(ReduceOp::Max, &x.all_axes(), false)?;
        let scale = scale_between(&least, &greatest)?;
        let zero_point = zero_point_above(&least, &scale)?;
        Ok([x.quantize(&scale, &zero_point, DType::U8.range())?, scale, zero_point])
    }
}

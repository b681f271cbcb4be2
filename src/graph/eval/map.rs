//! [`Map`], one element and one instruction at a time.

use super::scalar;
use crate::Result;
use crate::graph::{BinaryOp, DType, Instr, Map, Node, ReduceOp, Scalar, Tensor};

pub fn evaluate(map: &Map, node: &Node, buffers: &[Tensor]) -> Result<Tensor> {
    let mut walks: Vec<_> = node.inputs.iter().map(|input| input.layout.positions()).collect();
    let mut positions = Vec::new();
    let mut registers = Vec::<Scalar>::new();
    let mut next = || {
        positions.clear();
        for walk in &mut walks {
            positions.extend(walk.next());
        }
        registers.clear();
        for &(instr, dtype) in &map.expr.code {
            let value = match instr {
                Instr::Load(input) => buffers[input].get(positions[input]),
                Instr::Gather { input, offset } => {
                    let position = (positions[input] as i64).saturating_add(registers[offset].as_i64());
                    buffers[input].get(position.clamp(0, buffers[input].len() as i64 - 1) as usize)
                }
                Instr::Const(value) => value,
                Instr::Cast(x) => registers[x],
                Instr::RoundToF16(x) => registers[x].cast(DType::F16),
                Instr::Unary(op, x) => scalar::unary(op, registers[x]),
                Instr::Binary(op, a, b) => scalar::binary(op, registers[a], registers[b]),
                Instr::Activate(activation, x) => scalar::activate(activation, registers[x].as_f64()).into(),
                Instr::Select(condition, a, b) => registers[if registers[condition].is_true() { a } else { b }],
            };
            registers.push(value.cast(dtype));
        }
        registers[registers.len() - 1]
    };
    Tensor::from_fn(node.dtype, &node.shape, |_| match &map.reduction {
        None => next(),
        Some(reduction) => reduce(reduction.op, reduction.shape.iter().product(), &mut next),
    })
}

fn reduce(op: ReduceOp, count: usize, mut next: impl FnMut() -> Scalar) -> Scalar {
    let mut fold = |op| {
        let mut total = next();
        for _ in 1..count {
            total = scalar::binary(op, total, next());
        }
        total
    };
    match op {
        ReduceOp::Sum => fold(BinaryOp::Add),
        ReduceOp::Mean => (fold(BinaryOp::Add).as_f64() / count as f64).into(),
        ReduceOp::Product => fold(BinaryOp::Mul),
        ReduceOp::Max => fold(BinaryOp::Max),
        ReduceOp::Min => fold(BinaryOp::Min),
        ReduceOp::ArgMax | ReduceOp::ArgMin => {
            let greatest = op == ReduceOp::ArgMax;
            let worst = Scalar::Float(if greatest { f64::NEG_INFINITY } else { f64::INFINITY });
            let mut best = worst;
            let mut position = 0;
            for index in 0..count {
                let x = next();
                let (low, high) = if greatest { (best, x) } else { (x, best) };
                if scalar::binary(BinaryOp::Less, low, high).is_true() {
                    best = x;
                    position = index;
                }
            }
            Scalar::Int(position as i64)
        }
    }
}

//! Small constant powers as products and roots, which cost a fraction of a general power.

use super::tidy;
use crate::graph::{BinaryOp, Instr, Node, Op, Scalar, UnaryOp};

pub fn expand(node: &mut Node) {
    let Op::Map(map) = &mut node.op else { return };
    let expr = &mut map.expr;
    let Some(&(Instr::Binary(BinaryOp::Pow, base, exponent), dtype)) = expr.code.last() else { return };
    let Instr::Const(exponent) = expr.code[exponent].0 else { return };
    let magnitude = exponent.as_f64().abs();
    if ![0.5, 1.0, 2.0, 3.0].contains(&magnitude) || exponent.as_f64() == 1.0 {
        return;
    }
    let mut power = if magnitude == 0.5 { expr.push(Instr::Unary(UnaryOp::Sqrt, base), dtype) } else { base };
    for _ in 1..magnitude as usize {
        power = expr.push(Instr::Binary(BinaryOp::Mul, power, base), dtype);
    }
    if exponent.as_f64() < 0.0 {
        let one = expr.push(Instr::Const(Scalar::Float(1.0)), dtype);
        expr.push(Instr::Binary(BinaryOp::Div, one, power), dtype);
    }
    tidy::drop_unused(node);
}

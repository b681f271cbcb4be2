//! Matrix products.

use super::Lowering::One;
use super::Table;
use crate::Result;
use crate::graph::Value;
use crate::import::onnx::call::Call;

pub const OPERATORS: Table = &[
    ("Einsum", One(|call| Value::einsum(call.required("equation")?, &call.inputs()?))),
    ("Gemm", One(gemm)),
    ("MatMul", One(|call| call.input(0)?.matmul(call.input(1)?))),
];

fn gemm(call: &Call) -> Result<Value> {
    let operand = |index, flag| {
        let matrix = call.input(index)?;
        if call.flag(flag)? && matrix.rank() > 1 { matrix.transposed() } else { Ok(matrix.clone()) }
    };
    let scaled = |x: &Value, factor: f64| {
        if factor == 1.0 { Ok(x.clone()) } else { x.to_float()?.mul(factor)?.convert(x.dtype()) }
    };
    call.input(1)?.dims::<2>()?;
    let product = scaled(&operand(0, "transA")?.matmul(&operand(1, "transB")?)?, call.attribute_or("alpha", 1.0)?)?;
    let beta = call.attribute_or("beta", 1.0)?;
    match call.optional_input(2)? {
        Some(bias) if beta != 0.0 => product.add(scaled(bias, beta)?.broadcast_to(product.shape())?),
        _ => Ok(product),
    }
}

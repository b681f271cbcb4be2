//! Matrix products and determinants.

use super::Lowering::One;
use super::Table;
use super::indexing::checked_from_zero;
use crate::Result;
use crate::graph::{DType, ReduceOp, Value};
use crate::import::onnx::call::Call;

pub const OPERATORS: Table = &[
    ("Det", One(determinant)),
    ("Einsum", One(|call| Value::einsum(call.required("equation")?, &call.inputs()?))),
    ("Gemm", One(gemm)),
    ("GroupedMatMul", One(grouped_matmul)),
    ("MatMul", One(|call| call.input(0)?.matmul(call.input(1)?))),
];

pub fn gemm(call: &Call) -> Result<Value> {
    let operand = |index, flag| {
        let matrix = call.input(index)?;
        if call.attribute_or(flag, 0_i64)? != 0 && matrix.rank() > 1 { matrix.transposed() } else { Ok(matrix.clone()) }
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

/// Each row times the matrices of the experts that it selects.
fn grouped_matmul(call: &Call) -> Result<Value> {
    let x = call.input(0)?;
    let is_transposed = call.attribute_or("transB", 0_i64)? != 0;
    let weights = if is_transposed { call.input(1)?.transposed()? } else { call.input(1)?.clone() };
    let [rows, depth] = x.dims()?;
    let [groups, _, columns] = weights.dims()?;
    let selected = checked_from_zero(call, call.input(2)?, groups, "a group")?;
    let [indexed_rows, selections] = selected.dims()?;
    let fits = weights.size(1)? == depth && indexed_rows == rows;
    ensure!(fits, InvalidModel, "weights {weights:?} and indices {selected:?} do not fit {x:?}");
    let products = if rows * selections < groups {
        x.reshape(&[rows, 1, depth, 1])?.mul(weights.take(0, &selected)?)?.sum(&[2], false)?
    } else {
        // One product with all the experts reads each weight once.
        let all = x.matmul(&weights.swap_axes(0, 1)?.merge_axes(1..3)?)?.reshape(&[rows, groups, columns])?;
        all.gather(&[(1, &selected.unsqueeze(2)?)])?
    };
    match call.optional_input(3)? {
        Some(bias) => products.add(bias.reshape(&[groups, columns])?.take(0, &selected)?),
        None => Ok(products),
    }
}

/// Gaussian elimination with partial pivoting. Each step leaves a matrix that is smaller by a row and a column.
fn determinant(call: &Call) -> Result<Value> {
    let x = call.input(0)?;
    let rows = x.axis(-2)?;
    let columns = rows + 1;
    let order = x.size(rows)?;
    ensure!(order == x.size(columns)?, InvalidModel, "{x:?} is not square");
    let mut rest = x.to_float()?;
    let mut product = call.builder.full(rest.dtype(), &[&x.shape()[..rows], &[1, 1]].concat(), 1)?;
    for size in (1..=order).rev() {
        let pivot_index = rest.slice(columns, 0..1)?.abs()?.reduce(ReduceOp::ArgMax, &[rows], true)?;
        let pivot_row = rest.gather(&[(rows, &pivot_index)])?;
        let pivot = pivot_row.slice(columns, 0..1)?;
        // The first row takes the pivot row's place, and that swap changes the sign.
        product = product.mul(pivot.replace_where(&pivot_index, pivot.neg()?)?)?;
        let is_swapped = call.builder.iota(DType::I64, size, rows, x.rank())?.equal(&pivot_index)?;
        let others = rest.replace_where(&is_swapped, rest.slice(rows, 0..1)?)?.slice(rows, 1..size)?;
        let factors = others.slice(columns, 0..1)?.div(pivot.keep_where(&pivot, 1.0)?)?;
        rest = others.slice(columns, 1..size)?.sub(factors.mul(pivot_row.slice(columns, 1..size)?)?)?;
    }
    product.reshape(&x.shape()[..rows])?.convert(x.dtype())
}

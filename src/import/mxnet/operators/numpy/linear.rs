//! Products of tensors.

use crate::Result;
use crate::graph::Value;
use crate::import::mxnet::operators::linear::contract;
use crate::import::mxnet::operators::{Layer, Operator, op};

pub const OPERATORS: &[Operator] = &[
    op("_np_dot _npi_dot", dot),
    op("_npi_matmul", |n| n.pair().and_then(|(left, right)| left.matmul(&right))),
    op("_npi_tensordot", tensordot).with("a_axes_summed b_axes_summed"),
    op("_npi_tensordot_int_axes", tensordot_adjacent).with("axes"),
    op("_npi_einsum", |n| Value::einsum(n.text("subscripts").unwrap_or_default(), &n.promoted()?))
        .with("subscripts optimize"),
];

fn dot(n: &Layer) -> Result<Value> {
    let (left, right) = n.pair()?;
    if left.rank() == 0 || right.rank() == 0 {
        return left.mul(right);
    }
    contract(&left, &[left.rank() - 1], &right, &[right.rank().saturating_sub(2)])
}

fn tensordot(n: &Layer) -> Result<Value> {
    let (left, right) = n.pair()?;
    contract(&left, &n.axes("a_axes_summed", &left)?, &right, &n.axes("b_axes_summed", &right)?)
}

/// Over the last axes of the first operand and the first axes of the second.
fn tensordot_adjacent(n: &Layer) -> Result<Value> {
    let (left, right) = n.pair()?;
    let count = n.required::<usize>("axes")?;
    if count > left.rank().min(right.rank()) {
        return Err(n.invalid("axes", "an operand has fewer axes"));
    }
    contract(&left, &left.all_axes()[left.rank() - count..], &right, &right.all_axes()[..count])
}

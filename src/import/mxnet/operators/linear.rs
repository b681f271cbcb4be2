//! Matrix products.

use super::shape::flatten;
use super::{Layer, Operator, op};
use crate::Result;
use crate::graph::Value;
use crate::import::mxnet::inference;

const TRANSPOSES: &str = "transpose_a transpose_b";

pub const OPERATORS: &[Operator] = &[
    op("FullyConnected _npx_fully_connected", fully_connected)
        .with("num_hidden no_bias flatten")
        .weights(1..3)
        .infer(inference::fully_connected),
    op("dot", dot).with(TRANSPOSES),
    op("batch_dot _npx_batch_dot", |n| product(n, n.data()?.axis(-2)?)).with(TRANSPOSES),
    op("_linalg_gemm linalg_gemm", |n| gemm(n, true)).with("transpose_a transpose_b alpha beta axis"),
    op("_linalg_gemm2 linalg_gemm2", |n| gemm(n, false)).with("transpose_a transpose_b alpha axis"),
    op("khatri_rao", khatri_rao),
    op("_contrib_interleaved_matmul_selfatt_qk", |n| scores(n, (0, 0, 3), (0, 1, 3))).with("heads"),
    op("_contrib_interleaved_matmul_selfatt_valatt", |n| attend(n, (0, 2, 3))).with("heads"),
    op("_contrib_interleaved_matmul_encdec_qk", |n| scores(n, (0, 0, 1), (1, 0, 2))).with("heads"),
    op("_contrib_interleaved_matmul_encdec_valatt", |n| attend(n, (0, 1, 2))).with("heads"),
];

fn fully_connected(n: &Layer) -> Result<Value> {
    let x = if n.get("flatten", true)? { flatten(n.data()?)? } else { n.data()?.clone() };
    let last = x.axis(-1)?;
    let weights = n.shaped(1, "weights", &[n.required("num_hidden")?, x.size(last)?])?;
    let product = x.matmul(&weights.transposed()?)?;
    if n.flag("no_bias")? { Ok(product) } else { product.add(n.per_channel(2, &product, last)?) }
}

/// Sums the products over pairs of axes. The result has the other axes of `left`, then those of `right`.
pub fn contract(left: &Value, left_axes: &[usize], right: &Value, right_axes: &[usize]) -> Result<Value> {
    let sizes = |value: &Value, axes: &[usize]| axes.iter().map(|&axis| value.size(axis)).collect::<Result<Vec<_>>>();
    let fits = sizes(left, left_axes)? == sizes(right, right_axes)?;
    ensure!(fits, InvalidModel, "axes {left_axes:?} of {left:?} do not match axes {right_axes:?} of {right:?}");
    // Each side as a matrix with a row for each position on its other axes.
    let rows = |value: &Value, axes: &[usize]| {
        let kept: Vec<usize> = (0..value.rank()).filter(|axis| !axes.contains(axis)).collect();
        let ordered = value.permute(&[&kept[..], axes].concat())?;
        let matrix = ordered.merge_axes(kept.len()..value.rank())?.merge_axes(0..kept.len())?;
        sizes(value, &kept).map(|shape| (matrix, shape))
    };
    let (left, left_shape) = rows(left, left_axes)?;
    let (right, right_shape) = rows(right, right_axes)?;
    left.matmul(&right.transposed()?)?.reshape(&[left_shape, right_shape].concat())
}

fn dot(n: &Layer) -> Result<Value> {
    let (left, right) = n.pair()?;
    let left_axis = left.axis(if n.flag("transpose_a")? { 0 } else { -1 })?;
    let right_axis = right.axis(if n.flag("transpose_b")? { -1 } else { 0 })?;
    contract(&left, &[left_axis], &right, &[right_axis])
}

/// The product of matrices that have their rows along `row_axis` and their columns along the last axis.
fn product(n: &Layer, row_axis: usize) -> Result<Value> {
    let (left, right) = n.pair()?;
    let matrices = |value: &Value, transpose: &str| {
        let value = value.move_axis(row_axis, value.axis(-2)?)?;
        if n.flag(transpose)? { value.transposed() } else { Ok(value) }
    };
    let product = matrices(&left, "transpose_a")?.matmul(&matrices(&right, "transpose_b")?)?;
    product.move_axis(product.axis(-2)?, row_axis)
}

fn scaled(value: Value, factor: f64) -> Result<Value> {
    if factor == 1.0 { Ok(value) } else { value.mul(factor) }
}

fn gemm(n: &Layer, has_addend: bool) -> Result<Value> {
    let product = scaled(product(n, n.axis("axis", -2, n.data()?)?)?, n.get("alpha", 1.0)?)?;
    if !has_addend {
        return Ok(product);
    }
    product.add(scaled(n.shaped(2, "an addend", product.shape())?, n.get("beta", 1.0)?)?)
}

fn khatri_rao(n: &Layer) -> Result<Value> {
    let [_, columns] = n.data()?.dims()?;
    (1..n.inputs.len()).try_fold(n.data()?.clone(), |product, position| {
        let factor = n.shaped(position, "a factor", &[n.input(position)?.size(0)?, columns])?;
        product.unsqueeze(1)?.mul(factor)?.merge_axes(0..2)
    })
}

/// Where queries, keys or values lie: the position of an input, their index among the projections that it interleaves
/// within each head, and the count of those.
type Projection = (usize, usize, usize);

/// From `[time, batch, heads * projections * width]` to `[batch, heads, time, width]`.
fn projection(n: &Layer, (input, index, count): Projection) -> Result<Value> {
    let packed = n.operand(input)?;
    let heads = n.positive("heads", None)?;
    let [time, batch, features] = packed.dims()?;
    packed.reshape(&[time, batch, heads, count, features / heads / count])?.at(3, index)?.move_axis(0, 2)
}

fn scores(n: &Layer, queries: Projection, keys: Projection) -> Result<Value> {
    let queries = projection(n, queries)?;
    let keys = projection(n, keys)?;
    queries.matmul(&keys.transposed()?)?.mul((queries.size(3)? as f64).sqrt().recip())?.merge_axes(0..2)
}

fn attend(n: &Layer, values: Projection) -> Result<Value> {
    let values = projection(n, values)?;
    let weights = n.operand(1)?.reshape_axes(0..1, &values.shape()[..2])?;
    weights.matmul(&values)?.move_axis(2, 0)?.merge_axes(2..4)
}

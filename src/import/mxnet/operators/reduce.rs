//! Reductions and sorting.

use super::{Layer, Operator, multi, op};
use crate::Result;
use crate::graph::ReduceOp::{self, ArgMax, ArgMin, Max, Mean, Min, Product, Sum};
use crate::graph::{DType, ScatterOp, Value};

const AXES: &str = "axis keepdims exclude";

pub const OPERATORS: &[Operator] = &[
    op("sum sum_axis", |n| reduce(n, n.data()?, Sum)).with(AXES),
    op("mean", |n| reduce(n, n.data()?, Mean)).with(AXES),
    op("prod", |n| reduce(n, n.data()?, Product)).with(AXES),
    op("max max_axis", |n| reduce(n, n.data()?, Max)).with(AXES),
    op("min min_axis", |n| reduce(n, n.data()?, Min)).with(AXES),
    op("nansum", |n| reduce(n, &without_nan(n, 0.0)?, Sum)).with(AXES),
    op("nanprod", |n| reduce(n, &without_nan(n, 1.0)?, Product)).with(AXES),
    op("norm", norm).with("ord axis out_dtype keepdims"),
    multi("moments", moments).with("axes keepdims"),
    op("argmax", |n| position(n, ArgMax)?.convert(n.data()?.dtype())).with("axis keepdims"),
    op("argmin", |n| position(n, ArgMin)?.convert(n.data()?.dtype())).with("axis keepdims"),
    op("argmax_channel", |n| nan_wins(n.data()?, ArgMax)?.reduce(ArgMax, &[1], false)?.convert(n.data()?.dtype())),
    op("sort _npi_sort", sort).with("axis is_ascend"),
    op("argsort _npi_argsort", argsort).with("axis is_ascend dtype"),
    multi("topk _npx_topk", topk).with("axis k ret_typ is_ascend dtype"),
];

/// No axes mean all of them.
fn reduced_axes(n: &Layer, key: &str) -> Result<Vec<usize>> {
    let listed = n.axes(key, n.data()?)?;
    let exclude = n.flag("exclude")?;
    let mut axes = n.data()?.all_axes();
    axes.retain(|axis| listed.is_empty() || listed.contains(axis) != exclude);
    Ok(axes)
}

fn reduce(n: &Layer, value: &Value, op: ReduceOp) -> Result<Value> {
    value.reduce(op, &reduced_axes(n, "axis")?, n.flag("keepdims")?)
}

fn without_nan(n: &Layer, neutral: f64) -> Result<Value> {
    n.data()?.replace_where(&n.data()?.is_nan()?, neutral)
}

fn norm(n: &Layer) -> Result<Value> {
    let x = n.data()?.to_float()?;
    let dtype = n.get("out_dtype", n.data()?.dtype())?;
    let norm = match n.choice("ord", &["2", "1"])? {
        "1" => reduce(n, &x.abs()?, Sum)?,
        _ => reduce(n, &x.square()?, Sum)?.sqrt()?,
    };
    norm.convert(dtype)
}

fn moments(n: &Layer) -> Result<Vec<Value>> {
    let axes = reduced_axes(n, "axes")?;
    let keep = n.flag("keepdims")?;
    // A sum over axes of size 1 only drops them.
    n.data()?.mean_and_variance(&axes)?.iter().map(|moment| moment.sum(&axes, keep)).collect()
}

/// The int64 position along the axis, or among all elements.
pub fn position(n: &Layer, op: ReduceOp) -> Result<Value> {
    let x = n.data()?;
    let axes = if n.text("axis").is_some() { vec![n.axis("axis", 0, x)?] } else { x.all_axes() };
    nan_wins(x, op)?.reduce(op, &axes, n.flag("keepdims")?)
}

/// As in NumPy, the extreme of values that hold NaN is at the NaN.
fn nan_wins(x: &Value, op: ReduceOp) -> Result<Value> {
    if !x.dtype().is_float() {
        return Ok(x.clone());
    }
    x.replace_where(&x.is_nan()?, if op == ArgMax { f64::INFINITY } else { f64::NEG_INFINITY })
}

/// The data, the axis to sort along, and the positions in sorted order.
fn sorted_order(n: &Layer) -> Result<(Value, usize, Value)> {
    let (x, axis) = n.data_along(Some(-1))?;
    let order = x.argsort(axis, !n.get("is_ascend", true)?, x.size(axis)?)?;
    Ok((x, axis, order))
}

fn sort(n: &Layer) -> Result<Value> {
    let (x, axis, order) = sorted_order(n)?;
    x.gather(&[(axis, &order)])
}

fn argsort(n: &Layer) -> Result<Value> {
    sorted_order(n)?.2.convert(n.get("dtype", DType::F32)?)
}

fn topk(n: &Layer) -> Result<Vec<Value>> {
    let (x, axis) = n.data_along(Some(-1))?;
    let count = usize::try_from(n.get("k", 1i64)?).ok().filter(|&count| count > 0).map_or(x.size(axis), Ok)?;
    let order = x.argsort(axis, !n.flag("is_ascend")?, count)?;
    let values = || x.gather(&[(axis, &order)]);
    let indices = || order.convert(n.get("dtype", DType::F32)?);
    Ok(match n.choice("ret_typ", &["indices", "value", "both", "mask"])? {
        "indices" => vec![indices()?],
        "value" => vec![values()?],
        "both" => vec![values()?, indices()?],
        _ => {
            let ones = n.builder.full(x.dtype(), order.shape(), 1)?;
            vec![x.full_like(0)?.scatter(&[(axis, &order)], &ones, ScatterOp::Replace)?.reshape(n.data()?.shape())?]
        }
    })
}

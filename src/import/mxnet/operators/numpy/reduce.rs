//! Reductions in which no axes mean none, and a scalar has no axes.

use super::elementwise::float_type;
use crate::Result;
use crate::graph::ReduceOp::{self, ArgMax, ArgMin, Max, Mean, Min, Product, Sum};
use crate::graph::{DType, Value};
use crate::import::mxnet::operators::reduce::position;
use crate::import::mxnet::operators::shape::diagonal;
use crate::import::mxnet::operators::{Layer, Operator, multi, op};

const AXES: &str = "axis dtype keepdims initial";
const SPREAD: &str = "axis dtype ddof keepdims";

pub const OPERATORS: &[Operator] = &[
    op("_np_sum _npi_sum", |n| accumulate(n, Sum, counting_type(n)?)).with(AXES),
    op("_np_prod _np_product _npi_prod", |n| accumulate(n, Product, counting_type(n)?)).with(AXES),
    op("_npi_mean", |n| accumulate(n, Mean, float_type(n.data()?.dtype()))).with(AXES),
    op("_np_max _np_amax _npi_max", |n| accumulate(n, Max, n.data()?.dtype())).with(AXES),
    op("_np_min _np_amin _npi_min", |n| accumulate(n, Min, n.data()?.dtype())).with(AXES),
    op("_np_any _np_sometrue _npi_any", |n| reduce(n, &n.data()?.cast(DType::Bool)?, Max)).with("axis keepdims"),
    op("_np_all _npi_all", |n| reduce(n, &n.data()?.cast(DType::Bool)?, Min)).with("axis keepdims"),
    op("_npi_var", variance).with(SPREAD),
    op("_npi_std", |n| variance(n)?.sqrt()).with(SPREAD),
    op("_npi_argmax", |n| position(n, ArgMax)).with("axis keepdims"),
    op("_npi_argmin", |n| position(n, ArgMin)).with("axis keepdims"),
    multi("_npi_average", average).with("axis returned weighted"),
    op("_npi_norm", norm).with("ord axis keepdims flag"),
    op("_np_cumsum cumsum _npi_cumsum", cumulative_sum).with("axis dtype"),
    op("_np_trace _npi_trace", trace).with("offset axis1 axis2"),
    op("_npi_diff", difference).with("n axis"),
];

fn axes(n: &Layer) -> Result<Vec<usize>> {
    if n.text("axis").is_some() { n.axes("axis", n.data()?) } else { Ok(n.data()?.all_axes()) }
}

fn reduce(n: &Layer, value: &Value, op: ReduceOp) -> Result<Value> {
    value.reduce(op, &axes(n)?, n.flag("keepdims")?)
}

/// Booleans are counted as int64.
fn counting_type(n: &Layer) -> Result<DType> {
    Ok(Some(n.data()?.dtype()).filter(|&dtype| dtype != DType::Bool).unwrap_or(DType::I64))
}

fn accumulate(n: &Layer, op: ReduceOp, default: DType) -> Result<Value> {
    // MXNet has the attribute `initial`, and refuses any value for it.
    n.choice("initial", &["None"])?;
    let x = n.data()?;
    let dtype = n.get("dtype", default)?;
    reduce(n, &if x.dtype().is_float() && !dtype.is_float() { x.clone() } else { x.convert(dtype)? }, op)?
        .convert(dtype)
}

fn variance(n: &Layer) -> Result<Value> {
    let x = n.data()?.convert(n.get("dtype", float_type(n.data()?.dtype()))?)?;
    let axes = axes(n)?;
    let [_, variance] = x.mean_and_variance(&axes)?;
    let count = axes.iter().map(|&axis| x.shape()[axis] as f64).product::<f64>();
    reduce(n, &variance.mul(count / (count - n.get("ddof", 0.0)?))?, Sum)
}

/// Weights have the shape of the data, or lie along its one reduced axis.
fn average(n: &Layer) -> Result<Vec<Value>> {
    let x = n.data()?;
    let axes = axes(n)?;
    let weights = match (n.get("weighted", true)?, &axes[..]) {
        (false, _) => x.full_like(1)?,
        (true, &[axis]) if n.input(1)?.rank() == 1 => n.per_channel(1, x, axis)?.broadcast_to(x.shape())?,
        (true, _) => n.shaped(1, "weights", x.shape())?,
    };
    let total = weights.sum(&axes, false)?;
    Ok(vec![x.mul(&weights)?.sum(&axes, false)?.div(&total)?, total])
}

/// Norms of vectors, and those of matrices that need no singular values.
fn norm(n: &Layer) -> Result<Value> {
    let magnitudes = n.data()?.to_float()?.abs()?;
    let axes = axes(n)?;
    let order = n.get("ord", 2.0)?;
    // A flag of 0 asks for a norm by its order, 1 for Frobenius's, 2 for the nuclear one, and -2 for that of all elements.
    let flag = n.choice("flag", &["-1", "0", "1", "-2"])?;
    let extreme = if order > 0.0 { Max } else { Min };
    match (&axes[..], order.abs()) {
        (&[rows, columns], 1.0 | f64::INFINITY) if flag != "-2" => {
            reduce(n, &magnitudes.sum(&[if order.is_finite() { rows } else { columns }], true)?, extreme)
        }
        ([_, _], _) if flag == "0" => bail!(Unsupported, "a matrix norm with ord = {order} needs singular values"),
        (_, f64::INFINITY) => reduce(n, &magnitudes, extreme),
        (_, 0.0) => reduce(n, &magnitudes.not_equal(0.0)?.convert(magnitudes.dtype())?, Sum),
        _ if order == 2.0 => reduce(n, &magnitudes.square()?, Sum)?.sqrt(),
        _ => reduce(n, &magnitudes.pow(order)?, Sum)?.pow(order.recip()),
    }
}

fn cumulative_sum(n: &Layer) -> Result<Value> {
    let (x, axis) = n.data_along(None)?;
    x.convert(n.get("dtype", counting_type(n)?)?)?.cumulative_sum(axis)
}

fn trace(n: &Layer) -> Result<Value> {
    let diagonal = diagonal(n, "offset")?;
    diagonal.sum(&[diagonal.axis(-1)?], false)
}

fn difference(n: &Layer) -> Result<Value> {
    let (x, axis) = n.data_along(Some(-1))?;
    (0..n.get("n", 1usize)?.min(x.size(axis)?)).try_fold(x, |x, _| {
        let size = x.size(axis)?;
        x.slice(axis, 1..size)?.sub(x.slice(axis, 0..size - 1)?)
    })
}

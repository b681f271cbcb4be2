//! Reductions, running sums and selection by rank.

use super::Lowering::{Many, One};
use super::Table;
use crate::Result;
use crate::graph::{ReduceOp, UnaryOp, Value};
use crate::import::onnx::call::{Call, distinct_axes};
use crate::import::onnx::tensors::sizes;

pub const OPERATORS: Table = &[
    ("ArgMax", One(|call| position_of(call, ReduceOp::ArgMax))),
    ("ArgMin", One(|call| position_of(call, ReduceOp::ArgMin))),
    ("CumProd", One(|call| cumulative(call, 1, |x, axis| scan(x, axis, |a, b| a.mul(b))))),
    ("CumSum", One(|call| cumulative(call, 0, Value::cumulative_sum))),
    ("LogCumSumExp", One(|call| scan(call.input(0)?, call.axis(call.input(0)?, 0)?, log_add_exp))),
    ("ReduceL1", One(|call| reduce(call, 18, |x, axes| x.abs()?.sum(axes, true)))),
    ("ReduceL2", One(|call| reduce(call, 18, |x, axes| lp_norm(x, axes, 2)))),
    ("ReduceLogSum", One(|call| reduce(call, 18, |x, axes| x.sum(axes, true)?.log()))),
    ("ReduceLogSumExp", One(|call| reduce(call, 18, log_sum_exp))),
    ("ReduceMax", One(|call| reduce(call, 18, |x, axes| x.reduce(ReduceOp::Max, axes, true)))),
    ("ReduceMean", One(|call| reduce(call, 18, mean))),
    ("ReduceMin", One(|call| reduce(call, 18, |x, axes| x.reduce(ReduceOp::Min, axes, true)))),
    ("ReduceProd", One(|call| reduce(call, 18, |x, axes| x.reduce(ReduceOp::Product, axes, true)))),
    ("ReduceSum", One(|call| reduce(call, 13, |x, axes| x.sum(axes, true)))),
    ("ReduceSumSquare", One(|call| reduce(call, 18, |x, axes| x.square()?.sum(axes, true)))),
    ("TopK", Many(top_k)),
];

/// `reduction` keeps the axes. They are an input, and no longer an attribute, from opset `since`.
fn reduce(call: &Call, since: i64, reduction: fn(&Value, &[usize]) -> Result<Value>) -> Result<Value> {
    let x = call.input(0)?;
    let listed = call.moved_ints("axes", since, 1)?.unwrap_or_default();
    let keep_axes = call.attribute_or("keepdims", true)?;
    let none_means_all = !call.flag("noop_with_empty_axes")?;
    let axes = if listed.is_empty() && none_means_all { x.all_axes() } else { distinct_axes(&listed, x.rank())? };
    let reduced = reduction(x, &axes)?.convert(x.dtype())?;
    let kept = (0..x.rank()).filter(|axis| keep_axes || !axes.contains(axis));
    reduced.reshape(&kept.map(|axis| reduced.shape()[axis]).collect::<Vec<_>>())
}

/// The `p`-th root of `sum` of the `p`-th powers of the magnitudes.
pub fn power_sum_root(x: &Value, p: usize, sum: impl FnOnce(&Value) -> Result<Value>) -> Result<Value> {
    let x = x.to_float()?;
    match p {
        0 => bail!(InvalidModel, "attribute 'p' is 0"),
        1 => sum(&x.abs()?),
        2 => sum(&x.square()?)?.sqrt(),
        _ => sum(&x.abs()?.pow(p as f64)?)?.pow(1.0 / p as f64),
    }
}

pub fn lp_norm(x: &Value, axes: &[usize], p: usize) -> Result<Value> {
    power_sum_root(x, p, |powers| powers.sum(axes, true))
}

/// The standard leaves the mean of nothing undefined, and ONNX Runtime gives 0.
fn mean(x: &Value, axes: &[usize]) -> Result<Value> {
    if x.is_empty() { x.sum(axes, true) } else { x.mean(axes, true) }
}

fn log_sum_exp(x: &Value, axes: &[usize]) -> Result<Value> {
    let x = x.to_float()?;
    let greatest = x.reduce(ReduceOp::Max, axes, true)?;
    let shift = greatest.keep_where(&greatest.abs()?.less(f64::INFINITY)?, 0.0)?;
    x.sub(&shift)?.exp()?.sum(axes, true)?.log()?.add(shift)
}

fn position_of(call: &Call, op: ReduceOp) -> Result<Value> {
    let x = call.input(0)?;
    let axis = call.axis(x, 0)?;
    let keep_axis = call.attribute_or("keepdims", true)?;
    if call.flag("select_last_index")? {
        return x.flip(axis)?.reduce(op, &[axis], keep_axis)?.subtracted_from(x.size(axis)? as i64 - 1);
    }
    x.reduce(op, &[axis], keep_axis)
}

/// `accumulate` includes each element in its own result, and `neutral` is the result for no elements.
fn cumulative(call: &Call, neutral: i64, accumulate: fn(&Value, usize) -> Result<Value>) -> Result<Value> {
    let axis = call.input(0)?.axis(call.required_scalar(1, "axis")?.as_i64())?;
    let reverse = call.flag("reverse")?;
    let exclusive = call.flag("exclusive")?;
    let turned = |x: &Value| if reverse { x.flip(axis) } else { Ok(x.clone()) };
    let mut x = turned(call.input(0)?)?;
    if exclusive && !x.is_empty() {
        x = Value::concat(&[x.slice(axis, 0..1)?.full_like(neutral)?, x.slice(axis, 0..x.size(axis)? - 1)?], axis)?;
    }
    turned(&accumulate(&x, axis)?)
}

/// The running results of an associative operation, by Hillis and Steele's scan: each pass doubles their reach.
fn scan(x: &Value, axis: usize, combine: fn(&Value, &Value) -> Result<Value>) -> Result<Value> {
    let size = x.size(axis)?;
    let mut result = x.clone();
    let mut reach = 1;
    while reach < size {
        let combined = combine(&result.slice(axis, 0..size - reach)?, &result.slice(axis, reach..size)?)?;
        result = Value::concat(&[result.slice(axis, 0..reach)?, combined], axis)?;
        reach *= 2;
    }
    Ok(result)
}

fn log_add_exp(a: &Value, b: &Value) -> Result<Value> {
    // Equal infinities would otherwise differ by NaN.
    let gap = a.sub(b)?.abs()?.replace_where(&a.equal(b)?, 0.0)?;
    a.max(b)?.add(gap.neg()?.exp()?.unary(UnaryOp::Log1p)?)
}

fn top_k(call: &Call) -> Result<Vec<Value>> {
    // A sorted result also serves a model that does not ask for one.
    call.ignore(&["sorted"]);
    let x = call.input(0)?;
    let count = if call.opset() < 10 { call.required("k")? } else { call.required_scalar(1, "k")?.as_i64() };
    let axis = call.axis(x, -1)?;
    let positions = x.argsort(axis, call.attribute_or("largest", true)?, sizes(&[count])?[0])?;
    Ok(vec![x.gather(&[(axis, &positions)])?, positions])
}

//! Softmax and the normalisation layers. Each computes in float32 or wider, which meets any `stash_type` in use.

use super::Lowering::{Many, One};
use super::Table;
use super::reduce::lp_norm;
use crate::Result;
use crate::graph::{DType, ReduceOp, Value};
use crate::import::onnx::call::{Call, distinct_axes};

pub const OPERATORS: Table = &[
    ("BatchNormalization", Many(batch_norm)),
    ("GroupNormalization", One(group_norm)),
    ("Hardmax", One(|call| over_classes(call, hardmax))),
    ("InstanceNormalization", One(instance_norm)),
    ("LRN", One(local_response_norm)),
    ("LayerNormalization", Many(layer_norm)),
    ("LogSoftmax", One(|call| over_classes(call, |x, axis| x.softmax(axis, true)))),
    ("LpNormalization", One(lp_normalize)),
    ("MeanVarianceNormalization", One(mean_variance_norm)),
    ("RMSNormalization", One(rms_norm)),
    ("Softmax", One(|call| over_classes(call, |x, axis| x.softmax(axis, false)))),
];

/// Before opset 13, `axis` and all axes after it count as one.
fn over_classes(call: &Call, operation: fn(&Value, usize) -> Result<Value>) -> Result<Value> {
    let x = call.input(0)?;
    if call.opset() >= 13 {
        return operation(x, call.axis(x, -1)?);
    }
    let axis = call.axis(x, 1)?;
    operation(&x.merge_axes(axis..x.rank())?, axis)?.reshape(x.shape())
}

fn hardmax(x: &Value, axis: usize) -> Result<Value> {
    if x.is_empty() {
        return Ok(x.clone());
    }
    let classes = x.builder().iota(DType::I64, x.size(axis)?, axis, x.rank())?;
    x.reduce(ReduceOp::ArgMax, &[axis], true)?.equal(classes)?.convert(x.dtype())
}

fn epsilon(call: &Call) -> Result<f64> {
    call.attribute_or("epsilon", 1e-5)
}

fn batch_norm(call: &Call) -> Result<Vec<Value>> {
    // MXNet's exporter wrote `spatial` as 0 beside parameters for each channel, and those of any other size are refused.
    call.ignore(&["momentum", "spatial"]);
    let x = call.input(0)?;
    let [scale, bias, mean, variance] = [call.input(1)?, call.input(2)?, call.input(3)?, call.input(4)?];
    // A vector is a batch with one channel.
    let images = if x.rank() == 1 { x.unsqueeze(1)? } else { x.clone() };
    let normalized =
        |mean, variance| images.batch_norm(1, [scale, bias, mean, variance], epsilon(call)?)?.reshape(x.shape());
    if !call.flag("training_mode")? {
        ensure!((1..call.output_count()).all(|output| !call.wants(output)), Unsupported, "it is in training mode");
        return Ok(vec![normalized(mean, variance)?]);
    }
    // Networks that standardise their weights are exported so.
    let axes: Vec<usize> = (0..images.rank()).filter(|&axis| axis != 1).collect();
    let [own_mean, own_variance] = images.to_float()?.mean_and_variance(&axes)?;
    let momentum = call.attribute_or("momentum", 0.9)?;
    let running =
        |old: &Value, own: &Value| old.mul(momentum)?.add(own.flatten()?.mul(1.0 - momentum)?.convert(old.dtype())?);
    Ok(vec![normalized(&own_mean, &own_variance)?, running(mean, &own_mean)?, running(variance, &own_variance)?])
}

/// Normalises over groups of channels, then scales and shifts with one number for each `run` channels.
fn grouped(call: &Call, groups: usize, run: usize) -> Result<Value> {
    let x = call.input(0)?;
    let normalized = x.group_norm(groups, epsilon(call)?)?;
    let factor = |index| call.input(index)?.flatten()?.repeat(0, run)?.reshape(&[x.size(1)?])?.along(1, x.rank());
    normalized.mul(factor(1)?)?.add(factor(2)?)
}

fn instance_norm(call: &Call) -> Result<Value> {
    grouped(call, call.input(0)?.size(1)?, 1)
}

fn group_norm(call: &Call) -> Result<Value> {
    call.ignore(&["stash_type"]);
    let groups: usize = call.required("num_groups")?;
    grouped(call, groups, if call.opset() < 21 { call.input(0)?.size(1)? / groups.max(1) } else { 1 })
}

/// `axis` and the axes after it.
fn trailing_axes(call: &Call, x: &Value) -> Result<Vec<usize>> {
    Ok((call.axis(x, -1)?..x.rank()).collect())
}

fn layer_norm(call: &Call) -> Result<Vec<Value>> {
    let x = call.input(0)?;
    let axes = trailing_axes(call, x)?;
    let epsilon = epsilon(call)?;
    let stash_type = call.dtype("stash_type")?;
    let mut results = vec![x.normalize(&axes, epsilon, true, Some(call.input(1)?), call.optional_input(2)?)?];
    if call.output_count() > 1 {
        let x = x.convert(stash_type.unwrap_or(DType::F32))?;
        let [mean, variance] = x.mean_and_variance(&axes)?;
        results.extend([mean, variance.add(epsilon)?.sqrt()?.reciprocal()?]);
    }
    Ok(results)
}

fn rms_norm(call: &Call) -> Result<Value> {
    call.ignore(&["stash_type"]);
    let x = call.input(0)?;
    let scale = call.input(1)?;
    x.normalize(&trailing_axes(call, x)?, epsilon(call)?, false, Some(scale), None)?.convert(scale.dtype())
}

fn lp_normalize(call: &Call) -> Result<Value> {
    let x = call.input(0)?;
    let norm = lp_norm(x, &[call.axis(x, -1)?], call.attribute_or("p", 2)?)?;
    x.div(norm.keep_where(&norm, 1.0)?)
}

fn mean_variance_norm(call: &Call) -> Result<Value> {
    let x = call.input(0)?;
    let listed = call.attribute_or("axes", vec![0_i64, 2, 3])?;
    let axes = if listed.is_empty() { x.all_axes() } else { distinct_axes(&listed, x.rank())? };
    let [mean, variance] = x.mean_and_variance(&axes)?;
    x.sub(mean)?.div(variance.sqrt()?.add(call.attribute_or("epsilon", 1e-9)?)?)
}

fn local_response_norm(call: &Call) -> Result<Value> {
    let alpha = call.attribute_or("alpha", 1e-4)?;
    let beta = call.attribute_or("beta", 0.75)?;
    call.input(0)?.local_response_norm(call.required("size")?, alpha, beta, call.attribute_or("bias", 1.0)?)
}

//! Normalisation layers and softmax.

use super::elementwise::map;
use super::{Layer, Operator, multi};
use crate::Result;
use crate::graph::{DType, Value};
use crate::import::mxnet::inference;
use crate::import::mxnet::layer::common_type;

const SOFTMAX: &str = "axis temperature dtype use_length";
const BATCH_NORM: &str = "eps momentum fix_gamma use_global_stats output_mean_var axis min_calib_range max_calib_range \
                          ndev key";

pub const OPERATORS: &[Operator] = &[
    multi("BatchNorm BatchNorm_v1 CuDNNBatchNorm _contrib_SyncBatchNorm _npx_batch_norm", batch_norm)
        .with(BATCH_NORM)
        .outputs("output mean var")
        .weights(1..5)
        .infer(inference::like_first),
    multi("_contrib_BatchNormWithReLU", batch_norm_relu).with(BATCH_NORM).outputs("output mean var").weights(1..5),
    multi("LayerNorm _npx_layer_norm", layer_norm)
        .with("axis eps output_mean_var")
        .outputs("output mean std")
        .weights(1..3)
        .infer(inference::like_first),
    multi("GroupNorm _npx_group_norm", group_norm)
        .with("num_groups eps output_mean_var")
        .outputs("output mean std")
        .weights(1..3),
    map("InstanceNorm _npx_instance_norm", instance_norm).with("eps").weights(1..3),
    map("L2Normalization", l2_normalization).with("eps mode"),
    map("LRN", local_response).with("alpha beta knorm nsize"),
    map("softmax _npx_softmax", |n| softmax(n, 1.0, false)).with(SOFTMAX),
    map("softmin", |n| softmax(n, -1.0, false)).with(SOFTMAX),
    map("log_softmax _npx_log_softmax", |n| softmax(n, 1.0, true)).with(SOFTMAX),
    map("SoftmaxActivation", softmax_activation).with("mode"),
];

/// What MXNet calls its third output is the inverse of the standard deviation.
fn batch_norm(n: &Layer) -> Result<Vec<Value>> {
    let x = n.data()?;
    let epsilon = n.get("eps", 1e-3)?;
    let scale = n.input(1)?;
    let bias = n.input(2)?;
    let mean = n.input(3)?;
    let variance = n.input(4)?;
    let scale = if n.get("fix_gamma", true)? { &scale.full_like(1)? } else { scale };
    let mut outputs = vec![x.batch_norm(n.axis("axis", 1, x)?, [scale, bias, mean, variance], epsilon)?];
    if n.flag("output_mean_var")? {
        outputs.extend([mean.clone(), variance.add(epsilon)?.sqrt()?.reciprocal()?]);
    }
    Ok(outputs)
}

fn batch_norm_relu(n: &Layer) -> Result<Vec<Value>> {
    let mut outputs = batch_norm(n)?;
    outputs[0] = outputs[0].relu()?;
    Ok(outputs)
}

/// The normalised value and, if the layer asks for them, the mean and the standard deviation of `x` over its axes.
fn with_statistics(n: &Layer, normalized: Value, x: &Value, axes: &[usize], keep_axes: bool) -> Result<Vec<Value>> {
    let mut outputs = vec![normalized];
    if n.flag("output_mean_var")? {
        let [mean, variance] = x.mean_and_variance(axes)?;
        let deviation = variance.add(n.get("eps", 1e-5)?)?.sqrt()?;
        outputs.extend([mean.sum(axes, keep_axes)?, deviation.sum(axes, keep_axes)?]);
    }
    Ok(outputs)
}

fn layer_norm(n: &Layer) -> Result<Vec<Value>> {
    let x = n.data()?;
    let axis = n.axis("axis", -1, x)?;
    let scale = n.per_channel(1, x, axis)?;
    let bias = n.per_channel(2, x, axis)?;
    with_statistics(n, x.normalize(&[axis], n.get("eps", 1e-5)?, true, Some(&scale), Some(&bias))?, x, &[axis], true)
}

/// MXNet 1 has a scale and a bias for each group, and MXNet 2 for each channel.
fn group_norm(n: &Layer) -> Result<Vec<Value>> {
    let x = n.data()?;
    let groups = n.positive("num_groups", Some(1))?;
    let normalized = x.group_norm(groups, n.get("eps", 1e-5)?)?;
    let grouped = x.reshape_axes(1..2, &[groups, x.size(1)? / groups])?;
    let parameter = |position: usize| match n.input(position)?.len() == groups {
        true => n.operand(position)?.flatten()?.repeat(0, grouped.size(2)?)?.along(1, x.rank()),
        false => n.per_channel(position, x, 1),
    };
    with_statistics(n, normalized.mul(parameter(1)?)?.add(parameter(2)?)?, &grouped, &grouped.all_axes()[2..], false)
}

fn instance_norm(n: &Layer) -> Result<Value> {
    let x = n.data()?;
    let scale = n.per_channel(1, x, 1)?;
    let bias = n.per_channel(2, x, 1)?;
    x.normalize(&x.all_axes()[2..], n.get("eps", 1e-3)?, true, Some(&scale), Some(&bias))
}

fn l2_normalization(n: &Layer) -> Result<Value> {
    let x = n.data()?;
    let axes: Vec<usize> = match n.choice("mode", &["instance", "channel", "spatial"])? {
        "instance" => (1..x.rank()).collect(),
        "channel" => vec![1],
        _ => (2..x.rank()).collect(),
    };
    x.div(x.square()?.sum(&axes, true)?.add(n.get("eps", 1e-10)?)?.sqrt()?)
}

fn local_response(n: &Layer) -> Result<Value> {
    let size = n.positive("nsize", None)?;
    let alpha = n.get("alpha", 1e-4)?;
    let beta = n.get("beta", 0.75)?;
    n.data()?.local_response_norm(size, alpha, beta, n.get("knorm", 2.0)?)
}

/// With `use_length`, positions past each row's length are left out, and give zeros.
fn softmax(n: &Layer, sign: f64, log: bool) -> Result<Value> {
    let data = n.data()?.to_float()?;
    let axis = n.axis("axis", -1, &data)?;
    let dtype = n.get("dtype", data.dtype())?;
    let factor = sign / n.get("temperature", 1.0)?;
    let x = data.convert(common_type(data.dtype(), dtype))?;
    let x = if factor == 1.0 { x } else { x.mul(factor)? };
    if !n.flag("use_length")? {
        return x.softmax(axis, log)?.convert(dtype);
    }
    let mut shape = x.shape().to_vec();
    let positions = n.builder.iota(DType::I32, shape[axis], axis, x.rank())?;
    shape[axis] = 1;
    let inside = positions.less(n.input(1)?.cast(DType::I32)?.reshape(&shape)?)?;
    x.keep_where(&inside, f64::from(f32::MIN))?.softmax(axis, log)?.keep_where(&inside, 0.0)?.convert(dtype)
}

fn softmax_activation(n: &Layer) -> Result<Value> {
    match n.choice("mode", &["instance", "channel"])? {
        "instance" => n.data()?.softmax(n.data()?.axis(-1)?, false),
        _ => n.data()?.softmax(1, false),
    }
}

//! Random numbers. They follow the standard's distributions, but not the sequence of any other engine.

use xxhash_rust::xxh3::xxh3_64;

use super::Lowering::{Many, Random};
use super::Table;
use crate::Result;
use crate::graph::{DType, ReduceOp, Scalar, Value};
use crate::import::onnx::call::Call;

pub const OPERATORS: Table = &[
    ("Bernoulli", Random(bernoulli)),
    ("Dropout", Many(dropout)),
    ("Multinomial", Random(multinomial)),
    ("RandomNormal", Random(|call| normal(call, &call.required::<Vec<usize>>("shape")?, DType::F32))),
    ("RandomNormalLike", Random(|call| normal(call, call.input(1)?.shape(), call.input(1)?.dtype()))),
    ("RandomUniform", Random(|call| uniform(call, &call.required::<Vec<usize>>("shape")?, DType::F32))),
    ("RandomUniformLike", Random(|call| uniform(call, call.input(1)?.shape(), call.input(1)?.dtype()))),
];

/// The generator's key and first counter. A node's own seed replaces the predictor's.
fn key_and_counter(call: &Call) -> Result<(Value, Value)> {
    let state = call.input(0)?;
    let key = match call.attribute::<f64>("seed")? {
        Some(seed) => call.builder.full(DType::I64, &[], (xxh3_64(&seed.to_le_bytes()) | 1) as i64)?,
        None => state.at(0, 0)?,
    };
    Ok((key, state.at(0, 1)?))
}

fn unit_numbers(call: &Call, shape: &[usize]) -> Result<Value> {
    let (key, counter) = key_and_counter(call)?;
    key.uniform_numbers(&counter, shape)
}

fn as_asked(call: &Call, value: Value, default: DType) -> Result<Value> {
    value.cast(call.dtype("dtype")?.unwrap_or(default))
}

fn uniform(call: &Call, shape: &[usize], default: DType) -> Result<Value> {
    let low: f64 = call.attribute_or("low", 0.0)?;
    let high: f64 = call.attribute_or("high", 1.0)?;
    // Rounding could otherwise reach the upper bound.
    let below_high = f64::from((high as f32).next_down()).max(low);
    as_asked(call, unit_numbers(call, shape)?.mul(high - low)?.add(low)?.min(below_high)?, default)
}

fn normal(call: &Call, shape: &[usize], default: DType) -> Result<Value> {
    let (key, counter) = key_and_counter(call)?;
    let scaled = key.normal_numbers(&counter, shape)?.mul(call.attribute_or("scale", 1.0)?)?;
    as_asked(call, scaled.add(call.attribute_or("mean", 0.0)?)?, default)
}

fn bernoulli(call: &Call) -> Result<Value> {
    let chances = call.input(1)?;
    as_asked(call, unit_numbers(call, chances.shape())?.less(chances.convert(DType::F32)?)?, chances.dtype())
}

/// A sample's class is the number of classes whose running share its draw has passed.
fn multinomial(call: &Call) -> Result<Value> {
    let logits = call.input(1)?.convert(DType::F32)?;
    let [batch, classes] = logits.dims()?;
    ensure!(classes > 0, InvalidModel, "it has no class to choose from");
    let weights = logits.sub(logits.reduce(ReduceOp::Max, &[1], true)?)?.exp()?;
    let running = weights.cumulative_sum(1)?.unsqueeze(1)?;
    let draws = unit_numbers(call, &[batch, call.attribute_or("sample_size", 1)?, 1])?;
    let passed = running.less(draws.mul(running.slice(2, classes - 1..classes)?)?)?;
    as_asked(call, passed.cast(DType::I64)?.sum(&[2], false)?, DType::I32)
}

fn dropout(call: &Call) -> Result<Vec<Value>> {
    call.ignore(&["ratio", "seed"]);
    let is_training = call.known_scalar(2, "training_mode")?.is_some_and(Scalar::is_true);
    let drops = is_training && call.known_scalar(1, "ratio")?.is_none_or(Scalar::is_true);
    ensure!(!drops, Unsupported, "it is in training mode");
    let x = call.input(0)?;
    Ok(vec![x.clone(), call.builder.full(if call.opset() < 10 { x.dtype() } else { DType::Bool }, x.shape(), 1)?])
}

//! Layer normalisation joined with the sum before it. "Simplified" is ONNX Runtime's word for RMSNorm.

use crate::Result;
use crate::graph::{DType, Value};
use crate::import::onnx::call::Call;
use crate::import::onnx::operators::Lowering::Many;
use crate::import::onnx::operators::Table;
use crate::import::onnx::operators::indexing::checked_from_zero;

pub const OPERATORS: Table = &[
    ("com.microsoft.EmbedLayerNormalization", Many(embed_layer_norm)),
    ("com.microsoft.SkipLayerNormalization", Many(|call| skip_norm(call, true))),
    ("com.microsoft.SkipSimplifiedLayerNormalization", Many(|call| skip_norm(call, false))),
    // It was registered in the standard domain, and files have it there.
    ("SimplifiedLayerNormalization", Many(simplified_norm)),
];

const BERT_EPSILON: f64 = 1e-12;

/// One over the root of the mean square, in float32 or wider.
fn inverse_deviation(x: &Value, axes: &[usize], epsilon: f64) -> Result<Value> {
    x.convert(x.dtype().widened())?.square()?.mean(axes, true)?.add(epsilon)?.sqrt()?.reciprocal()
}

fn simplified_norm(call: &Call) -> Result<Vec<Value>> {
    call.ignore(&["stash_type"]);
    let x = call.input(0)?;
    let scale = call.input(1)?;
    let axes: Vec<usize> = (call.axis(x, -1)?..x.rank()).collect();
    let epsilon = call.attribute_or("epsilon", 1e-5)?;
    let mut results = vec![x.normalize(&axes, epsilon, false, Some(scale), None)?.convert(scale.dtype())?];
    if call.wants(1) {
        results.push(inverse_deviation(x, &axes, epsilon)?);
    }
    Ok(results)
}

fn skip_norm(call: &Call, center: bool) -> Result<Vec<Value>> {
    let x = call.input(0)?;
    let shift = if center { call.optional_input(3)? } else { None };
    let bias = call.optional_input(if center { 4 } else { 3 })?;
    // In this order the bias and the residual both join the product before them.
    let biased = bias.map_or(Ok(x.clone()), |bias| x.add(bias.broadcast_to(x.shape())?))?;
    let sum = biased.add(call.input(1)?.broadcast_to(x.shape())?)?;
    let axes = [sum.axis(-1)?];
    let epsilon = call.attribute_or("epsilon", BERT_EPSILON)?;
    let result = sum.normalize(&axes, epsilon, center, Some(call.input(2)?), shift)?;
    if !call.wants(1) && !call.wants(2) {
        return Ok(vec![result, sum.clone(), sum.clone(), sum]);
    }
    let wide = sum.convert(sum.dtype().widened())?;
    let mean = wide.mean(&axes, true)?;
    let mean = if center { mean } else { mean.full_like(0)? };
    let inverse = inverse_deviation(&wide.sub(&mean)?, &axes, epsilon)?;
    Ok(vec![result, mean, inverse, sum])
}

fn embed_layer_norm(call: &Call) -> Result<Vec<Value>> {
    // It only serves shape inference.
    call.ignore(&["mask_index_type"]);
    let ids = call.input(0)?;
    let [batch, length] = ids.dims()?;
    let embedded = |table: &Value, ids: &Value, what| {
        let [rows, _] = table.dims()?;
        table.take(0, &checked_from_zero(call, &ids.broadcast_to(&[batch, length])?, rows, what)?)
    };
    let position_table = call.input(3)?;
    let positions = match call.optional_input(8)? {
        Some(positions) => embedded(position_table, positions, "a position")?,
        None => {
            let [most, _] = position_table.dims()?;
            ensure!(length <= most, InvalidModel, "{length} tokens are more than the model's {most} positions");
            position_table.slice(0, 0..length)?
        }
    };
    let mut sum = embedded(call.input(2)?, ids, "a token id")?.add(positions)?;
    if let Some(segments) = call.optional_input(1)? {
        sum = sum.add(embedded(call.input(4)?, segments, "a segment id")?)?;
    }
    let epsilon = call.attribute_or("epsilon", BERT_EPSILON)?;
    let result = sum.normalize(&[2], epsilon, true, Some(call.input(5)?), Some(call.input(6)?))?;
    let valid_lengths = match call.optional_input(7)? {
        Some(mask) => mask.broadcast_to(&[batch, length])?.equal(1)?.convert(DType::I32)?.sum(&[1], false)?,
        None => call.builder.full(DType::I32, &[batch], 0)?,
    };
    Ok(vec![result, valid_lengths, sum])
}

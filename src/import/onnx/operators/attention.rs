//! Attention and rotary position embeddings. Attention is spelled out, and the optimiser fuses it like any other.

use super::Lowering::{Many, One};
use super::Table;
use super::indexing::checked;
use crate::Result;
use crate::graph::{DType, PadMode, Value};
use crate::import::onnx::call::Call;

pub const OPERATORS: Table = &[("Attention", Many(attention)), ("RotaryEmbedding", One(rotary_embedding))];

/// An input as `[batch, heads, length, features]`; with three axes, an attribute counts its heads.
fn split_heads(call: &Call, index: usize, attribute: &str) -> Result<Value> {
    let x = call.input(index)?;
    let heads = call.attribute_or(attribute, 0_usize)?;
    if x.rank() == 4 {
        return Ok(x.clone());
    }
    let [_, _, features] = x.dims()?;
    ensure!(heads > 0, InvalidModel, "an input with three axes needs attribute '{attribute}'");
    x.reshape_axes(2..3, &[heads, features / heads])?.swap_axes(1, 2)
}

/// Undoes [`split_heads`] of the first input.
fn join_heads(call: &Call, x: Value) -> Result<Value> {
    if call.input(0)?.rank() == 4 { Ok(x) } else { x.swap_axes(1, 2)?.merge_axes(2..4) }
}

/// What is added to the scores `[batch, heads, queries, keys]`, if anything.
fn score_bias(call: &Call, dtype: DType, queries: usize, keys: usize) -> Result<Option<Value>> {
    let mut bias = None;
    let mut conditions = Vec::new();
    if let Some(mask) = call.optional_input(3)? {
        let last = mask.axis(-1)?;
        let mut widths = vec![(0, 0); mask.rank()];
        // Before opset 24 a single column is broadcast.
        if call.opset() >= 24 || mask.size(last)? > 1 {
            widths[last].1 = keys.saturating_sub(mask.size(last)?) as i64;
        }
        if mask.dtype() == DType::Bool {
            conditions.push(mask.pad(&widths, PadMode::ZEROS)?);
        } else {
            bias = Some(mask.convert(dtype)?.pad(&widths, PadMode::Constant(f64::NEG_INFINITY.into()))?);
        }
    }
    let key = call.builder.iota(DType::I64, keys, 3, 4)?;
    let mut query = call.builder.iota(DType::I64, queries, 2, 4)?;
    if let Some(past) = call.optional_input(4)? {
        query = query.add(past.size(2)? as i64)?;
    } else if let Some(lengths) = call.optional_input(6)? {
        query = query.add(lengths.along(0, 4)?.sub(queries as i64)?)?;
        conditions.push(key.less(lengths.along(0, 4)?)?);
    }
    let left = call.attribute_or("left_window_size", -1_i64)?;
    let right = call.attribute_or("right_window_size", -1_i64)?;
    let right = if call.flag("is_causal")? { 0 } else { right };
    for (reach, from, to) in [(left, &key, &query), (right, &query, &key)] {
        if reach >= 0 {
            conditions.push(to.sub(from)?.less_equal(reach)?);
        }
    }
    for allowed in conditions {
        let so_far = bias.map_or_else(|| call.builder.full(dtype, &[], 0), Ok)?;
        bias = Some(so_far.keep_where(&allowed, f64::NEG_INFINITY)?);
    }
    Ok(bias)
}

fn attention(call: &Call) -> Result<Vec<Value>> {
    // Softmax runs in float32 or wider whatever the inputs' type.
    call.ignore(&["softmax_precision"]);
    let queries = split_heads(call, 0, "q_num_heads")?;
    let with_past = |index, past| {
        let new = split_heads(call, index, "kv_num_heads")?;
        call.optional_input(past)?.map_or(Ok(new.clone()), |past| Value::concat(&[past.clone(), new], 2))
    };
    let keys = with_past(1, 4)?;
    let values = with_past(2, 5)?;
    let [_, heads, length, features] = queries.dims()?;
    let [_, shared_heads, total, _] = keys.dims()?;
    let divides = shared_heads > 0 && heads.is_multiple_of(shared_heads);
    ensure!(divides, InvalidModel, "queries {queries:?} cannot share the heads of keys {keys:?}");
    let per_query = |x: &Value| x.convert(queries.dtype())?.repeat(1, heads / shared_heads);

    let scale = call.attribute_or("scale", 1.0 / (features as f64).sqrt())?;
    let scores = queries.matmul(&per_query(&keys)?.transposed()?)?.mul(scale)?;
    let cap = call.attribute_or("softcap", 0.0)?;
    let capped = if cap > 0.0 { scores.div(cap)?.tanh()?.mul(cap)? } else { scores.clone() };
    let (biased, weights) = match score_bias(call, queries.dtype(), length, total)? {
        Some(bias) => {
            let biased = capped.add(bias.broadcast_to(capped.shape())?)?;
            // A query that may look at no key gives zeros.
            let weights = biased.softmax(3, false)?;
            (biased, weights.replace_where(&weights.is_nan()?, 0.0)?)
        }
        None => (capped.clone(), capped.softmax(3, false)?),
    };
    let result = join_heads(call, weights.matmul(&per_query(&values)?)?)?;
    let stage = call.attribute_or("qk_matmul_output_mode", 0_usize)?;
    let stage = [scores, capped, biased, weights]
        .into_iter()
        .nth(stage)
        .ok_or_else(|| error!(Unsupported, "attribute 'qk_matmul_output_mode' is {stage}"))?;
    Ok(vec![result, keys, values, stage])
}

fn rotary_embedding(call: &Call) -> Result<Value> {
    let x = split_heads(call, 0, "num_heads")?;
    let features = x.size(3)?;
    let rotated = Some(call.attribute_or("rotary_embedding_dim", 0_usize)?).filter(|&len| len > 0).unwrap_or(features);
    // The two numbers of a pair lie along this axis, and the pairs along the other of the last two.
    let (pair, split) = if call.flag("interleaved")? { (4, [rotated / 2, 2]) } else { (3, [2, rotated / 2]) };
    let pairs = x.slice(3, 0..rotated)?.reshape_axes(3..4, &split)?;
    let positions = call.optional_input(3)?.map(|ids| checked(call, ids, call.input(1)?.size(0)?)).transpose()?;
    let table = |index| {
        let cache = call.input(index)?;
        let rows = positions.as_ref().map_or(Ok(cache.clone()), |positions| cache.take(0, positions))?;
        rows.dims::<3>()?;
        rows.unsqueeze(1)?.unsqueeze(pair)?.broadcast_to(pairs.shape())
    };
    let signs = call.builder.tabulate(x.dtype(), &[2], |index| 2 * index as i64 - 1)?.along(pair, 5)?;
    let turned = pairs.mul(table(1)?)?.add(pairs.flip(pair)?.mul(table(2)?.mul(signs)?)?)?;
    join_heads(call, Value::concat(&[turned.merge_axes(3..5)?, x.slice(3, rotated..features)?], 3)?)
}

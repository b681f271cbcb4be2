//! The standard's attention and rotary position embedding.

use super::Lowering::{Many, One};
use super::Table;
use super::heads::{Attended, Scoring, after_past, attend, cache_length, join_heads, rotate, split_heads};
use super::indexing::checked;
use crate::Result;
use crate::graph::{DType, Layout, PadMode, Value};
use crate::import::onnx::call::Call;

pub const OPERATORS: Table = &[("Attention", Many(attention)), ("RotaryEmbedding", One(rotary_embedding))];

/// An input as `[batch, heads, length, features]`; with three axes, an attribute counts its heads.
fn input_heads(call: &Call, index: usize, attribute: &str) -> Result<Value> {
    let x = call.input(index)?;
    call.ignore(&[attribute]);
    if x.rank() == 4 { Ok(x.clone()) } else { split_heads(x, call.required(attribute)?) }
}

/// A result with as many axes as the first input.
pub fn like_first_input(call: &Call, x: Value) -> Result<Value> {
    if call.input(0)?.rank() == 4 { Ok(x) } else { join_heads(&x) }
}

/// The bias that hides all keys but those from `left` before a query's own to `right` after it; a negative reach has no
/// end. Each row is the one above it moved on by one, so all are views of one list.
fn band(queries: &Value, past: usize, total: usize, [left, right]: [i64; 2]) -> Result<Value> {
    let length = queries.size(2)?;
    let own_key = (past + length - 1) as i64;
    let bias = |index: usize| {
        let distance = index as i64 - own_key;
        let is_hidden = left >= 0 && -distance > left || right >= 0 && distance > right;
        if is_hidden { f64::NEG_INFINITY } else { 0.0 }
    };
    let list = queries.builder().tabulate(queries.dtype(), &[length - 1 + total], bias)?;
    let layout = Layout { shape: [length, total][..].into(), strides: [-1, 1][..].into(), offset: length as isize - 1 };
    Ok(list.seen_as(layout, queries.dtype()))
}

/// Applies the mask, the valid lengths and the window to the scores of `total` keys.
fn mask_scores(call: &Call, scoring: &mut Scoring, queries: &Value, total: usize) -> Result<()> {
    let length = queries.size(2)?;
    let mut conditions = Vec::new();
    if let Some(mask) = call.optional_input(3)? {
        let last = mask.axis(-1)?;
        let mut widths = vec![(0, 0); mask.rank()];
        // Before opset 24 a single column is broadcast.
        if call.opset() >= 24 || mask.size(last)? > 1 {
            widths[last].1 = total.saturating_sub(mask.size(last)?) as i64;
        }
        if mask.dtype() == DType::Bool {
            conditions.push(mask.pad(&widths, PadMode::ZEROS)?);
        } else {
            let hidden = PadMode::Constant(f64::NEG_INFINITY.into());
            scoring.add_bias(mask.convert(queries.dtype())?.pad(&widths, hidden)?)?;
        }
    }
    let left = call.attribute_or("left_window_size", -1_i64)?;
    let right = call.attribute_or("right_window_size", -1_i64)?;
    let right = if call.flag("is_causal")? { 0 } else { right };
    let has_window_alone = call.optional_input(3)?.or(call.optional_input(6)?).or(call.slack()).is_none();
    if has_window_alone && left.max(right) >= 0 && length > 0 && total > 0 {
        let past = call.optional_input(4)?.map_or(Ok(0), |past| past.size(2))?;
        return scoring.add_bias(band(queries, past, total, [left, right])?);
    }
    let key = call.builder.iota(DType::I64, total, 3, 4)?;
    let mut query = call.builder.iota(DType::I64, length, 2, 4)?;
    if let Some(past) = call.optional_input(4)? {
        query = query.add(cache_length(call, past.size(2)?)?)?;
    } else if let Some(lengths) = call.optional_input(6)? {
        query = query.add(lengths.along(0, 4)?.sub(length as i64)?)?;
        conditions.push(key.less(lengths.along(0, 4)?)?);
    }
    for (reach, from, to) in [(left, &key, &query), (right, &query, &key)] {
        if reach >= 0 {
            conditions.push(to.sub(from)?.less_equal(reach)?);
        }
    }
    for allowed in conditions {
        scoring.mask(&allowed, f64::NEG_INFINITY, queries)?;
    }
    Ok(())
}

fn attention(call: &Call) -> Result<Vec<Value>> {
    // Softmax runs in float32 or wider whatever the inputs' type.
    call.ignore(&["softmax_precision"]);
    let queries = input_heads(call, 0, "q_num_heads")?;
    let keys = after_past(call, call.optional_input(4)?, input_heads(call, 1, "kv_num_heads")?)?;
    let values = after_past(call, call.optional_input(5)?, input_heads(call, 2, "kv_num_heads")?)?;
    let mut scoring = Scoring {
        scale: call.attribute("scale")?,
        softcap: call.attribute_or("softcap", 0.0)?,
        zeroes_empty_rows: true,
        slack: call.slack().cloned(),
        ..Scoring::default()
    };
    mask_scores(call, &mut scoring, &queries, keys.size(2)?)?;
    let Attended { scaled, capped, biased, weights, result } = attend(&queries, &keys, &values, &scoring)?;
    let mode = call.attribute_or("qk_matmul_output_mode", 0_usize)?;
    let stage = [scaled, capped, biased, weights].into_iter().nth(mode);
    let stage = stage.ok_or_else(|| error!(Unsupported, "attribute 'qk_matmul_output_mode' is {mode}"))?;
    Ok(vec![like_first_input(call, result)?, keys, values, stage])
}

fn rotary_embedding(call: &Call) -> Result<Value> {
    let x = input_heads(call, 0, "num_heads")?;
    let stated = call.attribute_or("rotary_embedding_dim", 0_usize)?;
    let rotated = if stated > 0 { stated } else { x.size(3)? };
    let positions = call.optional_input(3)?.map(|ids| checked(call, ids, call.input(1)?.size(0)?)).transpose()?;
    let table = |index| {
        let cache = call.input(index)?;
        let rows = positions.as_ref().map_or(Ok(cache.clone()), |positions| cache.take(0, positions))?;
        let [_, _, pairs] = rows.dims()?;
        ensure!(2 * pairs == rotated, InvalidModel, "the table {cache:?} does not fit {rotated} rotated features");
        Ok(rows)
    };
    like_first_input(call, rotate(&x, &table(1)?, &table(2)?, call.flag("interleaved")?)?)
}

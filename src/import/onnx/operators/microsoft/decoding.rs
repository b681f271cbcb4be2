//! The attention of language models: grouped queries over a cache whose valid lengths are data, and rotary embedding.

use super::attention::stated_scale;
use crate::Result;
use crate::graph::{DType, PadMode, Value};
use crate::import::onnx::call::Call;
use crate::import::onnx::operators::Lowering::{Many, One};
use crate::import::onnx::operators::Table;
use crate::import::onnx::operators::attention::like_first_input;
use crate::import::onnx::operators::heads::{Scoring, attend, cache_length, join_heads, rotate, split_heads};
use crate::import::onnx::operators::indexing::checked_from_zero;
use crate::import::onnx::tensors::sizes;

pub const OPERATORS: Table = &[
    ("com.microsoft.GroupQueryAttention", Many(group_query_attention)),
    ("com.microsoft.RotaryEmbedding", One(rotary_embedding)),
];

// The inputs of GroupQueryAttention after the queries, keys and values.
const PAST_KEYS: usize = 3;
const PAST_VALUES: usize = 4;
const LAST_POSITIONS: usize = 5;
const TOTAL_LENGTH: usize = 6;
const COSINES: usize = 7;
const POSITION_IDS: usize = 9;
const BIAS: usize = 10;
const SINKS: usize = 11;
const QUERY_NORM: usize = 14;
const KEY_NORM: usize = 15;
const QUERY_LENGTHS: usize = 16;

/// The rows of cosines and sines at `positions`. They are the inputs `first` and the next.
fn rotation(call: &Call, first: usize, positions: &Value) -> Result<[Value; 2]> {
    let [rows, _] = call.input(first)?.dims()?;
    let positions = checked_from_zero(call, positions, rows, "a position")?;
    let sines = call.input(first + 1)?;
    ensure!(sines.shape() == call.input(first)?.shape(), InvalidModel, "its sines {sines:?} do not fit its cosines");
    Ok([call.input(first)?.take(0, &positions)?, sines.take(0, &positions)?])
}

/// `[1, length]` positions that count on from the first of `ids`.
fn counting_from(ids: &Value, length: usize) -> Result<Value> {
    ids.flatten()?.at(0, 0)?.add(ids.builder().iota(ids.dtype(), length, 1, 2)?)
}

fn rotary_embedding(call: &Call) -> Result<Value> {
    // ONNX Runtime's CPU provider does nothing with either.
    call.ignore(&["scale", "is_packed_batching"]);
    let x = call.input(0)?;
    let [_, pairs] = call.input(2)?.dims()?;
    let stated_heads = call.attribute_or("num_heads", 0_usize)?;
    let stated_features = call.attribute_or("rotary_embedding_dim", 0_usize)?;
    let x = match x.rank() {
        4 => x.clone(),
        _ if stated_features > 0 => split_heads(x, stated_heads)?,
        _ => split_heads(x, x.size(2)?.checked_div(2 * pairs).unwrap_or(0))?,
    };
    let rotated = if stated_features > 0 { stated_features } else { x.size(3)? };
    let ids = call.input(1)?;
    let positions = if ids.len() == 1 { counting_from(ids, x.size(2)?)? } else { ids.clone() };
    let [cosines, sines] = rotation(call, 2, &positions)?.map(|table| table.slice(2, 0..rotated / 2));
    like_first_input(call, rotate(&x, &cosines?, &sines?, call.flag("interleaved")?)?)
}

/// Queries, keys and values as `[batch, heads, length, features]`, normalised if the model asks for that.
fn projections(call: &Call) -> Result<[Value; 3]> {
    let heads: usize = call.required("num_heads")?;
    let shared_heads: usize = call.required("kv_num_heads")?;
    let [queries, keys, values] = match call.optional_input(1)? {
        Some(keys) => [
            split_heads(call.input(0)?, heads)?,
            split_heads(keys, shared_heads)?,
            split_heads(call.input(2)?, shared_heads)?,
        ],
        None => {
            let all = split_heads(call.input(0)?, heads.saturating_add(shared_heads.saturating_mul(2)))?;
            let shared = |first| all.slice_by(1, first, shared_heads, 1);
            [all.slice(1, 0..heads)?, shared(heads)?, shared(heads + shared_heads)?]
        }
    };
    let common_epsilon = call.attribute_or("qk_norm_epsilon", 1e-6)?;
    let normalized = |x: Value, scale, epsilon| {
        let epsilon = call.attribute_or(epsilon, common_epsilon)?;
        call.optional_input(scale)?.map_or(Ok(x.clone()), |scale| x.normalize(&[3], epsilon, false, Some(scale), None))
    };
    Ok([normalized(queries, QUERY_NORM, "q_norm_epsilon")?, normalized(keys, KEY_NORM, "k_norm_epsilon")?, values])
}

/// Where one step's tokens lie in the cache. The values are int64 `[batch, 1, 1, 1]`.
struct Span {
    /// The most tokens that any sample has after the step.
    total: usize,
    /// The places in the cache after the step.
    capacity: usize,
    /// The first prompt starts at 0 and is padded on the right.
    is_first_prompt: bool,
    first_query: Value,
    first_key: Value,
    end: Value,
}

impl Span {
    fn of(call: &Call, queries: &Value, keys: &Value) -> Result<Self> {
        let [batch, _, length, _] = queries.dims()?;
        let per_sample = |x: &Value| x.convert(DType::I64)?.reshape(&[batch, 1, 1, 1]);
        let stored = call.optional_input(PAST_KEYS)?.map_or(Ok(0), |past| past.size(2))?;
        let total = sizes(&[call.required_scalar(TOTAL_LENGTH, "total_sequence_length")?.as_i64()])?[0];
        let capacity = total.max(stored);
        let end = per_sample(call.input(LAST_POSITIONS)?)?.add(1)?;
        let valid_queries = call.optional_input(QUERY_LENGTHS)?.map(per_sample).transpose()?;
        let is_first_prompt = valid_queries.is_none() && length == total;
        let first = |count: usize| match &valid_queries {
            Some(valid) => end.sub(valid),
            None if is_first_prompt => end.full_like(0),
            None => end.sub(count as i64),
        };
        let first_query = first(length)?;
        let first_key = first(keys.size(2)?)?;
        let is_before = first_query.less(0)?.or(&first_key.less(0)?)?.or(&end.less(1)?)?;
        let is_beyond = first_key.greater(stored as i64)?.or(&end.greater(capacity as i64)?)?;
        let message = format!("seqlens_k does not fit {length} new tokens, {stored} cached and a total of {total}");
        call.forbid(&is_before.or(&is_beyond)?, &message)?;
        if call.slack().is_some() {
            let appends = total == stored + length && keys.size(2)? == length;
            ensure!(appends, Unsupported, "the new tokens do not follow the cache");
            call.forbid(&first_key.not_equal(cache_length(call, stored)?)?, "a sample is shorter than the cache")?;
        }
        Ok(Self { total, capacity, is_first_prompt, first_query, first_key, end })
    }

    /// The valid part of the past, then the new tokens, then zeros.
    fn extend(&self, call: &Call, past: usize, new: &Value) -> Result<Value> {
        let past = call.optional_input(past)?;
        if let (Some(past), Some(slack)) = (past, call.slack()) {
            return past.append(new, 2, slack);
        }
        let padded =
            |x: &Value| x.pad(&[(0, 0), (0, 0), (0, self.capacity as i64 - x.size(2)? as i64), (0, 0)], PadMode::ZEROS);
        let Some(past) = past.filter(|past| !past.is_empty() && !self.is_first_prompt) else { return padded(new) };
        let [batch, heads, length, features] = new.dims()?;
        let fits = matches!(*past.shape(), [b, h, _, f] if [b, h, f] == [batch, heads, features]);
        ensure!(fits, InvalidModel, "the cache {past:?} does not fit the new tokens {new:?}");
        let place = new.builder().iota(DType::I64, self.capacity, 2, 4)?;
        let appended = if length == 0 {
            past.builder().full(past.dtype(), &[], 0)?
        } else {
            new.gather(&[(2, &place.sub(&self.first_key)?)])?.keep_where(&place.less(&self.end)?, 0)?
        };
        past.gather(&[(2, &place)])?.keep_where(&place.less(&self.first_key)?, appended)
    }
}

fn scoring(call: &Call, span: &Span, queries: &Value, query_places: &Value) -> Result<Scoring> {
    let window = call.attribute_or("local_window_size", -1_i64)?;
    let smoothing =
        (call.attribute_or("smooth_softmax", 0_i64)? == 1).then(|| call.builder.full(queries.dtype(), &[1], 0));
    let mut scoring = Scoring {
        scale: stated_scale(call)?,
        softcap: call.attribute_or("softcap", 0.0)?,
        sinks: call.optional_input(SINKS)?.cloned().or(smoothing.transpose()?),
        slack: call.slack().cloned(),
        ..Scoring::default()
    };
    if let Some(bias) = call.optional_input(BIAS)? {
        let growth = span.capacity as i64 - bias.size(3)? as i64;
        scoring.add_bias(bias.pad(&[(0, 0), (0, 0), (0, 0), (0, growth)], PadMode::ZEROS)?)?;
    }
    let key = call.builder.iota(DType::I64, span.capacity, 3, 4)?;
    let mut allowed = key.less(&span.end)?;
    if call.attribute_or("causal", true)? {
        allowed = allowed.and(&key.less_equal(query_places)?)?;
    }
    if window >= 0 {
        allowed = allowed.and(&query_places.sub(&key)?.less(window)?)?;
    }
    scoring.mask(&allowed, f64::NEG_INFINITY, queries)?;
    Ok(scoring)
}

fn group_query_attention(call: &Call) -> Result<Vec<Value>> {
    ensure!(!call.flag("sliding_window_cache")?, Unsupported, "attribute 'sliding_window_cache' is 1");
    call.choice("k_quant_type", &[("NONE", ())])?;
    call.choice("v_quant_type", &[("NONE", ())])?;
    call.ignore(&["kv_cache_bit_width"]);
    let [mut queries, mut keys, values] = projections(call)?;
    let [batch, _, length, _] = queries.dims()?;
    let span = Span::of(call, &queries, &keys)?;
    let padded_places = span.first_query.add(call.builder.iota(DType::I64, length, 2, 4)?)?;
    // A query in the padding sees what the last valid one does.
    let query_places = padded_places.min(span.end.sub(1)?)?;
    let interleaved = call.flag("rotary_interleaved")?;
    if call.flag("do_rotary")? {
        let positions = match call.optional_input(POSITION_IDS)? {
            Some(ids) if span.is_first_prompt => counting_from(ids, length)?,
            Some(ids) => ids.clone(),
            None if span.is_first_prompt => padded_places.reshape(&[batch, length])?,
            None => query_places.reshape(&[batch, length])?,
        };
        let [cosines, sines] = rotation(call, COSINES, &positions)?;
        queries = rotate(&queries, &cosines, &sines, interleaved)?;
        if !keys.is_empty() {
            keys = rotate(&keys, &cosines, &sines, interleaved)?;
        }
    }
    let keys = span.extend(call, PAST_KEYS, &keys)?;
    let values = span.extend(call, PAST_VALUES, &values)?;
    let attended = attend(&queries, &keys, &values, &scoring(call, &span, &queries, &query_places)?)?;
    let mut results = vec![join_heads(&attended.result)?, keys, values];
    let scores = match call.attribute_or("qk_output", 0_i64)? {
        0 => return Ok(results),
        1 => attended.biased.replace_where(&attended.biased.equal(f64::NEG_INFINITY)?, 0)?,
        2 => attended.weights,
        other => bail!(Unsupported, "attribute 'qk_output' is {other}"),
    };
    results.push(scores.slice(3, 0..span.total)?);
    Ok(results)
}

//! What the attention operators share. Attention is spelled out, and the optimiser fuses it like any other.

use crate::Result;
use crate::graph::{DType, Value};
use crate::import::onnx::call::Call;

/// `[batch, length, heads * features]` as `[batch, heads, length, features]`.
pub fn split_heads(x: &Value, heads: usize) -> Result<Value> {
    let [_, _, hidden] = x.dims()?;
    ensure!(heads > 0 && hidden.is_multiple_of(heads), InvalidModel, "{x:?} does not split into {heads} heads");
    x.reshape_axes(2..3, &[heads, hidden / heads])?.swap_axes(1, 2)
}

/// Undoes [`split_heads`].
pub fn join_heads(x: &Value) -> Result<Value> {
    x.swap_axes(1, 2)?.merge_axes(2..4)
}

/// `new` after `past` along the length.
pub fn after_past(call: &Call, past: Option<&Value>, new: Value) -> Result<Value> {
    match (past, call.slack()) {
        (None, _) => Ok(new),
        (Some(past), None) => Value::concat(&[past.clone(), new], 2),
        (Some(past), Some(slack)) => past.append(&new, 2, slack),
    }
}

/// The true length, as one int64, of a cache that has so many places.
pub fn cache_length(call: &Call, places: usize) -> Result<Value> {
    let places = call.builder.full(DType::I64, &[], places as i64)?;
    call.slack().map_or(Ok(places.clone()), |slack| places.sub(slack))
}

/// Rotary position embedding of the first features of `[batch, heads, length, features]`.
/// The tables are `[batch or 1, length, pairs]`. A pair is two neighbours if `interleaved`, else one of each half.
pub fn rotate(x: &Value, cosines: &Value, sines: &Value, interleaved: bool) -> Result<Value> {
    let [_, _, _, features] = x.dims()?;
    let [_, _, count] = cosines.dims()?;
    // The two numbers of a pair lie along this axis, and the pairs along the other of the last two.
    let pair_axis = if interleaved { 4 } else { 3 };
    let split = if interleaved { [count, 2] } else { [2, count] };
    let pairs = x.slice(3, 0..2 * count)?.reshape_axes(3..4, &split)?;
    let spread = |table: &Value| table.unsqueeze(1)?.unsqueeze(pair_axis)?.broadcast_to(pairs.shape());
    let signs = x.builder().tabulate(x.dtype(), &[2], |index| 2 * index as i64 - 1)?.along(pair_axis, 5)?;
    let turned = pairs.mul(spread(cosines)?)?.add(pairs.flip(pair_axis)?.mul(spread(sines)?.mul(signs)?)?)?;
    Value::concat(&[turned.merge_axes(3..5)?, x.slice(3, 2 * count..features)?], 3)
}

/// How the products of queries and keys become weights.
#[derive(Default)]
pub struct Scoring {
    /// By default, one over the root of the number of features.
    pub scale: Option<f64>,
    /// Bounds the scores softly, if it is positive.
    pub softcap: f64,
    /// Broadcasts to `[batch, heads, queries, keys]`.
    pub bias: Option<Value>,
    /// For each head, the score of one more key, whose value is zero.
    pub sinks: Option<Value>,
    /// Whether a query that the bias lets see no key gives zeros, and not NaN.
    pub zeroes_empty_rows: bool,
    /// How many of the last keys are padding.
    pub slack: Option<Value>,
}

impl Scoring {
    pub fn add_bias(&mut self, bias: Value) -> Result<()> {
        self.bias = Some(self.bias.take().map_or(Ok(bias.clone()), |earlier| earlier.add(bias))?);
        Ok(())
    }

    /// Sets the bias to `fill` wherever a key is not `allowed`; `like` has the scores' type.
    pub fn mask(&mut self, allowed: &Value, fill: f64, like: &Value) -> Result<()> {
        let bias = self.bias.take().map_or_else(|| like.builder().full(like.dtype(), &[], 0), Ok)?;
        self.bias = Some(bias.keep_where(allowed, fill)?);
        Ok(())
    }
}

/// The result `[batch, heads, queries, features]`, and the stages `[batch, heads, queries, keys]` on the way to it.
pub struct Attended {
    pub scaled: Value,
    pub capped: Value,
    pub biased: Value,
    pub weights: Value,
    pub result: Value,
}

/// The operands are `[batch, heads, length, features]`. Each head of keys and values serves a run of query heads.
pub fn attend(queries: &Value, keys: &Value, values: &Value, scoring: &Scoring) -> Result<Attended> {
    let [batch, heads, length, features] = queries.dims()?;
    let [_, shared_heads, total, _] = keys.dims()?;
    let fits = shared_heads > 0 && heads.is_multiple_of(shared_heads) && values.dims::<4>()?[1] == shared_heads;
    ensure!(fits, InvalidModel, "queries {queries:?} cannot share the heads of keys {keys:?} and values {values:?}");
    // A run of heads gets an axis along which keys are broadcast. Its single queries are the rows of one matrix.
    let run = heads / shared_heads;
    let group_shape = match (run, length) {
        (1, _) | (_, 1) => vec![shared_heads, run * length],
        _ => vec![shared_heads, run, length],
    };
    let grouped = |x: &Value| x.reshape_axes(1..3, &group_shape);
    let ungrouped = |x: &Value| x.reshape_axes(1..x.rank() - 1, &[heads, length]);
    let shared = |x: &Value| x.convert(queries.dtype())?.reshape_axes(2..2, &vec![1; group_shape.len() - 2]);
    let per_score =
        |x: &Value, keys| grouped(&x.convert(queries.dtype())?.broadcast_to(&[batch, heads, length, keys])?);

    let scale = scoring.scale.unwrap_or(1.0 / (features as f64).sqrt());
    let scaled = grouped(queries)?.matmul(&shared(keys)?.transposed()?)?.mul(scale)?;
    let cap = scoring.softcap;
    let capped = if cap > 0.0 { scaled.div(cap)?.tanh()?.mul(cap)? } else { scaled.clone() };
    let biased = scoring.bias.as_ref().map_or(Ok(capped.clone()), |bias| capped.add(per_score(bias, total)?))?;
    let last = biased.rank() - 1;
    let cleared = |x: &Value, axis: usize, fill: f64| match &scoring.slack {
        Some(slack) => x.cleared(axis, slack, fill),
        None => Ok(x.clone()),
    };
    let biased = cleared(&biased, last, f64::NEG_INFINITY)?;
    let mut weights = match &scoring.sinks {
        Some(sinks) => {
            let with_sinks = Value::concat(&[biased.clone(), per_score(&sinks.along(1, 4)?, 1)?], last)?;
            with_sinks.softmax(last, false)?.slice(last, 0..total)?
        }
        None => biased.softmax(last, false)?,
    };
    if scoring.zeroes_empty_rows && scoring.bias.is_some() {
        weights = weights.replace_where(&weights.is_nan()?, 0.0)?;
    }
    Ok(Attended {
        result: ungrouped(&cleared(&weights, last, 0.0)?.matmul(&shared(&cleared(values, 2, 0.0)?)?)?)?,
        scaled: ungrouped(&scaled)?,
        capped: ungrouped(&capped)?,
        biased: ungrouped(&biased)?,
        weights: ungrouped(&weights)?,
    })
}

//! Multi-head attention, with its input projection (`Attention`) or after it (`MultiHeadAttention`).

use crate::Result;
use crate::graph::{DType, Value};
use crate::import::onnx::call::Call;
use crate::import::onnx::operators::Lowering::Many;
use crate::import::onnx::operators::Table;
use crate::import::onnx::operators::heads::{Scoring, after_past, attend, cache_length, join_heads, split_heads};
use crate::import::onnx::operators::indexing::checked_from_zero;
use crate::import::onnx::operators::shapes::split_into;

pub const OPERATORS: Table =
    &[("com.microsoft.Attention", Many(attention)), ("com.microsoft.MultiHeadAttention", Many(multi_head_attention))];

/// The attribute `scale`, for which 0 asks for the default.
pub fn stated_scale(call: &Call) -> Result<Option<f64>> {
    Ok(call.attribute("scale")?.filter(|&scale: &f64| scale != 0.0))
}

/// Which of `total` keys a mask lets each query see, broadcastable to `[batch, heads, queries, keys]`.
fn visible_keys(mask: &Value, queries: &Value, total: usize) -> Result<Value> {
    let [batch, _, length, _] = queries.dims()?;
    let key = mask.builder().iota(mask.dtype(), total, 3, 4)?;
    let bounds = |part: usize| mask.slice(0, part * batch..(part + 1) * batch)?.along(0, 4);
    match *mask.shape() {
        // The ends of the valid keys; after them may come offsets for packed batches, or the starts.
        [len] if len == batch || len == 3 * batch + 2 => key.less(bounds(0)?),
        [len] if len == 2 * batch => key.less(bounds(0)?)?.and(&key.greater_equal(bounds(1)?)?),
        [rows, keys] if rows == batch && keys == total => mask.reshape(&[batch, 1, 1, total])?.greater(0),
        // A placeholder, which would shift all scores of a row alike.
        [_, 1] => mask.builder().full(DType::Bool, &[], 1),
        [rows, queries, keys] if [rows, queries, keys] == [batch, length, total] => mask.unsqueeze(1)?.greater(0),
        [rows, 1, queries, keys] if rows == batch && queries == keys && (length..=keys).contains(&total) => {
            mask.slice(2, total - length..total)?.slice(3, 0..total)?.greater(0)
        }
        _ => {
            bail!(InvalidModel, "the mask {mask:?} does not fit a batch of {batch}, {length} queries and {total} keys")
        }
    }
}

/// `mask` is the index of that input. The first `past` of the `total` keys come before the first query.
fn scoring(call: &Call, mask: usize, queries: &Value, past: usize, total: usize) -> Result<Scoring> {
    let mut scoring = Scoring { scale: stated_scale(call)?, slack: call.slack().cloned(), ..Scoring::default() };
    let filter = call.attribute_or("mask_filter_value", -10_000.0)?;
    if let Some(mask) = call.optional_input(mask)? {
        scoring.mask(&visible_keys(mask, queries, total)?, filter, queries)?;
    }
    let length = queries.size(2)?;
    if call.flag("unidirectional")? && length > 1 {
        let query = call.builder.iota(DType::I64, length, 2, 4)?.add(cache_length(call, past)?)?;
        scoring.mask(&call.builder.iota(DType::I64, total, 3, 4)?.less_equal(query)?, f32::MIN.into(), queries)?;
    }
    if let Some(bias) = call.optional_input(5)? {
        scoring.add_bias(bias.clone())?;
    }
    Ok(scoring)
}

fn attention(call: &Call) -> Result<Vec<Value>> {
    ensure!(!call.flag("do_rotary")?, Unsupported, "attribute 'do_rotary' is 1");
    ensure!(!call.flag("past_present_share_buffer")?, Unsupported, "attribute 'past_present_share_buffer' is 1");
    call.ignore(&["rotary_embedding_dim"]);
    let heads = call.required("num_heads")?;
    let weights = call.input(1)?;
    let [_, columns] = weights.dims()?;
    let stated: Vec<usize> = call.attribute_or("qkv_hidden_sizes", Vec::new())?;
    let widths = if stated.is_empty() { vec![columns / 3; 3] } else { stated };
    let mut projected = call.input(0)?.matmul(weights)?;
    if let Some(bias) = call.optional_input(2)? {
        projected = projected.add(bias.reshape(&[columns])?)?;
    }
    let [queries, keys, values] = &split_into(&projected, 2, &widths)?[..] else {
        bail!(InvalidModel, "attribute 'qkv_hidden_sizes' is {widths:?}, but must have 3 numbers");
    };
    let queries = split_heads(queries, heads)?;
    let past = |part| call.optional_input(4)?.map(|past| past.at(0, part)).transpose();
    let keys = after_past(call, past(0)?.as_ref(), split_heads(keys, heads)?)?;
    let values = after_past(call, past(1)?.as_ref(), split_heads(values, heads)?)?;
    let total = keys.size(2)?;
    let scoring = scoring(call, 3, &queries, total - queries.size(2)?, total)?;
    let mut results = vec![join_heads(&attend(&queries, &keys, &values, &scoring)?.result)?];
    if call.wants(1) {
        results.push(Value::stack(&[keys, values], 0)?);
    }
    Ok(results)
}

/// Queries, keys and values as `[batch, heads, length, features]`, each with its part of the bias.
fn projections(call: &Call) -> Result<[Value; 3]> {
    let heads = call.required("num_heads")?;
    let query = call.input(0)?;
    // A packed input is `[batch, length, heads, parts, features]`.
    let unpacked = |packed: &Value, part| packed.at(3, part)?.merge_axes(2..4);
    let mut operands = match call.optional_input(1)? {
        None => [unpacked(query, 0)?, unpacked(query, 1)?, unpacked(query, 2)?],
        Some(packed) if packed.rank() == 5 => [query.clone(), unpacked(packed, 0)?, unpacked(packed, 1)?],
        Some(key) => [query.clone(), key.clone(), call.input(2)?.clone()],
    };
    let mut start = 0;
    // Keys and values with four axes are a cache of earlier projections, and have their bias already.
    for operand in operands.iter_mut().take_while(|operand| operand.rank() != 4) {
        let [_, _, width] = operand.dims()?;
        if let Some(bias) = call.optional_input(3)? {
            *operand = operand.add(bias.flatten()?.slice(0, start..start + width)?)?;
        }
        *operand = split_heads(operand, heads)?;
        start += width;
    }
    Ok(operands)
}

fn multi_head_attention(call: &Call) -> Result<Vec<Value>> {
    let [queries, keys, values] = projections(call)?;
    if let Some(past_length) = call.optional_input(8)? {
        return step_in_fixed_cache(call, &queries, [&keys, &values], &past_length.convert(DType::I64)?.reshape(&[])?);
    }
    ensure!(
        call.optional_input(9)?.is_none(),
        Unsupported,
        "it has a cache_indirection without a past_sequence_length"
    );
    let past_keys = call.optional_input(6)?;
    let keys = after_past(call, past_keys, keys)?;
    let values = after_past(call, call.optional_input(7)?, values)?;
    let past = past_keys.map_or(Ok(0), |past| past.size(2))?;
    let scoring = scoring(call, 4, &queries, past, keys.size(2)?)?;
    let attended = attend(&queries, &keys, &values, &scoring)?;
    Ok(vec![join_heads(&attended.result)?, keys, values, attended.biased])
}

/// One token, whose key and value are written into caches of a fixed size after their first `past_length` places.
fn step_in_fixed_cache(call: &Call, query: &Value, new: [&Value; 2], past_length: &Value) -> Result<Vec<Value>> {
    let is_plain = call.optional_input(4)?.is_none() && call.optional_input(5)?.is_none() && !call.wants(3);
    ensure!(is_plain, Unsupported, "a past_sequence_length comes with a mask, a bias or the scores as an output");
    ensure!(
        query.size(2)? == 1 && new[0].size(2)? == 1,
        Unsupported,
        "a past_sequence_length comes with several tokens"
    );
    let [batch, _, capacity, _] = call.input(6)?.dims()?;
    let past_length = checked_from_zero(call, past_length, capacity, "the next place in the cache")?;
    let place = call.builder.iota(DType::I64, capacity, 2, 4)?;
    let is_past = place.less(&past_length)?;
    let written = |part: usize| call.input(6 + part)?.replace_where(&place.equal(&past_length)?, new[part]);
    let caches = [written(0)?, written(1)?];
    let mut seen = caches.clone();
    // In a beam search, each earlier token comes from the beam that the table names.
    if let Some(table) = call.optional_input(9)? {
        let [_, beams, _] = table.dims()?;
        let stated = table.reshape(&[batch, 1, capacity, 1])?.keep_where(&is_past, 0)?;
        let beam = checked_from_zero(call, &stated, beams, "a beam")?;
        let own = call.builder.iota(DType::I64, batch, 0, 4)?;
        let source = own.sub(own.floor_mod(beams as i64)?)?.add(beam)?.keep_where(&is_past, &own)?;
        for cache in &mut seen {
            *cache = cache.gather(&[(0, &source)])?;
        }
    }
    // The unused places may hold anything, NaN included.
    let is_valid = place.less_equal(&past_length)?;
    let [keys, values] = seen.map(|cache| cache.keep_where(&is_valid, 0));
    let mut scoring = scoring(call, 4, query, 0, capacity)?;
    scoring.mask(&is_valid.transposed()?, f64::NEG_INFINITY, query)?;
    let result = join_heads(&attend(query, &keys?, &values?, &scoring)?.result)?;
    Ok([result].into_iter().chain(caches).collect())
}

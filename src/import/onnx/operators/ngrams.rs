//! Counts of n-grams in sequences of token ids.

use super::Lowering::One;
use super::Table;
use crate::Result;
use crate::graph::{DType, PadMode, ReduceOp, ScatterOp, Tensor, Value, Window};
use crate::import::onnx::call::Call;

pub const OPERATORS: Table = &[("TfIdfVectorizer", One(tf_idf))];

/// How often each of `[grams, length]` occurs in each of `[sequences, tokens]`, with up to `most_skipped` tokens
/// between each two of its own.
fn occurrences(x: &Value, grams: &Value, most_skipped: usize) -> Result<Value> {
    let [sequences, tokens] = x.dims()?;
    let [count, length] = grams.dims()?;
    let mut total = x.builder().full(DType::F32, &[sequences, count], 0)?;
    let most_dilation = if length == 1 { 1 } else { most_skipped.saturating_add(1) };
    for dilation in (1..=most_dilation).take_while(|dilation| (length - 1) * dilation < tokens) {
        let windows = x.unsqueeze(1)?.unfold(&[Window { size: length, dilation, ..Window::POINT }], PadMode::ZEROS)?;
        let is_match = windows.equal(grams.unsqueeze(2)?)?.reduce(ReduceOp::Min, &[2], false)?;
        total = total.add(is_match.convert(DType::F32)?.sum(&[2], false)?)?;
    }
    Ok(total)
}

fn tf_idf(call: &Call) -> Result<Value> {
    ensure!(call.attribute::<&[String]>("pool_strings")?.is_none(), Unsupported, "its n-grams are strings");
    let constant = |list: &[i64]| call.builder.constant(Tensor::from_slice(&[list.len()], list)?);
    let input = call.input(0)?;
    let x = if input.rank() == 1 { input.unsqueeze(0)? } else { input.clone() }.convert(DType::I64)?;
    let pool = constant(call.required("pool_int64s")?)?;
    let columns: &[i64] = call.required("ngram_indexes")?;
    let counted_lengths = call.required::<usize>("min_gram_length")?..=call.required("max_gram_length")?;
    let most_skipped = call.required("max_skip_count")?;
    let mut starts: Vec<usize> = call.required("ngram_counts")?;
    starts.push(pool.len());

    let mut parts = Vec::new();
    for (length, bounds) in (1..).zip(starts.windows(2)) {
        let tokens = pool.slice(0, bounds[0]..bounds[1])?;
        let grams = tokens.reshape(&[tokens.len() / length, length])?;
        let counts = occurrences(&x, &grams, most_skipped)?;
        parts.push(if counted_lengths.contains(&length) { counts } else { counts.full_like(0)? });
    }
    let counts = Value::concat(&parts, 1)?;
    let [sequences, grams] = counts.dims()?;
    let fits = columns.len() == grams && columns.iter().all(|&column| column >= 0);
    ensure!(fits, InvalidModel, "attribute 'ngram_indexes' does not give a column to each of {grams} n-grams");
    let weights: &[f32] = call.attribute_or("weights", &[][..])?;
    let weighted = |x: Value| match weights {
        [] => Ok(x),
        _ => x.mul(call.builder.constant(Tensor::from_slice(&[grams], weights)?)?),
    };
    let scores = match call.required("mode")? {
        "TF" => counts,
        "IDF" => weighted(counts.min(1.0)?)?,
        "TFIDF" => weighted(counts)?,
        other => bail!(Unsupported, "attribute 'mode' is '{other}'"),
    };
    let width = columns.iter().max().map_or(0, |&last| last as u64 + 1);
    let width = usize::try_from(width).map_err(|_| error!(OutOfMemory, "{width} columns are too many for memory"))?;
    let zeros = call.builder.full(DType::F32, &[sequences, width], 0)?;
    let result = zeros.scatter(&[(1, &constant(columns)?.unsqueeze(0)?)], &scores, ScatterOp::Add)?;
    if input.rank() == 1 { result.squeeze(0) } else { Ok(result) }
}

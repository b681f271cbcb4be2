//! Classification losses, by which a model scores given labels.

use super::Lowering::{Many, One};
use super::Table;
use super::indexing::checked_from_zero;
use crate::Result;
use crate::graph::{DType, Value};
use crate::import::onnx::call::Call;

pub const OPERATORS: Table = &[
    ("NegativeLogLikelihoodLoss", One(|call| negative_log_likelihood(call, call.input(0)?))),
    ("SoftmaxCrossEntropyLoss", Many(cross_entropy)),
];

#[derive(Clone, Copy)]
enum Reduction {
    Mean,
    Sum,
    None,
}

fn cross_entropy(call: &Call) -> Result<Vec<Value>> {
    let log_probabilities = call.input(0)?.softmax(1, true)?;
    Ok(vec![negative_log_likelihood(call, &log_probabilities)?, log_probabilities])
}

fn negative_log_likelihood(call: &Call, log_probabilities: &Value) -> Result<Value> {
    let classes = log_probabilities.size(1)?;
    let labels = call.input(1)?.cast(DType::I64)?;
    let expected = [&log_probabilities.shape()[..1], &log_probabilities.shape()[2..]].concat();
    ensure!(labels.shape() == expected, InvalidModel, "its labels are {labels:?}, expected {expected:?}");
    let is_counted = match call.attribute::<i64>("ignore_index")? {
        Some(ignored) => labels.not_equal(ignored)?,
        None => labels.full_like(1)?,
    };
    let labels = checked_from_zero(call, &labels.keep_where(&is_counted, 0)?, classes, "a class")?;
    let picked = log_probabilities.gather(&[(1, &labels.unsqueeze(1)?)])?.squeeze(1)?;
    let weights = match call.optional_input(2)? {
        Some(weights) => weights.reshape(&[classes])?.take(0, &labels)?,
        None => picked.full_like(1)?,
    };
    let losses = picked.neg()?.mul(&weights)?.keep_where(&is_counted, 0)?;
    let total = |x: &Value| x.sum(&x.all_axes(), false);
    match call.choice("reduction", &[("mean", Reduction::Mean), ("sum", Reduction::Sum), ("none", Reduction::None)])? {
        Reduction::Mean => total(&losses)?.div(total(&weights.keep_where(&is_counted, 0)?)?),
        Reduction::Sum => total(&losses),
        Reduction::None => Ok(losses),
    }
}

//! The domain `ai.onnx.ml` on numbers: what scikit-learn and the gradient-boosting libraries are converted to.
//!
//! These operators keep their weights in attributes. Each builds its tensors from those once, for all batch sizes.

pub mod features;
mod forest;
pub mod linear;
mod scores;
pub mod svm;
pub mod trees;

use crate::Result;
use crate::graph::{DType, Tensor, Value};
use crate::import::onnx::call::Call;

/// The first input as `[samples, features]`. A vector is one sample.
fn samples(call: &Call) -> Result<Value> {
    let x = call.input(0)?;
    ensure!(matches!(x.rank(), 1 | 2), InvalidModel, "its input {x:?} is neither a sample nor a matrix of them");
    if x.rank() == 1 { x.unsqueeze(0) } else { Ok(x.clone()) }
}

/// As [`samples`], in float32, which the weights are in.
fn float_samples(call: &Call) -> Result<Value> {
    samples(call)?.convert(DType::F32)
}

/// An attribute as a float32 vector, which is empty if the attribute is absent.
fn floats(call: &Call, name: &str) -> Result<Tensor> {
    let list: &[f32] = call.attribute_or(name, &[][..])?;
    Tensor::from_slice(&[list.len()], list)
}

/// An attribute as an int64 vector, which is empty if the attribute is absent.
fn integers(call: &Call, name: &str) -> Result<Tensor> {
    let list: &[i64] = call.attribute_or(name, &[][..])?;
    Tensor::from_slice(&[list.len()], list)
}

/// A list of weights as `count` rows, each as long as a sample.
fn weight_rows(x: &Value, weights: &Value, count: usize) -> Result<Value> {
    let features = x.size(1)?;
    let len = weights.len();
    let fits = count.checked_mul(features) == Some(len);
    ensure!(fits, InvalidModel, "its {len} weights are not {count} rows for the {features} features of its input");
    weights.reshape(&[count, features])
}

//! ONNX models through the Rust API. The GPU's share runs with `cargo test --test onnx -- --ignored gpu`.

#![cfg(feature = "onnx")]

mod control;
mod damage;
mod decoding;
mod domains;
mod operators;
mod quantized;
mod random;
mod refusals;
mod shapes;
mod storage;
mod structure;
mod widening;
mod writer;

use mxpred::runtime::{Builder, Model, Predictor, Tensor, TensorRef};
use mxpred::{Error, ErrorCode, Result};
use writer::Onnx;

fn predictor(model: &Onnx) -> Result<Builder> {
    Ok(Model::from_bytes(None, &model.bytes())?.predictor())
}

/// Every output of one run.
fn run(predictor: &Predictor, inputs: &[(String, Tensor)]) -> Result<Vec<Tensor>> {
    inputs.iter().try_for_each(|(name, tensor)| predictor.set_input_bytes(name, tensor.bytes()))?;
    let run = predictor.forward()?;
    (0..predictor.outputs().len()).map(|index| run.output_tensor(index)).collect()
}

/// The outputs for the inputs that the model's notation gives.
fn outputs(model: &Onnx) -> Result<Vec<Tensor>> {
    run(&predictor(model)?.build()?, &model.fed)
}

fn numbers(tensor: &Tensor) -> Vec<f64> {
    tensor.scalars().map(|x| x.as_f64()).collect()
}

/// Whether the tensors are the same, to about four digits.
fn agree(actual: &[Tensor], expected: &[Tensor]) -> bool {
    let close = |(a, b): (f64, f64)| {
        a == b || b.is_finite() && (a - b).abs() < 2e-4 * b.abs() + 2e-5 || a.is_nan() && b.is_nan()
    };
    let same = |(a, b): (&Tensor, &Tensor)| {
        (a.dtype(), a.shape()) == (b.dtype(), b.shape()) && numbers(a).into_iter().zip(numbers(b)).all(close)
    };
    actual.len() == expected.len() && actual.iter().zip(expected).all(same)
}

/// The tensors as text, if they differ from those that `expected` spells.
fn difference(actual: &[Tensor], expected: &str) -> Option<String> {
    let expected: Vec<_> = expected.split_whitespace().map(|word| writer::tensor(word, 0)).collect();
    let found = actual.iter().map(|tensor| format!("{tensor:?} {:.5?}", numbers(tensor)));
    (!agree(actual, &expected)).then(|| found.collect())
}

#[track_caller]
fn assert_outputs(actual: Result<Vec<Tensor>>, expected: &str) {
    assert_eq!(difference(&actual.unwrap(), expected), None, "expected {expected}");
}

#[track_caller]
fn assert_fails<T>(result: Result<T>, code: ErrorCode, phrases: &[&str]) -> Error {
    let Err(error) = result else { panic!("it succeeded, and should fail with {phrases:?}") };
    assert_eq!(error.code(), code, "{error}");
    assert!(phrases.iter().all(|phrase| error.message().contains(phrase)), "'{error}' lacks one of {phrases:?}");
    error
}

/// The outputs of one request, whose inputs are `name=tensor` words.
fn answer(predictor: &Predictor, inputs: &str) -> Result<Vec<Tensor>> {
    let words = inputs.split_whitespace().map(|word| word.split_once('=').unwrap());
    let tensors: Vec<_> = words.map(|(name, word)| (name, writer::tensor(word, 0))).collect();
    let inputs = tensors.iter().map(|(name, x)| TensorRef::from_bytes(name, x.dtype(), x.shape(), x.bytes()));
    let run = predictor.submit(&inputs.collect::<Vec<_>>(), None)?;
    (0..predictor.outputs().len()).map(|index| run.output_tensor(index)).collect()
}

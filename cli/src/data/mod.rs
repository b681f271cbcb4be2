//! Where the values of inputs come from.

pub mod arrays;
pub mod images;
pub mod labels;
pub mod loader;
pub mod npy;
pub mod sample;

use anyhow::Result;
use mxpred::runtime::{Predictor, Tensor, TensorRef};

pub fn set_input(predictor: &Predictor, name: &str, tensor: &Tensor) -> Result<()> {
    Ok(predictor.set_input_tensor(TensorRef::from_bytes(name, tensor.dtype(), tensor.shape(), tensor.bytes()))?)
}

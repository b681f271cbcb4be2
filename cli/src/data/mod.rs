//! Where the values of inputs come from.

pub mod arrays;
pub mod images;
pub mod labels;
pub mod npy;

use anyhow::Result;
use mxpred::runtime::{Predictor, Tensor};

/// Fills every input: floats with seeded noise in `[0, 1)`, and the rest with ones, which suit indices and masks.
pub fn synthetic(predictor: &Predictor) -> Result<Vec<(String, Tensor)>> {
    let mut rng = fastrand::Rng::with_seed(0);
    let mut inputs = Vec::new();
    for port in predictor.inputs() {
        let tensor = Tensor::from_fn(port.dtype, &port.shape, |_| if port.dtype.is_float() { rng.f64() } else { 1.0 })?;
        inputs.push((port.name.clone(), tensor));
    }
    Ok(inputs)
}

pub fn feed(predictor: &Predictor, inputs: &[(String, Tensor)]) -> Result<()> {
    for (name, tensor) in inputs {
        predictor.set_input_bytes(name, tensor.bytes())?;
    }
    Ok(())
}

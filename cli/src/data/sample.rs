//! The one set of inputs that `bench` and `profile` run again and again.

use anyhow::{Result, ensure};
use clap::Args;
use mxpred::runtime::{Predictor, Tensor, TensorRef};

use super::images::ImageArguments;
use super::loader::Loader;
use crate::input_files::InputFiles;
use crate::model::{InputValues, LoadedModel};
use crate::report::Reporter;

#[derive(Args)]
pub struct SampleArguments {
    /// The files of one run, as for `run`. Inputs without one get noise if they are floats, and else ones
    #[arg(value_name = "INPUT")]
    inputs: Vec<String>,
    #[command(flatten)]
    images: ImageArguments,
}

/// A value for each input of a predictor.
pub struct Sample(Vec<(String, Tensor)>);

impl SampleArguments {
    /// A predictor for the sample's shapes, and the sample.
    pub fn prepare(&self, model: &LoadedModel, reporter: Reporter) -> Result<(Predictor, Sample)> {
        let values = self.load(model, reporter)?;
        let predictor = model.compile(&values)?;
        model.ensure_shapes(&predictor, &values)?;
        let mut rng = fastrand::Rng::with_seed(0);
        let mut inputs = Vec::new();
        for port in predictor.inputs() {
            let tensor = match model.input_index(Some(&port.name)).ok().and_then(|input| values.get(&input)) {
                Some(given) => given.clone(),
                // Ones suit indices and masks.
                None => {
                    Tensor::from_fn(port.dtype, &port.shape, |_| if port.dtype.is_float() { rng.f64() } else { 1.0 })?
                }
            };
            inputs.push((port.name.clone(), tensor));
        }
        Ok((predictor, Sample(inputs)))
    }

    fn load(&self, model: &LoadedModel, reporter: Reporter) -> Result<InputValues> {
        if self.inputs.is_empty() {
            return Ok(InputValues::new());
        }
        let files = InputFiles::from_arguments(&self.inputs, model, reporter)?;
        ensure!(files.per_run.len() == 1, "give the files of one run, not of {}", files.per_run.len());
        Loader::new(model, &files, &self.images, reporter)?.load(&files.per_run[0])
    }
}

impl Sample {
    pub fn tensors(&self) -> Vec<TensorRef<'_>> {
        self.0.iter().map(|(name, it)| TensorRef::from_bytes(name, it.dtype(), it.shape(), it.bytes())).collect()
    }

    pub fn feed(&self, predictor: &Predictor) -> Result<()> {
        for (name, tensor) in &self.0 {
            super::set_input(predictor, name, tensor)?;
        }
        Ok(())
    }
}

//! Fills in what a configuration leaves out, from the model.

use mxpred::runtime::{DeclaredInput, Port};
use mxpred::{DType, Result};
use serde_json::json;

use crate::config::{Config, OPEN, TensorConfig};
use crate::files::ModelFile;
use crate::status::invalid;

const SCHEDULERS: [&str; 2] = ["dynamic_batching", "sequence_batching"];

/// A tensor with all its axes.
struct Outline {
    name: String,
    dtype: DType,
    sizes: Vec<i64>,
}

impl Outline {
    fn of_input(input: DeclaredInput) -> Result<Self> {
        let DeclaredInput { name, dtype, shape } = input;
        let lacking =
            || invalid(format!("the model does not give the shape of input {name:?}: list it in config.pbtxt"));
        let sizes = shape.ok_or_else(lacking)?.into_iter().map(|size| size.map_or(OPEN, |size| size as i64)).collect();
        Ok(Self { name, dtype: dtype.unwrap_or(DType::F32), sizes })
    }

    /// A port has 0 for a size that is not known.
    fn of_output(port: &Port, is_all_open: bool) -> Self {
        let sizes = port.shape.iter().map(|&size| if size == 0 || is_all_open { OPEN } else { size as i64 }).collect();
        Self { name: port.name.clone(), dtype: port.dtype, sizes }
    }

    fn may_hold_samples(&self) -> bool {
        matches!(self.sizes[..], [OPEN, _, ..])
    }

    fn configured(&self, has_batches: bool) -> Result<TensorConfig> {
        let sizes = self.sizes.get(usize::from(has_batches)..);
        let sizes = sizes.ok_or_else(|| invalid(format!("{:?} has no axis for max_batch_size to count", self.name)))?;
        Ok(TensorConfig::new(&self.name, self.dtype, sizes, has_batches))
    }
}

/// Lists the inputs and the outputs where none is listed. If neither was, and all have an open first axis, it turns on
/// batches of `default_batch_size` too. The library still merges only what it has proven to give the same answers.
pub fn complete(config: &mut Config, file: &ModelFile, default_batch_size: usize) -> Result<()> {
    let may_choose_batches = config.input.is_empty() && config.output.is_empty() && !config.has_batches();
    let mut inputs = Vec::new();
    if config.input.is_empty() {
        inputs = file.model.summary().inputs.into_iter().map(Outline::of_input).collect::<Result<_>>()?;
        config.input = configured(&inputs, config.has_batches())?;
    }
    if config.output.is_empty() {
        let outputs = find_outputs(config, file)?;
        if may_choose_batches && inputs.iter().chain(&outputs).all(Outline::may_hold_samples) {
            config.max_batch_size = default_batch_size;
            config.input = configured(&inputs, config.has_batches())?;
        }
        config.output = configured(&outputs, config.has_batches())?;
    }
    if config.max_batch_size > 1 && !SCHEDULERS.iter().any(|&key| config.rest.contains_key(key)) {
        config.rest.insert("dynamic_batching".into(), json!({}));
    }
    Ok(())
}

fn configured(outlines: &[Outline], has_batches: bool) -> Result<Vec<TensorConfig>> {
    outlines.iter().map(|outline| outline.configured(has_batches)).collect()
}

fn find_outputs(config: &Config, file: &ModelFile) -> Result<Vec<Outline>> {
    // A symbol has outputs only for given shapes, and then any size may follow from an open one.
    let builder = if file.is_symbol { config.builder(file)? } else { config.options(&file.model)? };
    let is_all_open = file.is_symbol && config.has_open_inputs();
    Ok(builder.build()?.outputs().iter().map(|port| Outline::of_output(port, is_all_open)).collect())
}

//! A model's configuration, as far as it concerns a back end.

use std::collections::BTreeMap;
use std::time::Duration;

use mxpred::runtime::{Builder, Model, Precision, Quantize};
use mxpred::{DType, Result};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::files::ModelFile;
use crate::status::invalid;
use crate::types;

/// The size of an axis that each request chooses.
pub const OPEN: i64 = -1;

/// Requests wait for each other only until the last of Triton's batch has been submitted, which this never cuts short.
const SUBMITTING_A_BATCH: Duration = Duration::from_secs(10);

#[derive(Clone, Default, Deserialize, Serialize)]
#[serde(default)]
pub struct Config {
    /// Above 0, every tensor has a first axis of samples that its `dims` leave out.
    pub max_batch_size: usize,
    pub default_model_filename: String,
    pub input: Vec<TensorConfig>,
    pub output: Vec<TensorConfig>,
    parameters: BTreeMap<String, Parameter>,
    /// The server's own business.
    #[serde(flatten)]
    pub rest: Map<String, Value>,
}

#[derive(Clone, Default, Deserialize, Serialize)]
#[serde(default)]
pub struct TensorConfig {
    pub name: String,
    data_type: String,
    dims: Vec<i64>,
    /// What the model has, where clients see another shape.
    #[serde(skip_serializing_if = "Option::is_none")]
    reshape: Option<Reshape>,
    #[serde(flatten)]
    rest: Map<String, Value>,
}

#[derive(Clone, Default, Deserialize, Serialize)]
#[serde(default)]
struct Reshape {
    shape: Vec<i64>,
}

#[derive(Clone, Deserialize, Serialize)]
struct Parameter {
    string_value: String,
}

impl TensorConfig {
    /// Triton has no tensor without an axis, so clients see a scalar as one element. Only in a batch can Triton itself
    /// reshape that.
    pub fn new(name: &str, dtype: DType, sizes: &[i64], has_batches: bool) -> Self {
        let dims = if sizes.is_empty() { vec![1] } else { sizes.into() };
        let reshape = (sizes.is_empty() && has_batches).then(Reshape::default);
        Self { name: name.into(), data_type: types::name(dtype).into(), dims, reshape, rest: Map::new() }
    }

    pub fn dtype(&self) -> Result<DType> {
        let Self { name, data_type, .. } = self;
        types::from_name(data_type).ok_or_else(|| invalid(format!("{name:?} has the unsupported type {data_type}")))
    }

    /// The model's sizes, without the axis of samples.
    pub fn sizes(&self) -> &[i64] {
        self.reshape.as_ref().map_or(&self.dims, |reshape| &reshape.shape)
    }
}

impl Config {
    pub fn has_batches(&self) -> bool {
        self.max_batch_size > 0
    }

    pub fn has_open_inputs(&self) -> bool {
        self.input.iter().any(|input| input.sizes().contains(&OPEN))
    }

    /// A predictor with the configured parameters, and no input yet.
    pub fn options(&self, model: &Model) -> Result<Builder> {
        let mut builder =
            model.predictor().max_batch(self.max_batch_size.max(1)).max_delay(SUBMITTING_A_BATCH).parallel_runs(1);
        for (key, Parameter { string_value: value }) in &self.parameters {
            builder = match (&key[..], &value[..]) {
                ("threads", _) => builder.threads(count(key, value)?),
                ("first_size", _) => count(key, value).map(|_| builder)?,
                ("precision", "f32") => builder.precision(Precision::F32),
                ("precision", "tf32") => builder.precision(Precision::Tf32),
                ("precision", "f16") => builder.precision(Precision::F16),
                ("precision", "bf16") => builder.precision(Precision::Bf16),
                ("quantize", "none") => builder.quantize(Quantize::None),
                ("quantize", "int8") => builder.quantize(Quantize::Int8),
                ("precision" | "quantize", _) => return Err(invalid(format!("parameter {key:?} cannot be {value:?}"))),
                _ => {
                    let known = "threads, precision, quantize and first_size";
                    return Err(invalid(format!("there is no parameter {key:?}: the parameters are {known}")));
                }
            };
        }
        // Each response has a shape of its own, so it needs no rows of -1.
        Ok(builder.true_box_count())
    }

    /// A predictor for one sample of the configured inputs. Open axes start at `first_size`; a symbol needs one.
    pub fn builder(&self, file: &ModelFile) -> Result<Builder> {
        let given = self.parameters.get("first_size").map(|size| count("first_size", &size.string_value));
        let first_size = given.transpose()?.or(file.is_symbol.then_some(1));
        let mut builder = self.options(&file.model)?;
        for input in &self.input {
            builder = builder.input_type(&input.name, input.dtype()?);
            if file.scalar_inputs.contains(&input.name) {
                continue;
            }
            let sizes = input.sizes().iter().map(|&size| usize::try_from(size).ok().or(first_size));
            let samples = self.has_batches().then_some(Some(1));
            if let Some(shape) = samples.into_iter().chain(sizes).collect::<Option<Vec<_>>>() {
                builder = builder.input(&input.name, &shape);
            }
        }
        Ok(builder)
    }
}

fn count(key: &str, value: &str) -> Result<usize> {
    value.parse().map_err(|_| invalid(format!("parameter {key:?} is {value:?}, not a number")))
}

//! `mxpred inspect`.

use std::collections::BTreeMap;

use anyhow::Result;
use clap::Args;
use mxpred::runtime::{Port, Predictor};
use mxpred::{DType, ErrorCode};
use serde_json::{Value, json};

use crate::model::{Input, InputValues, LoadedModel, ModelArguments, shape_text};
use crate::report::{Reporter, megabytes};

#[derive(Args)]
pub struct Arguments {
    #[command(flatten)]
    model: ModelArguments,
}

/// An input or output, as far as it is known.
struct PortInfo<'a> {
    name: &'a str,
    dtype: Option<DType>,
    shape: Option<Vec<Option<usize>>>,
    axis_names: &'a [Option<String>],
}

impl<'a> PortInfo<'a> {
    fn as_declared(input: &'a Input) -> Self {
        Self { name: &input.name, dtype: input.dtype, shape: input.shape.clone(), axis_names: &input.axis_names }
    }

    fn of_input(port: &'a Port, model: &'a LoadedModel) -> Self {
        match model.input(&port.name) {
            Some(input) if input.is_open_in(port) => Self::as_declared(input),
            input => Self {
                name: &port.name,
                dtype: Some(port.dtype),
                shape: Some(port.shape.iter().copied().map(Some).collect()),
                axis_names: input.map_or(&[], |input| &input.axis_names),
            },
        }
    }

    fn of_output(predictor: &'a Predictor, index: usize) -> Self {
        let port = &predictor.outputs()[index];
        let shape = match predictor.output_shape(index) {
            Ok(shape) => Some(shape.into_iter().map(Some).collect()),
            Err(_) if port.shape.is_empty() => None,
            Err(_) => Some(port.shape.iter().map(|&size| (size > 0).then_some(size)).collect()),
        };
        Self { name: &port.name, dtype: Some(port.dtype), shape, axis_names: &[] }
    }

    fn line(&self) -> String {
        let shape = shape_text(self.shape.as_deref(), self.axis_names);
        format!("  {}: {} {shape}", self.name, self.dtype.map_or("?", DType::name))
    }

    fn json(&self) -> Value {
        let mut json = json!({ "name": self.name, "dtype": self.dtype.map(DType::name), "shape": self.shape });
        if self.axis_names.iter().any(Option::is_some) {
            json["axes"] = json!(self.axis_names);
        }
        json
    }
}

/// A model that cannot be compiled is still described, as far as its file goes.
pub fn main(arguments: &Arguments, reporter: Reporter) -> Result<()> {
    let model = arguments.model.load()?;
    let summary = model.model.summary();
    let predictor = model.compile(&InputValues::new());

    let inputs: Vec<_> = match &predictor {
        Ok(predictor) => predictor.inputs().iter().map(|port| PortInfo::of_input(port, &model)).collect(),
        Err(_) => model.inputs.iter().map(PortInfo::as_declared).collect(),
    };
    let mut data = json!({
        "inputs": Value::from_iter(inputs.iter().map(PortInfo::json)),
        "operators": summary.operators,
        "weight_bytes": summary.weight_bytes,
    });
    let mut lines = vec!["Inputs".to_owned()];
    lines.extend(inputs.iter().map(PortInfo::line));

    lines.push("Outputs".into());
    let mut unsupported = summary.unsupported;
    let mut memory = vec!["Memory".into(), format!("  weights: {}", megabytes(summary.weight_bytes as u64))];
    match &predictor {
        Ok(predictor) => {
            let outputs: Vec<_> =
                (0..predictor.outputs().len()).map(|index| PortInfo::of_output(predictor, index)).collect();
            lines.extend(outputs.iter().map(PortInfo::line));
            data["outputs"] = outputs.iter().map(PortInfo::json).collect();
            if let Err(error) = model.ensure_shapes(predictor, &InputValues::new()) {
                memory.push(format!("  activations: unknown, since {error}"));
            } else {
                let arena = predictor.arena_bytes()?;
                memory.push(format!("  activations: {} for each predictor", megabytes(arena as u64)));
                data["activation_bytes"] = json!(arena);
                let steps = predictor.steps()?;
                data["steps"] = json!(steps.len());
                let mut kernels = BTreeMap::<&str, usize>::new();
                for step in &steps {
                    *kernels.entry(&step.kernel).or_default() += 1;
                }
                lines.push("Steps".into());
                lines.extend(kernels.iter().map(|(kernel, count)| format!("  {count:>5}  {kernel}")));
                data["kernels"] = json!(kernels);
            }
        }
        Err(error) => {
            lines.push(format!("  unknown: {error}"));
            data["error"] = json!(error.to_string());
            // Some refusals depend on shapes or types, which the summary does not know.
            let code = error.downcast_ref::<mxpred::Error>().map(mxpred::Error::code);
            if unsupported.is_empty() && code == Some(ErrorCode::Unsupported) {
                unsupported.push(error.to_string());
            }
        }
    }
    data["unsupported"] = json!(unsupported);

    lines.push("Operators".into());
    for (operator, count) in &summary.operators {
        let mark = if unsupported.contains(operator) { "  UNSUPPORTED" } else { "" };
        lines.push(format!("  {count:>5}  {operator}{mark}"));
    }
    lines.extend(memory);
    reporter.result(&lines, &data)
}

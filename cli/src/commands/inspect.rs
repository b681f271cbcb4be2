//! `mxpred inspect`.

use anyhow::Result;
use clap::Args;
use mxpred::DType;
use mxpred::runtime::Port;
use serde_json::{Value, json};

use crate::model::{InputValues, ModelArguments};
use crate::report::{Reporter, megabytes};

#[derive(Args)]
pub struct Arguments {
    #[command(flatten)]
    model: ModelArguments,
}

/// A line of text and its JSON.
fn describe(name: &str, dtype: Option<DType>, shape: Option<Vec<Option<usize>>>) -> (String, Value) {
    let size = |size: &Option<usize>| size.map_or("?".into(), |size| size.to_string());
    let sizes = shape.as_ref().map(|shape| format!("[{}]", shape.iter().map(size).collect::<Vec<_>>().join(", ")));
    let line = format!("  {name}: {} {}", dtype.map_or("?", DType::name), sizes.as_deref().unwrap_or("?"));
    (line, json!({ "name": name, "dtype": dtype.map(DType::name), "shape": shape }))
}

fn describe_ports(ports: &[Port]) -> (Vec<String>, Vec<Value>) {
    ports.iter().map(|p| describe(&p.name, Some(p.dtype), Some(p.shape.iter().copied().map(Some).collect()))).unzip()
}

/// A model that cannot be compiled is still described, as far as its file goes.
pub fn main(arguments: &Arguments, reporter: Reporter) -> Result<()> {
    let loaded = arguments.model.load()?;
    let summary = loaded.model.summary();
    let predictor = loaded.compile(&InputValues::new());
    let (input_lines, inputs): (Vec<String>, Vec<Value>) = match &predictor {
        Ok(predictor) => describe_ports(predictor.inputs()),
        Err(_) => loaded.inputs.iter().map(|input| describe(&input.name, input.dtype, input.shape.clone())).unzip(),
    };
    let mut data = json!({
        "inputs": inputs,
        "operators": summary.operators,
        "unsupported": summary.unsupported,
        "weight_bytes": summary.weight_bytes,
    });
    let mut lines = [vec!["Inputs".into()], input_lines].concat();
    let mut memory = vec!["Memory".into(), format!("  weights: {}", megabytes(summary.weight_bytes as u64))];
    match &predictor {
        Ok(predictor) => {
            let (output_lines, outputs) = describe_ports(predictor.outputs());
            let arena = predictor.arena_bytes()?;
            lines.extend(["Outputs".into()].into_iter().chain(output_lines));
            memory.push(format!("  activations: {} for each predictor", megabytes(arena as u64)));
            data["outputs"] = json!(outputs);
            data["activation_bytes"] = json!(arena);
            data["steps"] = json!(predictor.steps()?.len());
        }
        Err(error) => {
            lines.extend(["Outputs".into(), format!("  unknown: {error}")]);
            data["error"] = json!(error.to_string());
        }
    }
    lines.push("Operators".into());
    for (operator, count) in &summary.operators {
        let mark = if summary.unsupported.contains(operator) { "  UNSUPPORTED" } else { "" };
        lines.push(format!("  {count:>5}  {operator}{mark}"));
    }
    lines.extend(memory);
    reporter.result(&lines, &data)
}

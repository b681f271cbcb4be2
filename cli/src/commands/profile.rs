//! `mxpred profile`.

use std::fs;
use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::{Args, value_parser};
use mxpred::runtime::Profiler;
use serde_json::{Value, json};

use crate::data::sample::SampleArguments;
use crate::model::ModelArguments;
use crate::report::Reporter;

const WARM_UP_RUNS: u32 = 3;

#[derive(Args)]
pub struct Arguments {
    #[command(flatten)]
    model: ModelArguments,
    /// Runs to average over
    #[arg(long, default_value_t = 20, value_parser = value_parser!(u32).range(1..))]
    runs: u32,
    /// Write a Chrome trace, which Perfetto opens
    #[arg(long, value_name = "FILE")]
    trace: Option<PathBuf>,
    #[command(flatten)]
    sample: SampleArguments,
}

pub fn main(arguments: &Arguments, reporter: Reporter) -> Result<()> {
    let (predictor, sample) = arguments.sample.prepare(&arguments.model.load()?, reporter)?;
    let profiler = Profiler::new();
    predictor.set_profiler(Some(&profiler))?;
    for runs in [WARM_UP_RUNS, arguments.runs] {
        profiler.clear();
        for _ in 0..runs {
            sample.feed(&predictor)?;
            predictor.forward()?.wait()?;
        }
    }
    if let Some(path) = &arguments.trace {
        fs::write(path, profiler.chrome_trace()).with_context(|| format!("cannot write {}", path.display()))?;
    }
    let rows = profiler.rows().into_iter().map(|row| {
        let layers: Vec<&str> = row.step.layers.iter().map(|layer| &**layer).collect();
        json!({ "kernel": row.step.kernel, "layers": layers, "mean_us": row.mean_us() })
    });
    let steps: Vec<Value> = rows.collect();
    let lines: Vec<String> = profiler.table().lines().map(String::from).collect();
    reporter.result(&lines, &json!({ "runs": arguments.runs, "steps": steps }))
}

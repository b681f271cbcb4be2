//! Writes a run's outputs, and ranks the classes of its first.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use clap::Args;
use mxpred::runtime::{Port, Run, Tensor};
use serde_json::{Value, json};

use crate::data::labels::Labels;
use crate::data::npy;

const DEFAULT_TOP: usize = 5;

#[derive(Args)]
pub struct ResultArguments {
    /// Write every output as FOLDER/<input file>.<output index>.npy
    #[arg(short, long, value_name = "FOLDER")]
    pub out: Option<PathBuf>,
    /// Print the best classes of each sample of the first output [default: 5, or none with --out]
    #[arg(long, value_name = "COUNT")]
    top: Option<usize>,
    /// The names of the classes, one a line, in UTF-8
    #[arg(long, value_name = "FILE")]
    pub labels: Option<PathBuf>,
    /// Turn the printed scores into probabilities
    #[arg(long)]
    softmax: bool,
}

/// The results for one input file, as text and as JSON.
pub struct Description {
    pub lines: Vec<String>,
    pub json: Value,
}

impl ResultArguments {
    pub fn deliver(&self, input: &Path, run: &Run, outputs: &[Port], labels: Option<&Labels>) -> Result<Description> {
        let name = input.display().to_string();
        run.wait().context(name.clone())?;
        let mut description = Description { json: json!({ "input": name }), lines: vec![name] };
        if let Some(folder) = &self.out {
            let mut written = Vec::new();
            for (index, Port { name, .. }) in outputs.iter().enumerate() {
                let tensor = run.output_tensor(index)?;
                let file = folder.join(format!("{}.{index}.npy", input.file_name().unwrap_or_default().display()));
                let bytes = npy::encode(&tensor)?;
                let outcome = fs::create_dir_all(folder).and_then(|()| fs::write(&file, bytes));
                let file = file.display().to_string();
                outcome.with_context(|| format!("cannot write {file}"))?;
                description.lines.push(format!("  {name}: {} {:?} in {file}", tensor.dtype(), tensor.shape()));
                written.push(json!({ "name": name, "shape": tensor.shape(), "file": file }));
            }
            description.json["outputs"] = json!(written);
        }
        let count = self.top.unwrap_or(if self.out.is_some() { 0 } else { DEFAULT_TOP });
        if count > 0 {
            self.describe_best_classes(&run.output_tensor(0)?, count, labels, &mut description)?;
        }
        Ok(description)
    }

    fn describe_best_classes(
        &self,
        output: &Tensor,
        count: usize,
        labels: Option<&Labels>,
        description: &mut Description,
    ) -> Result<()> {
        let classes = class_count(output)?;
        let names = labels.map(|labels| labels.for_classes(classes)).transpose()?;
        let scores: Vec<f64> = output.scalars().map(|score| score.as_f64()).collect();
        let mut samples = Vec::new();
        for (sample, own_scores) in scores.chunks(classes).enumerate() {
            if scores.len() > classes {
                description.lines.push(format!(" sample {sample}"));
            }
            let mut best = Vec::new();
            for (class, score) in rank(own_scores, self.softmax).into_iter().take(count) {
                let label = names.map(|names| &names[class][..]);
                description.lines.push(format!("  {score:>10.6}  {class:>4}  {}", label.unwrap_or("")));
                best.push(json!({ "class": class, "label": label, "score": score }));
            }
            samples.push(best);
        }
        description.json["top"] = json!(samples);
        Ok(())
    }
}

/// The scores of one sample. After the batch axis, only one may be longer than 1.
fn class_count(output: &Tensor) -> Result<usize> {
    match *output.shape() {
        [classes] if classes > 0 => Ok(classes),
        [_, ref rest @ ..] if !output.is_empty() && rest.iter().filter(|&&size| size > 1).count() <= 1 => {
            Ok(rest.iter().product())
        }
        _ => bail!("the first output, {output:?}, is not a score for each class: write it with --out"),
    }
}

/// Each class with its score, the best first.
fn rank(scores: &[f64], softmax: bool) -> Vec<(usize, f64)> {
    let mut ranked: Vec<(usize, f64)> = scores.iter().copied().enumerate().collect();
    ranked.sort_by(|a, b| b.1.total_cmp(&a.1));
    if softmax {
        let greatest = ranked[0].1;
        let total: f64 = scores.iter().map(|score| (score - greatest).exp()).sum();
        for (_, score) in &mut ranked {
            *score = (*score - greatest).exp() / total;
        }
    }
    ranked
}

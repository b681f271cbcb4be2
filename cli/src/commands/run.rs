//! `mxpred run`.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use clap::Args;
use indicatif::ProgressBar;
use mxpred::DType;
use mxpred::runtime::{Port, Predictor, Run, Tensor};
use serde_json::{Value, json};

use crate::data::images::ImageArguments;
use crate::data::npy;
use crate::model::{Loaded, ModelArguments, Supplied};
use crate::report::Reporter;
use crate::sources::{self, Source, has_extension};

#[derive(Args)]
pub struct Arguments {
    #[command(flatten)]
    model: ModelArguments,
    /// Files or folders for the first input, a run for each file; NAME=FILE gives an input for every run
    #[arg(required = true, value_name = "INPUT")]
    inputs: Vec<String>,
    /// Write every output as FOLDER/<input file>.<output index>.npy
    #[arg(short, long, value_name = "FOLDER")]
    out: Option<PathBuf>,
    /// Print the best classes of each sample of the first output [default: 5, or none with --out]
    #[arg(long, value_name = "COUNT")]
    top: Option<usize>,
    /// The names of the classes, one a line
    #[arg(long, value_name = "FILE")]
    labels: Option<PathBuf>,
    /// Turn the printed scores into probabilities
    #[arg(long)]
    softmax: bool,
    /// Fill the inputs that have no file with zeros
    #[arg(long)]
    zeros: bool,
    #[command(flatten)]
    images: ImageArguments,
}

pub fn main(arguments: &Arguments, reporter: Reporter) -> Result<()> {
    let loaded = arguments.model.load()?;
    let (files, shared) = sources::sort(&arguments.inputs, &loaded)?;
    if arguments.out.is_some() {
        sources::ensure_distinct_names(&files)?;
    }
    let labels =
        arguments.labels.iter().map(|path| read(path).map(|bytes| String::from_utf8_lossy(&bytes).into_owned()));
    let labels: String = labels.collect::<Result<_>>()?;
    let labels: Vec<&str> = labels.trim_start_matches('\u{feff}').lines().collect();
    let mut session = Session { arguments, loaded: &loaded, shared: Vec::new(), predictor: None };
    session.shared = shared.iter().map(|source| session.load(source)).collect::<Result<_>>()?;

    let progress = if files.len() > 1 { ProgressBar::new(files.len() as u64) } else { ProgressBar::hidden() };
    let mut failures = 0;
    let mut next = session.load(&files[0]);
    for (number, (_, path)) in files.iter().enumerate() {
        let run = next.and_then(|input| session.submit(input).with_context(|| path.display().to_string()));
        // The following file is decoded while this one computes.
        next = files.get(number + 1).context("no file is left").and_then(|source| session.load(source));
        match run.and_then(|(run, ports)| deliver(arguments, &labels, path, &run, &ports)) {
            Ok((lines, data)) => progress.suspend(|| reporter.result(&lines, &data))?,
            Err(error) if files.len() == 1 => return Err(error),
            Err(error) => {
                progress.suspend(|| reporter.failure(&error));
                failures += 1;
            }
        }
        progress.inc(1);
    }
    progress.finish_and_clear();
    ensure!(failures == 0, "{failures} of {} files failed", files.len());
    Ok(())
}

fn read(path: &Path) -> Result<Vec<u8>> {
    fs::read(path).with_context(|| format!("cannot read {}", path.display()))
}

struct Session<'a> {
    arguments: &'a Arguments,
    loaded: &'a Loaded,
    shared: Vec<(usize, Tensor)>,
    /// With the inputs that it was compiled for.
    predictor: Option<(Predictor, Vec<Supplied>)>,
}

impl Session<'_> {
    fn load(&self, (index, path): &Source) -> Result<(usize, Tensor)> {
        let input = &self.loaded.inputs[*index];
        let tensor = if has_extension(path, &["npy"]) {
            npy::decode(&read(path)?).and_then(|tensor| {
                let tensor = tensor.cast(input.dtype.unwrap_or(DType::F32))?;
                Ok(match input.given_shape() {
                    Some(shape) => tensor.reshaped(&shape)?,
                    None => tensor,
                })
            })
        } else {
            self.arguments.images.load(path, input)
        };
        Ok((*index, tensor.with_context(|| path.display().to_string())?))
    }

    /// Refuses to compute on the zeros of an input that has no file.
    fn compile(&self, supplied: &[Supplied]) -> Result<Predictor> {
        let predictor = self.loaded.compile(supplied)?;
        let has_file = |name: &str| supplied.iter().any(|&(index, ..)| self.loaded.inputs[index].name == name);
        let is_needed = |name: &str| self.loaded.inputs.iter().any(|input| input.name == name);
        let names = predictor.inputs().iter().map(|port| &port.name[..]);
        let missing: Vec<_> = names.filter(|name| is_needed(name) && !has_file(name)).collect();
        ensure!(
            missing.is_empty() || self.arguments.zeros,
            "no file is given for {}: add NAME=FILE, or --zeros",
            missing.join(", ")
        );
        Ok(predictor)
    }

    fn submit(&mut self, own: (usize, Tensor)) -> Result<(Run, Vec<Port>)> {
        let inputs = || self.shared.iter().chain([&own]);
        let signature: Vec<_> =
            inputs().map(|(index, tensor)| (*index, tensor.dtype(), tensor.shape().to_vec())).collect();
        let predictor = match self.predictor.take() {
            Some((predictor, compiled_for)) if compiled_for == signature => predictor,
            _ => self.compile(&signature)?,
        };
        let (predictor, _) = self.predictor.insert((predictor, signature));
        for (index, tensor) in inputs() {
            predictor.set_input_bytes(&self.loaded.inputs[*index].name, tensor.bytes())?;
        }
        Ok((predictor.forward()?, predictor.outputs().to_vec()))
    }
}

/// Writes and describes the results of one file.
fn deliver(
    arguments: &Arguments,
    labels: &[&str],
    path: &Path,
    run: &Run,
    ports: &[Port],
) -> Result<(Vec<String>, Value)> {
    let name = path.display().to_string();
    run.wait().context(name.clone())?;
    let mut lines = vec![name.clone()];
    let mut data = json!({ "input": name });
    if let Some(folder) = &arguments.out {
        let mut outputs = Vec::new();
        for (index, port) in ports.iter().enumerate() {
            let file = folder.join(format!("{}.{index}.npy", path.file_name().unwrap_or_default().display()));
            let bytes = npy::encode(&run.output_tensor(index)?);
            let written = fs::create_dir_all(folder).and_then(|()| fs::write(&file, bytes));
            written.with_context(|| format!("cannot write {}", file.display()))?;
            lines.push(format!("  {}: {} {:?} in {}", port.name, port.dtype, port.shape, file.display()));
            outputs.push(json!({ "name": port.name, "shape": port.shape, "file": file.display().to_string() }));
        }
        data["outputs"] = json!(outputs);
    }
    let count = arguments.top.unwrap_or(if arguments.out.is_some() { 0 } else { 5 });
    if count > 0 {
        let samples = best_classes(&run.output_tensor(0)?, count, arguments.softmax)?;
        let mut listed = Vec::new();
        for (sample, best) in samples.iter().enumerate() {
            lines.extend((samples.len() > 1).then(|| format!(" sample {sample}")));
            let label = |class: usize| labels.get(class).copied();
            lines.extend(best.iter().map(|&(c, score)| format!("  {score:>10.6}  {c:>4}  {}", label(c).unwrap_or(""))));
            listed.push(Value::from_iter(
                best.iter().map(|&(c, score)| json!({ "class": c, "label": label(c), "score": score })),
            ));
        }
        data["top"] = json!(listed);
    }
    Ok((lines, data))
}

/// The best classes of each sample, with their scores.
fn best_classes(output: &Tensor, count: usize, softmax: bool) -> Result<Vec<Vec<(usize, f64)>>> {
    let classes = match *output.shape() {
        [classes] if classes > 0 => classes,
        [_, ref rest @ ..] if !output.is_empty() && rest.iter().filter(|&&size| size > 1).count() <= 1 => {
            rest.iter().product()
        }
        _ => bail!("the first output, {output:?}, is not a score for each class: write it with --out"),
    };
    let scores: Vec<f64> = output.scalars().map(|score| score.as_f64()).collect();
    let best = scores.chunks(classes).map(|scores| {
        let mut ranked: Vec<(usize, f64)> = scores.iter().copied().enumerate().collect();
        ranked.sort_by(|a, b| b.1.total_cmp(&a.1));
        if softmax {
            let greatest = ranked[0].1;
            let total: f64 = scores.iter().map(|score| (score - greatest).exp()).sum();
            for (_, score) in ranked.iter_mut() {
                *score = (*score - greatest).exp() / total;
            }
        }
        ranked.truncate(count);
        ranked
    });
    Ok(best.collect())
}

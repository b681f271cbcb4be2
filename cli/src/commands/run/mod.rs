//! `mxpred run`.

mod results;

use std::fs;

use anyhow::{Context, Result, ensure};
use clap::Args;
use indicatif::ProgressBar;
use mxpred::runtime::{Port, Predictor, Run, Tensor};

use crate::data::arrays;
use crate::data::images::ImageArguments;
use crate::data::labels::Labels;
use crate::input_files::{InputFile, InputFiles, has_extension};
use crate::model::{InputValues, LoadedModel, ModelArguments};
use crate::report::Reporter;
use results::ResultArguments;

#[derive(Args)]
pub struct Arguments {
    #[command(flatten)]
    model: ModelArguments,
    /// Files or folders, a run for each file; NAME=FILE gives an input for every run. An .npz file names its inputs,
    /// and other files are for the first
    #[arg(required = true, value_name = "INPUT")]
    inputs: Vec<String>,
    #[command(flatten)]
    results: ResultArguments,
    /// Fill the inputs that have no file with zeros
    #[arg(long)]
    zeros: bool,
    #[command(flatten)]
    images: ImageArguments,
}

pub fn main(arguments: &Arguments, reporter: Reporter) -> Result<()> {
    let model = arguments.model.load()?;
    let files = InputFiles::from_arguments(&arguments.inputs, &model, reporter)?;
    if arguments.results.out.is_some() {
        files.ensure_distinct_names()?;
    }
    let labels = arguments.results.labels.as_deref().map(Labels::read).transpose()?;
    let mut session = Session { arguments, model: &model, reporter, shared: InputValues::new(), compiled: None };
    for file in &files.shared {
        session.shared = session.load(file)?;
    }

    let count = files.per_run.len();
    let progress = if count > 1 { ProgressBar::new(count as u64) } else { ProgressBar::hidden() };
    let mut failures = 0;
    let mut decoded_ahead = None;
    for (number, file) in files.per_run.iter().enumerate() {
        let values = decoded_ahead.take().unwrap_or_else(|| session.load(file));
        let run = values.and_then(|values| session.submit(values).with_context(|| file.path.display().to_string()));
        // The following file is decoded while this one computes.
        decoded_ahead = files.per_run.get(number + 1).map(|next| session.load(next));
        match run.and_then(|(run, outputs)| arguments.results.deliver(&file.path, &run, &outputs, labels.as_ref())) {
            Ok(description) => progress.suspend(|| reporter.result(&description.lines, &description.json))?,
            Err(error) if count == 1 => return Err(error),
            Err(error) => {
                progress.suspend(|| reporter.failure(&error));
                failures += 1;
            }
        }
        progress.inc(1);
    }
    progress.finish_and_clear();
    ensure!(failures == 0, "{failures} of {count} files failed");
    Ok(())
}

struct Session<'a> {
    arguments: &'a Arguments,
    model: &'a LoadedModel,
    reporter: Reporter,
    /// The values that serve every run.
    shared: InputValues,
    /// The latest predictor, and the values that it was compiled for.
    compiled: Option<(Predictor, InputValues)>,
}

impl Session<'_> {
    /// The file's values together with the shared ones.
    fn load(&self, file: &InputFile) -> Result<InputValues> {
        let mut values = self.shared.clone();
        for (input, tensor) in self.decode(file).with_context(|| file.path.display().to_string())? {
            let is_new = values.insert(input, tensor).is_none();
            ensure!(is_new, "input {} is given twice", self.model.inputs[input].name);
        }
        Ok(values)
    }

    fn decode(&self, file: &InputFile) -> Result<Vec<(usize, Tensor)>> {
        if has_extension(&file.path, "npz") {
            return self.decode_npz(file);
        }
        let input = &self.model.inputs[file.input];
        let bytes = fs::read(&file.path)?;
        let tensor = if has_extension(&file.path, "npy") {
            arrays::load(&bytes, input)?
        } else {
            self.arguments.images.load(&bytes, input)?
        };
        Ok(vec![(file.input, tensor)])
    }

    fn decode_npz(&self, file: &InputFile) -> Result<Vec<(usize, Tensor)>> {
        let inputs = &self.model.inputs;
        let arrays = arrays::unpack(&file.path)?;
        let mut values = Vec::new();
        let mut unused = Vec::new();
        for (name, bytes) in &arrays {
            let by_name = inputs.iter().position(|input| input.name == *name);
            // This is what `numpy.savez` calls the arrays that it is given without names.
            let by_position = || name.strip_prefix("arr_")?.parse().ok().filter(|&index| index < inputs.len());
            let input = match (arrays.len(), file.is_named) {
                (1, true) => Some(file.input),
                (1, false) => by_name.or(Some(file.input)),
                (_, true) => by_name.filter(|&input| input == file.input),
                (_, false) => by_name.or_else(by_position),
            };
            match input {
                Some(input) => {
                    let tensor = arrays::load(bytes, &inputs[input]).with_context(|| format!("array '{name}'"))?;
                    values.push((input, tensor));
                }
                None => unused.push(&name[..]),
            }
        }
        let unused = unused.join(", ");
        let wanted = if file.is_named { inputs[file.input].name.clone() } else { self.model.input_names() };
        ensure!(!values.is_empty(), "its arrays ({unused}) are not named as the inputs ({wanted})");
        if !unused.is_empty() && !file.is_named {
            self.reporter.warning(&format!("{}: skipped arrays that name no input: {unused}", file.path.display()));
        }
        Ok(values)
    }

    fn submit(&mut self, values: InputValues) -> Result<(Run, Vec<Port>)> {
        let signature = |values: &InputValues| -> Vec<_> {
            values.iter().map(|(&input, tensor)| (input, tensor.shape().to_vec())).collect()
        };
        let predictor = match self.compiled.take() {
            Some((predictor, compiled_for)) if signature(&compiled_for) == signature(&values) => predictor,
            _ => self.compile(&values)?,
        };
        let (predictor, values) = self.compiled.insert((predictor, values));
        for (&input, tensor) in values.iter() {
            predictor.set_input_bytes(&self.model.inputs[input].name, tensor.bytes())?;
        }
        Ok((predictor.forward()?, predictor.outputs().to_vec()))
    }

    /// Refuses to compute on the zeros of an input that has no file.
    fn compile(&self, values: &InputValues) -> Result<Predictor> {
        let predictor = self.model.compile(values).map_err(|error| self.with_advice(error, values))?;
        let lacks_file =
            |name: &&str| self.model.input_index(Some(name)).is_ok_and(|input| !values.contains_key(&input));
        let missing: Vec<_> = predictor.inputs().iter().map(|port| &port.name[..]).filter(lacks_file).collect();
        ensure!(
            missing.is_empty() || self.arguments.zeros,
            "no file is given for {}: add NAME=FILE, or --zeros",
            missing.join(", ")
        );
        Ok(predictor)
    }

    fn with_advice(&self, error: anyhow::Error, values: &InputValues) -> anyhow::Error {
        let advice =
            |(&input, tensor): (&usize, &Tensor)| arrays::layout_advice(tensor.shape(), &self.model.inputs[input]);
        match values.iter().find_map(advice) {
            Some(advice) => anyhow::anyhow!("{error:#}; {advice}"),
            None => error,
        }
    }
}

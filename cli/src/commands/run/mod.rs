//! `mxpred run`.

mod results;

use anyhow::{Context, Result, anyhow, ensure};
use clap::Args;
use indicatif::ProgressBar;
use mxpred::runtime::{Port, Predictor, Run};

use crate::data::images::ImageArguments;
use crate::data::labels::Labels;
use crate::data::loader::Loader;
use crate::data::{self, arrays};
use crate::input_files::InputFiles;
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
    let loader = Loader::new(&model, &files, &arguments.images, reporter)?;
    let mut session = Session { model: &model, allows_zeros: arguments.zeros, compiled: None };

    let count = files.per_run.len();
    let progress = if count > 1 { ProgressBar::new(count as u64) } else { ProgressBar::hidden() };
    let mut failures = 0;
    let mut decoded_ahead = None;
    for (number, file) in files.per_run.iter().enumerate() {
        let values = decoded_ahead.take().unwrap_or_else(|| loader.load(file));
        let run = values.and_then(|values| session.submit(&values).with_context(|| file.path.display().to_string()));
        // The following file is decoded while this one computes.
        decoded_ahead = files.per_run.get(number + 1).map(|next| loader.load(next));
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
    model: &'a LoadedModel,
    allows_zeros: bool,
    /// The latest predictor, and the values that it was created for.
    compiled: Option<(Predictor, InputValues)>,
}

impl Session<'_> {
    /// Queues a run, and gives it with the model's outputs.
    fn submit(&mut self, values: &InputValues) -> Result<(Run, Vec<Port>)> {
        if !self.can_reuse_predictor(values) {
            self.compiled = Some((self.compile(values)?, values.clone()));
        }
        let (predictor, _) = self.compiled.as_ref().expect("it was just made sure of");
        for (&input, tensor) in values {
            let outcome = data::set_input(predictor, &self.model.inputs[input].name, tensor);
            outcome.map_err(|error| self.with_advice(error, values))?;
        }
        Ok((predictor.forward()?, predictor.outputs().to_vec()))
    }

    /// A predictor takes new shapes, but its inputs that have no file keep those that they were created with.
    fn can_reuse_predictor(&self, values: &InputValues) -> bool {
        let Some((predictor, first)) = &self.compiled else { return false };
        let has_every_input = values.len() == predictor.inputs().len();
        let has_same_shapes = values.values().zip(first.values()).all(|(new, old)| new.shape() == old.shape());
        values.keys().eq(first.keys()) && (has_every_input || has_same_shapes)
    }

    /// Refuses to compute on the zeros of an input that has no file.
    fn compile(&self, values: &InputValues) -> Result<Predictor> {
        let predictor = self.model.compile(values).map_err(|error| self.with_advice(error, values))?;
        let lacks_file =
            |name: &&str| self.model.input_index(Some(name)).is_ok_and(|input| !values.contains_key(&input));
        let missing: Vec<_> = predictor.inputs().iter().map(|port| &port.name[..]).filter(lacks_file).collect();
        ensure!(
            missing.is_empty() || self.allows_zeros,
            "no file is given for {}: add NAME=FILE, or --zeros",
            missing.join(", ")
        );
        self.model.ensure_shapes(&predictor, values)?;
        Ok(predictor)
    }

    fn with_advice(&self, error: anyhow::Error, values: &InputValues) -> anyhow::Error {
        let inputs = &self.model.inputs;
        match values.iter().find_map(|(&input, tensor)| arrays::layout_advice(tensor.shape(), &inputs[input])) {
            Some(advice) => anyhow!("{error:#}; {advice}"),
            None => error,
        }
    }
}

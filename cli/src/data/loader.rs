//! Turns the files of a run into a value for each of their inputs.

use std::fs;

use anyhow::{Context, Result, ensure};
use mxpred::runtime::Tensor;

use super::arrays;
use super::images::ImageArguments;
use crate::input_files::{InputFile, InputFiles, has_extension};
use crate::model::{InputValues, LoadedModel};
use crate::report::Reporter;

pub struct Loader<'a> {
    model: &'a LoadedModel,
    images: &'a ImageArguments,
    reporter: Reporter,
    /// The values that serve every run.
    shared: InputValues,
}

impl<'a> Loader<'a> {
    /// Reads the shared files.
    pub fn new(
        model: &'a LoadedModel,
        files: &InputFiles,
        images: &'a ImageArguments,
        reporter: Reporter,
    ) -> Result<Self> {
        let mut loader = Self { model, images, reporter, shared: InputValues::new() };
        for file in &files.shared {
            loader.shared = loader.load(file)?;
        }
        Ok(loader)
    }

    /// The file's values together with the shared ones.
    pub fn load(&self, file: &InputFile) -> Result<InputValues> {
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
            self.images.load(&bytes, input)?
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
}

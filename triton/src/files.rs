//! Finds the model in the folder of one of its versions.

use std::fs;
use std::path::{Path, PathBuf};

use mxpred::runtime::Model;
use mxpred::{Error, ErrorCode, Result};

use crate::status::invalid;

/// What the server puts in place of a `default_model_filename` that is not given.
const NO_NAME: [&str; 2] = ["", "model.mxpred"];

pub struct ModelFile {
    pub model: Model,
    /// Whether it is an MXNet symbol, and not an ONNX model.
    pub is_symbol: bool,
    /// The names of the inputs without an axis.
    pub scalar_inputs: Vec<String>,
}

/// Loads the file of that name or, without one, the folder's only model.
pub fn load(folder: &Path, name: &str) -> Result<ModelFile> {
    let named = folder.join(name);
    let is_unnamed = NO_NAME.contains(&name) && !named.is_file();
    let path = if is_unnamed { only_file(folder, &[".onnx", "-symbol.json"])? } else { named };
    let is_symbol = path.extension().is_some_and(|extension| extension == "json");
    let model = if is_symbol {
        Model::from_files(Some(&path), &only_file(folder, &[".params", ".safetensors"])?)
    } else {
        Model::from_files(None, &path)
    }?;
    let scalars = model.summary().inputs.into_iter().filter(|input| input.shape.as_ref().is_some_and(Vec::is_empty));
    Ok(ModelFile { model, is_symbol, scalar_inputs: scalars.map(|input| input.name).collect() })
}

fn only_file(folder: &Path, endings: &[&str]) -> Result<PathBuf> {
    let unreadable = |cause| Error::new(ErrorCode::Io, format!("cannot read {}: {cause}", folder.display()));
    let mut found = Vec::new();
    for entry in fs::read_dir(folder).map_err(unreadable)? {
        let path = entry.map_err(unreadable)?.path();
        if endings.iter().any(|ending| path.to_string_lossy().ends_with(ending)) {
            found.push(path);
        }
    }
    let count = found.len();
    let expected = endings.join(" or *");
    let mistake = || invalid(format!("{} has {count} files named *{expected}, not one", folder.display()));
    found.pop().filter(|_| count == 1).ok_or_else(mistake)
}

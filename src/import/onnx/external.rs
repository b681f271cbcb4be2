//! Files beside a model that hold its tensors.

use std::collections::HashMap;
use std::path::{Component, Path, PathBuf};

use super::proto;
use crate::graph::Storage;
use crate::{Result, mapped_file};

pub struct ExternalData<'a> {
    /// The model's own file, if it came from one.
    model: Option<&'a Path>,
    mapped: HashMap<PathBuf, Storage>,
}

impl<'a> ExternalData<'a> {
    pub fn beside(model: Option<&'a Path>) -> Self {
        Self { model, mapped: HashMap::new() }
    }

    /// The mapped file, the offset and, if stated, the length of a tensor's external data.
    pub fn locate(&mut self, entries: &[proto::Entry]) -> Result<(Storage, usize, Option<usize>)> {
        let entry = |key: &str| {
            let entry = entries.iter().find(|entry| entry.key == key.as_bytes());
            entry.map(|entry| proto::text(entry.value.clone()))
        };
        let number = |key: &str| {
            let parse = |text: String| text.parse().map_err(|_| error!(InvalidModel, "external {key} is '{text}'"));
            entry(key).map(parse).transpose()
        };
        let location = entry("location").ok_or_else(|| error!(InvalidModel, "its external data has no location"))?;
        let Some(model) = self.model else {
            bail!(InvalidArgument, "its data is in the file '{location}', so the model must be created from its path");
        };
        let path = confined(model, &location)?;
        let storage = match self.mapped.get(&path) {
            Some(storage) => storage.clone(),
            None => mapped_file::open(&path)?,
        };
        self.mapped.insert(path, storage.clone());
        // Some writers state a length of 0 for one that they do not know.
        let length = number("length")?.filter(|&length| length != 0);
        Ok((storage, number("offset")?.unwrap_or(0), length))
    }
}

/// The file at `location`, provided that it lies within the model's folder even once links are followed.
fn confined(model: &Path, location: &str) -> Result<PathBuf> {
    let outside = || error!(InvalidModel, "external data '{location}' is outside the model's folder");
    // Checked before the file system is asked, so that the error tells nothing about files elsewhere.
    if !Path::new(location).components().all(|part| matches!(part, Component::Normal(_) | Component::CurDir)) {
        return Err(outside());
    }
    let resolve = |path: &Path| {
        path.canonicalize().map_err(|cause| error!(Io, "cannot read external data '{location}': {cause}"))
    };
    let folder = resolve(&Path::new(".").join(model.parent().unwrap_or(model)))?;
    let path = resolve(&folder.join(location))?;
    // Caches such as Hugging Face's link the model and its data to files that lie side by side elsewhere.
    let is_beside_model = model.canonicalize().is_ok_and(|model| model.parent() == path.parent());
    if !path.starts_with(folder) && !is_beside_model {
        return Err(outside());
    }
    ensure!(path.is_file(), InvalidModel, "external data '{location}' is not a regular file");
    Ok(path)
}

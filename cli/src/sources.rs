//! Which file goes to which input.

use std::collections::HashSet;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail, ensure};

use crate::model::{Loaded, named};

const EXTENSIONS: [&str; 4] = ["npy", "jpg", "jpeg", "png"];

/// The index of an input, and a file for it.
pub type Source = (usize, PathBuf);

pub fn has_extension(path: &Path, extensions: &[&str]) -> bool {
    path.extension().is_some_and(|own| extensions.iter().any(|extension| own.eq_ignore_ascii_case(extension)))
}

/// Such as the `._NAME` files that macOS leaves beside the real ones.
fn is_hidden(path: &Path) -> bool {
    path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"."))
}

/// The files that get a run each, and those that serve every run.
pub fn sort(inputs: &[String], loaded: &Loaded) -> Result<(Vec<Source>, Vec<Source>)> {
    let mut files = Vec::new();
    let mut shared = Vec::new();
    for text in inputs {
        let (name, path) = if Path::new(text).exists() { (None, &text[..]) } else { named(text) };
        let input = loaded.input_index(name.as_deref())?;
        let path = PathBuf::from(path);
        if path.is_dir() {
            let entries = fs::read_dir(&path)?.map(|entry| entry.map(|entry| entry.path()));
            let mut found = entries.collect::<Result<Vec<_>, _>>()?;
            found.retain(|path| has_extension(path, &EXTENSIONS) && !is_hidden(path));
            ensure!(!found.is_empty(), "{} has no .npy, JPEG or PNG file", path.display());
            found.sort();
            files.extend(found.into_iter().map(|path| (input, path)));
        } else {
            if name.is_some() { &mut shared } else { &mut files }.push((input, path));
        }
    }
    if files.is_empty() {
        files.push(shared.remove(0));
    }
    let name = |source: &Source| &loaded.inputs[source.0].name;
    if let Some(other) = files.iter().find(|file| file.0 != files[0].0) {
        bail!("only one input can change from run to run, not both {} and {}", name(&files[0]), name(other));
    }
    let mut served = HashSet::from([files[0].0]);
    if let Some(again) = shared.iter().find(|source| !served.insert(source.0)) {
        bail!("input {} is given twice", name(again));
    }
    Ok((files, shared))
}

/// Results are named after their files.
pub fn ensure_distinct_names(files: &[Source]) -> Result<()> {
    let mut names = HashSet::new();
    match files.iter().find(|(_, path)| !names.insert(path.file_name())) {
        Some((_, path)) => {
            bail!("the results of {} would overwrite those of another file of that name", path.display())
        }
        None => Ok(()),
    }
}

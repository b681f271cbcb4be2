//! Which file goes to which input.

use std::collections::HashSet;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};

use crate::model::{LoadedModel, split_name};
use crate::report::Reporter;

const EXTENSIONS: [&str; 9] = ["npy", "npz", "png", "jpg", "jpeg", "jpe", "jfif", "pjpeg", "pjp"];
/// What Windows leaves in a folder of pictures.
const SYSTEM_FILES: [&str; 2] = ["Thumbs.db", "desktop.ini"];
const SKIPPED_NAMES_SHOWN: usize = 5;

pub struct InputFile {
    pub path: PathBuf,
    /// The index of the input that its argument named, or else of the first.
    pub input: usize,
    pub is_named: bool,
}

pub struct InputFiles {
    /// Each of these gets a run.
    pub per_run: Vec<InputFile>,
    /// These serve every run.
    pub shared: Vec<InputFile>,
}

impl InputFiles {
    /// Each argument is a file or a folder, with or without `NAME=` before it.
    pub fn from_arguments(arguments: &[String], model: &LoadedModel, reporter: Reporter) -> Result<Self> {
        let mut per_run = Vec::new();
        let mut shared = Vec::new();
        for argument in arguments {
            let (name, path) = if Path::new(argument).exists() { (None, &argument[..]) } else { split_name(argument) };
            let input = model.input_index(name.as_deref())?;
            let file = |path| InputFile { path, input, is_named: name.is_some() };
            let path = PathBuf::from(path);
            if path.is_dir() {
                per_run.extend(list_folder(&path, reporter)?.into_iter().map(file));
            } else if name.is_some() {
                shared.push(file(path));
            } else {
                per_run.push(file(path));
            }
        }
        if per_run.is_empty() {
            per_run.push(shared.remove(0));
        }
        if let Some(other) = per_run.iter().find(|file| file.input != per_run[0].input) {
            let [first, other] = [&per_run[0], other].map(|file| &model.inputs[file.input].name);
            bail!(
                "only one input can change from run to run, not both {first} and {other}: an .npz file holds several"
            );
        }
        Ok(Self { per_run, shared })
    }

    /// Results are named after their files.
    pub fn ensure_distinct_names(&self) -> Result<()> {
        let mut names = HashSet::new();
        for InputFile { path, .. } in &self.per_run {
            let is_new = names.insert(path.file_name());
            ensure!(is_new, "the results of {} would overwrite those of another file of that name", path.display());
        }
        Ok(())
    }
}

/// The arrays and images in a folder, by name. Whatever else it holds is reported.
fn list_folder(folder: &Path, reporter: Reporter) -> Result<Vec<PathBuf>> {
    let entries = fs::read_dir(folder).and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect());
    let mut entries: Vec<PathBuf> = entries.with_context(|| format!("cannot read {}", folder.display()))?;
    entries.retain(|path| !is_hidden(path));
    entries.sort();
    let is_input = |path: &PathBuf| EXTENSIONS.iter().any(|extension| has_extension(path, extension)) && !path.is_dir();
    let (files, skipped): (Vec<_>, Vec<_>) = entries.into_iter().partition(is_input);
    if !skipped.is_empty() {
        let names: Vec<_> = skipped.iter().take(SKIPPED_NAMES_SHOWN).map(|path| path.display().to_string()).collect();
        let rest = match skipped.len() - names.len() {
            0 => String::new(),
            count => format!(" and {count} more"),
        };
        reporter.warning(&format!("skipped what is no .npy, .npz, JPEG or PNG file: {}{rest}", names.join(", ")));
    }
    ensure!(!files.is_empty(), "{} has no .npy, .npz, JPEG or PNG file", folder.display());
    Ok(files)
}

pub fn has_extension(path: &Path, extension: &str) -> bool {
    path.extension().is_some_and(|own| own.eq_ignore_ascii_case(extension))
}

/// Such as the `._NAME` files that macOS leaves beside the real ones.
fn is_hidden(path: &Path) -> bool {
    let name = path.file_name().unwrap_or_default();
    name.as_encoded_bytes().starts_with(b".") || SYSTEM_FILES.iter().any(|file| name.eq_ignore_ascii_case(file))
}

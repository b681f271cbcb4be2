//! The names of a classifier's classes.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

pub struct Labels {
    path: PathBuf,
    names: Vec<String>,
}

impl Labels {
    /// Reads UTF-8 text with a name on each line. Blank lines at its end do not count.
    pub fn read(path: &Path) -> Result<Self> {
        let text = fs::read_to_string(path).with_context(|| format!("cannot read {} as UTF-8 text", path.display()))?;
        ensure!(!text.contains('\0'), "{} holds NUL bytes: save it as UTF-8 text", path.display());
        let lines = text.trim_start_matches('\u{feff}').trim_end().lines();
        Ok(Self { path: path.into(), names: lines.map(|line| line.trim().into()).collect() })
    }

    /// A list of another length is for another model, or has a title or a background class that would shift each name.
    pub fn for_classes(&self, classes: usize) -> Result<&[String]> {
        let lines = self.names.len();
        ensure!(lines == classes, "{} has {lines} lines, but the model has {classes} classes", self.path.display());
        Ok(&self.names)
    }
}

//! Gathers all that a model needs and we do not run, so that one message can list it.

use std::collections::BTreeMap;

use crate::Result;

/// By operator and reason: the first place where it occurs, and how many more there are.
#[derive(Default)]
pub struct Refusals(BTreeMap<(String, String), (String, usize)>);

impl Refusals {
    pub fn add(&mut self, operator: &str, reason: &str, place: &str) {
        let entry = self.0.entry((operator.to_owned(), reason.to_owned()));
        entry.and_modify(|(_, more)| *more += 1).or_insert_with(|| (place.to_owned(), 0));
    }

    /// In alphabetical order, each once.
    pub fn operators(&self) -> Vec<String> {
        let mut operators: Vec<String> = self.0.keys().map(|(operator, _)| operator.clone()).collect();
        operators.dedup();
        operators
    }

    pub fn ensure_none(&self) -> Result<()> {
        let describe = |((operator, reason), (place, more)): (&(String, String), &(String, usize))| match more {
            0 => format!("{operator} at '{place}' ({reason})"),
            _ => format!("{operator} at '{place}' and {more} more ({reason})"),
        };
        let list: Vec<_> = self.0.iter().map(describe).collect();
        ensure!(list.is_empty(), Unsupported, "the model uses what is not supported: {}", list.join("; "));
        Ok(())
    }
}

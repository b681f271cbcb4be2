//! Gathers all that a model needs and we do not run, so that one message can list it.

use std::collections::BTreeMap;

use super::operators;
use crate::Result;

/// Such an operator is lowered on constants at most.
pub fn has_data_dependent_shape(operator: &str) -> bool {
    matches!(operator, "Compress" | "NonZero" | "Unique")
}

/// By operator and reason: the first place where it occurs, and how many more there are.
#[derive(Default)]
pub struct Refusals(BTreeMap<(String, String), (String, usize)>);

impl Refusals {
    pub fn add(&mut self, operator: &str, reason: &str, place: &str) {
        let entry = self.0.entry((operator.to_owned(), reason.to_owned()));
        entry.and_modify(|(_, more)| *more += 1).or_insert_with(|| (place.to_owned(), 0));
    }

    /// Adds an operator that was not lowered, if its name alone is a reason.
    pub fn add_by_name(&mut self, operator: &str, place: &str) {
        let reason = match operator {
            "Loop" | "Scan" | "SequenceMap" => "loops are not run",
            _ if has_data_dependent_shape(operator) => "the shape of its result depends on the data",
            _ if operators::find(operator).is_some() => return,
            _ if ["Quant", "quant", "QLinear", "Integer", "NBits"].iter().any(|part| operator.contains(part)) => {
                "quantised operators are not run"
            }
            _ if operator.starts_with("Random") || matches!(operator, "Bernoulli" | "Multinomial") => {
                "random numbers are not drawn"
            }
            _ => "no such operator is built in",
        };
        self.add(operator, reason, place);
    }

    pub fn into_result(self) -> Result<()> {
        let describe = |((operator, reason), (place, more)): ((String, String), (String, usize))| match more {
            0 => format!("{operator} at '{place}' ({reason})"),
            _ => format!("{operator} at '{place}' and {more} more ({reason})"),
        };
        let list: Vec<_> = self.0.into_iter().map(describe).collect();
        ensure!(list.is_empty(), Unsupported, "the ONNX model uses what is not supported: {}", list.join("; "));
        Ok(())
    }
}

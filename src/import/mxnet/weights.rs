//! The stored tensors that a symbol names.

use std::collections::HashMap;

use super::symbol::Symbol;
use crate::Result;
use crate::graph::Tensor;
use crate::import::arrays::{self, Array, FileBytes};

#[derive(Default)]
pub struct Weights {
    tensors: HashMap<String, Tensor>,
    /// The key of the first array that the symbol does not name.
    first_unused: Option<String>,
}

impl Weights {
    /// Arrays that the symbol does not name are left in the file. No bytes at all mean no weights.
    pub fn read(contents: FileBytes, symbol: &Symbol) -> Result<Self> {
        let is_named = |array: &Array| symbol.variables.contains_key(&*array.key);
        let is_needed = |key: &str| symbol.variables.contains_key(key) || symbol.variables.contains_key(bare(key));
        let file = contents.bytes();
        let mut stored = if file.is_empty() { Vec::new() } else { arrays::locate(file, &is_needed)? };
        for array in stored.iter_mut().filter(|array| !is_named(array)) {
            array.key = bare(&array.key).into();
        }
        let (used, unused): (Vec<Array>, Vec<Array>) = stored.into_iter().partition(is_named);
        let tensors = arrays::read(contents, used)?.into_iter().collect();
        Ok(Self { tensors, first_unused: unused.into_iter().next().map(|array| array.key) })
    }

    pub fn of(tensors: HashMap<String, Tensor>) -> Self {
        Self { tensors, first_unused: None }
    }

    pub fn get(&self, name: &str) -> Option<&Tensor> {
        self.tensors.get(name)
    }

    pub fn byte_len(&self) -> usize {
        self.tensors.values().map(|tensor| tensor.unaligned_bytes().len()).sum()
    }

    /// The likely reason why a weight is missing, to end a message with.
    pub fn advice(&self) -> String {
        match self.first_unused.as_deref() {
            None if self.tensors.is_empty() => "; the weights file is empty".into(),
            Some("") => "; the arrays in the weights file have no names".into(),
            Some(key) if self.tensors.is_empty() && key.contains('.') => format!(
                "; keys such as {key:?} come from Gluon's save_parameters, and only the file that export writes has \
                 the symbol's names"
            ),
            Some(key) if self.tensors.is_empty() => {
                format!("; no key of the weights file (the first is {key:?}) is in the symbol: is it another model's?")
            }
            _ => String::new(),
        }
    }
}

/// A key without the prefix that checkpoints give it.
fn bare(key: &str) -> &str {
    key.strip_prefix("arg:").or(key.strip_prefix("aux:")).unwrap_or(key)
}

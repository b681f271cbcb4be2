//! Finds inputs and outputs, and holds the caller's data to their types and sizes.

use std::borrow::Cow;

use super::Port;
use super::program::Network;
use crate::{DType, Error, Result};

/// How many names an error message lists.
const NAMES_SHOWN: usize = 8;

/// Something that can be set by name.
pub(super) struct Target<'a> {
    /// Its index among the inputs; none for a stored weight.
    pub input: Option<usize>,
    pub port: Cow<'a, Port>,
}

impl Network {
    pub fn output(&self, index: usize) -> Result<&Port> {
        let count = self.outputs.len();
        self.outputs
            .get(index)
            .ok_or_else(|| error!(InvalidArgument, "there is no output {index}: the count is {count}"))
    }

    pub fn input_index(&self, name: &str) -> Result<usize> {
        self.inputs.iter().position(|port| port.name == name).ok_or_else(|| self.unknown_input(name))
    }

    pub fn target(&self, name: &str) -> Result<Target<'_>> {
        if let Some(index) = self.inputs.iter().position(|port| port.name == name) {
            return Ok(Target { input: Some(index), port: Cow::Borrowed(&self.inputs[index]) });
        }
        let weight = self.origin.model.weight(name).ok_or_else(|| self.unknown_input(name))?;
        let port = Port { name: name.into(), dtype: weight.dtype(), shape: weight.shape().into() };
        Ok(Target { input: None, port: Cow::Owned(port) })
    }

    fn unknown_input(&self, name: &str) -> Error {
        let names: Vec<_> = self.inputs.iter().take(NAMES_SHOWN).map(|port| &port.name).collect();
        let rest = if self.inputs.len() > NAMES_SHOWN { " and more" } else { "" };
        error!(InvalidArgument, "there is no input {name:?}: the inputs are {names:?}{rest}")
    }
}

pub(super) fn check_type(side: &str, port: &Port, given: DType) -> Result<()> {
    let Port { name, dtype, .. } = port;
    // Rust's `bool` cannot hold every byte, so booleans travel as `u8`.
    let fits = given == *dtype || (given, *dtype) == (DType::U8, DType::Bool);
    ensure!(fits, InvalidArgument, "{side} {name:?} is {dtype}, not {given}");
    Ok(())
}

pub(super) fn check_size(side: &str, port: &Port, bytes: usize) -> Result<()> {
    let Port { name, dtype, shape } = port;
    let expected = port.len();
    let given = bytes as f64 / dtype.size() as f64;
    ensure!(
        bytes == port.byte_len(),
        InvalidArgument,
        "{side} {name:?} has {expected} elements ({dtype} of shape {shape:?}), not {given}"
    );
    Ok(())
}

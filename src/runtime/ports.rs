//! Finds inputs and outputs, and holds the caller's data to their types and sizes.

use super::network::Network;
use super::{Element, Port, Tensor};
use crate::import::InputSpec;
use crate::{DType, Error, Result};

/// How many names an error message lists.
const NAMES_SHOWN: usize = 8;

/// The caller's value for an input, with its shape.
#[derive(Clone, Copy, Debug)]
pub struct TensorRef<'a> {
    pub(super) name: &'a str,
    dtype: DType,
    /// Whether `dtype` is that of a Rust type, and so may stand for booleans.
    is_from_elements: bool,
    pub(super) shape: &'a [usize],
    pub(super) bytes: &'a [u8],
}

impl<'a> TensorRef<'a> {
    /// Row-major elements for the input `name`. Booleans are `u8`.
    pub fn new<T: Element>(name: &'a str, shape: &'a [usize], values: &'a [T]) -> Self {
        Self { name, dtype: T::DTYPE, is_from_elements: true, shape, bytes: bytemuck::cast_slice(values) }
    }

    /// As [`Self::new`], for any type.
    pub fn from_bytes(name: &'a str, dtype: DType, shape: &'a [usize], bytes: &'a [u8]) -> Self {
        Self { name, dtype, is_from_elements: false, shape, bytes }
    }

    /// Checks that it is a whole tensor of this type.
    pub(super) fn check(&self, expected: DType) -> Result<()> {
        let Self { name, dtype, shape, bytes, .. } = *self;
        ensure!(
            self.is_from_elements || dtype == expected,
            InvalidArgument,
            "input {name:?} is {expected}, not {dtype}"
        );
        check_type("input", name, expected, dtype)?;
        Tensor::byte_count(dtype, shape).map_err(|error| error.context(format_args!("input {name:?}")))?;
        check_size("input", name, dtype, shape, bytes.len())
    }

    /// Checks that the input can take it.
    pub(super) fn check_for(&self, input: &InputSpec) -> Result<()> {
        self.check(input.port.dtype)?;
        let Self { name, shape, .. } = *self;
        if !input.accepts(shape) {
            let size = |size: &Option<usize>| size.map_or("?".to_owned(), |size| size.to_string());
            let sizes: Vec<String> = input.fixed_sizes.iter().flatten().map(size).collect();
            bail!(InvalidArgument, "input {name:?} has shape [{}], which {shape:?} does not fit", sizes.join(", "));
        }
        Ok(())
    }
}

/// Something that can be set by name.
pub(super) enum Target<'a> {
    Input(usize),
    Weight(&'a Tensor),
}

impl Network {
    pub fn output(&self, index: usize) -> Result<&Port> {
        let count = self.outputs.len();
        self.outputs
            .get(index)
            .ok_or_else(|| error!(InvalidArgument, "there is no output {index}: the count is {count}"))
    }

    pub fn input_index(&self, name: &str) -> Result<usize> {
        // Comparing a few names is quicker than hashing one.
        let index = match self.inputs.len() {
            ..=NAMES_SHOWN => self.inputs.iter().position(|port| port.name == name),
            _ => self.input_indices.get(name).copied(),
        };
        index.ok_or_else(|| self.unknown_input(name))
    }

    pub fn target(&self, name: &str) -> Result<Target<'_>> {
        let weight = |error| self.origin.model.weight(name).map(Target::Weight).ok_or(error);
        self.input_index(name).map(Target::Input).or_else(weight)
    }

    pub fn target_type(&self, name: &str) -> Result<DType> {
        Ok(match self.target(name)? {
            Target::Input(index) => self.inputs[index].dtype,
            Target::Weight(weight) => weight.dtype(),
        })
    }

    fn unknown_input(&self, name: &str) -> Error {
        let names: Vec<_> = self.inputs.iter().take(NAMES_SHOWN).map(|port| &port.name).collect();
        let rest = if self.inputs.len() > NAMES_SHOWN { " and more" } else { "" };
        error!(InvalidArgument, "there is no input {name:?}: the inputs are {names:?}{rest}")
    }
}

pub(super) fn check_type(side: &str, name: &str, dtype: DType, given: DType) -> Result<()> {
    // Rust's `bool` cannot hold every byte, so booleans travel as `u8`.
    let fits = given == dtype || (given, dtype) == (DType::U8, DType::Bool);
    ensure!(fits, InvalidArgument, "{side} {name:?} is {dtype}, not {given}");
    Ok(())
}

pub(super) fn check_count(side: &str, name: &str, dtype: DType, shape: &[usize], count: usize) -> Result<()> {
    check_size(side, name, dtype, shape, count * dtype.size())
}

pub(super) fn check_size(side: &str, name: &str, dtype: DType, shape: &[usize], bytes: usize) -> Result<()> {
    let expected: usize = shape.iter().product();
    let given = bytes as f64 / dtype.size() as f64;
    ensure!(
        bytes == expected * dtype.size(),
        InvalidArgument,
        "{side} {name:?} has {expected} elements ({dtype} of shape {shape:?}), not {given}"
    );
    Ok(())
}

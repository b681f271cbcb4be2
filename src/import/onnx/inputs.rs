//! Settles each input's type and shape between the file and the caller.

use std::collections::{HashMap, HashSet};

use super::source::{Dim, Input, Source};
use crate::Result;
use crate::graph::{DType, Port};
use crate::import::{InputSpec, Request};

/// The inputs that the caller lists, then the others that are read or whose shapes follow from those.
pub fn settle(source: &Source, request: &Request, read: &HashSet<&str>) -> Result<Vec<InputSpec>> {
    let declared: HashMap<&str, &Input> = source.inputs.iter().map(|input| (input.name.as_str(), input)).collect();
    let mut settled = Vec::new();
    let mut named_sizes = HashMap::new();
    let mut seen = HashSet::new();
    let mut unknown = Vec::new();
    for (name, shape) in &request.shapes {
        ensure!(seen.insert(name), InvalidArgument, "input '{name}' is listed twice");
        if let Some(stored) = source.main.weights.get(name) {
            let stored = request.replaced_weights.get(name).cloned().map_or_else(|| stored.clone(), Ok)?;
            let expected = stored.shape();
            ensure!(shape == expected, InvalidArgument, "weight '{name}' has shape {expected:?}, not {shape:?}");
            settled.push(InputSpec {
                port: Port { name: name.clone(), dtype: stored.dtype(), shape: shape.clone() },
                has_shape: true,
                fixed_sizes: Some(shape.iter().copied().map(Some).collect()),
                follows_source: false,
                is_read: read.contains(name.as_str()),
                initial: Some(stored),
            });
        } else if let Some(input) = declared.get(name.as_str()) {
            let spec = spec(input, Some(shape.clone()), read)?;
            let dims = describe(input);
            let fits = spec.accepts(shape);
            ensure!(fits, InvalidArgument, "input '{name}' has shape {dims} in the file, which {shape:?} does not fit");
            for (axis, &size) in input.shape.iter().flatten().zip(shape) {
                named_sizes.entry(axis.name()).or_insert(size);
            }
            settled.push(spec);
        } else {
            unknown.push(name);
        }
    }
    for input in source.needed_inputs().filter(|input| seen.insert(&input.name)) {
        let size = |dim: &Dim| match dim {
            Dim::Fixed(size) => Some(*size),
            Dim::Zero => Some(0),
            Dim::Free(_) => named_sizes.get(&Some(dim.name()?)).copied(),
        };
        let shape: Option<Vec<usize>> = input.shape.as_ref().and_then(|dims| dims.iter().map(size).collect());
        if shape.is_none() && !read.contains(input.name.as_str()) {
            continue;
        }
        // A name that the model lacks was most likely meant for this input.
        ensure!(
            shape.is_some() || unknown.is_empty(),
            InvalidArgument,
            "input '{}' needs a shape: the file has {}, and the caller lists {unknown:?}",
            input.name,
            describe(input)
        );
        settled.push(spec(input, shape, read)?);
    }
    check_types(&settled, &request.dtypes)?;
    Ok(settled)
}

fn spec(input: &Input, shape: Option<Vec<usize>>, read: &HashSet<&str>) -> Result<InputSpec> {
    let name = &input.name;
    let dtype = input.dtype.clone().map_err(|error| error.context(format_args!("input '{name}'")))?;
    Ok(InputSpec {
        has_shape: shape.is_some(),
        port: Port { name: name.clone(), dtype, shape: shape.unwrap_or_else(|| input.outline()) },
        fixed_sizes: input.fixed_sizes(),
        follows_source: input.shape.as_ref().is_none_or(|dims| dims.iter().any(|dim| dim.fixed().is_none())),
        is_read: read.contains(name.as_str()),
        initial: None,
    })
}

fn check_types(inputs: &[InputSpec], asked: &[(String, DType)]) -> Result<()> {
    let asked: HashMap<&str, DType> = asked.iter().rev().map(|(name, dtype)| (name.as_str(), *dtype)).collect();
    for InputSpec { port: Port { name, dtype, .. }, .. } in inputs {
        let asked = asked.get(name.as_str()).unwrap_or(dtype);
        ensure!(asked == dtype, InvalidArgument, "input '{name}' is {dtype} in the file, not {asked}");
    }
    Ok(())
}

fn describe(input: &Input) -> String {
    let Some(dims) = &input.shape else { return "none".to_owned() };
    let text = |dim: &Dim| dim.fixed().map_or_else(|| dim.name().unwrap_or("?").to_owned(), |size| size.to_string());
    format!("[{}]", dims.iter().map(text).collect::<Vec<_>>().join(", "))
}

//! Settles each input's type and shape between the file and the caller.

use std::collections::{HashMap, HashSet};

use super::source::{Dim, Input, Source};
use crate::Result;
use crate::graph::{DType, Port, Tensor};
use crate::import::Request;

/// The graph's inputs with their initial values: those that the caller lists, then the others that `is_read`.
pub fn settle(
    source: &Source,
    request: &Request,
    is_read: impl Fn(&str) -> bool,
) -> Result<Vec<(Port, Option<Tensor>)>> {
    let declared: HashMap<&str, &Input> = source.inputs.iter().map(|input| (input.name.as_str(), input)).collect();
    let mut settled = Vec::new();
    let mut symbols = HashMap::new();
    let mut seen = HashSet::new();
    for (name, shape) in &request.shapes {
        ensure!(seen.insert(name), InvalidArgument, "input '{name}' is listed twice");
        if let Some(stored) = source.main.weights.get(name) {
            let stored = request.replaced_weights.get(name).cloned().map_or_else(|| stored.clone(), Ok)?;
            let expected = stored.shape();
            ensure!(shape == expected, InvalidArgument, "weight '{name}' has shape {expected:?}, not {shape:?}");
            settled.push((port(request, name, &Ok(stored.dtype()), shape.clone())?, Some(stored)));
        } else if let Some(input) = declared.get(name.as_str()) {
            bind_symbols(input, shape, &mut symbols)?;
            settled.push((port(request, name, &input.dtype, shape.clone())?, None));
        }
    }
    for input in source.needed_inputs().filter(|input| seen.insert(&input.name)) {
        let size = |dim: &Dim| match dim {
            Dim::Fixed(size) => Some(*size),
            Dim::Zero => Some(0),
            Dim::Free(symbol) => symbols.get(symbol.as_str()).copied(),
        };
        match input.shape.as_ref().and_then(|dims| dims.iter().map(size).collect()) {
            Some(shape) => settled.push((port(request, &input.name, &input.dtype, shape)?, None)),
            None if is_read(&input.name) => {
                let name = &input.name;
                let dims = describe(input);
                input.dtype.clone().map_err(|error| error.context(format_args!("input '{name}'")))?;
                let listed: Vec<_> = request.shapes.iter().map(|(name, _)| name).collect();
                bail!(
                    InvalidArgument,
                    "input '{name}' needs a shape: the file has {dims}, and the caller lists {listed:?}"
                );
            }
            None => {}
        }
    }
    Ok(settled)
}

fn port(request: &Request, name: &str, declared: &Result<DType>, shape: Vec<usize>) -> Result<Port> {
    let dtype = declared.clone().map_err(|error| error.context(format_args!("input '{name}'")))?;
    if let Some((_, asked)) = request.dtypes.iter().find(|(key, _)| key == name) {
        ensure!(*asked == dtype, InvalidArgument, "input '{name}' is {dtype} in the file, not {asked}");
    }
    Ok(Port { name: name.to_owned(), dtype, shape })
}

fn bind_symbols<'a>(input: &'a Input, shape: &[usize], symbols: &mut HashMap<&'a str, usize>) -> Result<()> {
    let Some(dims) = &input.shape else { return Ok(()) };
    ensure!(
        input.accepts(shape),
        InvalidArgument,
        "input '{}' has shape {} in the file, which {shape:?} does not fit",
        input.name,
        describe(input)
    );
    for (dim, &size) in dims.iter().zip(shape) {
        if let Dim::Free(symbol) = dim
            && !symbol.is_empty()
        {
            symbols.entry(symbol).or_insert(size);
        }
    }
    Ok(())
}

fn describe(input: &Input) -> String {
    let Some(dims) = &input.shape else { return "none".to_owned() };
    let text = |dim: &Dim| match dim {
        Dim::Fixed(size) => size.to_string(),
        Dim::Zero => "?".to_owned(),
        Dim::Free(symbol) if symbol.is_empty() => "?".to_owned(),
        Dim::Free(symbol) => symbol.clone(),
    };
    format!("[{}]", dims.iter().map(text).collect::<Vec<_>>().join(", "))
}
